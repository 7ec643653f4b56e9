"""The template around each text, and its conditions as fitted to the training split.

Training, `inspect` and `generate` all render it here, so they cannot disagree.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_labels, as_numpy, join_rows
from lmkiln.data.chats import MESSAGES, contents_of
from lmkiln.data.documents import HOLDOUT_FILE, Documents, column_field, holds_chats, in_split, read_documents
from lmkiln.recipe.prompt import (
    MOST_FOUND_LEVELS,
    TEXT,
    Condition,
    Placeholder,
    Prompt,
    parse_template,
    placeholder_names,
)
from lmkiln.runtime.errors import KilnError
from lmkiln.store.opening import open_store
from lmkiln.tokenizer.chat_turns import Chat
from lmkiln.tokenizer.definition import CHAT_TEMPLATE_FILE, CONFIG_FILE, read_json
from lmkiln.tokenizer.encoder import Encoder

# The level of a held-out row whose category no training row has.
UNSEEN = -1

PROMPT_FORMAT_FILE = "lmkiln.json"
PROMPT_FORMAT_VERSION = 1
# In place of the system message of a published model.
WITHHELD = ""
Values = Mapping[str, pa.Array]
# A str is the template's wording, where special tokens count. An array holds a value for each row: always text.
Parts = list[str | pa.Array]


@dataclass(frozen=True)
class FittedCondition:
    """One without cuts is a category. A published model lacks the thresholds or levels that came from its data."""

    column: str
    percentiles: list[float]
    thresholds: list[float]
    levels: list[str]

    def level_indices(self, batch: pa.RecordBatch) -> np.ndarray:
        """A score at a threshold takes the lower level."""
        values = batch[column_field(self.column)]
        if self.thresholds:
            return np.searchsorted(self.thresholds, as_numpy(values), side="left")
        return category_indices(values, self.levels)

    def level_names(self, batch: pa.RecordBatch) -> pa.Array:
        if not self.levels:
            return as_labels(batch[column_field(self.column)])
        indices = self.level_indices(batch)
        names = pa.array(self.levels, pa.large_string()).take(indices.clip(0))
        if (indices == UNSEEN).any():
            return pc.if_else(indices == UNSEEN, as_labels(batch[column_field(self.column)]), names)
        return names


def category_indices(values: pa.Array, levels: Sequence[str]) -> np.ndarray:
    return as_numpy(pc.index_in(as_labels(values), as_labels(pa.array(levels))).fill_null(UNSEEN))


def fit_condition(documents: Documents, name: str, condition: Condition) -> FittedCondition:
    thresholds, training = condition.thresholds or [], _training_values(documents, condition.column)
    # Retraining gives both: the champion's thresholds, and the percentiles that they came from.
    if condition.percentiles and not thresholds:
        thresholds = _percentiles(training, condition.percentiles)
    levels = condition.levels or _find_levels(name, condition.column, training)
    return FittedCondition(condition.column, condition.percentiles or [], thresholds, levels)


def _percentiles(batches: Iterator[pa.Array], percentiles: list[float]) -> list[float]:
    """Exact, and found in a file, so that the number of rows asks for no memory."""
    with open_store().scratch() as scratch, (scratch / "scores").open("w+b") as file:
        for values in batches:
            file.write(as_numpy(values).astype(np.float64).data)
        file.flush()
        return np.percentile(np.memmap(file, np.float64, "r+"), percentiles, overwrite_input=True).tolist()


def _training_values(documents: Documents, column: str) -> Iterator[pa.Array]:
    for batch in read_documents(documents, [column_field(column), "holdout"]):
        yield batch[column_field(column)].filter(in_split(batch, "train"))


def _find_levels(name: str, column: str, training: Iterator[pa.Array]) -> list[str]:
    found: set[str] = set()
    for values in training:
        found.update(as_labels(values.unique()).to_pylist())
        if len(found) > MOST_FOUND_LEVELS:
            raise KilnError(
                f"prompt.conditions.{name}: the column {column} has over {MOST_FOUND_LEVELS} values, too many to take "
                "as levels.\nCut it with percentiles or thresholds, list the levels, or use it as a plain placeholder."
            )
    # Padded, so that 2 comes before 10.
    return sorted(found, key=lambda level: (level.zfill(20) if level.isdigit() else level, level))


@dataclass(frozen=True)
class PromptFormat:
    template: str | None = None
    conditions: dict[str, FittedCondition] = field(default_factory=dict)
    holdout: dict[str, Any] = field(default_factory=dict)
    is_chat: bool = False
    """Chats have no template here: theirs is the tokenizer's."""
    system: str | None = None
    """The system message that all training chats shared."""

    @property
    def prompted(self) -> bool:
        return self.is_chat or self.template is not None

    @property
    def levels(self) -> dict[str, list[str]]:
        """Of the conditions whose levels are known. Any other takes any text."""
        return {name: condition.levels for name, condition in self.conditions.items() if condition.levels}

    @property
    def columns(self) -> list[str]:
        return [name for name in placeholder_names(self.template or "") if name not in self.conditions]

    def values_of(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        levels = {name: condition.level_names(batch) for name, condition in self.conditions.items()}
        return levels | {name: batch[column_field(name)].cast(pa.large_string()) for name in self.columns}

    def around_text(self, values: Values) -> tuple[Parts, Parts]:
        parts = parse_template(self.template or "{text}")
        at = parts.index(Placeholder(TEXT))
        filled = [part if isinstance(part, str) else values.get(part.name) for part in parts]
        return filled[:at], filled[at + 1 :]

    def render(self, batch: pa.RecordBatch) -> pa.Array:
        """Not for chats."""
        before, after = self.around_text(self.values_of(batch))
        return join_rows(*before, batch["text"], *after) if self.template else batch["text"]

    def prompt_ids(self, encoder: Encoder, values: Mapping[str, str], text: str = "") -> list[int]:
        """The ids that training saw before the text, then those of the text so far. In a chat, `text` is the user's."""
        self._check(values)
        if self.is_chat:
            system = [{"role": "system", "content": values["system"]}] if "system" in values else []
            return self.chat_prompt_ids(encoder, Chat([*system, {"role": "user", "content": text}]))
        before, _ = self.around_text({name: _one_row(value) for name, value in values.items()})
        before, space = split_trailing_space(before)
        # Line breaks are tokenized one way at the very end and another before a word, which is what training saw.
        needs_word = not text and join_rows(*before, _one_row(""))[0].as_py()[-1:].isspace()
        tail = space + (text or "a") if text or needs_word else ""
        ids, offsets, in_text = encoder.encode_framed(before, _one_row(tail))
        opening = [opening_id(encoder)] if lacks_opening(encoder, ids, offsets, in_text)[0] else []
        return opening + (ids if text else ids[~in_text]).tolist()

    def chat_prompt_ids(self, encoder: Encoder, chat: Chat) -> list[int]:
        """Without a system message it gets the one that training shared. An empty one asks for none."""
        template, messages = encoder.chat_template, chat.messages
        if messages[0]["role"] != "system" and self.system == WITHHELD and not template.has_default_system:
            raise KilnError("This model's prompt also needs --condition system=TEXT.")
        if messages[0]["role"] != "system" and self.system:
            messages = [{"role": "system", "content": self.system}, *messages]
        without_system = messages[0] == {"role": "system", "content": ""}
        prompt = template.prompt(Chat(messages[without_system:], chat.tools), without_system)
        # In training a word followed, and white space is tokenized another way before one.
        ids, _, in_answer = encoder.encode_pieces([[prompt, "a" if prompt[-1:].isspace() else ""]])
        return ids[~in_answer].tolist()

    def stop_id(self, encoder: Encoder) -> int:
        return self.stop_ids(encoder)[0]

    def stop_ids(self, encoder: Encoder) -> list[int]:
        """The tokens with which the model ends what it writes. The first is the usual one."""
        if not self.is_chat:
            return [encoder.end_id]
        return [encoder.special_ids[token] for token in encoder.chat_template.stop_tokens]

    def published(self, listed: Collection[str]) -> "PromptFormat":
        """Without all that was found in the data. `listed` are the conditions whose levels the recipe spells out."""
        conditions = {
            name: replace(
                each,
                thresholds=[] if each.percentiles else each.thresholds,
                levels=each.levels if each.percentiles or each.thresholds or name in listed else [],
            )
            for name, each in self.conditions.items()
        }
        return replace(self, conditions=conditions, system=WITHHELD if self.system else self.system)

    def with_thresholds_of(self, fitted: "PromptFormat") -> "PromptFormat":
        """A published model names only its percentiles, so the same ones of the data at hand are taken."""
        known = {(each.column, *each.percentiles): each.thresholds for each in fitted.conditions.values()}
        conditions = dict(self.conditions)
        for name, each in self.conditions.items():
            if each.percentiles and not each.thresholds:
                if not (thresholds := known.get((each.column, *each.percentiles))):
                    raise KilnError(
                        f"This model was published without the thresholds of {name}. Give the recipe a condition "
                        f"that cuts {each.column} at the percentiles {each.percentiles}, or name the registered model."
                    )
                conditions[name] = replace(each, thresholds=thresholds)
        return replace(self, conditions=conditions)

    def save(self, folder: Path) -> None:
        (folder / PROMPT_FORMAT_FILE).write_text(
            json.dumps({"format": PROMPT_FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"
        )

    def _check(self, values: Mapping[str, str]) -> None:
        names = [*self.conditions, *self.columns]
        allowed = ["system"] if self.is_chat else names
        for name, value in values.items():
            if name not in allowed:
                raise KilnError(f"This model has no condition {name}. It has {', '.join(allowed) or 'none'}.")
            if name in self.levels and value not in self.levels[name]:
                raise KilnError(f"{name} has no level {value}. Its levels are {', '.join(self.levels[name])}.")
        if missing := [name for name in names if name not in values]:
            wanted = (f"--condition {name}={'|'.join(self.levels.get(name, ['TEXT']))}" for name in missing)
            raise KilnError(f"This model's prompt also needs {', '.join(wanted)}.")


def fit_prompt_format(documents: Documents, prompt: Prompt | None) -> PromptFormat:
    holdout = json.loads((documents.path / HOLDOUT_FILE).read_bytes())
    if holds_chats(documents):
        return PromptFormat(holdout=holdout, is_chat=True, system=_shared_system(documents))
    if not prompt:
        return PromptFormat(holdout=holdout)
    conditions = {name: fit_condition(documents, name, each) for name, each in prompt.conditions.items()}
    return PromptFormat(prompt.template, conditions, holdout)


def load_prompt_format(folder: Path) -> PromptFormat:
    """A model that lmkiln did not train has no such file. It takes chats if it has a chat template, else plain text."""
    path = folder / PROMPT_FORMAT_FILE
    if not path.exists():
        config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}
        return PromptFormat(is_chat=bool(config.get("chat_template")) or (folder / CHAT_TEMPLATE_FILE).exists())
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] > PROMPT_FORMAT_VERSION:
            raise KilnError(f"{path} was written by a newer lmkiln. Upgrade to read it.")
        conditions = {name: FittedCondition(**condition) for name, condition in saved["conditions"].items()}
        return PromptFormat(saved["template"], conditions, saved["holdout"], saved["is_chat"], saved["system"])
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


def _shared_system(documents: Documents) -> str | None:
    found: set[str] = set()
    for batch in read_documents(documents, [MESSAGES, "holdout"]):
        found.update(contents_of(batch[MESSAGES].filter(in_split(batch, "train")), "system").unique().to_pylist())
        if len(found) > 1:
            return None
    return found.pop() or None


def _one_row(value: str) -> pa.Array:
    return pa.array([value], pa.large_string())
