import random
from collections import Counter

import numpy as np
import pytest

from lmkiln.data.documents import in_split, read_documents
from lmkiln.data.exclusion import Questions, by_age, without_duplicates, without_questions
from lmkiln.data.fingerprints import fingerprint_documents
from lmkiln.data.mixing import MixedSet, MixedTokens, mixed_tokens
from lmkiln.data.tokenizing import tokenize
from lmkiln.data.tokens import open_tokens
from lmkiln.recipe.loading import load_recipe
from lmkiln.runtime.errors import KilnError

QUESTION = "Which of these metals is liquid at the temperature of a room?"


@pytest.fixture
def parts(prepare, smollm, book, chats, sentences):
    data = {"book": book(900), "chats": chats(150), "lines": sentences(300, seed=5)}
    return {name: tokenize(prepare(rows).documents, smollm, None) for name, rows in data.items()}


def mixed(parts, weights):
    return MixedSet(MixedTokens(mixed_tokens(list(zip(parts, parts.values(), weights, strict=True))), "train"), 256)


def training_texts(documents):
    return [
        text for rows in read_documents(documents) for text in rows["text"].filter(in_split(rows, "train")).to_pylist()
    ]


def test_each_part_has_its_share_of_the_tokens_and_each_row_once_an_epoch(parts):
    for seed in range(6):
        draw = random.Random(seed)
        weights = [1, 1, 1] if seed == 0 else [draw.uniform(0.05, 3) for _ in parts]
        data, batch_size = mixed(parts, weights), draw.choice([3, 8, 32])
        steps = [data.numbers(step, batch_size, seed) for step in range(600 // batch_size)]
        assert {len(each) for each in steps} == {batch_size}
        numbers = np.concatenate(steps)
        tokens = [data.examples(numbers[numbers % 3 == which]).lengths.sum() for which in range(3)]
        assert np.divide(tokens, sum(tokens)) == pytest.approx(np.divide(weights, sum(weights)), abs=0.005)
        assert list(data.tokens_by_part(len(numbers), seed).values()) == pytest.approx(tokens, rel=0.03)
        for which, part in enumerate(data.parts):
            seen = Counter((numbers[numbers % 3 == which] // 3).tolist())
            assert max(seen.values()) - min(seen[row] for row in range(len(part))) <= 1


def test_a_step_is_the_same_whatever_steps_were_made_before(parts):
    in_order = mixed(parts, [3, 1, 2])
    wanted = [in_order.step(step, 5, 1) for step in range(80)]
    for step in (79, 3, 40):
        found = mixed(parts, [3, 1, 2]).step(step, 5, 1)
        assert np.array_equal(found.inputs, wanted[step].inputs) and np.array_equal(found.targets, wanted[step].targets)


def test_in_a_mixed_step_text_is_learned_whole_and_a_chat_only_in_its_answers(parts):
    data = mixed(parts, [1, 1, 1])
    numbers = np.sort(data.numbers(0, 12, 0))
    examples = data.examples(numbers)
    for row, number in enumerate(sorted(numbers, key=lambda number: number % 3)):
        learned = examples.targets[row][examples.targets[row] >= 0]
        if number % 3 == 1:
            ids, mask = (each[:257] for each in open_tokens(parts["chats"], "train").example(number // 3))
            assert learned.tolist() == ids[mask].tolist() != ids[1:].tolist()
        else:
            assert len(learned) == examples.lengths[row]


def test_an_epoch_ends_when_the_first_part_has_been_seen(parts):
    data = mixed(parts, [1, 1, 20])
    assert data.tokens_by_part(len(data), 0)["lines"] == pytest.approx(parts["lines"].train_tokens, rel=0.05)


def test_a_later_part_loses_what_an_earlier_one_has(prepare, sentences):
    shared, own = sentences(40), sentences(60, seed=1)
    first, second = (prepare(rows, {"data.dedup": "exact"}).documents for rows in (shared, own + shared + own[:5]))
    left = without_duplicates(second, [first], "exact")
    assert training_texts(left) == training_texts(prepare(own).documents)
    assert (left.documents, left.counts["dropped"]["exact duplicate"]["count"]) == (60, 45)


def test_questions_are_kept_out_of_training_however_they_are_spelled(prepare, sentences):
    spelled = [f"Quiz. {QUESTION.upper()} Mercury", QUESTION.replace(" ", "\n", 3)[:-1], "Who wrote Emma? Jane Austen."]
    harmless = ["Who wrote Emma? Nobody knows.", QUESTION[:40]]
    documents = prepare(sentences(50) + spelled + harmless, holdout=sentences(5, seed=3)).documents
    left = without_questions(
        documents, [Questions("quiz", [([QUESTION], "mercury"), (["Who wrote Emma?"], "Jane Austen")])]
    )
    assert training_texts(left) == sentences(50) + harmless
    assert left.counts["dropped"]["holds a question of the task quiz"]["count"] == 3
    assert left.train_bytes == sum(len(text.encode()) for text in training_texts(left))


def test_a_book_loses_only_the_passage_with_the_question(prepare, book, gpt2):
    documents = prepare(f"{book(400)}{QUESTION}\n{book(400, seed=1)}", {"data.holdout.fraction": 1e-9}).documents
    left = without_questions(documents, [Questions("quiz", [([QUESTION], "mercury")])])
    assert QUESTION not in "".join(training_texts(left)) and left.train_bytes > 0.8 * documents.train_bytes
    tokens = open_tokens(tokenize(left, gpt2, None), "train")
    # The text before the gap does not run on into the text after it.
    assert np.count_nonzero(tokens.stream(0, tokens.stream_length) == tokens.end_id) == 2


def test_new_and_old_text_make_up_the_training_split(prepare, sentences):
    old, new = sentences(200), sentences(30, seed=1)
    seen, today = fingerprint_documents(prepare(old).documents, ())["train"], prepare(old + new).documents
    young, aged = (training_texts(by_age(today, seen, is_new)) for is_new in (True, False))
    assert aged + young == training_texts(today) and set(young) <= set(new) and set(aged) <= set(old)


def test_a_part_takes_the_defaults_of_data_and_its_own_paths(tmp_path):
    (tmp_path / "r.yaml").write_text(
        "name: m\ndata:\n  dedup: exact\n  filters: [gopher]\n  holdout: {seed: 3}\n  mix:\n"
        "    a: {source: a/, weight: 3, filters: [], holdout: {fraction: 0.2}}\n    b: {source: b.txt, dedup: none}\n"
    )
    spec = load_recipe(tmp_path / "r.yaml", {"data.mix.b.weight": 2})
    a, b = (part.data for part in spec.parts.values())
    assert (a.source, a.dedup, a.filters, a.holdout.seed, a.holdout.fraction) == (
        str(tmp_path / "a"),
        "exact",
        [],
        3,
        0.2,
    )
    assert (b.dedup, b.filters, spec.shares) == ("none", ["gopher"], {"a": 0.6, "b": 0.4})


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        ({"data.mix.a.weight": 0}, "data.mix.a.weight is 0"),
        ({"data.mix.a.weight": -1}, "greater than 0"),
        ({"data.mix.b.weight": 1}, "data.mix.b.source is missing"),
        ({"data.mix.a.wieght": 1}, "Did you mean data.mix.a.weight"),
        ({"data.source": "x", "data.mix.a.source": "y"}, "source or mix"),
        ({"data.mix": None}, "data.source is missing"),
        ({"data.min_chars": 9, "data.mix.a.max_chars": 5}, "the part a is wrong"),
        ({"prompt.template": "Q: {text}"}, "cannot be used with data.mix"),
    ],
)
def test_a_wrong_mix_is_refused(tmp_path, overrides, says):
    (tmp_path / "r.yaml").write_text("name: m\ndata: {mix: {a: {source: a.txt}}}")
    with pytest.raises(KilnError, match=says):
        load_recipe(tmp_path / "r.yaml", overrides)
