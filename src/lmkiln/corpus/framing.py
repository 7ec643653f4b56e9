"""The template around each text. Training, `inspect` and `generate` all render it here, so they cannot disagree."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.corpus.arrays import as_numpy, join_rows
from lmkiln.corpus.documents import HOLDOUT_FILE, column_field, on_side, read_documents
from lmkiln.errors import KilnError
from lmkiln.recipe.prompt import TEXT, Condition, Placeholder, Prompt, parse_template, placeholder_names
from lmkiln.store.artifact import Artifact
from lmkiln.tokenizer.encoder import Encoder

FRAMING_FILE = "lmkiln.json"
FRAMING_FORMAT = 1
Values = Mapping[str, pa.Array]
# A str is the template's wording, where special tokens count. An array holds a value for each row: always text.
Parts = list[str | pa.Array]


@dataclass(frozen=True)
class FittedCondition:
    column: str
    percentiles: list[float]
    thresholds: list[float]
    levels: list[str]

    def level_indices(self, batch: pa.RecordBatch) -> np.ndarray:
        """A score at a threshold takes the lower level."""
        return np.searchsorted(self.thresholds, as_numpy(batch[column_field(self.column)]), side="left")


@dataclass(frozen=True)
class Framing:
    template: str | None = None
    conditions: dict[str, FittedCondition] = field(default_factory=dict)
    holdout: dict[str, Any] = field(default_factory=dict)

    @property
    def levels(self) -> dict[str, list[str]]:
        return {name: condition.levels for name, condition in self.conditions.items()}

    @property
    def columns(self) -> list[str]:
        return [name for name in placeholder_names(self.template or "") if name not in self.conditions]

    def values_of(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        levels = {
            name: pa.array(condition.levels, pa.large_string()).take(condition.level_indices(batch))
            for name, condition in self.conditions.items()
        }
        return levels | {name: batch[column_field(name)].cast(pa.large_string()) for name in self.columns}

    def around_text(self, values: Values) -> tuple[Parts, Parts]:
        parts = parse_template(self.template or "{text}")
        at = parts.index(Placeholder(TEXT))
        filled = [part if isinstance(part, str) else values.get(part.name) for part in parts]
        return filled[:at], filled[at + 1 :]

    def render(self, batch: pa.RecordBatch) -> pa.Array:
        before, after = self.around_text(self.values_of(batch))
        return join_rows(*before, batch["text"], *after) if self.template else batch["text"]

    def prompt_ids(self, encoder: Encoder, values: Mapping[str, str], text: str = "") -> list[int]:
        """The ids that training saw before the text, then those of the text so far."""
        self._check(values)
        before, _ = self.around_text({name: _one_row(value) for name, value in values.items()})
        before, space = split_trailing_space(before)
        # Line breaks are tokenized one way at the very end and another before a word, which is what training saw.
        needs_word = not text and join_rows(*before, _one_row(""))[0].as_py()[-1:].isspace()
        tail = space + (text or "a") if text or needs_word else ""
        ids, offsets, in_text = encoder.encode_framed(before, _one_row(tail))
        opening = [opening_id(encoder)] if lacks_opening(encoder, ids, offsets, in_text)[0] else []
        return opening + (ids if text else ids[~in_text]).tolist()

    def save(self, folder: Path) -> None:
        (folder / FRAMING_FILE).write_text(json.dumps({"format": FRAMING_FORMAT, **asdict(self)}, indent=2) + "\n")

    def _check(self, values: Mapping[str, str]) -> None:
        names = [*self.conditions, *self.columns]
        for name, value in values.items():
            if name not in names:
                raise KilnError(f"This model has no condition {name}. It has {', '.join(names) or 'none'}.")
            if name in self.levels and value not in self.levels[name]:
                raise KilnError(f"{name} has no level {value}. Its levels are {', '.join(self.levels[name])}.")
        if missing := [name for name in names if name not in values]:
            wanted = (f"--condition {name}={'|'.join(self.levels.get(name, ['TEXT']))}" for name in missing)
            raise KilnError(f"This model's prompt also needs {', '.join(wanted)}.")


def fit_framing(documents: Artifact, prompt: Prompt | None) -> Framing:
    holdout = json.loads((documents.path / HOLDOUT_FILE).read_bytes())
    if not prompt:
        return Framing(holdout=holdout)
    return Framing(prompt.template, {name: _fit(documents, each) for name, each in prompt.conditions.items()}, holdout)


def load_framing(folder: Path) -> Framing:
    """A model that lmkiln did not train has no such file, and takes plain text."""
    path = folder / FRAMING_FILE
    if not path.exists():
        return Framing()
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] > FRAMING_FORMAT:
            raise KilnError(f"{path} was written by a newer lmkiln. Upgrade to read it.")
        conditions = {name: FittedCondition(**condition) for name, condition in saved["conditions"].items()}
        return Framing(saved["template"], conditions, saved["holdout"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise KilnError(f"{path} is damaged. Restore it from the run that trained this model.") from None


def split_trailing_space(before: Parts) -> tuple[Parts, str]:
    """The prompt's last space belongs to the text, whose first word it becomes a part of."""
    if not before or not isinstance(before[-1], str):
        return before, ""
    wording = before[-1].rstrip(" ")
    return [*before[:-1], wording], before[-1][len(wording) :]


def opening_id(encoder: Encoder) -> int:
    return encoder.end_id if encoder.start_id is None else encoder.start_id


def lacks_opening(encoder: Encoder, ids: np.ndarray, offsets: np.ndarray, in_text: np.ndarray) -> np.ndarray:
    """Which rows need the opening id: a tokenizer may always want it, and the text's first token must follow one."""
    lacks = np.diff(offsets) == 0
    firsts = offsets[:-1][~lacks]
    lacks[~lacks] = in_text[firsts] if encoder.start_id is None else ids[firsts] != encoder.start_id
    return lacks


def _fit(documents: Artifact, condition: Condition) -> FittedCondition:
    scores = column_field(condition.column)
    batches = read_documents(documents, [scores, "holdout"])
    training = np.concatenate([as_numpy(batch[scores])[on_side(batch, "train")] for batch in batches])
    thresholds = np.percentile(training, condition.percentiles, overwrite_input=True).tolist()
    return FittedCondition(condition.column, condition.percentiles, thresholds, condition.levels)


def _one_row(value: str) -> pa.Array:
    return pa.array([value], pa.large_string())
