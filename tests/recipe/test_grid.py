import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.recipe.grid import load_trials, split_grid
from lmkiln.runtime.errors import KilnError


def test_commas_part_values_unless_they_lie_in_brackets_quotes_or_a_template():
    words = ["train.lr=1e-3,3e-3", "train.warmup=5%,10", "data.clean=[a,b]", "x=[a,b],[c]", "y='a,b'", "train.steps=9"]
    assert split_grid(["demo", *words, "prompt.template=One, two: {text}", "data.delimiter=,"]) == (
        ["demo"],
        {"train.lr": [0.001, 0.003], "train.warmup": ["5%", 10], "x": [["a", "b"], ["c"]]},
        {"data.clean": ["a", "b"], "y": "a,b", "train.steps": 9}
        | {"prompt.template": "One, two: {text}", "data.delimiter": ","},
    )


@settings(max_examples=30)
@given(st.lists(st.integers() | st.text("a, []{}:'\"") | st.lists(st.integers(), max_size=2), min_size=2, max_size=4))
def test_values_written_as_json_come_back(values):
    assert split_grid(["demo", "key=" + ",".join(map(json.dumps, values))])[1] == {"key": values}


def test_every_combination_is_one_trial():
    trials = load_trials("demo", {"train.lr": [1e-3, 3e-3, 0.001], "model.depth": [2, 4]}, {"train.steps": 7})
    assert [(t.spec.train.lr, t.spec.model.depth, t.spec.train.steps) for t in trials] == [
        (lr, depth, 7) for lr in (1e-3, 3e-3) for depth in (2, 4)
    ]
    assert trials[1].label == "train.lr=0.001 model.depth=4"


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({}, "needs a setting with several values"),
        ({"train.lr": [1e-3, -1]}, "train.lr"),
        ({"train.lrr": [1, 2]}, "Did you mean"),
        ({"train.lr": "1,2"}, "must be a list"),
        ({"data.dedup": ["none", "exact"]}, "different text"),
        ({"name": ["a", "b"]}, "one model"),
        ({"train.steps": [1, 2]}, "given twice"),
        ({"train.seed": range(100), "train.warmup": range(100)}, "10,000 combinations"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(grid, message):
    with pytest.raises(KilnError, match=message):
        load_trials("demo", grid, {"train.steps": 5})
