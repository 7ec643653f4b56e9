import pytest

from lmkiln.runtime.errors import KilnError


def asking(**condition):
    return {"prompt": {"template": "{level}: {text}", "conditions": {"level": {"column": "value", **condition}}}}


def rows_of(*values):
    return [{"text": "x", "value": value} for value in values]


def test_fixed_thresholds_cut_where_they_say_and_an_empty_level_is_reported(prepare):
    settings = asking(thresholds=[2, 4, 9], levels=["bad", "fair", "good", "best"])
    prepared = prepare(rows_of(2, 2.1, 4, 5), settings, holdout=rows_of(10))
    assert prepared.texts() == ["bad: x", "fair: x", "fair: x", "good: x", "best: x"]
    assert "No training example has level=best" in prepared.report()


def test_tied_percentiles_are_reported(prepare):
    settings = asking(percentiles=[33, 66], levels=["low", "medium", "high"])
    report = prepare(rows_of(1, 5, 5, 5, 5, 9), settings, holdout=rows_of(1)).report()
    assert "The percentiles 33 and 66 of level are tied at 5." in report
    assert "No training example has level=medium" in report


def test_categories_are_found_on_the_training_side(prepare):
    prepared = prepare(rows_of("10", " 2", "2.0", "{text}"), asking(), holdout=rows_of("2", "new"))
    assert prepared.prompt_format.levels == {"level": ["2", "10", "{text}"]}
    assert prepared.texts() == ["10: x", "2: x", "2: x", "{text}: x", "2: x", "new: x"]
    assert "Condition level (categories): 2 3, 10 1, {text} 1" in prepared.report()
    assert "In 1 of the held-out examples, level has a value" in prepared.report(markdown=True)


def test_listed_categories_keep_their_order(prepare):
    prepared = prepare(rows_of(1, 3.0), asking(levels=[3, 2, 1]), holdout=rows_of(1))
    assert prepared.prompt_format.levels == {"level": ["3", "2", "1"]}
    assert prepared.texts("train") == ["1: x", "3: x"]


@pytest.mark.parametrize(
    ("values", "condition", "message"),
    [
        (["a", None], {}, "line 2: the category value is missing"),
        (["a", " "], {"levels": ["a"]}, "line 2: the category value is missing"),
        (["a", "A"], {"levels": ["a", "b"]}, "line 2: value is 'A', but its levels are a.* b"),
        (range(51), {}, "over 50 values"),
    ],
)
def test_a_wrong_category_stops_the_run(prepare, values, condition, message):
    with pytest.raises(KilnError, match=message):
        prepare(rows_of(*values), asking(**condition), holdout=rows_of("a")).texts()


def test_braces_in_the_data_are_text(prepare):
    rows = [{"text": "{q} }{", "q": "{text} {0} {{"}]
    assert prepare(rows, {"prompt.template": "{{{q}}} {text}"}, holdout=rows).texts("train") == [
        "{{text} {0} {{} {q} }{"
    ]
