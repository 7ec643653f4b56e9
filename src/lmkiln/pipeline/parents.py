"""Recipes on recipes: `model.pretrained` may name a registered version, or a recipe whose champion is then taken."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lmkiln.pipeline.context import Context
from lmkiln.pipeline.model_names import name_and_label
from lmkiln.recipe.loading import is_recipe_file, load_recipe
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.store.stage import is_dry_run

if TYPE_CHECKING:
    from lmkiln.tracking.parents import Parent


def parent_recipe(spec: Recipe) -> Recipe | None:
    """The whole chain is loaded, so that a mistake anywhere in it stops the run before anything trains."""
    chain = [spec]
    while is_recipe_file(base := chain[-1].model.pretrained or ""):
        chain.append(load_recipe(base))
        if chain[-1].name in (each.name for each in chain[:-1]):
            raise _cycle([each.name for each in chain])
    return chain[1] if len(chain) > 1 else None


def run_parent(context: Context, spec: Recipe, run: Callable[[Context, Recipe], dict[str, Any]]) -> None:
    """`run` trains or retrains, as is being done for the child."""
    if parent := parent_recipe(spec):
        call = partial(run, replace(context, tags={}, stages={}), parent)
        context.run_subflow("parent-recipe", parent.name, {"recipe": spec.model.pretrained}, call)


def registered_parent(spec: Recipe) -> "Parent | None":
    recipe = parent_recipe(spec)
    if not (wanted := (recipe.name, "champion") if recipe else name_and_label(spec.model.pretrained or "")):
        return None
    from lmkiln.tracking.client import connection
    from lmkiln.tracking.parents import find_parent, note_use
    from lmkiln.tracking.registry import champion_of

    if spec.model.revision:
        raise KilnError(f"model.revision is for a Hub repo. Name a version as {wanted[0]}@NUMBER.")
    with connection() as client:
        if recipe and not champion_of(client, recipe.name):
            raise KilnError(
                f"{spec.name} starts from the champion of {recipe.name}, which has none. "
                f"Train {spec.model.pretrained} until it passes the gate, or promote a version of it."
            )
        parent = find_parent(client, *wanted)
        names = [spec.name, *(each.partition("@")[0] for each in parent.ancestors)]
        # A version that is named by its number cannot change, whatever it descends from.
        if spec.name in names[1:] and not wanted[1].isdigit():
            raise _cycle(names[: names.index(spec.name, 1) + 1])
        if not is_dry_run():
            note_use(client, parent, spec.name)
    return parent


def _cycle(names: list[str]) -> KilnError:
    return KilnError(
        f"model.pretrained goes round in a cycle: {' starts from '.join(names)}. Give each recipe its own name, "
        "name a fixed version as NAME@NUMBER, or go on from a model's own champion with retrain.start."
    )
