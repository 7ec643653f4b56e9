"""GPT-J training records, written without TensorFlow: documents with their end tokens, as one stream cut into rows.

Documents and rows are shuffled on disk, so memory holds only their offsets.
"""

import os
import random
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import BinaryIO

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmkiln.data.arrays import as_numpy, bytes_of, join_runs, lengths_of
from lmkiln.data.cleaning import Cleaned, RowCleaner, resolve_cleaning
from lmkiln.data.counts import add_counts, describe_drops, describe_edits
from lmkiln.data.examples import distinct_tokens, pack_ids
from lmkiln.data.preprocessing import is_uncompressed
from lmkiln.data.readers.reading import ReadReport, Rows, describe_reading, read_shard
from lmkiln.data.shards import Shard
from lmkiln.data.splitting import cut_before_whitespace
from lmkiln.exports.destination import scratch_in
from lmkiln.recipe.data import Origin, Reading
from lmkiln.recipe.schema import Data
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.progress import progress
from lmkiln.sources.repos import resolve_repo
from lmkiln.sources.resolving import resolve_source
from lmkiln.sources.source import SourceFile
from lmkiln.store.artifact import Counts
from lmkiln.tokenizer.encoder import Encoder, load_encoder
from lmkiln.tokenizer.stages import imported_tokenizer

ROW_TOKENS = 2049
ROWS_AT_ONCE = 256

SEPARATOR = "<|endoftext|>"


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


def write_records(file: BinaryIO, rows: np.ndarray, vocab_size: int) -> None:
    numbers = _varints(vocab_size).take(rows.ravel())
    for packed in join_runs(numbers, np.arange(0, rows.size, rows.shape[1])).to_pylist():
        example = _example(packed)
        length = struct.pack("<Q", len(example))
        file.write(b"".join([length, _masked_crc(length), example, _masked_crc(example)]))


def _example(packed_numbers: bytes) -> bytes:
    int64_list = _field(1, packed_numbers)
    feature = _field(3, int64_list)
    features = _field(1, _field(1, b"text") + _field(2, feature))
    return _field(1, features)


def _field(number: int, content: bytes) -> bytes:
    """A protocol buffer's length-delimited field."""
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


@cache
def _varints(count: int) -> pa.Array:
    return pa.array([_varint(value) for value in range(count)], pa.large_binary())


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def export_tfrecords(
    data: Data,
    tokenizer: str,
    stem: Path,
    packing: Packing,
    split_at_end_token: bool = True,
    show_dropped: Callable[[str], None] | None = None,
) -> Counts:
    """Write STEM_ROWS.tfrecords. One generator shuffles the files, then in each pass the documents and the rows."""
    source = resolve_source(data.part(Origin))
    encoder = load_encoder(imported_tokenizer(resolve_repo(tokenizer), []).path)
    rng, files, report = random.Random(packing.seed), list(source.files), ReadReport()
    if not packing.preserve_order:
        rng.shuffle(files)
    counts: Counts = {"documents_in": 0, "dropped": {}}
    with scratch_in(stem.parent) as scratch, (scratch / "tokens").open("w+b") as file:
        tokens = _write_tokens(_documents(files, data, split_at_end_token, report, counts), encoder, file)
        counts |= {"documents": len(tokens.borders) - 1, "tokens": int(tokens.borders[-1])}
        counts["notes"] = [*source.notes, *describe_reading(report.counts())]
        _refuse_too_little(counts, packing)

        def on_dropped(row: np.ndarray) -> None:
            if show_dropped:
                show_dropped(encoder.decode(row))

        rows = packed_rows(tokens, packing, rng, counts, on_dropped)
        _write_rows(rows, counts["tokens"] * packing.epochs // ROW_TOKENS, encoder, scratch / "records")
        if not counts["rows"]:
            raise KilnError(f"No row has {packing.min_unique_tokens:,} distinct tokens. Lower --min-unique-tokens.")
        path = (scratch / "records").replace(stem.with_name(f"{stem.name}_{counts['rows']}.tfrecords"))
    return {"path": str(path), **counts}


def describe_records(result: Counts) -> list[str]:
    return [
        *_describe_input(result),
        *([f"Dropped {result['rows_dropped']:,} rows with too few distinct tokens."] if result["rows_dropped"] else []),
        f"Dropped {result['leftover_tokens']:,} leftover tokens, which did not fill a row.",
        f"Wrote {result['rows']:,} rows of {ROW_TOKENS:,} tokens to {result['path']}",
    ]


def _describe_input(counts: Counts) -> list[str]:
    total = f"Documents: {counts['documents_in']:,} in, {counts['documents']:,} out, with {counts['tokens']:,} tokens."
    return [*counts["notes"], total, *describe_drops(counts), *describe_edits(counts)]


def _documents(
    files: Sequence[SourceFile], data: Data, split: bool, report: ReadReport, counts: Counts
) -> Iterator[Cleaned]:
    reading, cleaner = data.part(Reading), RowCleaner(cleaning := resolve_cleaning(data))
    if split and not reading.separator and not reading.document:
        reading = reading.model_copy(update={"separator": SEPARATOR})
    shard = Shard(tuple(files), sum(file.size for file in files))
    with progress("Tokenizing", shard.size / 1e6 if is_uncompressed(shard) else 0, "MB") as work:
        for rows in read_shard(shard, reading, [], [], report, cleaning.load_map()):
            if rows.chats is not None:
                raise KilnError(f"{rows.place(0)} is a chat, and these records hold no loss mask. Use export dataset.")
            if len((left := cleaner.clean(_split_cells(rows) if split else rows, counts)).text):
                yield left
            work.advance(rows.text.nbytes / 1e6)


def _split_cells(rows: Rows) -> Rows:
    """The reader splits text files, but leaves a table's cells whole."""
    if not pc.any(pc.match_substring_regex(rows.text, rf"\Q{SEPARATOR}\E")).as_py():
        return rows
    pieces = pc.split_pattern(rows.text.fill_null(""), SEPARATOR)
    owners = as_numpy(pieces.value_parent_indices())
    return replace(rows, text=pieces.flatten(), place=lambda index: rows.place(int(owners[index])))


def _write_tokens(documents: Iterator[Cleaned], encoder: Encoder, file: BinaryIO) -> TokenFile:
    borders, written = [np.zeros(1, np.int64)], 0
    for left in cut_before_whitespace(documents):
        opens = left.opens & (encoder.start_id not in (None, encoder.end_id))
        packed = pack_ids(encoder, *encoder.encode(left.text), opens, left.closes)
        file.write(bytes_of(packed).data)
        ends = written + np.cumsum(lengths_of(packed)) // encoder.dtype.itemsize
        borders.append(ends[left.closes])
        written = ends[-1]
    file.flush()
    return TokenFile(file, encoder.dtype, np.concatenate(borders))


def _refuse_too_little(counts: Counts, packing: Packing) -> None:
    if counts["tokens"] * (packing.epochs if packing.preserve_order else 1) < ROW_TOKENS:
        problem = f"The input does not fill one row of {ROW_TOKENS:,} tokens, so nothing was written. Add more text."
        raise KilnError("\n".join([problem, *_describe_input(counts)]))


def _write_rows(batches: Iterator[np.ndarray], total: int, encoder: Encoder, path: Path) -> None:
    with path.open("wb") as file, progress("Writing", total, "rows") as work:
        for rows in batches:
            write_records(file, rows, encoder.vocab_size)
            work.advance(len(rows))
