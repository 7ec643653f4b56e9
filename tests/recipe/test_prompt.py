import pytest

from lmkiln.recipe.loading import load_recipe
from lmkiln.runtime.errors import KilnError


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("prompt.template", "{sim} {aes} {iqa}", "must hold {text} once"),
        ("prompt.template", "{sim} {aes} {iqa} {text} {text}", "must hold {text} once"),
        ("prompt.template", "{sim} {aes} {text}", "no place for the condition iqa"),
        ("prompt.template", '{"a": 1} {text}', "for braces in the wording"),
        ("prompt.template", "{text} }", "no partner"),
        ("prompt.conditions.sim.percentiles", [66, 33], "must rise"),
        ("prompt.conditions.sim.percentiles", [0.33, 0.66], "count from 0 to 100"),
        ("prompt.conditions.sim.levels", ["low", "high"], "need 3 levels"),
        ("prompt.conditions.sim.levels", ["low", "low", "high"], "its own name"),
        ("prompt.conditions.sim.levels", None, "need 3 levels"),
        ("prompt.conditions.sim", {"percentiles": [33, 66], "thresholds": [1, 2]}, "percentiles or thresholds"),
        ("prompt.conditions.sim", {"percentiles": None, "thresholds": [2, 2]}, "thresholds must rise"),
        ("prompt.conditions.sim", {"percentiles": None, "levels": ["a", "a"]}, "listed twice"),
        ("tokenizer.chat_template", "template.jinja", "Give chatml, or the text"),
    ],
)
def test_a_mistake_in_the_prompt_is_named(key, value, message):
    with pytest.raises(KilnError, match=message):
        load_recipe("coco", {key: value})


def test_placeholders_that_are_no_conditions_are_columns():
    prompt = load_recipe("coco-captions", {"prompt.template": "{{x}} {a.b} {a.b} {0} {text}"}).prompt
    assert prompt.columns == ["a.b", "0"]
