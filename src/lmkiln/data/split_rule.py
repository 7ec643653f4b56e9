"""Which text is held out: a function of its content and a seed, so nothing changes split as the data grows.

Long documents are cut into passages where their content says so, never by position, so an edit moves no other cut.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from lmkiln.data.arrays import as_numpy, bytes_of, offsets_of, strings_from

SplitName = Literal["train", "holdout"]
SPLITS: tuple[SplitName, SplitName] = ("train", "holdout")
# Names the hashes and the passage cuts together. It ships with a model, which can so tell what it never saw.
RULE_VERSION = 1
NO_HOLDOUT = (
    "No text fell into the holdout, so a model could not be scored. "
    "Add data, raise data.holdout.fraction, or name a data.holdout.source."
)

LONG_DOCUMENT_BYTES = 4096
LONG_LINE_BYTES = 65536
# A line ends a passage with a chance of its length over this, so passages are about as long whatever the lines.
PASSAGE_BYTES = 2048
PASSAGE_WORDS = 384
PASSAGE_CHARACTERS = 512
# A cut is chosen by this many bytes in front of it.
WINDOW_BYTES = 16
BYTES_HASHED_AT_ONCE = 1 << 20


def content_hashes(strings: pa.Array) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, as_numpy(strings.view(pa.large_binary()))), np.uint64, len(strings))


def scramble(hashes: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: one to one, and each bit of the result depends on all bits of the input."""
    hashes = (hashes ^ (hashes >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    hashes = (hashes ^ (hashes >> 27)) * np.uint64(0x94D049BB133111EB)
    return hashes ^ (hashes >> 31)


def draws(hashes: np.ndarray, seed: int, purpose: str) -> np.ndarray:
    """A number in [0, 1) for each hash. Those for different seeds or purposes are independent."""
    salt = np.uint64(xxh3_64_intdigest(f"{purpose} {seed}".encode()))
    return (scramble(hashes ^ salt) >> 11) / 2.0**53


def holdout_draws(hashes: np.ndarray, seed: int) -> np.ndarray:
    """Whatever draws less than the holdout's fraction is held out."""
    return draws(hashes, seed, "holdout")


def ends_passage(line: bytes) -> bool:
    line = line.replace(b"\r\n", b"\n")
    return xxh3_64_intdigest(line) % PASSAGE_BYTES < len(line)


def cut_passages(texts: pa.Array, is_piece: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """The passages, and for each the index of its text. A piece is part of a document that is long in any case."""
    data, borders = bytes_of(texts), offsets_of(texts)
    is_long = is_piece | (np.diff(borders) > LONG_DOCUMENT_BYTES)
    if not is_long.any():
        return texts, np.arange(len(texts))
    lines = _merge(borders, np.flatnonzero(data == ord("\n")) + 1)
    cuts = np.concatenate([_line_cuts(data, lines), *_word_cuts(data, lines)])
    offsets = _merge(borders, cuts[is_long[_owners(borders, cuts - 1)]])
    offsets = _merge(offsets, np.concatenate([offsets[:0], *_character_cuts(data, offsets)]))
    return strings_from(data, offsets), _owners(borders, offsets[:-1])


def _line_cuts(data: np.ndarray, lines: np.ndarray) -> np.ndarray:
    # A bare line end is never chosen, and half the lines of most books are such: they need no hash.
    lengths = np.diff(lines)
    worded = lengths > 1
    hashes = content_hashes(strings_from(data, lines).filter(worded))
    return lines[1:][worded][(hashes % PASSAGE_BYTES).astype(np.int64) < lengths[worded]]


def _word_cuts(data: np.ndarray, lines: np.ndarray) -> Iterator[np.ndarray]:
    """Text without line ends needs a holdout too. It is cut before spaces."""
    for start, stop in _long_stretches(lines):
        spaces = np.flatnonzero(data[start:stop] == ord(" ")) + start
        yield spaces[_hashes_before(data, spaces) % PASSAGE_WORDS == 0]


def _character_cuts(data: np.ndarray, passages: np.ndarray) -> Iterator[np.ndarray]:
    """And so does text without spaces, such as Chinese. What is still long is cut between characters."""
    for start, stop in _long_stretches(passages):
        characters = np.flatnonzero(data[start:stop] & 0xC0 != 0x80) + start
        cuts = characters[_hashes_before(data, characters) % PASSAGE_CHARACTERS == 0]
        # A run of one character has one hash, and must not fall apart into single characters.
        yield cuts[np.diff(cuts, prepend=0) > WINDOW_BYTES]


def _long_stretches(borders: np.ndarray) -> Iterator[tuple[int, int]]:
    for index in np.flatnonzero(np.diff(borders) > LONG_LINE_BYTES):
        for start in range(borders[index] + WINDOW_BYTES, borders[index + 1], BYTES_HASHED_AT_ONCE):
            yield start, min(start + BYTES_HASHED_AT_ONCE, borders[index + 1])


def _hashes_before(data: np.ndarray, positions: np.ndarray) -> np.ndarray:
    eight_bytes_from = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    return scramble(scramble(eight_bytes_from[positions - WINDOW_BYTES]) ^ eight_bytes_from[positions - 8])


def _merge(borders: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    merged = np.sort(np.concatenate([borders, cuts]), kind="stable")
    return merged[np.diff(merged, prepend=-1) > 0]


def _owners(borders: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.searchsorted(borders, positions, side="right") - 1
