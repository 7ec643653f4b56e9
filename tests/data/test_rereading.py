import pytest

from lmkiln.data.holdout import HeldOut, plain_rows
from lmkiln.data.rereading import Corpus

ASKED = {"prompt.template": "{question} {text}"}
SCORED = {
    "prompt.template": "{level} {text}",
    "prompt.conditions.level": {"column": "score", "percentiles": [50], "levels": ["low", "high"]},
}
ROWS = [{"text": f"Text {n}.", "question": f"Why {n % 7}?", "score": n * 37 % 101} for n in range(400)]


def corpus_of(prepared):
    return Corpus(HeldOut(prepared.documents, prepared.spec.prompt), [prepared.source], prepared.spec.data)


def test_another_model_is_given_the_columns_of_its_own_template(prepare):
    corpus = corpus_of(prepare(ROWS[:300], ASKED))
    rows = corpus_of(prepare(ROWS, ASKED | {"data.holdout.fraction": 0.3})).held_out.sample()
    found, theirs = corpus.for_template(rows, prepare(ROWS, SCORED).prompt_format)
    numbers = [int(text[5:-1]) for text in rows["text"].to_pylist()]
    assert found.tolist() == [number < 300 for number in numbers] != [True] * len(rows)
    assert theirs["column:score"].to_pylist() == pytest.approx([n * 37 % 101 for n in numbers if n < 300])


def test_of_the_changed_files_those_that_hold_a_text_are_named(prepare, sentences, tmp_path):
    texts = {name: "\n".join(sentences(20, seed)) for seed, name in enumerate("abc")}
    (tmp_path / "a.txt").write_text(texts["a"])
    before = corpus_of(prepare(tmp_path)).files
    for name in "bc":
        (tmp_path / f"{name}.txt").write_text(texts[name])
    corpus = corpus_of(prepare(tmp_path))
    assert corpus.files_with(plain_rows(texts["c"].split("\n")[3:4]), before) == ["c.txt"]
    assert sorted(corpus.files_with(plain_rows(["None of them."]), before)) == ["b.txt", "c.txt"]
