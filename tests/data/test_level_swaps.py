import numpy as np

from lmkiln.data.holdout import HeldOut
from lmkiln.data.tokens import open_tokens
from lmkiln.evaluation.conditions import level_swaps


def held_out_rows(prepared):
    return HeldOut(prepared.documents, prepared.spec.prompt).sample()


def test_each_level_takes_the_place_of_the_true_one(prepare, captions, conditioned):
    rows = [row | {"kind": ["photo", "oil painting"][number % 2]} for number, row in enumerate(captions)]
    second = {"prompt.template": "{kind}, {sim}: {text}", "prompt.conditions.kind": {"column": "kind"}}
    prepared = prepare(rows, conditioned | second)
    lowest = list(open_tokens(prepared.tokens, "holdout").by_hash())[:7]
    held_out, decode = prepared.examples("holdout"), prepared.encoder.decode
    swaps = list(level_swaps(held_out_rows(prepared)[:7], prepared.encoder, prepared.prompt_format))
    assert {swap.name: swap.levels for swap in swaps} == prepared.prompt_format.levels
    for swap in swaps:
        for row, (index, true) in enumerate(zip(lowest, swap.true_levels, strict=True)):
            own_ids, own_mask = map(np.array, held_out[index])
            for level, examples in zip(swap.levels, swap.examples, strict=True):
                ids, mask = examples[row]
                assert decode(ids) == decode(own_ids).replace(swap.levels[true], level, 1)
                assert ids[mask].tolist() == own_ids[own_mask].tolist()


def test_a_category_that_training_never_saw_is_left_out(prepare):
    rows = [{"text": "x", "kind": kind} for kind in "abc"]
    prompt = {"template": "{kind}: {text}", "conditions": {"kind": {"column": "kind"}}}
    prepared = prepare(rows[:2], {"prompt": prompt}, holdout=rows[1:])
    [swap] = level_swaps(held_out_rows(prepared), prepared.encoder, prepared.prompt_format)
    assert swap.true_levels.tolist() == [1]
    assert list(map(len, swap.examples)) == [1, 1]
