import json

import pytest

from lmkiln.data.tokenizer_sample import sample_texts
from lmkiln.pipeline.preparation import download, preprocess, train_tokenizer
from lmkiln.recipe.loading import load_recipe
from lmkiln.runtime.errors import KilnError
from lmkiln.tokenizer.definition import Definition
from lmkiln.tokenizer.stages import describe_tokenizer


@pytest.fixture
def build(tmp_path):
    """Each document is a word of its own."""

    def run(documents=400, **tokenizer):
        source = tmp_path / f"{documents}.jsonl"
        source.write_text("".join(json.dumps({"text": f"word{number:05}"}) + "\n" for number in range(documents)))
        settings = {"prompt": tokenizer.pop("prompt", None), "tokenizer": tokenizer}
        spec = load_recipe([], {"name": "test", "data.source": str(source), **settings})
        inputs = download.run(spec)
        read = preprocess.run(inputs, spec)
        return read, train_tokenizer.run({"": read}, inputs, spec)

    return run


def words(tokenizer):
    return Definition.read(tokenizer.path).model_ids.keys() - {"<unk>"}


def test_training_sees_the_training_side_only_and_is_judged_on_the_other(build):
    documents, tokenizer = build(kind="whitespace", vocab_size=5000)
    held_out = {text for texts in sample_texts(documents, "holdout", 10**6, 0) for text in texts.to_pylist()}
    assert held_out
    assert words(tokenizer) == {f"word{number:05}" for number in range(400)} - held_out
    report = " ".join(describe_tokenizer(tokenizer.counts))
    assert "9.00 bytes per token, 100.00% unknown" in report
    assert "of the 5,000 tokens asked" in report


def test_the_sample_is_bounded_and_follows_its_seed(build):
    first, other = (build(kind="whitespace", sample_mb=0.0009, seed=seed)[1] for seed in (0, 1))
    assert 70 < len(words(first)) < 130
    assert words(first) != words(other)


def test_a_trained_tokenizer_learns_the_templates_words(build):
    plain = build(kind="whitespace")[1]
    prompted = build(kind="whitespace", special_tokens=["<|go|>"], prompt={"template": "<|go|>Query: {text}"})[1]
    assert words(prompted) - words(plain) == {"Query:"}


def test_an_imported_tokenizer_does_not_depend_on_the_documents(build):
    source = str(build()[1].path)
    assert [build(count, source=source)[1].cached for count in (100, 200)] == [False, True]


def test_a_sample_that_draws_nothing_is_refused(build):
    with pytest.raises(KilnError, match=r"Raise tokenizer\.sample_mb"):
        build(sample_mb=1e-6 / 2)
