"""How one run differs from another, in its data, its code and its recipe."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

from mlflow.entities import Run

from lmkiln.recipe.grid import spelled
from lmkiln.recipe.schema import Recipe
from lmkiln.runtime.formatting import shortened

CHECKSUM_CHARACTERS = 8
VALUE_CHARACTERS = 60
SETTINGS_IN_A_NAME = 3
# Where the data lies and where the model goes say nothing of the model.
NOT_FOR_NAMES = ("data.source", "data.holdout.source", "data.sha256", "data.cluster", "publish.", "retrain.keep")
Differences = dict[str, tuple[str | None, str | None]]


@dataclass(frozen=True)
class Changes:
    old: Run
    new: Run

    def in_a_few_words(self) -> str:
        recipe, data, code = map(self._differences, (_recipe, _data, _code))
        settings = [
            f"{key}={shortened(new or 'default', 24)}"
            for key, (_, new) in recipe.items()
            if not key.startswith(NOT_FOR_NAMES)
        ]
        words = ["new data"] * bool(data.keys() & {"checksum of data", "checksum of holdout"})
        words += settings[:SETTINGS_IN_A_NAME] + ["…"] * (len(settings) > SETTINGS_IN_A_NAME)
        if words:
            return ", ".join(words)
        if "checksum of pretrained" in data:
            return "new base model"
        return "new code" if code else "the same recipe"

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each with its kind."""
        for kind, facts in {"Recipe": _recipe, "Data": _data, "Code": _code}.items():
            if not (found := self._differences(facts)):
                yield kind, "the same"
            for key, values in found.items():
                old, new = (
                    shortened(value or (_default(run, key) if facts is _recipe else "none"), VALUE_CHARACTERS)
                    for value, run in zip(values, (self.old, self.new), strict=True)
                )
                yield kind, f"{key} {old} → {new}"

    def _differences(self, facts: Callable[[Run], dict[str, str]]) -> Differences:
        old, new = facts(self.old), facts(self.new)
        return {key: (old.get(key), new.get(key)) for key in new | old if old.get(key) != new.get(key)}


def _recipe(run: Run) -> dict[str, str]:
    return {key: value for key, value in sorted(run.data.params.items()) if not key.startswith("plan.")}


def _data(run: Run) -> dict[str, str]:
    checksums = _tags(run, "checksum.", CHECKSUM_CHARACTERS)
    return _tags(run, "data.") | {f"checksum of {name}": value for name, value in checksums.items()}


def _code(run: Run) -> dict[str, str]:
    commit = _tags(run, "mlflow.source.git.", CHECKSUM_CHARACTERS)
    return {f"git {name}": value for name, value in commit.items()} | _tags(run, "version.")


def _tags(run: Run, prefix: str, characters: int | None = None) -> dict[str, str]:
    tags = sorted(run.data.tags.items())
    return {key.removeprefix(prefix): value[:characters] for key, value in tags if key.startswith(prefix)}


def _default(run: Run, key: str) -> str:
    """What was in force where the recipe is silent: the value that the run derived, or else the setting's own."""
    section, _, name = key.partition(".")
    derived = run.data.params.get(f"plan.{name}") if section in ("train", "model") else None
    value = derived or _stated_default(Recipe, key)
    return "default" if value is None else f"{value} (default)"


def _stated_default(section: Any, key: str) -> str | None:
    name, _, rest = key.partition(".")
    if not (field := section.model_fields.get(name)):
        return None
    if rest:
        inner = [kind for kind in (field.annotation, *get_args(field.annotation)) if hasattr(kind, "model_fields")]
        return _stated_default(inner[0], rest) if inner else None
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    return spelled(value) if isinstance(value, str | int | float | list) else None
