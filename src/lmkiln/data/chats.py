"""Chats as an Arrow column: for each row, a list of messages with a role and a content."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, join_rows

MESSAGES = "messages"


def chats_from(roles: pa.Array, contents: pa.Array, lengths: np.ndarray) -> pa.Array:
    return _lists(pa.StructArray.from_arrays([roles, contents], ["role", "content"]), lengths)


def turns_of(chats: pa.Array) -> tuple[pa.Array, pa.Array, np.ndarray]:
    """All the roles, all the contents, and how many of them each chat has."""
    roles, contents = chats.flatten().flatten()
    return roles, contents, as_numpy(chats.value_lengths())


def dialogues(chats: pa.Array) -> pa.Array:
    """What the user and the assistant say. This is a chat's text: its system message is often the same in all."""
    return _contents(chats, of_system=False)


def system_messages(chats: pa.Array) -> pa.Array:
    """Empty where a chat has none."""
    return _contents(chats, of_system=True)


def predicted_texts(rows: pa.RecordBatch) -> pa.Array:
    """What a model has to write: the text, or a chat's answers."""
    if MESSAGES not in rows.schema.names:
        return rows["text"]
    roles, contents, lengths = turns_of(rows[MESSAGES])
    chosen = as_numpy(pc.equal(roles, "assistant"))
    return _joined(pc.utf8_trim_whitespace(contents.filter(chosen)), count_by_chat(chosen, lengths), "")


def first_questions(chats: pa.Array) -> pa.Array:
    """Empty where the user says nothing."""
    roles, contents, lengths = turns_of(chats)
    chosen = as_numpy(pc.equal(roles, "user"))
    questions = _lists(contents.filter(chosen), count_by_chat(chosen, lengths))
    return pc.binary_join(pc.list_slice(questions, 0, 1), pa.scalar("", contents.type))


def transcripts(chats: pa.Array, separator: str) -> pa.Array:
    """Each role and each content, with no template."""
    roles, contents, lengths = turns_of(chats)
    return _joined(join_rows(roles, separator, contents), lengths, separator)


def count_by_chat(is_counted: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.diff(np.append(0, np.cumsum(is_counted))[np.append(0, np.cumsum(lengths))])


def _contents(chats: pa.Array, of_system: bool) -> pa.Array:
    roles, contents, lengths = turns_of(chats)
    chosen = as_numpy(pc.equal(roles, "system")) == of_system
    return _joined(contents.filter(chosen), count_by_chat(chosen, lengths), "\n")


def _joined(strings: pa.Array, lengths: np.ndarray, separator: str) -> pa.Array:
    return pc.binary_join(_lists(strings, lengths), pa.scalar(separator, strings.type))


def _lists(values: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), values)
