"""Turns pydantic's findings into lines that name the key and the nearest right one."""

from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.errors import did_you_mean

# What other trainers call the same thing.
ALIASES = {"learning_rate": "lr", "max_steps": "steps", "dataset": "data", "max_length": "context_length"}
# For these, pydantic would quote a regular expression.
IN_WORDS = {
    "name": "a text of letters, digits, dots, dashes and underscores",
    "data.cluster": "the address of a Dask scheduler, such as tcp://HOST:8786",
    "train.warmup": 'a number of steps, or a share such as "10%"',
}


def describe_mistakes(error: ValidationError, place_of: Callable[[list[str]], str]) -> str:
    by_key: dict[tuple[str, ...], list[ErrorDetails]] = {}
    for finding in error.errors():
        by_key.setdefault(_key_of(finding), []).append(finding)
    return "\n".join(f"{place_of(list(key))}: {_describe(key, findings)}" for key, findings in by_key.items())


def misspelt_nulls(settings: dict[str, Any], section: tuple[str, ...] = ()) -> Iterator[str]:
    """Merging takes a null away, so validation never sees its key."""
    known = _children(_annotation_at(list(section)))
    for name, value in settings.items():
        if value is None and known and name not in known:
            yield _no_such_key((*section, str(name)))
        elif isinstance(value, dict):
            yield from misspelt_nulls(value, (*section, str(name)))


def kinds_taken(key: Sequence[str]) -> set[Any]:
    """The types of the values that a key takes, with list and its items' types for a list. None is left out."""
    return _kinds(_annotation_at(list(key))) - {type(None)}


def _kinds(annotation: Any) -> set[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return set(map(type, arguments))
    if origin is Annotated:
        return _kinds(arguments[0])
    if origin in (list, Union, UnionType):
        return ({list} if origin is list else set()).union(*map(_kinds, arguments))
    return {origin or annotation}


def _no_such_key(key: tuple[str, ...]) -> str:
    return f"there is no key {'.'.join(key)}. {_suggest_key(key)}"


def _describe(key: tuple[str, ...], findings: list[ErrorDetails]) -> str:
    name, first = ".".join(key) or "the recipe", findings[0]
    if first["type"] in ("extra_forbidden", "invalid_key"):
        return _no_such_key(key)
    if first["type"] == "missing":
        needed = "data.source" if name == "data" else name
        return f"{needed} is missing. Add it to the recipe, or pass it as the override {needed}=..."
    if first["type"] == "value_error":
        return f"{name}: {first['ctx']['error']}"
    if name in IN_WORDS:
        return f"{name} is {first['input']!r:.80}, but should be {IN_WORDS[name]}."
    wanted = " or ".join(dict.fromkeys(_wanted(finding) for finding in findings))
    return f"{name} is {first['input']!r:.80}, but {wanted}."


def _wanted(finding: ErrorDetails) -> str:
    if finding["type"] == "model_type":
        return "should be a mapping of keys"
    return finding["msg"].removeprefix("Input ").removeprefix("String ")


def _suggest_key(key: tuple[str, ...]) -> str:
    *section, wrong = key
    siblings = [".".join([*section, name]) for name in _children(_annotation_at(section))]
    by_last_name = {known.rpartition(".")[2]: known for known in [*_all_keys(Recipe), *siblings]}
    nearest = get_close_matches(ALIASES.get(wrong, wrong.lower()), by_last_name, n=1, cutoff=0.7)
    return (
        f"Did you mean {by_last_name[nearest[0]]}?"
        if nearest
        else did_you_mean(wrong, _children(_annotation_at(section)))
    )


def _key_of(finding: ErrorDetails) -> tuple[str, ...]:
    """Pydantic's location also names list positions and the members of unions."""
    key: list[str] = []
    for step in map(str, finding["loc"]):
        parent = _annotation_at(key)
        if not _children(parent) and get_origin(parent) is not dict:
            break
        key.append(step)
    return tuple(key)


def _annotation_at(key: list[str]) -> Any:
    annotation: Any = Recipe
    for name in key:
        annotation = get_args(annotation)[1] if get_origin(annotation) is dict else _children(annotation).get(name)
    return annotation


def _children(annotation: Any) -> dict[str, Any]:
    if get_origin(annotation) in (dict, list):
        return {}
    for kind in (annotation, *get_args(annotation)):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return {name: field.annotation for name, field in kind.model_fields.items()}
    return {}


def _all_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    for name, child in _children(annotation).items():
        yield from _all_keys(child, f"{prefix}{name}.")
        yield prefix + name
