"""Trains a tokenizer of any kind on a sample of text."""

import math
import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.errors import KilnError
from lmkiln.lifeline import interruptibly
from lmkiln.tokenizer.columns import string_buffers
from lmkiln.tokenizer.definition import Definition
from lmkiln.tokenizer.special_tokens import END_TOKEN, prepare_for_training
from lmkiln.tokenizer.train_bpe import train_bpe
from lmkiln.tokenizer.train_unigram import train_unigram
from lmkiln.tokenizer.train_whitespace import train_whitespace

# Each kind's trainer, and the fewest tokens that it can make do with.
TRAINERS = {"bpe": (train_bpe, 256), "unigram": (train_unigram, 258), "whitespace": (train_whitespace, 2)}


def train(
    kind: str, sample: Iterable[pa.Array], vocab_size: int | None, special_tokens: list[str], corpus_bytes: int = 0
) -> tuple[Definition, list[str]]:
    """Also returns notes for the report. The special tokens take the last ids, and stay out of the model."""
    trainer, fewest = TRAINERS[kind]
    specials = list(dict.fromkeys([END_TOKEN, *special_tokens]))
    if vocab_size and vocab_size < fewest + len(specials):
        raise KilnError(
            f"tokenizer.vocab_size is {vocab_size}, but a {kind} tokenizer with its special tokens needs at least "
            f"{fewest + len(specials)}. Raise it."
        )
    batches = [between_spellings(texts, specials) for texts in sample]
    if not (sample_bytes := sum(len(string_buffers(texts)[0]) for texts in batches)):
        raise KilnError("The sample has no text to train a tokenizer on. Raise tokenizer.sample_mb, or add data.")
    size = vocab_size or _default_size(kind, max(sample_bytes, corpus_bytes))
    definition = interruptibly(lambda: trainer(batches, max(size - len(specials), fewest)))
    definition.config["eos_token"] = END_TOKEN
    prepare_for_training(definition, special_tokens)
    if vocab_size and definition.vocab_size < vocab_size:
        return definition, [
            f"The text has only enough for {definition.vocab_size:,} of the {vocab_size:,} tokens asked."
        ]
    return definition, []


def between_spellings(texts: pa.Array, special_tokens: list[str]) -> pa.Array:
    """A template's special tokens never reach the model, which should spend nothing on their spellings."""
    data = string_buffers(texts)[0].tobytes()
    spelled = sorted((token for token in special_tokens if token.encode() in data), key=len, reverse=True)
    return pc.split_pattern_regex(texts, "|".join(map(re.escape, spelled))).flatten() if spelled else texts


def _default_size(kind: str, corpus_bytes: int) -> int:
    """A small corpus feeds only a small model, which a large vocabulary would turn into little but its head."""
    if kind == "whitespace":
        return 2**16
    return 2 ** min(max(round(math.log2(0.6 * math.sqrt(corpus_bytes))), 10), 15)
