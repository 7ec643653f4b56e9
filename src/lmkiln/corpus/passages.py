"""Cuts long documents into passages where their content says so, never by position: an edit moves no other cut."""

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from lmkiln.corpus.arrays import bytes_of, offsets_of, strings_from
from lmkiln.corpus.holdout import content_hashes, scramble

LONG_DOCUMENT_BYTES = 4096
LONG_LINE_BYTES = 65536
# A line ends a passage with a chance of its length over this, so passages are about as long whatever the lines.
PASSAGE_BYTES = 2048
PASSAGE_WORDS = 384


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
    return strings_from(data, offsets), _owners(borders, offsets[:-1])


def _line_cuts(data: np.ndarray, lines: np.ndarray) -> np.ndarray:
    # A bare line end is never chosen, and half the lines of most books are such: they need no hash.
    lengths = np.diff(lines)
    worded = lengths > 1
    hashes = content_hashes(strings_from(data, lines).filter(worded))
    return lines[1:][worded][(hashes % PASSAGE_BYTES).astype(np.int64) < lengths[worded]]


def _word_cuts(data: np.ndarray, lines: np.ndarray) -> list[np.ndarray]:
    """Text without line ends needs a holdout too. It is cut before spaces, chosen by the 16 bytes in front of them."""
    cuts = []
    for line in np.flatnonzero(np.diff(lines) > LONG_LINE_BYTES):
        first, stop = lines[line] + 16, lines[line + 1]
        spaces = np.flatnonzero(data[first:stop] == ord(" ")) + first
        eight_bytes_from = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        hashes = scramble(scramble(eight_bytes_from[spaces - 16]) ^ eight_bytes_from[spaces - 8])
        cuts.append(spaces[hashes % PASSAGE_WORDS == 0])
    return cuts


def _merge(borders: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    merged = np.sort(np.concatenate([borders, cuts]), kind="stable")
    return merged[np.diff(merged, prepend=-1) > 0]


def _owners(borders: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.searchsorted(borders, positions, side="right") - 1
