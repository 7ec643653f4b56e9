"""The template around each text. Training, `inspect` and `generate` all render it here, so they cannot disagree."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.corpus.arrays import join_rows
from lmkiln.corpus.conditions import FittedCondition, fit_condition
from lmkiln.corpus.documents import HOLDOUT_FILE, column_field, holds_chats, on_side, read_documents
from lmkiln.corpus.messages import MESSAGES, system_messages
from lmkiln.errors import KilnError
from lmkiln.recipe.prompt import TEXT, Placeholder, Prompt, parse_template, placeholder_names
from lmkiln.store.artifact import Artifact
from lmkiln.tokenizer.companions import CHAT_TEMPLATE_FILE
from lmkiln.tokenizer.definition import CONFIG_FILE, read_json
from lmkiln.tokenizer.encoder import Encoder

FRAMING_FILE = "lmkiln.json"
FRAMING_FORMAT = 1
# In place of the system message of a published model.
WITHHELD = ""
Values = Mapping[str, pa.Array]
# A str is the template's wording, where special tokens count. An array holds a value for each row: always text.
Parts = list[str | pa.Array]


@dataclass(frozen=True)
class Framing:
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

    def render(self, batch: pa.RecordBatch, encoder: Encoder | None = None) -> pa.Array:
        """Only chats need the encoder."""
        if self.is_chat and encoder:
            chats = encoder.chat_template.pieces(batch[MESSAGES].to_pylist())
            return pa.array([encoder.spellings.reveal("".join(pieces)) for pieces in chats], pa.large_string())
        before, after = self.around_text(self.values_of(batch))
        return join_rows(*before, batch["text"], *after) if self.template else batch["text"]

    def prompt_ids(self, encoder: Encoder, values: Mapping[str, str], text: str = "") -> list[int]:
        """The ids that training saw before the text, then those of the text so far. In a chat, `text` is the user's."""
        self._check(values)
        if self.is_chat:
            return _chat_prompt_ids(encoder, values.get("system", self.system), text)
        before, _ = self.around_text({name: _one_row(value) for name, value in values.items()})
        before, space = split_trailing_space(before)
        # Line breaks are tokenized one way at the very end and another before a word, which is what training saw.
        needs_word = not text and join_rows(*before, _one_row(""))[0].as_py()[-1:].isspace()
        tail = space + (text or "a") if text or needs_word else ""
        ids, offsets, in_text = encoder.encode_framed(before, _one_row(tail))
        opening = [opening_id(encoder)] if lacks_opening(encoder, ids, offsets, in_text)[0] else []
        return opening + (ids if text else ids[~in_text]).tolist()

    def stop_id(self, encoder: Encoder) -> int:
        """The token with which the model ends what it writes."""
        return encoder.special_ids[encoder.chat_template.stop_token] if self.is_chat else encoder.end_id

    def published(self, listed: Collection[str]) -> "Framing":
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

    def with_thresholds_of(self, fitted: "Framing") -> "Framing":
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
        (folder / FRAMING_FILE).write_text(json.dumps({"format": FRAMING_FORMAT, **asdict(self)}, indent=2) + "\n")

    def _check(self, values: Mapping[str, str]) -> None:
        names = ["system"] if self.system == WITHHELD else [*self.conditions, *self.columns]
        allowed = ["system"] if self.is_chat else names
        for name, value in values.items():
            if name not in allowed:
                raise KilnError(f"This model has no condition {name}. It has {', '.join(allowed) or 'none'}.")
            if name in self.levels and value not in self.levels[name]:
                raise KilnError(f"{name} has no level {value}. Its levels are {', '.join(self.levels[name])}.")
        if missing := [name for name in names if name not in values]:
            wanted = (f"--condition {name}={'|'.join(self.levels.get(name, ['TEXT']))}" for name in missing)
            raise KilnError(f"This model's prompt also needs {', '.join(wanted)}.")


def fit_framing(documents: Artifact, prompt: Prompt | None) -> Framing:
    holdout = json.loads((documents.path / HOLDOUT_FILE).read_bytes())
    if holds_chats(documents):
        return Framing(holdout=holdout, is_chat=True, system=_shared_system(documents))
    if not prompt:
        return Framing(holdout=holdout)
    conditions = {name: fit_condition(documents, name, each) for name, each in prompt.conditions.items()}
    return Framing(prompt.template, conditions, holdout)


def load_framing(folder: Path) -> Framing:
    """A model that lmkiln did not train has no such file. It takes chats if it has a chat template, else plain text."""
    path = folder / FRAMING_FILE
    if not path.exists():
        config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}
        return Framing(is_chat=bool(config.get("chat_template")) or (folder / CHAT_TEMPLATE_FILE).exists())
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] > FRAMING_FORMAT:
            raise KilnError(f"{path} was written by a newer lmkiln. Upgrade to read it.")
        conditions = {name: FittedCondition(**condition) for name, condition in saved["conditions"].items()}
        return Framing(saved["template"], conditions, saved["holdout"], saved["is_chat"], saved["system"])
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


def _chat_prompt_ids(encoder: Encoder, system: str | None, text: str) -> list[int]:
    opening = [{"role": "system", "content": system}] if system else []
    prompt = encoder.chat_template.prompt([*opening, {"role": "user", "content": text}])
    # In training a word followed, and white space is tokenized another way before one.
    ids, _, in_answer = encoder.encode_pieces([[prompt, "a" if prompt[-1:].isspace() else ""]])
    return ids[~in_answer].tolist()


def _shared_system(documents: Artifact) -> str | None:
    found: set[str] = set()
    for batch in read_documents(documents, [MESSAGES, "holdout"]):
        found.update(system_messages(batch[MESSAGES].filter(on_side(batch, "train"))).unique().to_pylist())
        if len(found) > 1:
            return None
    return found.pop() or None


def _one_row(value: str) -> pa.Array:
    return pa.array([value], pa.large_string())
