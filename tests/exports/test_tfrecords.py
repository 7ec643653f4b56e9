import gzip
import json
import random
import struct
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from lmkiln.runtime.errors import KilnError

END, ROW = 50256, 2049
SEPARATOR = "<|endoftext|>"
EXAMPLE_PROTO = """
name: "example.proto" syntax: "proto3"
message_type {name: "Int64List" field {name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64}}
message_type {name: "Feature" field {name: "int64_list" number: 3 type_name: "Int64List"}}
message_type {name: "Entry" field {name: "key" number: 1 type: TYPE_STRING}
                            field {name: "value" number: 2 type_name: "Feature"}}
message_type {name: "Features" field {name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry"}}
message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}
"""


def read_rows(path):
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(EXAMPLE_PROTO, descriptor_pb2.FileDescriptorProto()))
    example = message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
    data, rows = Path(path).read_bytes(), []
    while data:
        (size,) = struct.unpack_from("<Q", data)
        [feature] = example.FromString(data[12 : 12 + size]).features.feature
        assert feature.key == "text"
        rows.append(list(feature.value.int64_list.value))
        data = data[16 + size :]
    return rows


def plain_rows(files, reference, seed=10, ordered=False, epochs=1, min_unique=0, split=True):
    rng, names, result, leftover = random.Random(seed), sorted(files), [], []
    shuffle = (lambda _: None) if ordered else rng.shuffle
    shuffle(names)
    texts = [piece for name in names for text in files[name] for piece in (text.split(SEPARATOR) if split else [text])]
    documents = [[*reference.encode(text).ids, END] for text in texts if text.strip()]
    for _ in range(epochs):
        shuffle(documents)
        stream = (leftover if ordered else []) + [token for ids in documents for token in ids]
        rows = [stream[start : start + ROW] for start in range(0, len(stream) - ROW + 1, ROW)]
        leftover = stream[len(rows) * ROW :]
        rows = [row for row in rows if len(set(row)) >= min_unique]
        shuffle(rows)
        result += rows
    return result


def prose(seed, lines):
    rng = random.Random(seed)
    return "".join(f"Line {rng.randrange(10**6)} of café {seed}." + "\n" * rng.randint(1, 3) for _ in range(lines))


@pytest.fixture
def files(tmp_path):
    texts = {
        "a.txt": [SEPARATOR.join([prose(0, 300), "", prose(1, 50), " ha" * 5000, "\n"])],
        "b.jsonl.gz": [prose(2, 200), f"one{SEPARATOR}{SEPARATOR}two", *(prose(seed, 5) for seed in range(3, 60))],
        "c.txt": [prose(60, 400)],
        "d.txt": [prose(61, 10)],
    }
    (tmp_path / "in").mkdir()
    for name, documents in texts.items():
        lines = "".join(json.dumps({"text": text}) + "\n" for text in documents).encode()
        (tmp_path / "in" / name).write_bytes(gzip.compress(lines) if name.endswith("gz") else documents[0].encode())
    return texts


def test_the_published_records_are_reproduced_byte_for_byte(export, shared_data):
    result = export("tfrecords", shared_data / "tfrecords", "val_spider")
    assert Path("val_spider_100.tfrecords").read_bytes() == (shared_data / "tfrecords" / result["path"]).read_bytes()
    assert result["leftover_tokens"] == 1604


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {}),
        ("--seed 3 --n-repack-epochs 3", {"seed": 3, "epochs": 3}),
        ("--preserve-data-order --n-repack-epochs 4", {"ordered": True, "epochs": 4}),
        ("--min-unique-tokens 50 --n-repack-epochs 2", {"min_unique": 50, "epochs": 2}),
        ("--treat-eot-as-text", {"split": False}),
    ],
)
def test_rows_are_those_of_a_plain_reference(export, files, reference, flags, settings):
    expected = plain_rows(files, reference, **settings)
    result = export("tfrecords", "in", "name", "--output-dir", "out", *flags.split())
    assert [path.name for path in Path("out").iterdir()] == [f"name_{len(expected)}.tfrecords"]
    assert read_rows(result["path"]) == expected


def test_files_read_in_pieces_give_the_same_rows(export, files, reference, monkeypatch):
    for module in ("interface", "decoding", "text"):
        monkeypatch.setattr(f"lmkiln.data.readers.{module}.BATCH_BYTES", 500)
    assert read_rows(export("tfrecords", "in", "name")["path"]) == plain_rows(files, reference)


def test_verbose_prints_the_dropped_rows(export, files):
    result = export("tfrecords", "in", "name", "--min-unique-tokens", 50, "--verbose")
    assert result["stderr"].count("Dropped a row: ' ha ha") == result["rows_dropped"] > 0


def test_both_normalizers_apply(export, reference):
    Path("wiki.txt").write_text("The N train , ﬁrst @-@ class cafÃ© . " * 400, encoding="utf-8")
    flags = ["--normalize-with-ftfy", "--normalize-with-wikitext-detokenize", "--preserve-data-order"]
    row = read_rows(export("tfrecords", "wiki.txt", "name", *flags)["path"])[0]
    assert reference.decode(row).startswith("The N train, first-class café. The")


def test_a_last_row_that_is_exactly_full_is_kept(export):
    Path("full.txt").write_text(" a" * (ROW - 1))
    assert read_rows(export("tfrecords", "full.txt", "name")["path"]) == [[257] * (ROW - 1) + [END]]


@pytest.mark.parametrize(
    ("words", "flags", "message"),
    [(ROW - 2, [], "does not fill one row"), (ROW, ["--min-unique-tokens", 9], "No row has 9 distinct")],
)
def test_no_rows_is_an_error_that_leaves_no_file(export, words, flags, message):
    Path("small.txt").write_text(" a" * words)
    with pytest.raises(KilnError, match=message):
        export("tfrecords", "small.txt", "name", "--output-dir", "out", *flags)
    assert not list(Path("out").iterdir())


def test_chats_are_refused(export):
    Path("chats.jsonl").write_text(json.dumps({"messages": [{"role": "assistant", "content": "Hello"}]}))
    with pytest.raises(KilnError, match="line 1 is a chat"):
        export("tfrecords", "chats.jsonl", "name")


def test_the_key_that_a_readers_error_names_can_be_given(export, reference):
    Path("old.txt").write_bytes(prose(0, 400).encode("cp1252"))
    with pytest.raises(KilnError, match=r"data\.encoding"):
        export("tfrecords", "old.txt", "name")
    result = export("tfrecords", "old.txt", "name", "data.encoding=cp1252")
    assert read_rows(result["path"]) == plain_rows({"old": [prose(0, 400)]}, reference)
    with pytest.raises(KilnError, match="says how files are read"):
        export("tfrecords", "old.txt", "name", "data.dedup=exact")
