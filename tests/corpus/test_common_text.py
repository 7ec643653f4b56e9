"""Whatever two recipes differ in, the text that they are compared on is in neither's training data."""

import csv
import random
import re
from inspect import unwrap

import pytest

from lmkiln.corpus import holdout_rules
from lmkiln.corpus.cleaning import resolve_cleaning
from lmkiln.corpus.common_text import CommonText
from lmkiln.corpus.documents import read_documents
from lmkiln.corpus.framing import fit_framing
from lmkiln.corpus.held_out import SCORED_BYTES, HeldOut
from lmkiln.corpus.holdout_rules import HoldoutRule, inherited_rules
from lmkiln.errors import KilnError
from lmkiln.recipe.loading import load_recipe
from lmkiln.tasks.download import download
from lmkiln.tasks.preprocess import preprocess

ASKED = {"prompt.template": "{question} {text}"}
SCORED = {
    "prompt.template": "{level} {text}",
    "prompt.conditions.level": {"column": "score", "percentiles": [50], "levels": ["low", "high"]},
}


class Trained:
    """A recipe as it was prepared, and the rule as the registry would give it back."""

    def __init__(self, source, overrides, parent=None):
        spec = load_recipe([], {"name": "x", "data.source": source, "data.holdout.fraction": 0.4} | overrides)
        inputs = unwrap(download)(spec.data, spec.tokenizer, spec.model)
        self.documents = unwrap(preprocess)(inputs, spec.data, spec.prompt)
        self.text = CommonText(HeldOut(self.documents, spec.prompt), inputs.holdout or inputs.data, spec.data)
        self.framing = fit_framing(self.documents, spec.prompt)
        rule = HoldoutRule.of(self.documents, spec.data, spec.prompt)
        rule = rule.with_hashes(self.documents, resolve_cleaning(spec.data))
        rules = inherited_rules(rule, parent.rules if parent else [])
        self.rules = [HoldoutRule.model_validate_json(rule.model_dump_json()) for rule in rules]

    def marks(self, holdout):
        return marks_in(row for batch in read_documents(self.documents) for row in side(batch, holdout))

    def common_with(self, champion):
        rows = self.text.rows([*self.rules, *champion.rules])
        return marks_in(rows.to_pylist() if rows else [])


def side(batch, holdout):
    return [row for row in batch.to_pylist() if row["holdout"] == holdout]


def marks_in(rows):
    """Every line of the data has a number of its own, which no cleaner changes."""
    return {int(mark) for row in rows for mark in re.findall(r"mark(\d+)", row["text"])}


def write_table(path, numbers):
    with path.open("w", newline="") as file:
        rows = ([f"A  text mark{n} here.", f"Why {n % 7}?", n // 3, n * 37 % 101] for n in numbers)
        csv.writer(file).writerows([["text", "question", "image", "score"], *rows])
    return str(path)


def write_books(folder, numbers):
    folder.mkdir(exist_ok=True)
    for book in numbers:
        lines = (f"Line mark{book * 1000 + n} {'word ' * random.Random(n).randrange(20)}\n" for n in range(150))
        (folder / f"{book}.txt").write_text("".join(lines))
    return str(folder)


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ({}, {}),
        ({"data.holdout.seed": 1}, {}),
        ({"data.holdout.fraction": 0.1}, {}),
        ({"data.holdout.group_by": "image"}, {}),
        ({}, {"data.holdout.group_by": "image"}),
        ({"data.clean": ["collapse_whitespace", "strip_final_period"]}, {}),
        (
            {"data.holdout.group_by": "image", "data.clean": ["strip_final_period"]},
            {"data.clean": "collapse_whitespace"},
        ),
        (ASKED, {}),
        (SCORED, ASKED),
        (ASKED | {"data.holdout.seed": 2}, SCORED),
    ],
)
def test_the_common_text_is_exactly_what_both_recipes_would_hold_out_today(tmp_path, then, now):
    champion = Trained(write_table(tmp_path / "a.csv", range(300)), then)
    grown = write_table(tmp_path / "a.csv", range(600))
    candidate = Trained(grown, now)
    common = candidate.common_with(champion)
    assert not common & (champion.marks(holdout=False) | candidate.marks(holdout=False))
    assert common == Trained(grown, then).marks(holdout=True) & candidate.marks(holdout=True)
    assert min(common) < 300 < max(common)


def test_one_answer_to_two_questions_is_two_examples(tmp_path):
    (tmp_path / "a.csv").write_text("question,text\n" + "".join(f"Is it {n}?,yes\n" for n in range(200)))
    champion, candidate = (Trained(tmp_path / "a.csv", ASKED | {"data.holdout.seed": seed}) for seed in (0, 1))
    held_out = [
        {row["column:question"] for batch in read_documents(each.documents) for row in side(batch, True)}
        for each in (champion, candidate)
    ]
    assert set(candidate.text.rows(champion.rules)["column:question"].to_pylist()) == set.intersection(*held_out)


def test_a_champion_is_never_asked_a_question_that_it_trained_on(tmp_path):
    (tmp_path / "a.csv").write_text("question,text\n" + "".join(f"Is it {n}?,answer {n % 20}\n" for n in range(400)))
    champion, candidate = Trained(tmp_path / "a.csv", ASKED), Trained(tmp_path / "a.csv", {"prompt.template": "{text}"})
    _, theirs = candidate.text.for_template(candidate.text.rows(champion.rules), champion.framing, champion.rules[0])
    held_out = {row["column:question"] for batch in read_documents(champion.documents) for row in side(batch, True)}
    asked = theirs["column:question"].to_pylist()
    assert set(asked) < held_out
    assert len(set(asked)) == len(asked) > 20


def test_a_warm_start_has_seen_what_its_ancestors_trained_on(tmp_path):
    source = write_table(tmp_path / "a.csv", range(600))
    grandparent = Trained(source, {"data.holdout.seed": 1})
    champion = Trained(source, {}, Trained(source, {}, grandparent))
    common = Trained(source, {}).common_with(champion)
    assert common == grandparent.marks(holdout=True) & champion.marks(holdout=True) != champion.marks(holdout=True)
    assert len(champion.rules) == 2


@pytest.mark.parametrize("most_hashes", [2**16, 8])
def test_a_file_that_moves_from_training_to_an_own_holdout_is_not_scored(tmp_path, monkeypatch, most_hashes):
    monkeypatch.setattr(holdout_rules, "MOST_HASHES", most_hashes)
    first, second, third = (
        {"data.holdout.source": write_books(tmp_path / f"h{n}", range(n, n + 3))} for n in (0, 2, 3)
    )
    parent = Trained(write_books(tmp_path / "a", [3, 9]), first)
    champion = Trained(write_books(tmp_path / "b", [9]), second, parent)
    candidate = Trained(write_books(tmp_path / "c", [5, 9]), third)
    common = candidate.common_with(champion)
    # The champion's parent trained on book 3, and the candidate on a copy of book 5.
    assert {mark // 1000 for mark in common} == {4}
    assert len(common) == 150 or most_hashes == 8
    assert len(champion.rules) == 1


def test_whole_books_held_out_match_the_passages_of_a_fraction(tmp_path):
    books = write_books(tmp_path / "books", range(6))
    champion = Trained(books, {})
    own = {"data.holdout.source": write_books(tmp_path / "own", range(3))}
    candidate = Trained(write_books(tmp_path / "rest", range(3, 6)), own)
    expected = {mark for mark in champion.marks(holdout=True) if mark < 3000}
    assert candidate.common_with(champion) == champion.common_with(candidate) == expected != set()


def test_after_an_own_cleaner_is_edited_only_text_that_it_leaves_as_before_is_scored(tmp_path):
    source, cleaner = write_table(tmp_path / "a.csv", range(400)), tmp_path / "mine.py"
    cleaner.write_text("def tidy(text):\n    return text\n")
    champion = Trained(source, {"data.clean": f"{cleaner}:tidy"})
    cleaner.write_text("def tidy(text):\n    return text.replace('0 here', '0 there')\n")
    common = Trained(source, {"data.clean": f"{cleaner}:tidy"}).common_with(champion)
    assert common == {mark for mark in champion.marks(holdout=True) if mark % 10}


def test_a_champion_is_given_the_columns_of_its_own_template(tmp_path):
    source = write_table(tmp_path / "a.csv", range(200))
    champion, candidate = Trained(source, SCORED), Trained(source, ASKED)
    rows, theirs = candidate.text.for_template(candidate.text.rows(champion.rules), champion.framing, champion.rules[0])
    assert rows["text"] == theirs["text"]
    assert theirs["column:score"].to_pylist() == [marks_in([row]).pop() * 37 % 101 for row in rows.to_pylist()] != []


def test_a_rule_whose_column_has_gone_says_so(tmp_path):
    champion = Trained(write_table(tmp_path / "a.csv", range(50)), {"data.holdout.group_by": "image"})
    (tmp_path / "a.csv").write_text("text,other\n" + "".join(f"mark{n} x,1\n" for n in range(50)))
    with pytest.raises(KilnError, match="image"):
        Trained(tmp_path / "a.csv", {}).common_with(champion)


def test_a_large_holdout_is_sampled_in_stretches_of_its_own_text(tmp_path):
    (tmp_path / "own.txt").write_text(book := "".join(f"Line mark{n} of one long book.\n" for n in range(40_000)))
    held_out = Trained(write_books(tmp_path / "a", [0]), {"data.holdout.source": tmp_path / "own.txt"}).text.held_out
    texts = held_out.scored_rows()["text"].to_pylist()
    assert SCORED_BYTES <= sum(map(len, texts)) < SCORED_BYTES * 1.2
    assert all(text in book for text in texts)
    assert len(texts) >= 12
    assert sorted(map(len, texts))[len(texts) // 2] > 6000
