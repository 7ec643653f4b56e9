import json

import numpy as np
import pytest

from lmkiln.data.templates import PROMPT_FORMAT_FILE, load_prompt_format
from lmkiln.runtime.errors import KilnError


def test_thresholds_see_the_training_side_only(prepare, captions, conditioned):
    held = {text.partition("Query: ")[2] for text in prepare(captions, conditioned).texts("holdout")}
    training = [row["sim"] for row in captions if row["text"] not in held]
    skewed = [row | {"sim": 1e6} if row["text"] in held else row for row in captions]
    assert (
        prepare(skewed, conditioned).prompt_format.conditions["sim"].thresholds
        == np.percentile(training, [33, 66]).tolist()
    )


def test_a_score_at_a_threshold_takes_the_lower_level(prepare):
    condition = {"column": "score", "percentiles": [50], "levels": ["low", "high"]}
    rows = [{"text": "x", "score": score} for score in (1, 2, 3)]
    prepared = prepare(rows, {"prompt": {"template": "{q} {text}", "conditions": {"q": condition}}}, holdout=rows[:1])
    assert prepared.texts("train") == ["low x", "low x", "high x"]


@pytest.mark.parametrize("tokenizer", ["gpt2", "llama_like"])
@pytest.mark.parametrize(
    "template",
    ["<|startoftext|>Q: {q}, A: {text}", "Q: {q}\n\n{text}", "{q}\n  {text}", "<s>{q} A: {text}", "{text} {q}"],
)
def test_the_prompt_for_generating_is_the_one_that_training_saw(prepare, request, tokenizer, template):
    rows = [{"q": "the cat?", "text": "small dog ran"}]
    settings = {"prompt.template": template, "data.text": "text"}
    prepared = prepare(rows, settings, request.getfixturevalue(tokenizer), holdout=rows)
    [(ids, mask)] = prepared.examples("train")
    assert prepared.prompt_format.prompt_ids(prepared.encoder, {"q": "the cat?"}) == ids[: mask.index(True)]
    begun = prepared.prompt_format.prompt_ids(prepared.encoder, {"q": "the cat?"}, "small dog")
    assert len(begun) > mask.index(True)
    assert begun == ids[: len(begun)]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"sim": "top"}, "Its levels are low, medium, high"),
        ({"sim": "low", "aes": "low"}, "no condition aes. It has sim"),
        ({}, r"--condition sim=low\|medium\|high"),
    ],
)
def test_a_wrong_condition_lists_the_right_ones(prepare, captions, conditioned, values, message):
    prepared = prepare(captions, conditioned)
    with pytest.raises(KilnError, match=message):
        prepared.prompt_format.prompt_ids(prepared.encoder, values)


def test_a_model_without_the_file_takes_plain_text(prepare, tmp_path):
    encoder = prepare(["x"]).encoder
    assert load_prompt_format(tmp_path).prompt_ids(encoder, {}) == [50256]
    assert load_prompt_format(tmp_path).prompt_ids(encoder, {}, "Hello world") == [50256, 15496, 995]


def test_the_holdout_rule_ships_with_the_template(prepare, captions, conditioned):
    saved = json.loads((prepare(captions, conditioned).tokens.path / PROMPT_FORMAT_FILE).read_text())
    assert saved["template"] == conditioned["prompt.template"]
    assert saved["holdout"] == {"version": 1, "fraction": 0.2, "seed": 0, "group_by": "image"}


@pytest.mark.parametrize(("content", "message"), [('{"format": 99}', "newer lmkiln"), ("[", "damaged")])
def test_an_unreadable_file_is_refused(tmp_path, content, message):
    (tmp_path / PROMPT_FORMAT_FILE).write_text(content)
    with pytest.raises(KilnError, match=message):
        load_prompt_format(tmp_path)
