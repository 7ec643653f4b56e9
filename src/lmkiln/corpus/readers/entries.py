"""One file to read, wherever it lies: on disk, under compression, or in an archive."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from io import BufferedReader
from pathlib import Path
from typing import IO

import numpy as np

from lmkiln.corpus.readers.rows import BATCH_BYTES, Place
from lmkiln.sources.kinds import Kind
from lmkiln.sources.source import SourceFile
from lmkiln.store.opening import open_store

LINE_COUNT_STRIDE = 64 << 20


@dataclass(frozen=True)
class Span:
    """A part of a file: bytes, or for Parquet row groups. The last part has no stop."""

    start: int = 0
    stop: int | None = None


WHOLE = Span()


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Kind
    stream: BufferedReader
    file: SourceFile | None = None
    """Set when the stream is this file on disk, as it lies there."""
    span: Span = WHOLE

    def line(self, index: int) -> str:
        """The place of a line, given how many lie between the start of the span and it."""
        earlier = _lines_before(self.file, self.span.start) if self.file and self.span.start else 0
        return f"{self.name}, line {earlier + index + 1:,}"

    def lines(self, indices: Sequence[int]) -> Place:
        return lambda row: self.line(indices[row])

    def numbered(self, unit: str, indices: Sequence[int]) -> Place:
        """For formats that have records or rows, and no lines to speak of."""
        return lambda row: f"{self.name}, {unit} {indices[row] + 1:,}"

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        if self.file:
            yield self.stream
            return
        with open_store().scratch() as scratch, (scratch / "copy").open("w+b") as copy:
            shutil.copyfileobj(self.stream, copy, BATCH_BYTES)
            copy.seek(0)
            yield copy


def count_lines(data: bytes) -> int:
    return count_byte(data, b"\n")


def count_byte(data: bytes, byte: bytes) -> int:
    # In steps that stay in the processor's cache, this is several times as fast as bytes.count.
    values, step = np.frombuffer(data, np.uint8), 1 << 17
    return sum(int(np.count_nonzero(values[at : at + step] == ord(byte))) for at in range(0, len(data), step))


def _lines_before(file: SourceFile, offset: int) -> int:
    """Counted only when a place is asked for, and in strides that are remembered, so no byte is counted twice."""
    starts = range(0, offset, LINE_COUNT_STRIDE)
    return sum(_lines_in(file.path, file.checksum, at, min(LINE_COUNT_STRIDE, offset - at)) for at in starts)


@lru_cache(maxsize=1 << 16)
def _lines_in(path: Path, checksum: str, start: int, size: int) -> int:
    with path.open("rb") as file:
        file.seek(start)
        return sum(count_lines(file.read(min(BATCH_BYTES, size - at))) for at in range(0, size, BATCH_BYTES))
