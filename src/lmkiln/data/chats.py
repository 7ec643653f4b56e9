"""Chats as an Arrow column: for each row, a list of entries with a role and a content.

A plain message is one entry. What else a message has lies in entries before it: its `reasoning`, its `calls`, and the
`links` between calls and results. The chat's `tools` come first. An answer that is not learned has "given " before the
roles of its entries.

A pair is one row, with the chosen chat in `messages` and the other in `rejected`. A marked chat has a `label`.
"""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, join_rows
from lmkiln.tokenizer.chat_turns import REASONING, Chat

MESSAGES, REJECTED, LABEL = "messages", "rejected", "label"
Feedback = Literal["none", "pairs", "marks"]

GIVEN = "given "
PLAIN = frozenset(("system", "user", "assistant"))
LEARNED = ("reasoning", "calls", "assistant")
HOLDING_JSON = ("tools", "links", "calls", f"{GIVEN}calls")
NOT_SAID = ("system", "tools", "links")
LINKS = ("tool_call_id", "name")
Entry = tuple[str, str]


def entries_of(chat: Chat) -> list[Entry]:
    entries = [("tools", _spelled(chat.tools))] if chat.tools else []
    for message in chat.messages:
        given = ""
        if len(message) > 2:
            given, links = GIVEN * ("train" in message), {key: message[key] for key in LINKS if key in message}
            if REASONING in message:
                entries.append((f"{given}reasoning", message[REASONING]))
            if calls := message.get("tool_calls"):
                entries.append((f"{given}calls", _spelled([call["function"] for call in calls])))
                links = {"ids": [call["id"] for call in calls]}
            if links:
                entries.append(("links", _spelled(links)))
        entries.append((given + message["role"], message["content"]))
    return entries


def chats_of(column: pa.Array) -> list[Chat]:
    roles, contents, lengths = turns_of(column)
    entries = list(zip(roles.to_pylist(), contents.to_pylist(), strict=True))
    return [_chat_of(entries[start:stop]) for start, stop in pairwise([0, *np.cumsum(lengths).tolist()])]


def _chat_of(entries: list[Entry]) -> Chat:
    messages: list[dict[str, Any]] = []
    tools = None
    more: dict[str, Any] = {}
    for role, content in entries:
        if role in PLAIN and not more:
            messages.append({"role": role, "content": content})
        elif (kind := role.removeprefix(GIVEN)) == "tools":
            tools = json.loads(content)
        elif kind == "reasoning":
            more[REASONING] = content
        elif kind == "calls":
            more["tool_calls"] = [{"type": "function", "function": function} for function in json.loads(content)]
        elif kind == "links":
            more |= json.loads(content)
            for call, call_id in zip(more.get("tool_calls", ()), more.pop("ids", ()), strict=True):
                call["id"] = call_id
        else:
            more |= {} if kind == role else {"train": False}
            messages.append({"role": kind, "content": content, **more})
            more = {}
    return Chat(messages, tools)


def _spelled(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def column_of(chats: Sequence[Sequence[Entry]]) -> pa.Array:
    roles, contents = (pa.array([each[part] for chat in chats for each in chat], pa.large_string()) for part in (0, 1))
    return chats_from(roles, contents, np.fromiter(map(len, chats), np.int64))


def chats_from(roles: pa.Array, contents: pa.Array, lengths: np.ndarray) -> pa.Array:
    return _lists(pa.StructArray.from_arrays([roles, contents], ["role", "content"]), lengths)


def turns_of(chats: pa.Array) -> tuple[pa.Array, pa.Array, np.ndarray]:
    """All the entries' roles, all their contents, and how many of them each chat has."""
    roles, contents = chats.flatten().flatten()
    return roles, contents, as_numpy(chats.value_lengths())


def feedback_of(rows: pa.RecordBatch) -> Feedback:
    return "pairs" if REJECTED in rows.schema.names else "marks" if LABEL in rows.schema.names else "none"


def has_role(roles: pa.Array, wanted: Sequence[str]) -> np.ndarray:
    return as_numpy(pc.is_in(roles, pa.array(wanted, roles.type)))


def dialogues(chats: pa.Array, rejected: pa.Array | None = None) -> pa.Array:
    """What is said, with a pair's rejected answer. This is a chat's text: its setting is often the same in all."""
    roles, contents, lengths = turns_of(chats)
    said = _chosen(contents, ~has_role(roles, NOT_SAID), lengths, "\n")
    return said if rejected is None else join_rows(said, "\n", answers(rejected))


def contents_of(chats: pa.Array, *wanted: str) -> pa.Array:
    """Of the entries with these roles. Empty where a chat has none."""
    roles, contents, lengths = turns_of(chats)
    return _chosen(contents, has_role(roles, wanted), lengths, "\n")


def answers(chats: pa.Array) -> pa.Array:
    """Those that are learned, with their reasoning and calls."""
    roles, contents, lengths = turns_of(chats)
    chosen = has_role(roles, LEARNED)
    return _joined(pc.utf8_trim_whitespace(contents.filter(chosen)), count_by_chat(chosen, lengths), "")


def predicted_texts(rows: pa.RecordBatch) -> pa.Array:
    """What a model has to write: the text, or a chat's answers. Of a pair, the chosen ones."""
    return answers(rows[MESSAGES]) if MESSAGES in rows.schema.names else rows["text"]


def prompts(chats: pa.Array) -> pa.Array:
    """All that comes before the first answer that is learned."""
    roles, contents, lengths = turns_of(chats)
    is_learned = has_role(roles, LEARNED)
    counts = count_by_chat(is_learned, lengths)
    is_before = np.cumsum(is_learned) == np.repeat(np.cumsum(counts) - counts, lengths)
    return _chosen(contents, is_before & ~has_role(roles, ["links"]), lengths, "\x1f")


def first_questions(chats: pa.Array) -> pa.Array:
    """Empty where the user says nothing."""
    roles, contents, lengths = turns_of(chats)
    chosen = as_numpy(pc.equal(roles, "user"))
    questions = _lists(contents.filter(chosen), count_by_chat(chosen, lengths))
    return pc.binary_join(pc.list_slice(questions, 0, 1), pa.scalar("", contents.type))


def transcripts(chats: pa.Array, separator: str) -> pa.Array:
    """Each role and each content, with no template. The ids of calls are left out, since exports make them up."""
    roles, contents, lengths = turns_of(chats)
    return _chosen(join_rows(roles, separator, contents), ~has_role(roles, ["links"]), lengths, separator)


def verdicts(rows: pa.RecordBatch) -> pa.Array:
    """What rows with the same messages may yet differ in: the rejected answer, or the label."""
    if (feedback := feedback_of(rows)) == "pairs":
        return answers(rows[REJECTED])
    return rows[LABEL].cast(pa.large_string()) if feedback == "marks" else pa.array([""] * len(rows), pa.large_string())


def count_by_chat(is_counted: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.diff(np.append(0, np.cumsum(is_counted))[np.append(0, np.cumsum(lengths))])


def _chosen(strings: pa.Array, chosen: np.ndarray, lengths: np.ndarray, separator: str) -> pa.Array:
    return _joined(strings.filter(chosen), count_by_chat(chosen, lengths), separator)


def _joined(strings: pa.Array, lengths: np.ndarray, separator: str) -> pa.Array:
    return pc.binary_join(_lists(strings, lengths), pa.scalar(separator, strings.type))


def _lists(values: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), values)
