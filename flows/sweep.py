"""The sweep flow."""

import logging
from dataclasses import dataclass
from typing import Any

from prefect import flow

from lmkiln.errors import KilnError, first_line
from lmkiln.evaluation.ranking_text import ranking_text
from lmkiln.flows.graph import Candidate, Prepared, deliver, prepare_tokens, train_candidate
from lmkiln.flows.reporting import reported
from lmkiln.flows.summary import Summary, shown_in_prefect, summarize_data, summarize_model
from lmkiln.models.checking import check_architecture
from lmkiln.recipe.grid import Trial, load_trials
from lmkiln.recipe.model import Shape
from lmkiln.redaction import redacted_values
from lmkiln.store.checksums import value_checksum
from lmkiln.tasks.publish import check_publishing
from lmkiln.tasks.run_description import link_from_prefect, origin_tags, tagging_runs
from lmkiln.tasks.stage_task import Stages, recording_stages
from lmkiln.tracking.client import run_link
from lmkiln.tracking.sweeps import Run, adopt, child_tags, log_ranking, sweep_run

log = logging.getLogger(__name__)
SCORES = ("holdout_bits_per_byte", "holdout_loss")


@dataclass(frozen=True)
class Attempt:
    trial: Trial
    data: Prepared
    stages: Stages
    candidate: Candidate | None
    row: dict[str, Any]


@flow(name="sweep", persist_result=False)
@reported
def sweep(recipe: str | list[str], grid: dict[str, list[Any]], overrides: dict[str, Any] | None = None) -> Summary:
    """Train every combination of some settings, rank them, and send the best to the gate.

    Args:
        recipe: A YAML file or a built-in name, or several to merge from left to right.
        grid: Dotted keys with the values to try, such as {"train.lr": [0.001, 0.003]}.
        overrides: Dotted keys over the recipe, for every combination.
    """
    trials = load_trials(recipe, grid, overrides)
    for trial in trials:
        check_architecture(trial.spec.model.part(Shape))
    name = trials[0].spec.name
    check_publishing(trials[0].spec.publish)
    with recording_stages() as preparation:
        prepared = list(zip(trials, _prepare(trials), strict=True))
    key = value_checksum([(trial.spec.model_dump_json(), data.tokens.checksum) for trial, data in prepared])[:32]
    with sweep_run(name, key, redacted_values(grid), origin_tags()) as parent:
        link_from_prefect(run_link(parent))
        attempts = []
        for number, (trial, data) in enumerate(prepared, 1):
            log.info("Trial %d of %d: %s", number, len(trials), trial.label)
            attempts.append(_attempt(trial, data, parent))
        best, candidate, rows = _rank(attempts)
        with recording_stages() as delivery:
            trained = deliver(best.trial.spec, best.data, candidate)
        log_ranking(parent, rows, trained.registered.outcome, trained.registered.verdict)
    winner = summarize_data(name, preparation | best.stages | delivery, best.data) | summarize_model(trained)
    link = {"mlflow_run_id": parent.info.run_id, "mlflow_url": run_link(parent)}
    return shown_in_prefect({"name": name, **link, "trials": rows, "best": winner}, ranking_text)


def _prepare(trials: list[Trial]) -> list[Prepared]:
    """Once for each tokenizer and prompt, and all before any training, so that files which arrive meanwhile wait."""
    needs = [repr((t.spec.prompt, t.spec.tokenizer, t.spec.model.pretrained, t.spec.model.revision)) for t in trials]
    prepared = {need: prepare_tokens(trial.spec) for need, trial in dict(zip(needs, trials, strict=True)).items()}
    return [prepared[need] for need in needs]


def _attempt(trial: Trial, data: Prepared, parent: Run) -> Attempt:
    """A rate that diverges or a model that does not fit is a result, and the sweep goes on."""
    row = {"rank": None, "label": trial.label, "values": redacted_values(trial.values), "error": None}
    row |= dict.fromkeys([*SCORES, "train_seconds", "mlflow_run_id", "mlflow_url"])
    with recording_stages() as stages, tagging_runs(child_tags(parent, trial.label)):
        try:
            candidate = _as_child_run(trial, data)
        except KilnError as error:
            row["error"] = first_line(error)
            log.warning("This trial failed: %s", row["error"])
            return Attempt(trial, data, stages, None, row)
    row |= {name: candidate.evaluated.evaluation.counts[name] for name in SCORES}
    row |= {"train_seconds": candidate.weights.counts["train_seconds"]}
    return Attempt(trial, data, stages, candidate, row | adopt(parent, trial.spec.name, candidate.weights.key))


def _as_child_run(trial: Trial, data: Prepared) -> Candidate:
    # The name is a function, since Prefect reads a text as a template.
    @flow(name="sweep-trial", flow_run_name=lambda: trial.label, persist_result=False)
    @reported
    def run_trial(settings: dict[str, Any]) -> Candidate:
        return train_candidate(trial.spec, data)

    return run_trial(redacted_values(trial.values))


def _rank(attempts: list[Attempt]) -> tuple[Attempt, Candidate, list[dict[str, Any]]]:
    ordered = sorted(attempts, key=lambda attempt: attempt.row[SCORES[0]] if attempt.candidate else float("inf"))
    best = ordered[0]
    if not best.candidate:
        raise KilnError(f"Every trial failed. The first, {best.trial.label}: {best.row['error']}")
    rows = [each.row | {"rank": rank} if each.candidate else each.row for rank, each in enumerate(ordered, 1)]
    return best, best.candidate, rows
