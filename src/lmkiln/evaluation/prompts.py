"""The prompts that a run's samples are drawn from."""

from collections.abc import Iterator
from itertools import cycle, islice, product
from math import prod

import pyarrow as pa

from lmkiln.data.chats import MESSAGES, chats_of
from lmkiln.data.templates import PromptFormat
from lmkiln.data.tokens import Tokens
from lmkiln.tokenizer.chat_turns import Chat

MOST_COMBINATIONS = 64
# From fewer, a model does not learn how one begins, and would start in the middle of a word.
FEWEST_DOCUMENTS = 100
PASSAGE_TOKENS = 8


def has_few_beginnings(holdout: Tokens) -> bool:
    return not holdout.prompted and holdout.documents_of_both_splits < FEWEST_DOCUMENTS


def held_out_prompts(holdout: Tokens, count: int) -> list[list[int]]:
    """What stands before the text in some held-out examples; for plain text, the start of a document or a passage."""
    if has_few_beginnings(holdout):
        passages = map(holdout.example, islice(cycle(holdout.by_hash()), count))
        return [ids[: min(PASSAGE_TOKENS, len(ids) // 2 + 1)].tolist() for ids, _ in passages]
    if not holdout.prompted:
        return [[holdout.opening_id]] * count
    examples = map(holdout.example, islice(holdout.by_hash(), count))
    return [ids[: loss_mask.argmax()].tolist() for ids, loss_mask in examples]


def held_out_chats(rows: pa.RecordBatch) -> Iterator[Chat]:
    """Each up to an answer that is learned: its first call if it has one, and otherwise its first."""
    for messages, tools in chats_of(rows[MESSAGES]):
        learned = [at for at, each in enumerate(messages) if at and each["role"] == "assistant" and "train" not in each]
        if places := [at for at in learned if "tool_calls" in messages[at]] or learned:
            yield Chat([{key: each[key] for key in each if key != "train"} for each in messages[: places[0]]], tools)


def held_out_values(rows: pa.RecordBatch, prompt_format: PromptFormat) -> Iterator[dict[str, str]]:
    """What each row puts into the template, unless it has a level that training lacked."""
    for values in pa.table(prompt_format.values_of(rows)).to_pylist():
        if all(values[name] in levels for name, levels in prompt_format.levels.items()):
            yield values


def every_combination(levels: dict[str, list[str]]) -> list[dict[str, str]]:
    return [dict(zip(levels, chosen, strict=True)) for chosen in product(*levels.values())]


def level_combinations(levels: dict[str, list[str]]) -> list[dict[str, str]]:
    """All of them; if they are too many, each level of each condition beside the others' middle ones."""
    if prod(map(len, levels.values())) <= MOST_COMBINATIONS:
        return every_combination(levels)
    middle = {name: choices[len(choices) // 2] for name, choices in levels.items()}
    return [middle | {name: level} for name, choices in levels.items() for level in choices]
