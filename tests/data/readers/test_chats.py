import json

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest

from lmkiln.data.readers.reading import ReadReport, describe_reading, read_shard
from lmkiln.data.shards import plan_shards
from lmkiln.recipe.data import Origin, Reading
from lmkiln.runtime.errors import KilnError
from lmkiln.sources.resolving import resolve_source

ASK, ANSWER = {"role": "user", "content": 'Why "é", {x}?\n'}, {"role": "assistant", "content": " So."}
CHATS = [[ASK, ANSWER], [{"role": "system", "content": "Be brief."}, ASK, ANSWER, ASK, ANSWER]]
ROWS = [{"text": "a title", "messages": chat} for chat in CHATS]
SPELLED = pa.table({"id": [1, 2], "messages": list(map(json.dumps, CHATS))})


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read_rows(path, **settings):
    reading, report = Reading(**settings), ReadReport()
    shards = plan_shards(resolve_source(Origin(source=str(path))), reading)
    batches = [rows for shard in shards for rows in read_shard(shard, reading, [], [], report)]
    cells = [cell for rows in batches for cell in (rows.chats or rows.text).to_pylist()]
    return cells, "\n".join(describe_reading(report.counts()))


WRITERS = {
    "lines.jsonl": lambda path: path.write_text(lines(ROWS)),
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "under-a-key.json": lambda path: path.write_text(json.dumps({"data": ROWS})),
    "pandas.json": lambda path: path.write_text(json.dumps({"messages": dict(enumerate(CHATS))})),
    "lists.parquet": lambda path: pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), path),
    "lists.arrow": lambda path: pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), path),
    "spelled.parquet": lambda path: pyarrow.parquet.write_table(SPELLED, path),
    "spelled.csv": lambda path: pyarrow.csv.write_csv(SPELLED, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_messages_column_is_found_unasked(tmp_path, name):
    WRITERS[name](tmp_path / name)
    chats, report = read_rows(tmp_path / name)
    assert chats == CHATS
    assert 'chats in the column "messages"' in report


def test_a_json_file_may_be_one_chat(tmp_path):
    (tmp_path / "one.json").write_text(json.dumps({"messages": CHATS[1]}, indent=1))
    assert read_rows(tmp_path / "one.json")[0] == [CHATS[1]]


def test_data_text_chooses_among_chats_and_text(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines([{"text": "a title", "messages": CHATS[0], "turns": CHATS[1]}]))
    assert read_rows(path, text="turns")[0] == [CHATS[1]]
    assert read_rows(path, text="text")[0] == ["a title"]


def test_a_messages_column_of_plain_text_is_text(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(lines([{"id": 1, "messages": "[urgent] call me"}]))
    assert read_rows(path)[0] == ["[urgent] call me"]


def test_a_message_may_have_text_parts_other_keys_and_a_role_in_any_case(tmp_path):
    parts = [{"type": "text", "text": " S"}, {"type": "text", "text": "o."}]
    answer = {"role": "Assistant ", "content": parts, "weight": 1, "tool_calls": None, "language": "en"}
    (path := tmp_path / "a.jsonl").write_text(lines([{"messages": [ASK, answer]}]))
    assert read_rows(path)[0] == [CHATS[0]]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([ASK], "no assistant's turn"),
        ([], "no assistant's turn"),
        (None, "messages are missing"),
        ("hello", "messages is 'hello', which is not JSON"),
        (["hello"], "message 1 .* has no role"),
        ([ASK, ANSWER | {"role": "bot"}], "message 2 of messages has the role 'bot'"),
        ([ASK, ANSWER | {"content": None}], "content of message 2"),
        ([ASK | {"content": [{"type": "image"}]}, ANSWER], "content of message 1"),
        ([ASK, ANSWER | {"tool_calls": [{"arguments": {}}]}], "names no function"),
        ([ASK, ANSWER | {"tool_calls": [{"name": "f", "arguments": "{'a"}]}], "arguments .* not JSON"),
        ([ASK, {"from": "function_call", "value": "f(1)"}], "the call in message 2 .* not JSON"),
        ([ASK, ANSWER | {"weight": 0.5}], "message 2 of messages has weight '0.5'"),
        ([ASK, ANSWER | {"content": "\ud83d"}], "surrogate"),
    ],
)
def test_a_bad_chat_stops_with_its_line_or_is_counted(tmp_path, messages, cause):
    (path := tmp_path / "a.jsonl").write_text(lines([ROWS[0], {"messages": messages}, ROWS[1]]))
    with pytest.raises(KilnError, match=f"a.jsonl, line 2: .*{cause}"):
        read_rows(path)
    chats, report = read_rows(path, on_error="skip")
    assert chats == CHATS
    assert "1 (a.jsonl, line 2)" in report


@pytest.mark.parametrize("key", ["messages", "conversations"])
def test_what_lies_beside_a_chat_is_honoured_or_listed(tmp_path, key):
    chat = [ASK | {"train": False, "name": "Ann"}, ANSWER | {"train": True}]
    row = {key: chat, "system": "Be brief.", "prompt": ASK["content"], "tools": "[]", "label": True, "id": 1}
    (path := tmp_path / "a.jsonl").write_text(lines([row]))
    chats, report = read_rows(path)
    assert chats == [CHATS[1][:3]]
    assert f"not used: id, {key}.train, {key}.name, prompt." in report
