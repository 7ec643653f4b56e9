"""The units of cached work: a large file, a range of one, or a bucket of small files."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from itertools import groupby, pairwise

import pyarrow as pa

from lmkiln.data.readers.decoding import encoding_of
from lmkiln.data.readers.interface import WHOLE, Span
from lmkiln.data.readers.text import is_read_by_line
from lmkiln.recipe.data import Reading
from lmkiln.sources.source import Source, SourceFile
from lmkiln.store.checksums import value_checksum

BUCKET_BYTES = 8 << 20
# Opening a file costs about as much as this many bytes. It keeps a bucket of tiny files to some 64 of them.
BYTES_FOR_A_FILE = 128 << 10
# For many copies of one file. Chance reaches it once in nine million buckets.
MOST_BUCKETS_IN_ONE = 16
RANGE_BYTES = 32 << 20
BORDER_SEARCH_BYTES = 1 << 20
IsCut = Callable[[bytes], bool]
# Given the bytes that follow an offset, how far into them a range may begin.
FindBorder = Callable[[bytes], int | None]


@dataclass(frozen=True)
class Shard:
    files: tuple[SourceFile, ...]
    size: int
    span: Span = WHOLE

    @cached_property
    def checksum(self) -> str:
        return value_checksum([[file.identity for file in self.files], self.span.start, self.span.stop])


def plan_shards(source: Source, reading: Reading, is_cut: IsCut | None = None) -> list[Shard]:
    """In source order. Inside a long document, ranges end after a line that `is_cut`, if one is near."""
    shards: list[Shard] = []
    for is_large, files in groupby(source.files, key=lambda file: file.size >= BUCKET_BYTES):
        if is_large:
            shards += (shard for file in files for shard in _ranges(file, reading, is_cut))
        else:
            shards += _buckets(list(files))
    return shards


def file_shard(file: SourceFile) -> Shard:
    return Shard((file,), file.size)


def _buckets(files: Sequence[SourceFile]) -> Iterator[Shard]:
    """Each file's own checksum decides whether a bucket ends with it, so a new file moves no other border."""
    bucket: list[SourceFile] = []
    weight = 0
    for file in files:
        bucket.append(file)
        weight += file.size + BYTES_FOR_A_FILE
        ends_bucket = int(file.checksum[:8], 16) / 16**8 < (file.size + BYTES_FOR_A_FILE) / BUCKET_BYTES
        if ends_bucket or weight >= MOST_BUCKETS_IN_ONE * BUCKET_BYTES or file is files[-1]:
            yield Shard(tuple(bucket), sum(file.size for file in bucket))
            bucket, weight = [], 0


def _ranges(file: SourceFile, reading: Reading, is_cut: IsCut | None) -> list[Shard]:
    """Compressed files, archives and CSV, whose line ends may lie inside quotes, can only be read from their start."""
    if file.size < 1.5 * RANGE_BYTES or file.kind.compression:
        return [file_shard(file)]
    if file.kind.format == "parquet":
        return _row_group_ranges(file)
    if file.kind.format not in ("text", "lines", "jsonl"):
        return [file_shard(file)]
    borders = [0, *_borders(file, reading, _border_finder(file.kind.format, reading, is_cut)), None]
    return [
        Shard((file,), (stop or file.size) - (start or 0), Span(start or 0, stop)) for start, stop in pairwise(borders)
    ]


def _borders(file: SourceFile, reading: Reading, find_border: FindBorder) -> Iterator[int]:
    with file.path.open("rb") as stream:
        if encoding_of(stream.read(4), reading.encoding)[0] != "utf-8":
            return
        for offset in range(RANGE_BYTES, file.size - RANGE_BYTES // 2, RANGE_BYTES):
            stream.seek(offset)
            if border := find_border(stream.read(BORDER_SEARCH_BYTES)):
                yield offset + border


def _border_finder(format: str, reading: Reading, is_cut: IsCut | None) -> FindBorder:
    if format == "jsonl" or is_read_by_line(format, reading):
        return lambda data: data.find(b"\n") + 1
    if reading.separator:
        return lambda data: _after_separator(data, str(reading.separator).encode())
    return lambda data: (is_cut and _after_cut_line(data, is_cut)) or _before_a_word(data)


def _after_separator(data: bytes, separator: bytes) -> int | None:
    # After a byte that the separator lacks, a match cannot be the tail of an earlier one.
    spelled = re.escape(separator).replace(re.escape(b"\n"), rb"\r?\n")
    found = re.search(rb"[^\r" + re.escape(separator) + b"]" + spelled, data)
    return found.end() if found else None


def _after_cut_line(data: bytes, is_cut: IsCut) -> int | None:
    lines = BytesIO(data)
    lines.readline()
    return next((lines.tell() for line in lines if line.endswith(b"\n") and is_cut(line)), None)


def _before_a_word(data: bytes) -> int:
    found = re.search(rb"\n(?=\S)", data)
    return found.end() if found else data.find(b"\n") + 1


def _row_group_ranges(file: SourceFile) -> list[Shard]:
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(file.path)
    except (pa.ArrowException, OSError):
        # The reader says what is wrong with it, or skips it.
        return [file_shard(file)]
    sizes = [metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)]
    shards, start, size = [], 0, 0
    for stop, group_size in enumerate(sizes, 1):
        size += group_size
        if size >= RANGE_BYTES or stop == len(sizes):
            shards.append(Shard((file,), file.size * size // (sum(sizes) or 1), Span(start, stop)))
            start, size = stop, 0
    return shards or [file_shard(file)]
