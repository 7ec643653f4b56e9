"""The shapes in which people export rows, known by their keys, and what those keys mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt", "question", "query", "problem")
ANSWERS = ("completion", "response", "output", "answer")
SYSTEM = ("system", "system_prompt")
# Parts of a prompt that a row may well be without.
CONTEXT = (*SYSTEM, "input", "context", "history", "tools", "functions", "documents", "images")
# Unless one of these is true or 1, its answer is not to be learned as any other.
MARKS = ("label", "train", "training", "weight", "loss_weight", "loss")
REJECTED = ("rejected", "rejected_response", "response_rejected")


@dataclass(frozen=True)
class Shape:
    """Each part lists the keys that it goes by. Rows have the shape if they have a key for every part."""

    name: str
    answer: tuple[str, ...]
    prompt: tuple[str, ...] = ()
    rejected: tuple[str, ...] = ()
    is_chat: bool = False
    """Whether the answer's key holds a list of messages, with the prompt among them."""
    yields_to_text: bool = True
    """Whether a column named text beside these keys is the whole example, written out."""


# The first that fits is taken.
SHAPES = (
    Shape(
        "pairs of a chosen and a rejected answer",
        answer=("chosen", "chosen_response", "response_chosen"),
        rejected=REJECTED,
        yields_to_text=False,
    ),
    Shape("chats", answer=("messages",), is_chat=True, yields_to_text=False),
    Shape("chats", answer=CHATS, is_chat=True),
    Shape("prompts and their answers", answer=(*ANSWERS, "solution", "target"), prompt=(*QUESTIONS, "input")),
    Shape("texts and their answers", answer=ANSWERS, prompt=("text",), yields_to_text=False),
)


@dataclass(frozen=True)
class Match:
    """A shape, and the columns of one file that are its answer and its prompt."""

    shape: Shape
    answer: str
    prompt: str | None


def matching_shapes(names: Sequence[str]) -> list[Match]:
    matches = []
    for shape in SHAPES:
        parts = (shape.answer, shape.prompt, shape.rejected)
        answer, prompt, _ = found = [next(iter(columns_under(keys, names)), None) for keys in parts]
        if answer and all(column or not keys for column, keys in zip(found, parts, strict=True)):
            matches.append(Match(shape, answer, prompt))
    return matches


def columns_under(keys: Sequence[str], names: Sequence[str]) -> list[str]:
    """In the order of the keys."""
    return sorted((name for name in names if key_of(name) in keys), key=lambda name: keys.index(key_of(name)))


def key_of(name: str) -> str:
    """The key of the row that a column such as chosen.value lies under."""
    return name.partition(".")[0].strip().casefold()


def is_filled(value: object) -> bool:
    """Exports spell "no tools" as an empty list in JSON, and pandas fills gaps with NaN."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}")
    if isinstance(value, float):
        return not math.isnan(value)
    return bool(value) if isinstance(value, list | dict) else value is not None


def marks_as_usual(value: object) -> bool:
    return not is_filled(value) or str(value).strip().casefold() in ("true", "1", "1.0", "yes")
