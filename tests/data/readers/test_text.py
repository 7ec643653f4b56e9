import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.runtime.errors import KilnError

TEXT = "Grüße, 世界 🙂\n\n  second line\n"
texts = st.lists(
    st.sampled_from(["a", "word ", "é", "🙂", "\n", "\n", "\r\n", "\r", "<|end|>", "---"]), max_size=120
).map("".join)
borders = st.fixed_dictionaries({"BATCH_BYTES": st.integers(4, 60), "RANGE_BYTES": st.integers(40, 200)})


def with_lf(text):
    return text.replace("\r\n", "\n").replace("\r", "\n")


@pytest.fixture
def cut_at(shrink):
    return lambda sizes: shrink(**sizes, BUCKET_BYTES=1, BORDER_SEARCH_BYTES=16, LINE_COUNT_STRIDE=32)


@given(texts, borders, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_file_is_one_document_wherever_batches_and_shards_end(read, cut_at, text, sizes, encoding):
    cut_at(sizes)
    assert read("a.txt", text.encode(encoding)).texts == [with_lf(text)]


@given(texts, borders)
def test_lines_and_their_numbers_wherever_batches_and_shards_end(read, cut_at, text, sizes):
    cut_at(sizes)
    result = read("a.txt", text, document="line")
    assert result.texts == with_lf(text).splitlines()
    if "\r" not in text.replace("\r\n", ""):
        assert result.places == [f"a.txt, line {number + 1}" for number in range(len(result.texts))]


@given(texts, borders, st.sampled_from(["<|end|>", "\n\n", "\n---\n", "aa"]))
def test_separators_split_as_str_split_does(read, cut_at, text, sizes, separator):
    cut_at(sizes)
    *expected, last = with_lf(text).split(separator)
    documents = read("a.md", text, separator=separator).texts
    assert documents[: len(expected)] == expected
    assert documents[len(expected) :] in ([[last]] if last.strip() else [[], [last]])


def test_a_separator_typed_in_a_shell(read):
    result = read("a.txt", "one\n\ntwo\nlines\n\nthree", separator="\\n\\n")
    assert result.texts == ["one", "two\nlines", "three"]
    assert result.places == ["a.txt, line 1", "a.txt, line 3", "a.txt, line 6"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_decides_over_the_setting(read, encoding):
    assert read("a.txt", f"\ufeff{TEXT}".encode(encoding), encoding="cp1252").texts == [TEXT]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16", "cp850"])
def test_without_a_mark_only_the_setting_gives_another_encoding(read, encoding):
    data = "first line\nGrüße\n".encode(encoding).removeprefix(codecs.BOM_UTF16_LE)
    with pytest.raises(KilnError, match=r"(?s)a\.txt, line \d.*data\.encoding=.*data\.on_error=skip"):
        read("a.txt", data)
    assert read("a.txt", data, encoding=encoding).texts == ["first line\nGrüße\n"]


def test_bytes_that_the_named_encoding_lacks_are_placed(read):
    with pytest.raises(KilnError, match="line 3: the text is not valid cp1252"):
        read("a.txt", b"a\nb\nc\x81\n", encoding="cp1252")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, []), ({"document": "line"}, ["a", "", "c"]), ({"separator": "\n\n"}, ["a"])],
)
def test_skipping_leaves_out_the_document_and_lists_it(read, settings, expected):
    result = read("a.txt", b"a\n\nb\xff\nc\n", on_error="skip", **settings)
    assert result.texts == expected
    assert "Skipped documents that do not decode: 1 (a.txt, line 3)" in result.report


def test_a_long_document_loses_only_the_line_that_does_not_decode(read, cut_at):
    cut_at({"BATCH_BYTES": 20, "RANGE_BYTES": 50})
    result = read("a.txt", b"good\n" * 40 + b"b\xffd\n" + b"good\n" * 9, on_error="skip")
    assert result.shards > 2
    assert result.texts == ["good\n" * 40 + "\n" + "good\n" * 9]
    assert "a.txt, line 41" in result.report


@given(st.lists(st.sampled_from(["word ", "世界" * 9, "🙂" * 30, "x" * 70, "\n", "<|end|>"]), max_size=40).map("".join))
def test_text_may_have_lines_of_any_length(read, shrink, text):
    shrink(BATCH_BYTES=32, MAX_RECORD_BYTES=100)
    text = f"{text}{'世界' * 50}"
    assert read("a.txt", text).texts == [text]
    assert read("a.txt", text, separator="<|end|>").texts == text.split("<|end|>")
    lines = read("a.txt", text, document="line")
    assert lines.texts == text.splitlines()
    assert lines.places == [f"a.txt, line {number + 1}" for number in range(len(lines.texts))]


def test_a_record_over_the_limit_is_refused(read, shrink):
    shrink(BATCH_BYTES=10, MAX_RECORD_BYTES=100)
    with pytest.raises(KilnError, match=r"line 2: .* over the limit"):
        read("a.jsonl", f'"short"\n"{"x" * 200}"')


def test_plain_text_has_no_columns(read):
    with pytest.raises(KilnError, match="plain text, and has no column image_id"):
        read("a.txt", "a", columns=["image_id"])


def test_real_files_with_crlf(read, shared_data):
    paths = sorted((shared_data / "multilingual" / "ntrex").iterdir())
    assert read(paths[0].parent).texts == [path.read_text(encoding="utf-8-sig") for path in paths]
