"""A column of chats: in each cell a list of messages, or the JSON of one."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lmkiln.corpus.messages import MESSAGES, chats_from
from lmkiln.corpus.readers.columns import Sample, plain
from lmkiln.corpus.readers.request import SURROGATES, Fault, Request
from lmkiln.wording import excerpt

ROLES = ("system", "user", "assistant")
# Without what these hold, a chat would teach something else than its author meant.
UNSUPPORTED_KEYS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
SPELLED_LIST = re.compile(r"\s*\[\s*\{")
NO_ANSWER = Fault("chats without an answer", "the chat has no assistant's turn, so there is nothing to learn from it")
# Whether the column of this name holds lists that may be chats.
HoldsLists = Callable[[str], bool]


def find_chat_column(names: Sequence[str], sample: Sample, holds_lists: HoldsLists, request: Request) -> str | None:
    wanted = plain(request.reading.text or MESSAGES)
    name = next((name for name in names if plain(name) == wanted), None)
    if name is None or holds_lists(name):
        return name
    cells = sample().get(name, ()) if wanted == MESSAGES else ()
    return name if _mostly([bool(SPELLED_LIST.match(str(cell))) for cell in cells if cell]) else None


def are_lists(cells: Sequence[Any]) -> bool:
    return _mostly([isinstance(cell, list) for cell in cells if cell is not None])


def read_chats(cells: Sequence[Any], faults: dict[int, Fault]) -> pa.Array:
    """A faulty chat is left empty."""
    chats = [_read_chat(cell) for cell in cells]
    faults.update({index: chat for index, chat in enumerate(chats) if isinstance(chat, Fault)})
    sound = [[] if isinstance(chat, Fault) else chat for chat in chats]
    roles, contents = (pa.array([turn[part] for chat in sound for turn in chat], pa.large_string()) for part in (0, 1))
    return chats_from(roles, contents, np.fromiter(map(len, sound), np.int64))


def _read_chat(cell: Any) -> list[tuple[str, str]] | Fault:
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
    return turns if any(role == "assistant" for role, _ in turns) else NO_ANSWER


def _read_message(number: int, message: Any) -> tuple[str, str] | Fault:
    if not isinstance(message, dict) or "role" not in message:
        return _unknown_shape(f"message {number} is {excerpt(message)}, which has no role")
    if (role := plain(str(message["role"]))) not in ROLES:
        return _unknown_shape(f"message {number} has the role {excerpt(message['role'])}")
    if len(message) > 2 and (key := _unsupported_key(message)):
        return Fault("chats with tools, reasoning or weights", f"message {number} has {key}, which is not supported")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and type(part.get("text")) is str for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        return _unknown_shape(f"the content of message {number} is {excerpt(content)}, and not text")
    is_unicode = content.isascii() or content.encode(errors="replace").decode() == content
    return (role, content) if is_unicode else SURROGATES


def _unsupported_key(message: dict[str, Any]) -> str | None:
    if str(message.get("weight")) not in ("None", "1", "1.0"):
        return "a weight"
    return next((key for key in UNSUPPORTED_KEYS if message.get(key)), None)


def _unknown_shape(cause: str) -> Fault:
    way_out = f'Write each message as {{"role": "{"|".join(ROLES)}", "content": "..."}}'
    return Fault("chats of an unknown shape", cause, way_out)


def _mostly(votes: list[bool]) -> bool:
    return bool(votes) and 2 * sum(votes) >= len(votes)
