"""Cuts a file of tokenized documents into rows of equal length, shuffled on disk: memory holds only the order."""

import os
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from lmkiln.corpus.examples import distinct_tokens
from lmkiln.corpus.tally import add_counts
from lmkiln.store.artifact import Counts

ROW_TOKENS = 2049
ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Packing:
    seed: int = 10
    preserve_order: bool = False
    epochs: int = 1
    min_unique_tokens: int = 0


@dataclass(frozen=True)
class TokenFile:
    file: BinaryIO
    dtype: np.dtype
    # Where each document starts, and where the last one ends.
    borders: np.ndarray

    def read(self, start: int, stop: int) -> bytes:
        return os.pread(self.file.fileno(), (stop - start) * self.dtype.itemsize, start * self.dtype.itemsize)


class Stream:
    """Spans of a token file, one after the other."""

    def __init__(self, tokens: TokenFile, starts: np.ndarray, stops: np.ndarray) -> None:
        self._tokens, self._stops, self._ends = tokens, stops, np.cumsum(stops - starts)
        self.row_count, self.leftover = divmod(int(self._ends[-1]), ROW_TOKENS)

    def rows(self, numbers: Sequence[int]) -> Iterator[np.ndarray]:
        for first in range(0, len(numbers), ROWS_AT_ONCE):
            data = b"".join(piece for number in numbers[first : first + ROWS_AT_ONCE] for piece in self._pieces(number))
            yield np.frombuffer(data, self._tokens.dtype).reshape(-1, ROW_TOKENS)

    def _pieces(self, row: int) -> Iterator[bytes]:
        position, row_end = row * ROW_TOKENS, (row + 1) * ROW_TOKENS
        span = int(self._ends.searchsorted(position, "right"))
        while position < row_end:
            end = self._ends.item(span)
            shift, stop = self._stops.item(span) - end, min(end, row_end)
            yield self._tokens.read(position + shift, stop + shift)
            position, span = stop, span + 1


def packed_rows(
    tokens: TokenFile, packing: Packing, rng: random.Random, counts: Counts, on_dropped: Callable[[np.ndarray], None]
) -> Iterator[np.ndarray]:
    for stream in _streams(tokens, packing, rng):
        numbers = _varied_rows(stream, packing.min_unique_tokens, on_dropped)
        if not packing.preserve_order:
            rng.shuffle(numbers)
        dropped = stream.row_count - len(numbers)
        add_counts(counts, {"rows": len(numbers), "rows_dropped": dropped, "leftover_tokens": stream.leftover})
        yield from stream.rows(numbers)


def _streams(tokens: TokenFile, packing: Packing, rng: random.Random) -> Iterator[Stream]:
    if packing.preserve_order:
        # Each pass begins with the last one's leftover, which makes them one long stream.
        yield Stream(tokens, np.zeros(packing.epochs, int), np.full(packing.epochs, tokens.borders[-1]))
        return
    order = array("q", range(len(tokens.borders) - 1))
    for _ in range(packing.epochs):
        rng.shuffle(order)
        yield Stream(tokens, tokens.borders[:-1][order], tokens.borders[1:][order])


def _varied_rows(stream: Stream, min_unique_tokens: int, on_dropped: Callable[[np.ndarray], None]) -> "array[int]":
    if not min_unique_tokens:
        return array("q", range(stream.row_count))
    numbers, first = array("q"), 0
    for rows in stream.rows(range(stream.row_count)):
        owners = np.repeat(np.arange(len(rows)), ROW_TOKENS)
        is_varied = distinct_tokens(rows.ravel(), owners, len(rows)) >= min_unique_tokens
        numbers.extend((first + np.flatnonzero(is_varied)).tolist())
        first += len(rows)
        for row in rows[~is_varied]:
            on_dropped(row)
    return numbers
