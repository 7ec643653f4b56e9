import pytest

from lmkiln.recipe.loading import load_recipe
from lmkiln.runtime.errors import KilnError


def load(**settings):
    return load_recipe([], {"name": "test", "data.source": "texts", **settings})


def test_the_tokenizer_is_its_source_else_the_models_own_else_trained():
    model = {"pretrained": "owner/model", "revision": "v1"}
    specs = [load(model=model, tokenizer={"source": "owner/words"}), load(model=model), load()]
    assert [spec.tokenizer.repo_for(spec.model) for spec in specs] == [
        ("owner/words", None),
        ("owner/model", "v1"),
        None,
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer": {"kind": "bpe", "source": "owner/words"}}, "is not trained"),
        ({"tokenizer": {"kind": "pretrained"}}, "but which one"),
        ({"tokenizer": {"pattern": "gpt2"}}, "describe a source"),
        ({"tokenizer": {"vocab_size": 500}, "model": {"pretrained": "owner/model"}}, "only the ids of its own"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(KilnError, match=message):
        load(**settings)
