"""Trains a tokenizer on a sample of text: byte-level BPE with rustbpe, unigram with sentencepiece, or whole words."""

import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import rustbpe
import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.processes import interruptibly
from lmkiln.tokenizer.byte_level import bpe_from_ranks
from lmkiln.tokenizer.definition import Definition
from lmkiln.tokenizer.importers.sentencepiece_model import define_model, parse_model
from lmkiln.tokenizer.ragged import string_buffers
from lmkiln.tokenizer.special_tokens import END_TOKEN, add_special_tokens, prepare_for_training

# GPT-2's pattern without its look-ahead, which would force a slow regex engine. A NUL marks each cut instead.
WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}\x00]+|\s+"
BYTES_PER_TASK = 2**19
# Each merge rewrites every word that holds it, so text without spaces is cut about this often.
LONGEST_RUN = 1024
# The trainer keeps some 70 bytes for each byte of each distinct word. Where a "word" is a clause, all are distinct.
MOST_UNSPACED_BYTES = 12 * 10**6
UNSPACED_RUN = 32

# The trainer skips a long sentence, so each line goes in as runs of words.
SENTENCE = re.compile(r"[^\n]{1,1000}(?![^ \n])|[^\n]{1,1000}")
OPTIONS: dict[str, Any] = {
    "model_type": "unigram",
    "byte_fallback": True,
    "hard_vocab_limit": False,
    # The text stays as it is, so that it decodes back.
    "normalization_rule_name": "identity",
    "add_dummy_prefix": False,
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "bos_id": -1,
    "eos_id": -1,
    # Each thread sums its own share, so the count is fixed to give the same scores on every machine.
    "num_threads": 8,
    "minloglevel": 2,
}

UNKNOWN_TOKEN = "<unk>"
# Unicode's White_Space, at which the tokenizer will split. Arrow's own idea of it takes in four more characters.
WHITE_SPACE = r"[\t-\r\x{85}\p{Z}]+"


def train_bpe(sample: list[pa.Array], vocab_size: int) -> Definition:
    trainer = rustbpe.Tokenizer()
    chunks = (chunk for texts in _thinned(sample) for chunk in _chunks(*string_buffers(texts)))
    trainer.train_from_iterator(chunks, vocab_size, buffer_size=128, pattern=WORDS)
    return bpe_from_ranks({bytes(token): rank for token, rank in trainer.get_mergeable_ranks()})


def _thinned(sample: list[pa.Array]) -> list[pa.Array]:
    """An even share of a sample that is too rich in scripts without spaces, such as Chinese."""
    spaces = (_is_space(string_buffers(texts)[0]) for texts in sample)
    unspaced_bytes = UNSPACED_RUN * sum(len(_unspaced_blocks(is_space, UNSPACED_RUN)) for is_space in spaces)
    if (step := unspaced_bytes / MOST_UNSPACED_BYTES) <= 1:
        return sample
    return [texts.take(np.arange(0, len(texts), step).astype(np.int64)) for texts in sample]


def _chunks(data: np.ndarray, offsets: np.ndarray) -> Iterator[str]:
    """Strings of a size that keeps every core busy, with a NUL wherever no word may reach across."""
    is_space = _is_space(data)
    # The look-ahead gives the last of several spaces to the word that follows, if one does in the same text.
    last_spaces = np.flatnonzero(is_space[:-2] & is_space[1:-1] & ~is_space[2:]) + 1
    last_spaces = last_spaces[~np.isin(last_spaces + 1, offsets)]
    cuts = np.sort(np.concatenate([offsets, last_spaces, _cuts_in_long_runs(data, is_space)]))
    marked = np.insert(data, cuts, 0)
    marks = cuts + np.arange(len(cuts))
    starts = marks[np.diff(marks // BYTES_PER_TASK, prepend=-1) > 0]
    for start, stop in pairwise([*starts, len(marked)]):
        yield marked[start:stop].tobytes().decode()


def _cuts_in_long_runs(data: np.ndarray, is_space: np.ndarray) -> np.ndarray:
    starts = _unspaced_blocks(is_space, LONGEST_RUN)
    begins_character = data[starts[:, None] + np.arange(4)] & 0xC0 != 0x80
    return starts + begins_character.argmax(axis=1)


def _is_space(data: np.ndarray) -> np.ndarray:
    return (data == ord(" ")) | (data - np.uint8(ord("\t")) <= ord("\r") - ord("\t"))


def _unspaced_blocks(is_space: np.ndarray, size: int) -> np.ndarray:
    """Where the blocks of that size begin that hold no space."""
    blocks = is_space[: len(is_space) - len(is_space) % size].reshape(-1, size)
    return np.flatnonzero(~blocks.any(axis=1)) * size


def train_unigram(sample: Iterable[pa.Array], vocab_size: int) -> Definition:
    sentences = (sentence for texts in sample for text in texts.to_pylist() for sentence in SENTENCE.findall(text))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=model, vocab_size=vocab_size, **OPTIONS
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error))
        cause = f"its characters alone need {int(needed[1]):,} tokens" if needed else str(error)
        raise KilnError(
            f"No unigram tokenizer can be trained on this text: {cause}. Raise tokenizer.vocab_size, or use kind bpe."
        ) from None
    definition = define_model(parse_model(model.getvalue(), Path("the trained model")))
    definition.config["unk_token"] = "<unk>"
    return definition


def train_whitespace(sample: Iterable[pa.Array], vocab_size: int) -> Definition:
    counts: Counter[str] = Counter()
    for texts in sample:
        words, times = pc.value_counts(pc.split_pattern_regex(texts, WHITE_SPACE).flatten()).flatten()
        counts.update(dict(zip(words.to_pylist(), times.to_pylist(), strict=True)))
    commonest = sorted(counts.keys() - {"", UNKNOWN_TOKEN}, key=lambda word: (-counts[word], word))
    vocab = {word: index for index, word in enumerate([UNKNOWN_TOKEN, *commonest[: vocab_size - 1]])}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token=UNKNOWN_TOKEN))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    definition = Definition.of(tokenizer)
    definition.config["unk_token"] = UNKNOWN_TOKEN
    add_special_tokens(definition, [UNKNOWN_TOKEN])
    return definition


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
