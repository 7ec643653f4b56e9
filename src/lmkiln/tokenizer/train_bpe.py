"""Trains a byte-level BPE with rustbpe."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import rustbpe

from lmkiln.tokenizer.byte_level import bpe_from_ranks
from lmkiln.tokenizer.columns import string_buffers
from lmkiln.tokenizer.definition import Definition

# GPT-2's pattern without its look-ahead, which would force a slow regex engine. A NUL marks each cut instead.
WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}\x00]+|\s+"
BYTES_PER_TASK = 2**19
# Each merge rewrites every word that holds it, so text without spaces is cut about this often.
LONGEST_RUN = 1024
# The trainer keeps some 70 bytes for each byte of each distinct word. Where a "word" is a clause, all are distinct.
MOST_UNSPACED_BYTES = 12 * 10**6
UNSPACED_RUN = 32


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
