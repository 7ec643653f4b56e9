"""The Python calls, which the commands use too. Their imports wait until they are called."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from lmkiln.runtime.environment import collecting_seldom

Recipes = str | Path | Sequence[str | Path]
Overrides = Mapping[str, Any] | None


def train(recipe: Recipes, overrides: Overrides = None) -> dict[str, Any]:
    """Train, evaluate and register a model. Gives the object that `lmkiln train --json` prints."""
    return run_flow("train_lm", **_checked_parameters(recipe, overrides))


def prepare(recipe: Recipes, overrides: Overrides = None) -> dict[str, Any]:
    """Run the stages up to tokens."""
    return run_flow("prepare_data", **_checked_parameters(recipe, overrides))


def plan(recipe: Recipes, overrides: Overrides = None) -> dict[str, Any]:
    """Say which stages would run, and why, without building anything."""
    from lmkiln.recipe.loading import load_recipe

    spec = load_recipe(recipe, overrides)
    from lmkiln.pipeline import graph

    return {"name": spec.name, "stages": graph.plan(spec)}


def inspect(
    recipe: Recipes, overrides: Overrides = None, *, tokens: bool = False, limit: int = 10
) -> list[dict[str, Any]]:
    """Documents as the model will see them; with `tokens`, their ids and loss mask. A limit of 0 means all."""
    from lmkiln.pipeline.inspection import inspect_documents
    from lmkiln.recipe.loading import load_recipe

    views, _ = inspect_documents(load_recipe(recipe, overrides), tokens, limit)
    return list(views)


def export_dataset(
    recipe: Recipes, overrides: Overrides = None, *, out: str | Path, pad_to: int | None = None
) -> dict[str, Any]:
    """Write a recipe's tokens to a folder, for `datasets.load_from_disk`."""
    from lmkiln.data.inspection import KeptDocuments
    from lmkiln.exports import dataset
    from lmkiln.pipeline.graph import corpus_of
    from lmkiln.recipe.loading import load_recipe
    from lmkiln.tokenizer.encoder import load_encoder

    spec, folder = load_recipe(recipe, overrides), Path(out).expanduser()
    dataset.check_export(folder, pad_to)
    _, documents, tokenizer = corpus_of(spec)
    assert tokenizer
    kept = KeptDocuments(documents, spec.prompt, load_encoder(tokenizer.path), spec.data.min_unique_tokens)
    return dataset.export_dataset(kept, tokenizer, folder, pad_to)


def export_model(
    model: str | Path,
    out: str | Path,
    format: str = "transformers",
    quantize: str | None = None,
    *,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a folder, a Hub id or NAME@champion as `transformers`, `adapter` or `gguf`. Gives the files' sizes."""
    from lmkiln.exports import formats
    from lmkiln.pipeline.model_names import resolve_model

    formats.check_format(format, quantize)
    return formats.export_model(resolve_model(str(model)), Path(out).expanduser(), format, quantize, overwrite)


def generate(
    model: str | Path,
    prompt: str | Sequence[str] = "",
    conditions: Mapping[str, str] | None = None,
    count: int = 1,
    seed: int | None = None,
    *,
    messages: Sequence[Mapping[str, Any]] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    all_levels: bool = False,
    watch: Callable[[str], None] | None = None,
    **sampling: float | None,
) -> list[dict[str, Any]]:
    """Samples from a folder, a Hub id or NAME@champion, `count` for each prompt.

    A condition that is not given takes a random level, or with `all_levels` each in turn. `watch` is shown a lone
    sample as it grows. `sampling` takes the keys of a recipe's `sampling`, over the model's own defaults.

    A chat model takes `messages` and `tools` in place of a prompt. Each sample then has the `message` to append.
    """
    from lmkiln.pipeline.generation import generate_answers, generate_samples

    if messages is not None or tools is not None:
        return generate_answers(str(model), prompt, conditions or {}, messages, tools, count, seed, sampling, watch)

    prompts = [prompt] if isinstance(prompt, str) else prompt
    if count < 1 or not prompts:
        return []
    return generate_samples(str(model), prompts, conditions or {}, all_levels, count, seed, sampling, watch)


def publish(
    model: str | Path,
    repo: str,
    *,
    private: bool = True,
    dry_run: bool = False,
    out: str | Path | None = None,
    **card: Any,
) -> dict[str, Any]:
    """Send a folder, a Hub id or NAME@champion to the Hub. `card` takes the other keys of a recipe's `publish`."""
    from lmkiln.pipeline.publishing import publish_model

    return publish_model(str(model), repo, card | {"private": private}, dry_run, Path(out) if out else None)


def init(folder: str | Path) -> dict[str, Any]:
    """Make a project folder."""
    from lmkiln.onboarding.project import make_project

    return make_project(Path(folder))


def doctor(recipe: Recipes = (), overrides: Overrides = None) -> list[dict[str, Any]]:
    """Check the devices, the services, the store and access to the Hub."""
    from lmkiln.onboarding.doctor import run_checks

    return run_checks(recipe, overrides)


def sweep(recipe: Recipes, grid: Mapping[str, Sequence[Any]], overrides: Overrides = None) -> dict[str, Any]:
    """Train every combination of the grid's values, such as {"train.lr": [1e-3, 3e-3]}. The best goes to the gate."""
    from lmkiln.recipe.grid import load_trials
    from lmkiln.recipe.loading import recipe_list

    load_trials(recipe, grid, overrides)
    return run_flow("sweep", recipe=recipe_list(recipe), grid=dict(grid), overrides=dict(overrides or {}))


def runs(name: str | None = None, limit: int = 20) -> list[dict[str, Any]]:
    """The latest runs, of one model or of all, with their score, verdict and link. A limit of 0 means all."""
    from lmkiln.tracking.history import recent_runs

    return recent_runs(name, limit)


def retrain(recipe: Recipes, overrides: Overrides = None) -> dict[str, Any]:
    """What a scheduled run does. Its `outcome` is unchanged, held, promoted or rejected."""
    return run_flow("retrain_lm", **_checked_parameters(recipe, overrides))


def evaluate(model: str | Path, recipe: Recipes, overrides: Overrides = None) -> dict[str, Any]:
    """Score a folder, a Hub id or NAME@champion on a recipe's holdout."""
    from lmkiln.recipe.loading import load_recipe

    spec = load_recipe(recipe, overrides)
    from lmkiln.pipeline.scoring import evaluate_model

    return evaluate_model(str(model), spec)


def promote(name: str, version: int | str) -> dict[str, Any]:
    """Make a version the champion, and send it to wherever the model was last published."""
    from lmkiln.orchestration.prefect_server import model_event, send_event
    from lmkiln.pipeline.promotion import promote_version

    return promote_version(name, str(version), lambda *facts: send_event(model_event(*facts)))


def schedule(
    recipe: Recipes,
    overrides: Overrides = None,
    *,
    cron: str | None = None,
    timezone: str | None = None,
    off: bool = False,
) -> dict[str, Any]:
    """Turn a recipe's retraining on or off, in prefect.yaml and on the server."""
    from lmkiln.orchestration.schedules import set_schedule
    from lmkiln.recipe.loading import recipe_list

    return set_schedule(recipe_list(recipe), overrides or {}, cron, timezone, off)


def checkpoint(name: str) -> dict[str, Any]:
    """Ask a model's running training to save a checkpoint and go on. Returns once it is saved."""
    from lmkiln.training.save_requests import save_checkpoints

    return save_checkpoints(name)


def run_flow(name: str, **parameters: Any) -> Any:
    """Run the flow of that name in lmkiln.flows, with the running Prefect server or one started for the run."""
    from lmkiln.orchestration.prefect_server import server_for_a_run
    from lmkiln.runtime.terminal import showing_on_terminal

    with collecting_seldom(), server_for_a_run() as address:
        from lmkiln.orchestration.foreground import run_here

        flow = getattr(import_module(f"lmkiln.flows.{name}"), name)
        with showing_on_terminal():
            return run_here(flow, address(), parameters)


def _checked_parameters(recipe: Recipes, overrides: Overrides) -> dict[str, Any]:
    """A bad recipe fails here, before any server is started."""
    from lmkiln.recipe.loading import load_recipe, recipe_list

    load_recipe(recipe, overrides)
    return {"recipe": recipe_list(recipe), "overrides": dict(overrides or {})}
