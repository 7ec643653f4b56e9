"""The commands that start runs and list them: train, retrain, prepare, plan, sweep, demo and runs."""

import logging
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any

import typer

from lmkiln import api
from lmkiln.cli.arguments import JsonOption, RecipeArguments, print_json
from lmkiln.cli.services import MlflowPort, PrefectPort
from lmkiln.runtime.formatting import columns, spoken_duration

Result = dict[str, Any]

GridArguments = Annotated[
    list[str],
    typer.Argument(
        metavar="RECIPE... KEY=VALUE,VALUE...",
        help="YAML files or built-in names, then settings: with several values to try, or with one for all.",
    ),
]

log = logging.getLogger(__name__)


def train(arguments: RecipeArguments, as_json: JsonOption = False) -> None:
    """Train, evaluate and register the model that a recipe describes."""
    _run(api.train, arguments, as_json, _summary_text)


def retrain(arguments: RecipeArguments, as_json: JsonOption = False) -> None:
    """Do now what a scheduled run does: train again if the data or the recipe changed, judge, publish and prune."""
    _run(api.retrain, arguments, as_json, _summary_text)


def prepare(arguments: RecipeArguments, as_json: JsonOption = False) -> None:
    """Download, clean, split and tokenize a recipe's data."""
    _run(api.prepare, arguments, as_json, _summary_text)


def plan(arguments: RecipeArguments, as_json: JsonOption = False) -> None:
    """Say which stages would run, which input changed, and the memory and time that training takes. Builds nothing."""
    _run(api.plan, arguments, as_json, _plan_text)


def _run(call: Callable[..., Result], arguments: list[str], as_json: bool, describe: Callable[[Result], str]) -> None:
    from lmkiln.recipe.loading import split_arguments

    result = call(*split_arguments(arguments))
    if as_json:
        print_json(result)
    else:
        print(describe(result))


def _summary_text(summary: Result) -> str:
    from lmkiln.evaluation.summary_text import summary_text

    return summary_text(summary)


def _plan_text(plan: Result) -> str:
    lines = [f"{name:<15} {stage['status']:<9}  {stage['reason']}".rstrip() for name, stage in plan["stages"].items()]
    expected = plan["stages"]["train"].get("expected")
    return "\n".join([*lines, "", _expectation_text(expected)] if expected else lines)


def _expectation_text(expected: Result) -> str:
    if refusal := expected.get("refusal"):
        return f"Training would be refused. {refusal}"
    memory = (
        "Training on {device} in {precision} takes about {memory_gb} of {device_memory_gb} GB, in passes of "
        "{micro_batch_tokens:,} tokens"
    ).format_map(expected) + ", recomputing activations" * expected["activation_checkpointing"]
    if (seconds := expected["seconds"]) is None:
        length = expected["longest_example"]
        return f"{memory}, if an example has {length:,} tokens.\nAfter `lmkiln prepare`, this also gives the time."
    return f"{memory}.\nIts steps take about {spoken_duration(seconds)} at this device's usual rate."


def sweep(arguments: GridArguments, as_json: JsonOption = False) -> None:
    """Train every combination of some settings, rank them, and send the best to the gate."""
    from lmkiln.recipe.grid import split_grid

    result = api.sweep(*split_grid(arguments))
    if as_json:
        print_json(result)
    else:
        from lmkiln.evaluation.summary_text import ranking_text

        print(ranking_text(result))


def runs(
    name: Annotated[str | None, typer.Argument(help="Only the runs of this model.")] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="How many. 0 means all.")] = 20,
    as_json: JsonOption = False,
) -> None:
    """List recent runs with their score, verdict and link."""
    found = api.runs(name, limit)
    if as_json:
        print_json(found)
    elif found:
        print(columns([["started", "run", "state", "bits per byte", "verdict", "link"], *map(_cells, found)]))
    else:
        print("There are no runs yet. `lmkiln train demo` makes one.")


def _cells(run: dict[str, Any]) -> list[str]:
    score, by_hand = run["holdout_bits_per_byte"], (run["override"] or "").partition(",")[0].rstrip(".").lower()
    return [
        f"{datetime.fromisoformat(run['started']).astimezone():%Y-%m-%d %H:%M}",
        run["run_name"],
        run["status"],
        "" if score is None else f"{score:.4f}",
        ", ".join(filter(None, [by_hand or run["outcome"], run["champion"] and "champion"])),
        run["mlflow_url"],
    ]


def demo(prefect_port: PrefectPort = None, mlflow_port: MlflowPort = None) -> None:
    """Start the services, run train-lm/demo through the worker, show the result, and stop what was started."""
    from lmkiln.orchestration import services

    log.info("Starting the Prefect server, a worker and MLflow.")
    started = services.up(prefect_port, mlflow_port)
    try:
        from lmkiln.orchestration.demo import demo_text

        text = demo_text()
    finally:
        services.down(started)
    print(text)
