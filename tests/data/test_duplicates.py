import random

import pytest


def test_exact_keeps_the_first_of_each_text(prepare, sentences, small_reads):
    small_reads(2000, range_bytes=10_000)
    rows = random.Random(0).choices(sentences(300), k=900)
    prepared = prepare(rows, {"data.dedup": "exact"})
    assert prepared.texts() == list(dict.fromkeys(rows))
    assert prepared.dropped() == {"exact duplicate": 900 - len(set(rows))}
    assert prepared.tokens.counts["documents"] == len(set(rows))
    for split_name in ("train", "holdout"):
        assert prepared.documents.counts[f"{split_name}_bytes"] == len("".join(prepared.texts(split_name)).encode())
    assert len(prepared.documents.parts) > 3


@pytest.mark.parametrize("kind", ["exact", "near"])
def test_across_sides_the_held_out_copy_goes(prepare, sentences, kind):
    rows = [{"text": text, "site": site} for site in range(20) for text in (*sentences(1, site), "Accept our cookies")]
    settings = {"data.holdout": {"fraction": 0.8, "group_by": "site"}}
    assert prepare(rows, settings).views()[1]["split"] == "holdout"
    prepared = prepare(rows, settings | {"data.dedup": kind})
    assert [view["split"] for view in prepared.views() if "cookies" in view["text"]] == ["train"]


def test_a_leaking_holdout_of_ones_own_is_reported_and_can_be_cleaned(prepare, sentences):
    rows = sentences(30)
    assert "also holds 5 of the held-out documents" in prepare(rows[:20], holdout=rows[15:]).report()
    assert prepare(rows[:20], {"data.dedup": "exact"}, holdout=rows[15:]).texts("holdout") == rows[20:]


def test_near_drops_edited_copies_and_nothing_else(prepare, sentences):
    originals = sentences(60, words=300)
    edited = [text.upper().replace(" ", "  ", 9) + " Share this page" for text in originals[:20]]
    half_new = [text[:600] + other for text, other in zip(originals[20:40], sentences(20, 1, 150), strict=True)]
    prepared = prepare(originals + edited + half_new, {"data.dedup": "near"}, holdout=["Held out"])
    assert prepared.texts("train") == originals + half_new


def test_near_finds_copies_in_scripts_without_spaces(prepare):
    first, second = ("".join(random.Random(seed).choices("日本語の文章を書く東京大阪", k=400)) for seed in (0, 1))
    prepared = prepare([first, second, first[:200] + "猫" + first[200:]], {"data.dedup": "near"}, holdout=["Held out"])
    assert prepared.texts("train") == [first, second]


@pytest.mark.parametrize(("kind", "addition"), [("exact", ""), ("near", "The end.")])
def test_a_document_that_spans_shards_goes_as_a_whole(prepare, book, small_reads, tmp_path, kind, addition):
    small_reads(20_000, range_bytes=50_000)
    for name, text in {"a": book(3000), "b": book(3000) + addition, "c": book(3000, seed=1)}.items():
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")
    prepared = prepare(tmp_path, {"data.dedup": kind})
    assert "".join(prepared.texts()) == book(3000) + book(3000, seed=1)
    assert prepared.dropped() == {f"{kind} duplicate": 1}
