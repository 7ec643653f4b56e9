"""From recipe files and overrides to one validated recipe."""

import os
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmkiln.errors import KilnError, did_you_mean
from lmkiln.recipe.merging import Settings, merge
from lmkiln.recipe.mistakes import describe_mistakes, kinds_taken, misspelt_nulls
from lmkiln.recipe.paths import anchor_paths
from lmkiln.recipe.sampling import Sampling
from lmkiln.recipe.schema import Recipe
from lmkiln.recipe.yaml_text import check_values, parse_yaml

RecipeNames = str | Path | Sequence[str | Path]
Overrides = Mapping[str, Any]
MAX_RECIPE_BYTES = 1_000_000
# Here a comma, or nothing at all, is the value.
PUNCTUATED = ("prompt.template", "data.delimiter", "data.separator")
QUOTED = re.compile(r"""'([^']|'')*'|"([^"\\]|\\.)*\"""", re.DOTALL)


def load_recipe(recipes: RecipeNames, overrides: Overrides | None = None) -> Recipe:
    names = recipe_list(recipes)
    layers = [(name, _read_layer(name)) for name in names]
    # Nulls go first, so that `model=null model.depth=4` means that depth and nothing else.
    for is_null in (True, False):
        chosen = {key: value for key, value in (overrides or {}).items() if (value is None) == is_null}
        check_values(nested := _nest(chosen), "the overrides")
        layers.append(("the overrides", anchor_paths(nested, Path.cwd())))
    if misspelt := [f"{place}: {line}" for place, settings in layers for line in misspelt_nulls(settings)]:
        raise KilnError("\n".join(misspelt))
    merged: Settings = {}
    for _, settings in layers:
        merged = merge(merged, settings)
    try:
        return Recipe.model_validate(merged)
    except ValidationError as error:

        def place_of(key: list[str]) -> str:
            return next((place for place, settings in reversed(layers) if _holds(settings, key)), ", ".join(names))

        raise KilnError(describe_mistakes(error, place_of)) from None


def load_settings(settings: Overrides) -> Recipe:
    """For a command that takes some keys without a recipe. They are checked as part of one, for its error messages."""
    return load_recipe([], {"name": "settings", "data.source": "builtin://captions", **settings})


def changed_sampling(sampling: Sampling, changes: Overrides) -> Sampling:
    values = sampling.model_dump() | {key: value for key, value in changes.items() if value is not None}
    return load_settings({"sampling": values}).sampling


def recipe_list(recipes: RecipeNames) -> list[str]:
    return [str(name) for name in ([recipes] if isinstance(recipes, str | Path) else recipes)]


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Tell the recipes of a command line from its KEY=VALUE overrides."""
    recipes = [word for word in arguments if "=" not in word or os.path.isfile(word)]  # noqa: PTH113 (never raises)
    if not recipes:
        raise KilnError(f"Name a recipe: a YAML file, or one of {', '.join(builtin_recipes())}.")
    pairs = (word.partition("=") for word in arguments if word not in recipes)
    return recipes, {key: parse_value(key, text) for key, _, text in pairs}


def builtin_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("lmkiln.deployments"))).glob("*.yaml"))}


def parse_value(key: str, text: str) -> Any:
    """Paths, names and templates are full of what YAML reads as syntax, so unless quoted, text stands as typed."""
    path = tuple(key.split("."))
    is_list = list in kinds_taken(path) and text.startswith("[") and text.endswith("]")
    if text == "null" or is_list or QUOTED.fullmatch(text):
        return parse_yaml_value(key, text)
    if _is_text(path):
        return text if text or key in PUNCTUATED else None
    value = parse_yaml_value(key, text)
    return text if not isinstance(value, dict | list) and (isinstance(value, str) or "#" in text) else value


def parse_yaml_value(key: str, text: str) -> Any:
    return parse_yaml(text, f"The value of {key}", lambda inner: _is_text((*key.split("."), *inner)))


def _is_text(key: tuple[str, ...]) -> bool:
    return kinds_taken(key) - {list} == {str}


def _read_layer(name: str) -> Settings:
    path = _find_recipe(name)
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise KilnError(f"{name} is over {MAX_RECIPE_BYTES:,} bytes, too large for a recipe. Data goes in data.source.")
    settings = parse_yaml(path.read_bytes(), name, _is_text)
    if not isinstance(settings, dict):
        raise KilnError(f"{name} is not a recipe: it should hold keys such as name and data. Data goes in data.source.")
    return anchor_paths(settings, path.parent)


def _find_recipe(name: str) -> Path:
    # pathlib raises for an unknown ~user, or a name that is too long.
    path, builtin = Path(name if "\0" in name else os.path.expanduser(name)).absolute(), builtin_recipes()  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return path
    if name in builtin:
        return builtin[name]
    raise KilnError(f"{name} is neither a file nor a built-in recipe. {did_you_mean(name, builtin)}")


def _nest(overrides: Overrides) -> Settings:
    nested: Settings = {}
    for dotted, value in overrides.items():
        *sections, last = dotted.split(".")
        inner = nested
        for section in sections:
            # Copied, so that a caller's own mapping is never changed.
            inner[section] = dict(inner[section]) if isinstance(inner.get(section), dict) else {}
            inner = inner[section]
        inner[last] = str(value) if isinstance(value, Path) else value
    return nested


def _holds(settings: Any, key: list[str]) -> bool:
    return not key or (isinstance(settings, dict) and key[0] in settings and _holds(settings[key[0]], key[1:]))
