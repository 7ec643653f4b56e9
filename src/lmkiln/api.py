"""The Python calls, which the commands use too. Their imports wait until they are called."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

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
    from lmkiln.flows.planning import plan_stages

    return {"name": spec.name, "stages": plan_stages(spec)}


def generate(
    model: str | Path,
    prompt: str | Sequence[str] = "",
    conditions: Mapping[str, str] | None = None,
    count: int = 1,
    seed: int | None = None,
    *,
    all_levels: bool = False,
    watch: Callable[[str], None] | None = None,
    **sampling: float | None,
) -> list[dict[str, Any]]:
    """Samples from a folder, a Hub id or NAME@champion, `count` for each prompt.

    A condition that is not given takes a random level, or with `all_levels` each in turn. `watch` is shown a lone
    sample as it grows. `sampling` takes the keys of a recipe's `sampling`, over the model's own defaults.
    """
    from lmkiln.generating import generate_samples

    prompts = [prompt] if isinstance(prompt, str) else prompt
    if count < 1 or not prompts:
        return []
    return generate_samples(str(model), prompts, conditions or {}, all_levels, count, seed, sampling, watch)


def run_flow(name: str, **parameters: Any) -> Any:
    """Run the flow of that name in lmkiln.flows, with the running Prefect server or one started for the run."""
    from lmkiln.services.prefect_server import server_for_a_run
    from lmkiln.terminal import showing_on_terminal

    with server_for_a_run() as address:
        from lmkiln.flows.foreground import run_here

        flow = getattr(import_module(f"lmkiln.flows.{name}"), name)
        with showing_on_terminal():
            return run_here(flow, address(), parameters)


def _checked_parameters(recipe: Recipes, overrides: Overrides) -> dict[str, Any]:
    """A bad recipe fails here, before any server is started."""
    from lmkiln.recipe.loading import load_recipe, recipe_list

    load_recipe(recipe, overrides)
    return {"recipe": recipe_list(recipe), "overrides": dict(overrides or {})}
