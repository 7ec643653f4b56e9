import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.runtime.errors import KilnError

RECORDS = [{"id": 7, "caption": "A cat.", "score": 0.5}, {"id": 8, "caption": "Ein Bär", "score": 2}]
COLUMNS = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
LAYOUTS = {
    "array": json.dumps(RECORDS, indent=1),
    "wrapped": json.dumps({"version": "1.0", "data": RECORDS}),
    "coco": json.dumps({"info": {}, "licenses": [{"name": "a b"}], "images": [{"id": 1}], "annotations": RECORDS}),
    "columns": json.dumps(COLUMNS),
    "pandas": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "by key": json.dumps({f"item {record['id']}": record for record in RECORDS}),
    "lines": LINES,
}
records = st.lists(
    st.fixed_dictionaries({"text": st.text(max_size=20), "id": st.integers(-(2**70), 2**70) | st.integers(0, 9)}),
    min_size=1,
    max_size=30,
)


@pytest.mark.parametrize("text", [None, "caption"])
@pytest.mark.parametrize("content", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(read, content, text):
    result = read("a.json", content, columns=["id"], numeric=["score"], text=text)
    assert (result.texts, result.columns) == (COLUMNS["caption"], {"id": ["7", "8"], "score": [0.5, 2]})


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("a.json", '["a", "b"]', {}, ["a", "b"]),
        ("a.json", '{"text": "a", "tags": [{"name": "x y"}]}', {}, ["a"]),
        ("a.json", "[ ]\n", {}, []),
        ("a.jsonl", '"a"\n"b"\n', {}, ["a", "b"]),
        ("a.jsonl", '{"post": {"body": "a"}}\n{"post": null}\n', {"text": "post.body"}, ["a", None]),
        ("a.jsonl", '{"text": "NA"}\n{"text": 1.50}\n{"text": "2020-01-01"}', {}, ["NA", "1.50", "2020-01-01"]),
    ],
)
def test_other_shapes(read, name, content, settings, expected):
    assert read(name, content, **settings).texts == expected


@given(records, st.integers(30, 300), st.booleans())
def test_json_lines_come_back_wherever_batches_and_shards_end(read, shrink, rows, batch, ascii):
    shrink(BATCH_BYTES=batch, RANGE_BYTES=400, BUCKET_BYTES=1, BORDER_SEARCH_BYTES=150)
    result = read("a.jsonl", "".join(json.dumps(row, ensure_ascii=ascii) + "\r\n" for row in rows), columns=["id"])
    assert result.texts == [row["text"] for row in rows]
    assert result.columns["id"] == [str(row["id"]) for row in rows]
    assert result.places == [f"a.jsonl, line {number + 1}" for number in range(len(rows))]
    assert result.count("chosen") == 1


@given(records, st.integers(2, 300), st.sampled_from([None, 2]))
def test_an_array_comes_back_wherever_chunks_end(read, shrink, rows, batch, indent):
    shrink(BATCH_BYTES=batch)
    assert read("a.json", json.dumps(rows, ensure_ascii=False, indent=indent)).texts == [row["text"] for row in rows]


BROKEN_LINES = {
    "cut": b'{"text": "cut',
    "two objects": b'{"text": "a"} {"text": "b"}',
    "null": b"null",
    "list": b"[1]",
    "nested text": b'{"text": ["a"]}',
    "latin-1": b'{"text": "\xe9"}',
    "high surrogate": b'{"text": "\\ud800"}',
    "low surrogate": b'{"text": "\\udc00"}',
    "too deep": b'{"text": "a", "x": ' + b"[" * 1_000_000,
}


@pytest.mark.parametrize("line", BROKEN_LINES.values(), ids=BROKEN_LINES)
@pytest.mark.parametrize("before", [0, 2])
def test_a_broken_line_stops_the_run_or_is_the_only_one_skipped(read, line, before):
    good = b'{"text": "good"}\n'
    content = good * before + line + b"\n" + good
    with pytest.raises(KilnError, match=rf"(?s)a\.jsonl, line {before + 1}: .*data\.on_error=skip"):
        read("a.jsonl", content)
    result = read("a.jsonl", content, on_error="skip")
    assert (result.texts, result.count("skipped")) == (["good"] * (before + 1), 1)


@pytest.mark.parametrize(
    "content", [b'[\n"a",\n"b" "c"]', b'[\n"a",\n"b', b'[\n"a"]\n["b"]', b'{\n"a":\n}', b'[\n\n"\xff"]']
)
def test_broken_json_gives_its_line(read, shrink, content):
    shrink(BATCH_BYTES=4)
    with pytest.raises(KilnError, match=r"a\.json, line 3: "):
        read("a.json", content)


def test_several_tables_in_one_object_are_not_guessed_at(read):
    with pytest.raises(KilnError, match="several lists of records: train, test"):
        read("a.json", json.dumps({"train": RECORDS, "test": RECORDS}))


def test_an_object_over_the_limit_is_refused(read, shrink):
    shrink(MAX_OBJECT_BYTES=50)
    with pytest.raises(KilnError, match="JSON Lines"):
        read("a.json", LAYOUTS["coco"])


def test_real_coco_annotations(read, shared_data):
    path = shared_data / "coco" / "captions_val2017.json"
    result, annotations = read(path, columns=["image_id"]), json.loads(path.read_bytes())["annotations"]
    assert result.texts == [annotation["caption"] for annotation in annotations]
    assert result.columns["image_id"] == [str(annotation["image_id"]) for annotation in annotations]
