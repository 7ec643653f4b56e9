"""A text is recognised however it was saved again, and scores leave out what training holds too."""

import json
import random
import textwrap

import numpy as np
import pyarrow as pa
import pytest

from lmkiln.data import fingerprints
from lmkiln.data.fingerprints import Fingerprint
from lmkiln.data.holdout import SCORED_BYTES, HeldOut, documents_to_score, holdout_sample, plain_rows, sample_rows
from lmkiln.runtime.errors import KilnError

SAVED_AGAIN = {
    "with a line end": lambda text: text + "\n",
    "in capitals": str.upper,
    "on Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n").replace("'", "’").replace(" ", "\xa0"),
    "wrapped": lambda text: textwrap.fill(text, 37),
    "without its last period": lambda text: text.rstrip("."),
}


def paragraphs(sentences, count, lines, seed=0):
    said = iter(sentences(count * lines, seed))
    return ["\n".join(next(said) for _ in range(lines)) + "." for _ in range(count)]


def scored(prepared):
    return sample_rows(holdout_sample(HeldOut(prepared.documents, prepared.spec.prompt), Fingerprint()))


@pytest.mark.parametrize("lines", [1, 3, 40])
@pytest.mark.parametrize("change", SAVED_AGAIN)
def test_a_text_is_known_however_it_is_saved_and_no_other_is(sentences, change, lines):
    known, others = (paragraphs(sentences, 50, lines, seed) for seed in (0, 1))
    fingerprint = Fingerprint.of(plain_rows(known))
    assert fingerprint.holds(plain_rows(list(map(SAVED_AGAIN[change], known)))).all()
    assert fingerprint.lacks(plain_rows(list(map(SAVED_AGAIN[change], others)))).all()


@pytest.mark.parametrize("lines", [1, 3, 40])
def test_texts_are_known_from_a_file_of_them_all_and_that_from_them(sentences, lines):
    texts = paragraphs(sentences, 50, lines)
    apart, together = plain_rows(texts), plain_rows(["\n".join(texts)])
    assert Fingerprint.of(together).holds(apart).all()
    assert Fingerprint.of(apart).holds(together).all()


@pytest.mark.parametrize(("kept", "is_known"), [(0.85, True), (0.3, False)])
def test_it_takes_most_of_a_text_to_match(sentences, kept, is_known):
    old, new = (" ".join(sentences(200, seed)) for seed in (0, 1))
    edited = old[: int(kept * len(old))] + new[int(kept * len(old)) :]
    assert Fingerprint.of(plain_rows([old])).holds(plain_rows([edited])).tolist() == [is_known]


def test_one_answer_to_two_questions_is_two_examples():
    def asked(*questions):
        return plain_rows(["yes"] * len(questions)).append_column("column:q", pa.array(questions, pa.large_string()))

    fingerprint = Fingerprint.of(asked("Is it red?"), ["column:q"])
    assert fingerprint.holds(asked("is it red", "Is it blue?")).tolist() == [True, False]
    assert fingerprint.holds(plain_rows(["yes"])).all()


def test_chats_that_share_a_long_system_message_are_not_alike(prepare, chats, sentences):
    prepared = prepare(chats(200, system=" ".join(sentences(100, seed=9))), {"data.holdout.fraction": 0.2})
    counts = holdout_sample(HeldOut(prepared.documents, None), Fingerprint()).counts
    assert counts["seen_bytes"] == 0 < counts["rows"]


def test_other_chorales_do_not_match_by_chance(shared_data):
    rows = [json.loads(line) for line in (shared_data / "music/jsfakes_4bars.jsonl").open()]
    pieces = sorted({row["piece"] for row in rows})[:20]
    held_out, trained = (
        [row["text"] for row in rows if (row["piece"] in pieces) == split_name] for split_name in (True, False)
    )
    assert Fingerprint.of(plain_rows(trained)).lacks(plain_rows(held_out)).all()


def test_a_union_holds_what_either_does_and_survives_saving(sentences, tmp_path):
    first, second, third = (plain_rows(paragraphs(sentences, 20, 40, seed)) for seed in range(3))
    (Fingerprint.of(first) | Fingerprint.of(second, halvings=1)).save(tmp_path / "both.npz")
    both = Fingerprint.read(tmp_path / "both.npz")
    assert [both.holds(rows).mean() for rows in (first, second, third)] == [1, 1, 0]


@pytest.mark.parametrize("whole_up_to", [1 << 26, 1 << 17])
def test_with_a_file_of_all_the_texts_only_what_training_lacks_is_scored(
    prepare, sentences, tmp_path, monkeypatch, whole_up_to
):
    monkeypatch.setattr(fingerprints, "WHOLE_UP_TO_BYTES", whole_up_to)
    texts = paragraphs(sentences, 300, 15)
    for name, text in [*enumerate(texts), ("all", "\n".join(texts))]:
        (tmp_path / f"{name}.txt").write_text(text)
    prepared = prepare(tmp_path, {"data.holdout.fraction": 0.3})
    trained = set("\n".join(prepared.texts("train")).splitlines())
    held_out, rows = "\n".join(prepared.texts("holdout")).splitlines(), scored(prepared)["text"].to_pylist()
    assert np.mean([line in trained for line in held_out]) > 0.6
    assert np.mean([line in trained for row in rows for line in row.splitlines()]) < 0.1
    assert len(rows) > 10


def test_texts_that_are_mostly_boilerplate_are_still_scored(prepare, sentences):
    notice = "\n".join(sentences(6, seed=9))
    prepared = prepare([f"{notice}\n{text}" for text in sentences(300)])
    assert documents_to_score(prepared.source, None, prepared.spec.data, None).key == prepared.documents.key
    assert sorted(scored(prepared)["text"].to_pylist()) == sorted(prepared.texts("holdout"))


def test_a_holdout_that_is_all_in_the_training_text_stops_the_run(prepare, sentences):
    texts = sentences(50)
    prepared = prepare(texts, holdout=[text.upper() for text in texts[:9]])
    with pytest.raises(KilnError, match="All of the held-out text is in the training text too"):
        documents_to_score(prepared.source, prepared.holdout, prepared.spec.data, None)


def test_a_large_holdout_is_sampled_in_stretches_of_its_own_text(prepare):
    book = "".join(f"Line {n} of one long book, {random.Random(n).random()}.\n" for n in range(20_000))
    texts = scored(prepare(["Something else."], holdout=book))["text"].to_pylist()
    assert SCORED_BYTES <= sum(map(len, texts)) < SCORED_BYTES * 1.2
    assert all(text in book for text in texts)
    assert sorted(map(len, texts))[len(texts) // 2] > 6000
