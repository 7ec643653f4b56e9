"""Helibrunna's settings by dotted key, and an account of which have found a place in the recipe."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lmkiln.errors import KilnError
from lmkiln.recipe.loading import MAX_RECIPE_BYTES
from lmkiln.recipe.yaml_text import parse_yaml

SECTIONS = {"training", "model", "dataset", "tokenizer"}
# OmegaConf, which reads these files, lets one value stand for another.
REFERENCE = re.compile(r"\$\{([\w.]+)\}")
LARGEST = 10**15
KINDS = {int: "a whole number", float: "a number", str: "a text", bool: "true or false", list: "a list"}


class Keys:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.values: dict[str, Any] = {}
        self.files: dict[str, Path] = {}
        self.reasons: dict[str, str] = {}
        self._taken: set[str] = set()
        for path in paths:
            given = dict(_leaves(_read(path)))
            # An xLSTM's file names no type, and still replaces that of an earlier file.
            if any(key.startswith("model.mlstm_block.") for key in given):
                self.values.pop("model.type", None)
            self.values |= given
            self.files |= dict.fromkeys(given, path)

    def peek(self, key: str) -> Any:
        value = self.values.get(key)
        reference = isinstance(value, str) and REFERENCE.fullmatch(value)
        return self.values.get(reference[1], value) if reference else value

    def take(self, key: str, *kinds: type) -> Any:
        """The value, which now counts as carried over, or None if there is none."""
        self._taken.add(key)
        value = self.peek(key)
        if value is not None and type(value) not in kinds and not (type(value) is int and float in kinds):
            raise self.mistake(key, f"should be {' or '.join(KINDS[kind] for kind in kinds)}")
        if type(value) in (int, float) and not abs(value) < LARGEST:
            raise self.mistake(key, f"should be a number under {LARGEST:.0e}")
        return value

    def take_choice(self, key: str, choices: dict[str, Any]) -> Any:
        value = self.take(key, str)
        if value is not None and value not in choices:
            raise self.mistake(key, f"should be one of {', '.join(choices)}")
        return choices.get(value)

    def leave(self, key: str, reason: str) -> None:
        self._taken.discard(key)
        self.reasons[key] = reason

    def left(self) -> list[str]:
        return [key for key in self.values if key not in self._taken]

    def mistake(self, key: str, problem: str) -> KilnError:
        return KilnError(f"{self.files[key]}: {key} is {self.values[key]!r:.80}, but {problem}.")


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise KilnError(f"{path} is not a file. Name Helibrunna's YAML files, in the order that it was given them.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise KilnError(f"{path} is over {MAX_RECIPE_BYTES:,} bytes, too large for one of Helibrunna's files.")
    settings = parse_yaml(path.read_bytes(), str(path))
    if isinstance(settings, dict) and {"name", "data", "train"} & set(settings):
        raise KilnError(f"{path} is a recipe already. Run it with lmkiln train.")
    if not isinstance(settings, dict) or not SECTIONS & set(settings):
        raise KilnError(f"{path} is not one of Helibrunna's files: it has none of {', '.join(sorted(SECTIONS))}.")
    return settings


def _leaves(settings: dict[str, Any], section: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{section}{name}.")
        else:
            yield f"{section}{name}", value
