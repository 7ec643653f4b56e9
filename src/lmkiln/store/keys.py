"""What a stage's arguments contribute to its key."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

T = TypeVar("T")


@dataclass(frozen=True)
class Unhashed(Generic[T]):
    """An argument that changes only speed or place, and so stays out of the key."""

    value: T


def fingerprint(value: Any) -> Any:
    """The JSON that stands for a value in a key. Anything with a `checksum` is known by that alone."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(checksum := getattr(value, "checksum", None), str):
        return checksum
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {name: fingerprint(item) for name, item in value.items() if not isinstance(item, Unhashed)}
    if isinstance(value, list | tuple):
        return [fingerprint(item) for item in value]
    if is_dataclass(value):
        return fingerprint({field.name: getattr(value, field.name) for field in fields(value)})
    raise TypeError(f"A {type(value).__name__} cannot be part of a key. Resolve it to a checksum, or mark it Unhashed.")


def differences(before: Any, after: Any, name: str = "") -> list[str]:
    """The dotted names under which two fingerprints differ."""
    if isinstance(before, dict) and isinstance(after, dict):
        inner = (differences(before.get(key), after.get(key), f"{name}.{key}".lstrip(".")) for key in after | before)
        return [found for names in inner for found in names]
    return [] if before == after else [name]
