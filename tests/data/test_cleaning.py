import pytest

from lmkiln.runtime.errors import KilnError


def test_each_dropped_document_is_counted_under_its_reason(prepare):
    rows = ["Kept  here.", "", " \n", {"text": None}, ".", "ab.", "日本語日本.", "x" * 30]
    settings = {"data.clean": ["collapse_whitespace", "strip_final_period"], "data.min_chars": 3, "data.max_chars": 9}
    prepared = prepare(rows, settings)
    assert prepared.texts() == ["Kept here", "日本語日本"]
    assert prepared.dropped() == {
        "empty": 3,
        "empty after cleaning": 1,
        "under data.min_chars": 1,
        "over data.max_chars": 1,
    }
    assert prepared.documents.counts["dropped"]["under data.min_chars"]["examples"] == ["rows.jsonl, line 6: 'ab.'"]


def test_without_cleaners_the_text_stays_as_it_is(prepare):
    rows = ["  Naïve  café.\n", "cafÃ©\t{x}"]
    assert prepare(rows).texts() == rows


def test_a_document_read_in_pieces_is_cleaned_as_a_whole(prepare, book, small_reads):
    small_reads(20_000)
    text = book(3000).replace("\n", ".\n") + "End."
    prepared = prepare(text, {"data.clean": ["collapse_whitespace", "strip_final_period"]})
    assert "".join(prepared.texts()) == " ".join(text.split())[:-1]


def test_a_document_read_in_pieces_is_dropped_as_a_whole(prepare, book, small_reads):
    small_reads(20_000)
    with pytest.raises(KilnError, match=r"(?s)corpus is empty.*1 in, 0 out.*Dropped 1 \(over data.max_chars\)"):
        prepare(book(3000), {"data.max_chars": 50_000}).views()
