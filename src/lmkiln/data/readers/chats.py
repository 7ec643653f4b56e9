"""A column of chats: in each cell a list of messages, or the JSON of one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.data.chats import chats_from
from lmkiln.data.readers.columns import mostly, plain
from lmkiln.data.readers.interface import SURROGATES, Fault
from lmkiln.data.readers.row_formats import MARKS, SYSTEM, is_filled, key_of, marks_as_usual
from lmkiln.runtime.formatting import excerpt

ROLES = ("system", "user", "assistant")
# Without what these hold, a chat would teach something else than its author meant.
UNSUPPORTED_KEYS = (
    *("tool_calls", "function_call", "tools", "images", "train_detail"),
    *("reasoning_content", "reasoning", "thinking"),
)
UNSUPPORTED = "chats with tools, reasoning or other parts that are not supported"
NO_ANSWER = Fault("chats without an answer", "the chat has no assistant's turn, so there is nothing to learn from it")
Turns = list[tuple[str, str]]


def are_lists(cells: Sequence[Any]) -> bool:
    return mostly([isinstance(cell, list) for cell in cells if cell is not None])


def read_chats(
    cells: Sequence[Any], beside: Mapping[str, Sequence[Any]], faults: dict[int, Fault], unused: dict[str, None]
) -> pa.Array:
    """`beside` has the columns that belong to the prompt. A faulty chat is left empty. Adds to the `unused` keys."""
    chats = [_read_chat(cell, unused) for cell in cells]
    for name, values in beside.items():
        chats = [_with_prompt(chat, name, value) for chat, value in zip(chats, values, strict=True)]
    faults.update({index: chat for index, chat in enumerate(chats) if isinstance(chat, Fault)})
    sound = [[] if isinstance(chat, Fault) else chat for chat in chats]
    roles, contents = (pa.array([turn[part] for chat in sound for turn in chat], pa.large_string()) for part in (0, 1))
    return chats_from(roles, contents, np.fromiter(map(len, sound), np.int64))


def marked_answer(key: str, value: object, owner: str = "the row") -> Fault:
    cause = f"{owner} has {key} {excerpt(value)}, so its answer is not to be learned as the others are"
    return Fault("answers that are marked as bad, or weighted", cause, f"Remove {key} if it means something else")


def _read_chat(cell: Any, unused: dict[str, None]) -> Turns | Fault:
    try:
        messages = json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return _unknown_shape(f"{excerpt(cell)} is not a list of messages in JSON")
    if not isinstance(messages, list):
        return _unknown_shape("the messages are missing" if cell is None else f"{excerpt(cell)} is not a list")
    turns = []
    for number, message in enumerate(messages, 1):
        if isinstance(turn := _read_message(number, message), Fault):
            return turn
        turns.append(turn)
        if len(message) > 2:
            unused.update((str(key), None) for key in message if key not in ("role", "content"))
    return turns if any(role == "assistant" for role, _ in turns) else NO_ANSWER


def _read_message(number: int, message: Any) -> tuple[str, str] | Fault:
    if not isinstance(message, dict) or "role" not in message:
        if isinstance(message, dict) and "from" in message:
            return _unknown_shape(f"message {number} has no role: ShareGPT's from and value are not supported")
        return _unknown_shape(f"message {number} is {excerpt(message)}, which has no role")
    if (role := plain(str(message["role"]))) not in ROLES:
        return _unknown_shape(f"message {number} has the role {excerpt(message['role'])}")
    content = message.get("content")
    holders = [message] if len(message) > 2 else []
    if isinstance(content, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
        holders, content = [*holders, *content], "".join(part["text"] for part in content)
    for key, value in ((plain(str(key)), value) for holder in holders for key, value in holder.items()):
        if key in UNSUPPORTED_KEYS and value and is_filled(value):
            return Fault(UNSUPPORTED, f"message {number} has {key}, which is not supported", "Remove that")
        # No other turn is learned, whatever its mark.
        if role == "assistant" and key in MARKS and not marks_as_usual(value):
            return marked_answer(key, value, f"message {number}")
    if not isinstance(content, str):
        return _unknown_shape(f"the content of message {number} is {excerpt(content)}, and not text")
    return (role, content) if _is_unicode(content) else SURROGATES


def _with_prompt(chat: Turns | Fault, name: str, value: Any) -> Turns | Fault:
    """Exports often repeat a part of the chat beside it. Anything else there would be missing from the prompt."""
    if isinstance(chat, Fault) or not is_filled(value):
        return chat
    if key_of(name) in SYSTEM and isinstance(value, str) and chat[0][0] != "system":
        return [("system", value), *chat] if _is_unicode(value) else SURROGATES
    said = _letters("".join(content for _, content in chat))
    parts = value if isinstance(value, list) else [value]
    texts = (part.get("content") if isinstance(part, dict) else part for part in parts)
    if all(isinstance(text, str) and _letters(text) in said for text in texts):
        return chat
    cause = f"{name} holds {excerpt(value)}, which belongs to the prompt but is not among the messages"
    return Fault(UNSUPPORTED, cause, "Write it into the messages")


def _letters(text: str) -> str:
    return "".join(text.casefold().split())


def _is_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="replace").decode() == text


def _unknown_shape(cause: str) -> Fault:
    way_out = f'Write each message as {{"role": "{"|".join(ROLES)}", "content": "..."}}'
    return Fault("chats of an unknown shape", cause, way_out)
