import random
import re
import shutil

import pytest

from lmkiln.pipeline.inspection import inspect_documents
from lmkiln.runtime.errors import KilnError


def sides(prepared):
    return {view["text"]: view["split"] for view in prepared.views()}


def test_no_image_is_on_both_sides(prepare, captions):
    side_of = sides(prepare(captions, {"data.holdout": {"fraction": 0.2, "group_by": "image"}}))
    train, holdout = (
        {row["image"] for row in captions if side_of[row["text"]] == split_name} for split_name in ("train", "holdout")
    )
    assert not train & holdout
    assert 10 <= len(holdout) <= 30


def test_an_id_keeps_its_side_however_a_spreadsheet_wrote_it(prepare):
    rows = [{"text": f"{n} {form}", "id": form.format(n)} for n in range(40) for form in ("{}", "{}.0", " {} ")]
    views = prepare(rows, {"data.text": "text", "data.holdout": {"fraction": 0.5, "group_by": "id"}}).views()
    assert len({(view["text"].split()[0], view["split"]) for view in views}) == 40


def test_nothing_changes_side_as_the_data_grows_or_is_reordered(prepare, sentences):
    rows = sentences(2000)
    before, after = sides(prepare(rows[:1000])), sides(prepare(rows[::-1]))
    assert before.items() <= after.items()
    assert 70 <= list(after.values()).count("holdout") <= 130


def test_another_seed_holds_out_other_documents(prepare, sentences):
    first, second = (set(prepare(sentences(2000), {"data.holdout.seed": seed}).texts("holdout")) for seed in (0, 1))
    assert len(first & second) < len(first) / 4


def test_one_answer_to_many_questions_is_on_both_sides(prepare, sentences):
    rows = [{"question": question, "text": "yes"} for question in sentences(200)]
    prepared = prepare(rows, {"prompt.template": "{question} {text}", "data.dedup": "exact"})
    assert 2 <= len(prepared.texts("holdout")) <= 25
    assert len(prepared.texts()) == 200


@pytest.mark.parametrize("score", [None, float("nan"), float("inf")])
def test_a_missing_score_stops_the_run_with_its_row(prepare, captions, conditioned, score):
    captions[3]["text"], captions[41]["sim"] = "", score
    with pytest.raises(KilnError, match=r"(?s)rows\.jsonl, line 42\b.*sim"):
        prepare(captions, conditioned).views()


def test_a_row_without_its_group_stops_the_run(prepare, captions, conditioned):
    captions[6]["image"] = None
    with pytest.raises(KilnError, match=r"line 7: image is empty"):
        prepare(captions, conditioned).views()


def test_one_long_file_is_one_document_with_a_holdout(prepare, book):
    text = book(12_000)
    prepared = prepare(text)
    passages = prepared.texts()
    assert "".join(passages) == text
    assert all(passage.endswith("\n") for passage in passages[:-1])
    assert 1000 < len(text.encode()) / len(passages) < 4000
    assert 0.02 < len("".join(prepared.texts("holdout"))) / len(text) < 0.1
    assert prepared.documents.counts["documents"] == 1


def test_an_edit_moves_no_other_passage(prepare, book):
    text = book(3000)
    before, after = sides(prepare(text)), sides(prepare(text[:9000] + "New words.\nAnd more" + text[9000:]))
    assert 1 <= len(before.items() - after.items()) <= 2


def test_a_file_without_line_ends_has_a_holdout_too(prepare, sentences):
    text = " ".join(sentences(8000))
    before, after = prepare(text), prepare("First " + text)
    assert "".join(before.texts()) == text
    assert len(before.texts("holdout")) >= 3
    assert len(sides(before).items() - sides(after).items()) == 1


def test_where_reading_pauses_changes_no_passage_and_no_token(prepare, book, small_reads, home, llama_like):
    whole = prepare(book(6000), tokenizer=llama_like)
    expected = whole.views(), whole.examples("train")
    shutil.rmtree(home / "store")
    small_reads(20_000)
    in_pieces = prepare(book(6000), tokenizer=llama_like)
    assert (in_pieces.views(), in_pieces.examples("train")) == expected
    assert in_pieces.documents.checksum != whole.documents.checksum


def test_shard_borders_change_no_passage(prepare, book, small_reads, home):
    expected = prepare(book(6000)).views()
    shutil.rmtree(home / "store")
    small_reads(20_000, range_bytes=70_000)
    in_shards = prepare(book(6000))
    assert in_shards.views() == expected
    assert len(in_shards.documents.parts) > 3
    assert in_shards.tokens.counts["documents"] == 1
    ids = [
        token
        for split_name in ("train", "holdout")
        for example, _ in in_shards.examples(split_name)
        for token in example
    ]
    assert ids.count(in_shards.encoder.end_id) == 1


def test_with_a_holdout_of_ones_own_all_the_data_is_trained_on(prepare, book, small_reads):
    small_reads(20_000)
    prepared = prepare(book(3000), holdout=["Held out.", "This too."])
    assert prepared.texts("holdout") == ["Held out.", "This too."]
    ids = [token for example, _ in prepared.examples("train") for token in example]
    assert ids == [*prepared.reference.encode(book(3000)).ids, prepared.encoder.end_id]


def test_a_whole_book_is_refused_as_an_example(prepare, book, small_reads):
    small_reads(20_000)
    with pytest.raises(KilnError, match=re.escape("data.document=line")):
        prepare(book(3000), {"prompt.template": "Say: {text}"}).views()


@pytest.mark.parametrize("with_tokens", [False, True])
def test_a_tiny_file_can_be_inspected_though_it_is_all_held_out(prepare, with_tokens):
    spec = prepare("Hello world.\n", {"data.holdout.fraction": 0.99}).spec
    views, _ = inspect_documents(spec, with_tokens, 0)
    assert [(view["text"], view["split"]) for view in views] == [("Hello world.\n", "holdout")]


def test_a_line_without_spaces_gets_one_holdout_wherever_reading_pauses(prepare, small_reads, monkeypatch):
    rng = random.Random(0)
    text = "".join(chr(rng.randrange(0x4E00, 0x5E00)) for _ in range(200_000))
    whole = prepare(text).views()
    assert 0.02 < sum(len(view["text"]) for view in whole if view["split"] == "holdout") / len(text) < 0.1
    small_reads(80_000)
    monkeypatch.setattr("lmkiln.data.readers.decoding.MAX_RECORD_BYTES", 200_000)
    assert prepare(text, {"data.encoding": "utf-8"}).views() == whole
