"""From the cells of a table to a column of chats: each row by its format, and then what lies beside its messages."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lmkiln.data.chats import Entry, column_of, entries_of
from lmkiln.data.readers.interface import SURROGATES, Fault
from lmkiln.data.readers.messages import (
    MARKS,
    BadRow,
    Unused,
    holds_messages,
    is_filled,
    linked,
    read_mark,
    read_messages,
    read_tools,
    unsupported,
)
from lmkiln.data.readers.row_formats import (
    CHOSEN,
    REJECTED,
    SYSTEM,
    TOOLS,
    Messages,
    Row,
    RowFormat,
    as_context,
    key_of,
    shared_length,
)
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import excerpt
from lmkiln.tokenizer.chat_turns import Chat

LABELS = ("label", "kto_tag")


@dataclass(frozen=True)
class ChatColumns:
    chats: pa.Array
    rejected: pa.Array | None
    labels: pa.Array
    """Null where a row has none."""


def read_chats(
    format: RowFormat, cells: Mapping[str, Sequence[Any]], marked: bool, faults: dict[int, Fault], unused: Unused
) -> ChatColumns:
    """A faulty chat is left empty. If the corpus is `marked`, a label is about a chat's last answer alone."""
    sides: list[list[list[Entry]]] = [[], []] if format.rejected else [[]]
    labels: list[bool | None] = []
    for index, row in enumerate(_rows(cells)):
        try:
            chats, label = _read_row(format, Row(row, unused), marked)
            found = list(map(entries_of, chats))
        except BadRow as error:
            faults[index], found, label = error.fault, [[], []], None
        except (RecursionError, TypeError) as error:
            faults[index], found, label = BadRow(f"it holds what JSON cannot ({error})").fault, [[], []], None
        labels.append(label)
        for side, entries in zip(sides, found, strict=False):
            side.append(entries)
    chosen, *rejected = (_column(side, faults) for side in sides)
    return ChatColumns(chosen, rejected[0] if rejected else None, pa.array(labels, pa.bool_()))


def _rows(cells: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Columns such as chosen.value go back into their object."""
    paths = [(key_of(name), name.split(".")[1:]) for name in cells]
    for values in zip(*cells.values(), strict=True):
        row: dict[str, Any] = {}
        for (key, inner), value in zip(paths, values, strict=True):
            # NaN is how pandas fills a gap.
            if value is None or value != value:
                continue
            holder = row
            for name in inner:
                if not isinstance(holder.get(key), dict):
                    holder[key] = {}
                holder, key = holder[key], name
            holder[key] = value
        yield row


def _read_row(format: RowFormat, row: Row, marked: bool) -> tuple[list[Chat], bool | None]:
    assert format.read
    chats, tools, label = format.read(row), None, None
    if not all(any(message["role"] == "assistant" for message in chat) for chat in chats):
        cause = "the chat has no assistant's turn, so there is nothing to learn from it"
        raise BadRow(cause, "Repair it", "chats without an answer")
    if row.cells:
        chats, tools, label = _with_the_rest(row, chats)
    chats = list(map(linked, chats))
    if len(chats) == 2:
        chats = _as_pair(chats[0], chats[1], label)
    elif marked:
        last = max(number for number, message in enumerate(chats[0]) if message["role"] == "assistant")
        chats = [[*map(as_context, chats[0][:last]), chats[0][last]]]
    return [Chat(messages, tools) for messages in chats], label if len(chats) == 1 else None


def _with_the_rest(row: Row, chats: list[Messages]) -> tuple[list[Messages], list[Any] | None, bool | None]:
    """The chats, their tools and their label."""
    if all(chat[0]["role"] != "system" for chat in chats) and (system := row.text(*row.take(SYSTEM))):
        chats = [[{"role": "system", "content": system}, *chat] for chat in chats]
    key, listed = row.take(TOOLS)
    tools = None if listed is None else read_tools(listed, key)
    marks = {key: read_mark(key, row.cells.pop(key), "the row") for key in MARKS if key in row.cells}
    if any(truth is False for key, truth in marks.items() if key not in LABELS):
        chats = [list(map(as_context, chat)) for chat in chats]
    for key, value in row.cells.items():
        if is_filled(value):
            _require_among(chats[0], key, value)
            row.unused[key] = None
    return chats, tools, next((marks[key] for key in LABELS if marks.get(key) is not None), None)


def _require_among(messages: Messages, key: str, value: Any) -> None:
    """Exports often repeat a part of the chat beside it. Anything else there would be missing from the prompt."""
    if key in (*CHOSEN, *REJECTED):
        cause = f"the row has {key}, but the file's first rows are no pairs of a chosen and a rejected answer"
        raise unsupported(cause, "Give every row both, or none")
    texts = value if isinstance(value, list) else [value]
    with suppress(BadRow):
        texts = [each["content"] for each in read_messages(value, key, {})] if holds_messages(value) else texts
    said = _letters("".join(message["content"] for message in messages))
    if not all(isinstance(text, str) and _letters(text) in said for text in texts):
        cause = f"{key} holds {excerpt(value)}, which belongs to the prompt but is not among the messages"
        raise unsupported(cause, "Write it into them with data.map")


def _as_pair(chosen: Messages, rejected: Messages, label: bool | None) -> list[Messages]:
    if label is False:
        raise unsupported("the row is a pair, and yet its label is false", "Remove the label with data.map")
    shared = shared_length(chosen, rejected)
    if chosen != rejected and not chosen[shared]["role"] == rejected[shared]["role"] == "assistant":
        cause = f"the chosen and the rejected chat have different prompts, from message {shared + 1} on"
        raise BadRow(cause, "Repair it", "pairs without a common prompt")
    return [[*map(as_context, chat[:shared]), *chat[shared:]] for chat in (chosen, rejected)]


def _column(chats: list[list[Entry]], faults: dict[int, Fault]) -> pa.Array:
    with suppress(UnicodeError):
        return column_of(chats)
    for index, chat in enumerate(chats):
        if any(text.encode(errors="replace").decode() != text for _, text in chat):
            faults[index], chats[index] = SURROGATES, []
    return column_of(chats)


def _letters(text: str) -> str:
    return "".join(text.casefold().split())


def chat_to_answer(messages: Any, tools: Any = None) -> Chat:
    """From a caller's messages and tools, in any spelling that a file may have."""
    try:
        chat = Chat(
            linked(read_messages(_as_list(messages), "messages", {})),
            read_tools(_as_list(tools), "tools") if tools else None,
        )
    except BadRow as error:
        raise KilnError(f"The chat cannot be read: {error.fault.cause}.") from None
    if not chat.messages or chat.messages[-1]["role"] not in ("user", "tool"):
        raise KilnError("The chat has nothing to answer. End it with the user's message or a tool's result.")
    return chat


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
