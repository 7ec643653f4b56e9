"""A sweep's grid: settings with several values each, and the recipe for every combination."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from lmkiln.recipe.loading import PUNCTUATED, Overrides, RecipeNames, load_recipe, parse_yaml_value, split_arguments
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.redaction import redacted

Grid = Mapping[str, Sequence[Any]]
MOST_TRIALS = 1000
ONE_MODEL = "A sweep ends with one model at the gate."
FIXED = {
    "name": ONE_MODEL,
    "retrain": ONE_MODEL,
    "publish": ONE_MODEL,
    "evaluate": ONE_MODEL,
    "data": "Scores on different text do not compare. With `lmkiln train` for each, the gate scores both on one.",
    "train.objective": "Each has a score of its own. With `lmkiln train` for each, the gate compares them.",
    "sampling": "It changes no score. Try its values with `lmkiln generate`.",
}


@dataclass(frozen=True)
class Trial:
    values: dict[str, Any]
    spec: Recipe

    @property
    def label(self) -> str:
        return " ".join(f"{key}={spelled(value)}" for key, value in self.values.items())


def spelled(value: Any) -> str:
    return redacted(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def split_grid(arguments: Sequence[str]) -> tuple[list[str], dict[str, list[Any]], dict[str, Any]]:
    """The recipes, the grid and the plain overrides. Commas within brackets or quotes part no values."""
    grid, others = {}, []
    for word in arguments:
        key, is_setting, text = word.partition("=")
        values = parse_yaml_value(key, f"[{text}]") if is_setting and "," in text and key not in PUNCTUATED else None
        if isinstance(values, list) and len(values) > 1:
            grid[key] = values
        else:
            others.append(word)
    recipes, overrides = split_arguments(others)
    return recipes, grid, overrides


def load_trials(recipes: RecipeNames, grid: Grid, overrides: Overrides | None = None) -> list[Trial]:
    """Every recipe is checked before the first one trains."""
    _check(grid, overrides or {})
    combinations = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
    trials = [Trial(values, load_recipe(recipes, {**(overrides or {}), **values})) for values in combinations]
    if any(trial.spec.train.hosts > 1 for trial in trials):
        raise KilnError("A sweep runs on one host. Set train.hosts=1.")
    return list({trial.spec.model_dump_json(): trial for trial in trials}.values())


def _check(grid: Grid, overrides: Overrides) -> None:
    if not grid:
        raise KilnError("A sweep needs a setting with several values, such as train.lr=1e-3,3e-3.")
    for key, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise KilnError(f"The grid's {key} must be a list of values, such as [0.001, 0.003].")
        if reason := FIXED.get(key) or FIXED.get(key.partition(".")[0]):
            raise KilnError(f"A sweep cannot vary {key}. {reason}")
        if key in overrides:
            raise KilnError(f"{key} is given twice, with one value and with several. Leave one out.")
    if (count := math.prod(map(len, grid.values()))) > MOST_TRIALS:
        raise KilnError(f"The grid has {count:,} combinations, and a sweep takes {MOST_TRIALS:,}. Give fewer values.")
