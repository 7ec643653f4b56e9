import pytest

from lmkiln.runtime.errors import KilnError


@pytest.fixture
def scores(read):
    def scores(cells, delimiter="\t", **settings):
        content = "".join(f"{text}{delimiter}{cell}\n" for text, cell in [("text", "n"), *(("a b", c) for c in cells)])
        return read("a.csv", content, numeric=["n"], **settings).columns["n"]

    return scores


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["0.5", " -2 ", "+1e3", ".5", "1.234"], [0.5, -2, 1000, 0.5, 1.234]),
        (["0,5", "1,234", "-2,5E-1"], [0.5, 1.234, -0.25]),
        (["1.234,5", "1 234,5", "1'234.5", "1,234,567"], [1234.5, 1234.5, 1234.5, 1234567]),
        (["", "NA", "nan", "#N/A", "1"], [None, None, None, None, 1]),
    ],
)
def test_numbers_that_can_mean_one_thing(scores, cells, expected):
    assert scores(cells) == expected


@pytest.mark.parametrize(
    ("cells", "delimiter", "with_point", "with_comma"),
    [(["1,234", "12"], "\t", 1234, 1.234), (["1.234", "12"], ";", 1.234, 1234)],
)
def test_a_number_that_can_mean_two_is_refused_until_the_recipe_says(scores, cells, delimiter, with_point, with_comma):
    with pytest.raises(KilnError, match=r"(?s)line 2: 1.234 .*data\.decimal"):
        scores(cells, delimiter)
    assert scores(cells, delimiter, decimal="point")[0] == with_point
    assert scores(cells, delimiter, decimal="comma")[0] == with_comma


def test_a_comma_in_a_later_batch_puts_an_earlier_point_in_doubt(scores, shrink):
    shrink(BATCH_BYTES=50)
    with pytest.raises(KilnError, match=r"line 2: 1\.234"):
        scores(["1.234", *["1"] * 50, "0,5"])


@pytest.mark.parametrize("cell", ["high", "5%", "inf", "1e999", "1,2,3", "#DIV/0!"])
def test_what_is_no_number_is_a_broken_line(scores, cell):
    with pytest.raises(KilnError, match=r"line 3: .* not a finite number"):
        scores(["1", cell])
    assert scores(["1", cell, "2"], on_error="skip") == [1, 2]


def test_json_numbers_are_not_subject_to_the_decimal_setting(read):
    assert read("a.json", '[{"text": "a", "n": 1.234}]', numeric=["n"], decimal="comma").columns["n"] == [1.234]
