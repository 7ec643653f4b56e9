"""From recipe files and overrides to one validated recipe: layers are merged, and their paths made absolute."""

# ruff: noqa: PTH110, PTH111 (pathlib raises for a name that is too long, or an unknown ~user)
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmkiln.recipe.data import anchor_cleaner
from lmkiln.recipe.mistakes import describe_mistakes, kinds_taken, misspelt_nulls
from lmkiln.recipe.schema import Recipe, Sampling
from lmkiln.recipe.yaml_text import check_values, parse_yaml
from lmkiln.runtime.errors import KilnError, did_you_mean

Settings = dict[str, Any]

# In each section, setting a key of one group clears what earlier layers set for the other groups.
ALTERNATIVES = {
    "train": [{"epochs"}, {"steps"}, {"minutes"}],
    "model": [{"pretrained", "revision", "lora"}, {"depth", "architecture", "config"}],
    "tokenizer": [{"source", "revision", "pattern"}, {"vocab_size", "sample_mb"}],
    "prompt.conditions.*": [{"percentiles"}, {"thresholds"}],
    "data": [{"document"}, {"separator"}],
}
# Keys that describe the old value of another key, and go when that changes.
DEPENDENTS = {
    "data": {"source": {"sha256", "revision", "config", "split", "mix"}, "mix": {"source"}},
    "model": {"pretrained": {"revision"}},
    "tokenizer": {
        "kind": {"source", "revision", "pattern", "vocab_size", "sample_mb"},
        "source": {"kind", "revision", "pattern"},
    },
}
# These mappings go to another library as they are, where null is a value.
FOREIGN = {"model.config"}

SOURCE_KEYS = {"data.source", "data.holdout.source", "task.source"}
FUNCTION_KEYS = {"data.clean", "data.map", "task.function"}
# Here "owner/name" is a Hub repo, unless it is there on disk.
REPO_KEYS = {"model.pretrained", "tokenizer.source", "task.task"}

RecipeNames = str | Path | Sequence[str | Path]
Overrides = Mapping[str, Any]
MAX_RECIPE_BYTES = 1_000_000
# Here a comma, or nothing at all, is the value.
PUNCTUATED = ("prompt.template", "data.delimiter", "data.separator")
QUOTED = re.compile(r"""'([^']|'')*'|"([^"\\]|\\.)*\"""", re.DOTALL)


def _alike(key: str) -> str:
    """A part of a mix follows the rules of `data`, and all tasks follow the same ones."""
    return re.sub(r"^evaluate\.tasks\.[^.]+", "task", re.sub(r"^data\.mix\.[^.]+", "data", key))


def merge(earlier: Settings, later: Settings, section: str = "") -> Settings:
    """Mappings merge by key, lists and scalars replace, and null restores the default."""
    section = _alike(section)
    outdated = _outdated_keys(earlier, later, section)
    merged = {key: value for key, value in earlier.items() if key not in outdated}
    if section == "data" and _holdout_is_of_the_old_source(earlier, later):
        merged["holdout"] = merge(earlier["holdout"], {"source": None, "split": None})
    for key, value in later.items():
        if isinstance(value, dict):
            below = merged.get(key)
            merged[key] = merge(below if isinstance(below, dict) else {}, value, f"{section}.{key}".lstrip("."))
        elif value is None and section not in FOREIGN:
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged


def _outdated_keys(earlier: Settings, later: Settings, section: str) -> set[str]:
    given = {key for key, value in later.items() if value is not None}
    groups = next((groups for pattern, groups in ALTERNATIVES.items() if fnmatchcase(section, pattern)), [])
    rivals = [other for group in groups if group & given for other in groups if other is not group]
    dependents = [
        keys for key, keys in DEPENDENTS.get(section, {}).items() if key in later and later[key] != earlier.get(key)
    ]
    return set().union(*rivals, *dependents)


def _holdout_is_of_the_old_source(earlier: Settings, later: Settings) -> bool:
    """As another split of it, which says nothing of a model that is trained on other data."""
    holdout, old = earlier.get("holdout"), earlier.get("source")
    return isinstance(holdout, dict) and holdout.get("source") == old != later.get("source", old)


def anchor_paths(settings: Settings, folder: Path, section: str = "") -> Settings:
    return {key: _anchor(value, folder, f"{section}.{key}".lstrip(".")) for key, value in settings.items()}


def anchor_source(source: str, folder: Path) -> str:
    """In a chain such as zip://member::archive.zip, the last link is the place."""
    *inner, place = source.split("::")
    # ${NAME} is filled in from the environment later, and may be a URL.
    if "://" in place or place.startswith("${") or not place:
        return source
    return "::".join([*inner, str(folder / os.path.expanduser(place))])


def is_recipe_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def anchor_repo(repo: str, folder: Path) -> str:
    is_path = repo.startswith((".", "~")) or is_recipe_file(repo) or os.path.exists(folder / repo)
    return anchor_source(repo, folder) if is_path else repo


def _anchor(value: Any, folder: Path, key: str) -> Any:
    key = _alike(key)
    if isinstance(value, dict):
        return anchor_paths(value, folder, key)
    if isinstance(value, list):
        return [_anchor(item, folder, key) for item in value]
    if isinstance(value, str) and "\0" in value and key in {*SOURCE_KEYS, *REPO_KEYS, *FUNCTION_KEYS}:
        raise KilnError(f"{key} is {value!r:.80}, but no path can hold a zero byte. Remove it.")
    if isinstance(value, str) and key in SOURCE_KEYS:
        return anchor_source(value, folder)
    if isinstance(value, str) and key in REPO_KEYS:
        return anchor_repo(value, folder)
    if isinstance(value, str) and key in FUNCTION_KEYS:
        return anchor_cleaner(value, folder)
    return value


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
    path, builtin = Path(name if "\0" in name else os.path.expanduser(name)).absolute(), builtin_recipes()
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
