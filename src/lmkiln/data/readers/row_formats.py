"""The formats in which people export rows: the keys that each is known by, and how a row of it becomes a chat.

A new format is a function from a `Row` to its messages, and a line in FORMATS. The function takes the keys that it
reads. The system message, the tools and the marks beside a chat are read for all formats alike, in chats.py.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from lmkiln.data.readers.messages import MARKS, BadRow, Unused, holds_messages, is_filled, parsed, read_messages
from lmkiln.runtime.formatting import excerpt
from lmkiln.tokenizer.chat_turns import REASONING, REASONING_KEYS
from lmkiln.tokenizer.jinja_sandbox import Message

CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt", "question", "query", "problem")
ANSWERS = ("completion", "response", "output", "answer")
SOLUTIONS = (*ANSWERS, "solution", "target")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
# Parts of a prompt that a row may well be without.
CONTEXT = (*SYSTEM, "input", "context", "history", *TOOLS, "documents", "images")
CHOSEN = ("chosen", "chosen_response", "response_chosen")
REJECTED = ("rejected", "rejected_response", "response_rejected")
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
Messages = list[Message]


@dataclass
class Row:
    """The cells that no function has taken yet, under keys in lower case."""

    cells: dict[str, Any]
    unused: Unused

    def take(self, keys: Sequence[str]) -> tuple[str, Any]:
        """The first of these keys that is filled, with its value. Without one, the value is None."""
        for key in keys:
            if key in self.cells and is_filled(self.cells[key]):
                return key, self.cells.pop(key)
        return keys[0], None

    def text(self, key: str, value: Any) -> str:
        if isinstance(value, list | dict):
            raise BadRow(f"{key} is {excerpt(value)}, and not text")
        return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    def messages(self, key: str, value: Any, role: str) -> Messages:
        """A text is one message of that role."""
        if holds_messages(value):
            return read_messages(value, key, self.unused)
        return [{"role": role, "content": self.text(key, value)}]


def read_chat(row: Row) -> list[Messages]:
    """OpenAI's and ShareGPT's."""
    key, value = row.take(CHATS)
    if value is None and not any(key in row.cells for key in CHATS):
        raise BadRow("the messages are missing")
    return [read_messages(value or [], key, row.unused)]


def read_prompt_and_answer(row: Row) -> list[Messages]:
    """Alpaca's, Dolly's and TRL's."""
    if not (prompt := _prompt(row)):
        raise BadRow("the row has no prompt or instruction", "Fill it in")
    key, value = row.take(SOLUTIONS)
    if rival := next((other for other in SOLUTIONS if is_filled(row.cells.get(other))), None):
        raise BadRow(f"both {key} and {rival} could be the answer", "Keep one of them with data.map")
    # An answer may well be an empty list in JSON.
    value = next((row.cells.pop(key) for key in SOLUTIONS if row.cells.get(key)), None) if value is None else value
    answer = row.messages(key, value, "assistant")
    if (thought := row.take(REASONING_KEYS))[1]:
        answer[-1].setdefault(REASONING, row.text(*thought))
    return [prompt + answer]


def read_pair(row: Row) -> list[Messages]:
    """The whole chosen chat, and the whole rejected one."""
    sides = [row.take(keys) for keys in (CHOSEN, REJECTED)]
    if all(value is None for _, value in sides):
        raise BadRow("the row has neither a chosen nor a rejected answer, though others have", "Give it both")
    if any(holds_messages(value) for _, value in sides):
        chats = [row.messages(key, value, "assistant") for key, value in sides]
    else:
        chats = _pair_of_texts(row, [row.text(key, value) for key, value in sides])
    if all(chat[0]["role"] != "assistant" for chat in chats):
        return chats
    if not (prompt := _prompt(row)):
        raise BadRow("the chosen and the rejected answer have no prompt, nor a common start", "Add a key named prompt")
    # Some exports have the whole chosen chat in messages.
    prompt = prompt[:-1] if prompt[-1]["content"] == chats[0][-1]["content"] != "" and len(prompt) > 1 else prompt
    return [prompt + chat for chat in chats]


def _pair_of_texts(row: Row, texts: list[str]) -> list[Messages]:
    opening = row.cells.get("prompt")
    if isinstance(opening, str) and SPEAKER.match(opening) and not SPEAKER.match(texts[0]):
        gap = "" if opening.rstrip().endswith("Assistant:") else "\n\nAssistant: "
        texts = [opening + gap + text for text in texts]
        del row.cells["prompt"]
    if all(map(SPEAKER.match, texts)):
        return list(map(_read_transcript, texts))
    if not any(is_filled(row.cells.get(key)) for key in (*CHATS, *QUESTIONS, "input")):
        # It ends with a sentence or a line if it can, since the answers may begin alike.
        common = commonprefix(texts)  # noqa: RUF071 (not paths)
        found = re.match(r"(?s).*(\n|[.?!:]\s|[。？！])", common) or re.match(r"(?s).*\s", common)
        opening = row.cells["prompt"] = found[0].rstrip() if found else ""
    if isinstance(opening, str) and opening and all(text.startswith(opening) for text in texts):
        texts = [text.removeprefix(opening).lstrip() for text in texts]
    return [[{"role": "assistant", "content": text}] for text in texts]


def _read_transcript(text: str) -> Messages:
    """Anthropic's. The speakers take turns, so a name that comes twice running was written by the speaker."""
    turns: list[re.Match[str]] = []
    for found in SPEAKER.finditer(text):
        turns += [found] if not turns or found[1] != turns[-1][1] else []
    stops = [*(found.start() for found in turns[1:]), len(text)]
    return [
        {"role": "user" if found[1] == "Human" else "assistant", "content": text[found.end() : stop].removeprefix(" ")}
        for found, stop in zip(turns, stops, strict=True)
    ]


def _prompt(row: Row) -> Messages:
    """The answers in a history are learned too. Those within a prompt are not."""
    key, value = row.take((*CHATS, *QUESTIONS, "input"))
    if value is None:
        return []
    if key in CHATS or holds_messages(value):
        return list(map(as_context, read_messages(value, key, row.unused)))
    more = (row.text(*row.take([name])) for name in ("input", "context"))
    question = "\n\n".join(filter(None, [row.text(key, value), *more]))
    return [*_history(row), {"role": "user", "content": question}]


def _history(row: Row) -> Messages:
    history = parsed(row.take(["history"])[1] or [], "history")
    if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
        return read_messages(history, "history", row.unused)
    said = (pair for each in history for pair in zip(("user", "assistant"), each, strict=True))
    return [{"role": role, "content": row.text("history", text)} for role, text in said]


def as_context(message: Message) -> Message:
    return message | {"train": False} if message["role"] == "assistant" else message


def shared_length(chosen: Messages, rejected: Messages) -> int:
    """How many messages are a pair's prompt. The last is never one of them."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    return len(list(takewhile(lambda pair: as_context(pair[0]) == as_context(pair[1]), pairs)))


@dataclass(frozen=True)
class RowFormat:
    """Each part lists the keys that it goes by. Rows have the format if they have a key for every part."""

    name: str
    read: Callable[[Row], list[Messages]] | None
    """Gives one chat, or a pair's two. Without it, the user is asked what the rows mean."""
    answer: tuple[str, ...]
    prompt: tuple[str, ...] = ()
    rejected: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    """Other keys that it reads."""
    is_chat: bool = False
    """Whether the answer's key holds a list of messages, with the prompt among them."""
    yields_to_text: bool = True
    """Whether a column named text beside these keys is the whole example, written out."""

    @property
    def keys(self) -> frozenset[str]:
        """With those whose values must not be missing from a chat."""
        beside = (*CHATS, *QUESTIONS, *CONTEXT, "choices", "options", *MARKS, *CHOSEN, *REJECTED)
        return frozenset((*self.answer, *self.prompt, *self.rejected, *self.optional, *beside))


# The first that fits is taken.
FORMATS = (
    RowFormat("pairs of a chosen and a rejected answer", read_pair, CHOSEN, rejected=REJECTED, yields_to_text=False),
    CHAT := RowFormat("chats", read_chat, ("messages",), is_chat=True, yields_to_text=False),
    RowFormat("chats", read_chat, CHATS, is_chat=True),
    RowFormat("prompts and answers", read_prompt_and_answer, SOLUTIONS, (*QUESTIONS, "input"), optional=REASONING_KEYS),
    RowFormat("texts and their answers", None, ANSWERS, ("text",), yields_to_text=False),
)


@dataclass(frozen=True)
class Match:
    """A format, and the columns of one file that are its answer and its prompt."""

    format: RowFormat
    answer: str
    prompt: str | None


def matching_formats(names: Sequence[str]) -> list[Match]:
    matches = []
    for format in FORMATS:
        parts = (format.answer, format.prompt, format.rejected)
        answer, prompt, _ = found = [next(iter(columns_under(keys, names)), None) for keys in parts]
        if answer and all(column or not keys for column, keys in zip(found, parts, strict=True)):
            matches.append(Match(format, answer, prompt))
    return matches


def columns_under(keys: Sequence[str], names: Sequence[str]) -> list[str]:
    """In the order of the keys."""
    return sorted((name for name in names if key_of(name) in keys), key=lambda name: keys.index(key_of(name)))


def key_of(name: str) -> str:
    """The key of the row that a column such as chosen.value lies under."""
    return name.partition(".")[0].strip().casefold()
