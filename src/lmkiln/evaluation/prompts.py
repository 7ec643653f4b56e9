"""The prompts that a run's samples are drawn from."""

from itertools import islice, product
from math import prod

from lmkiln.corpus.tokens import Tokens

MOST_COMBINATIONS = 64


def held_out_prompts(holdout: Tokens, count: int) -> list[list[int]]:
    """What stands before the text in some held-out examples; for plain text, the start of a document."""
    if not holdout.prompted:
        return [[holdout.opening_id]] * count
    examples = map(holdout.example, islice(holdout.by_hash(), count))
    return [ids[: loss_mask.argmax()].tolist() for ids, loss_mask in examples]


def every_combination(levels: dict[str, list[str]]) -> list[dict[str, str]]:
    return [dict(zip(levels, chosen, strict=True)) for chosen in product(*levels.values())]


def level_combinations(levels: dict[str, list[str]]) -> list[dict[str, str]]:
    """All of them; if they are too many, each level of each condition beside the others' middle ones."""
    if prod(map(len, levels.values())) <= MOST_COMBINATIONS:
        return every_combination(levels)
    middle = {name: choices[len(choices) // 2] for name, choices in levels.items()}
    return [middle | {name: level} for name, choices in levels.items() for level in choices]
