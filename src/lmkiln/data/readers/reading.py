"""From a shard to batches of rows."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from lmkiln.data.arrays import unchecked_strings
from lmkiln.data.readers.columnar import read_arrow, read_parquet
from lmkiln.data.readers.delimited import read_delimited
from lmkiln.data.readers.interface import (
    BrokenFile,
    Entry,
    ReadReport,
    Request,
    RowFunction,
    Rows,
    describe_reading,
    gathered,
    merge_read_counts,
)
from lmkiln.data.readers.json_files import read_json, read_json_lines
from lmkiln.data.readers.mapping import mapped_rows, records_in, whole_rows
from lmkiln.data.readers.text import read_text
from lmkiln.data.readers.torch_file import read_torch_file
from lmkiln.data.shards import Shard, plan_shards
from lmkiln.recipe.data import Reading
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.progress import progress
from lmkiln.sources.archives import DAMAGE, Allowance, Member, decompressed, is_damage, tar_members, zip_members
from lmkiln.sources.source import ARCHIVES, Kind, Source, SourceFile, is_hidden, kind_of

__all__ = ["READERS_VERSION", "ReadReport", "Rows", "describe_reading", "merge_read_counts", "read_shard"]

# Raise this whenever the same bytes and settings give other rows or counts.
READERS_VERSION = 3
DEEPEST_ARCHIVE = 3
READERS: dict[str, Callable[[Entry, Request], Iterator[Rows]]] = {
    "text": read_text,
    "lines": read_text,
    "jsonl": read_json_lines,
    "json": read_json,
    "csv": read_delimited,
    "tsv": read_delimited,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "pt": read_torch_file,
}
UNKNOWN_KINDS = "files of unknown kinds, which data.format can name"

log = logging.getLogger(__name__)


def read_shard(
    shard: Shard,
    reading: Reading,
    columns: Sequence[str],
    numeric: Collection[str],
    report: ReadReport,
    map: RowFunction | None = None,
    group_by: str | None = None,
    marked: bool = False,
) -> Iterator[Rows]:
    """`columns` and `numeric` are those of a prompt."""
    wanted = list(dict.fromkeys([*columns, *numeric, *filter(None, [group_by])]))
    request = Request(reading, wanted, numeric, report, bool(columns or numeric), marked, map)
    return gathered(rows for file in shard.files for rows in _FileWalk(file, request).rows(shard))


class _FileWalk:
    """Goes down through the compression and the archives of one file, to what a reader can read."""

    def __init__(self, file: SourceFile, request: Request) -> None:
        self.file, self.request = file, request
        self.allowance = Allowance(file.name, file.size, request.reading.max_expansion)

    def rows(self, shard: Shard) -> Iterator[Rows]:
        file = self.file
        describe = partial(Entry, file.name, file.kind, file=file, span=shard.span)
        yield from self._guarded(file.name, lambda: file.path.open("rb"), describe, depth=0)
        if file.has_changed():
            raise KilnError(f"{file.name} changed while it was being read. Run again once it is complete.")

    def _guarded(
        self, name: str, open_stream: Callable[[], Any], describe: Callable[[Any], Entry], depth: int
    ) -> Iterator[Rows]:
        is_open = False
        try:
            with open_stream() as stream:
                for rows in self._read(describe(stream), depth):
                    is_open = rows.continues
                    yield rows
            return
        except BrokenFile as error:
            broken = error
        except DAMAGE as error:
            # A fault of this machine is none of the file, and must not be cached as a skip.
            if not is_damage(error):
                raise KilnError(f"Cannot read {name}: {error}. Put that right, and run again.") from None
            broken = BrokenFile(name, f"it is damaged, or not what its name says ({error})", "Get it again")
        self.request.broken(broken.place, broken.fault)
        if is_open:
            yield Rows(unchecked_strings([b"\n"]), lambda _: name, continued=True)

    def _read(self, entry: Entry, depth: int) -> Iterator[Rows]:
        if compression := entry.kind.compression:
            stream = self.allowance.metered(decompressed(entry.stream, compression))
            entry = replace(entry, stream=stream, file=None)
            entry = replace(entry, kind=Kind("tar" if stream.peek(512)[257:262] == b"ustar" else entry.kind.format))
        if entry.stream.peek(1).startswith(b"version https://git-lfs"):
            raise BrokenFile(entry.name, "this is a Git LFS pointer, and not the data", "Run git lfs pull")
        if entry.kind.format in ARCHIVES:
            yield from self._members(entry, depth + 1)
        elif entry.kind.format:
            rows = READERS[entry.kind.format](entry, self.request)
            yield from mapped_rows(entry, rows, self.request) if self.request.map not in (None, whole_rows) else rows
        else:
            self.request.report.passed_over(UNKNOWN_KINDS, entry.name)

    def _members(self, archive: Entry, depth: int) -> Iterator[Rows]:
        if depth > DEEPEST_ARCHIVE:
            raise BrokenFile(archive.name, f"archives are nested more than {DEEPEST_ARCHIVE} deep", "Unpack it")
        for member, open_stream in _members_of(archive, self.allowance):
            name, kind = f"{archive.name}/{member}", kind_of(member, self.file.forced_format)
            if is_hidden(member):
                continue
            if open_stream and kind.is_readable:
                yield from self._guarded(name, open_stream, partial(Entry, name, kind), depth)
            else:
                self.request.report.passed_over(UNKNOWN_KINDS if open_stream else "links in archives", name)


def _members_of(archive: Entry, allowance: Allowance) -> Iterator[Member]:
    if archive.kind.format == "tar":
        yield from tar_members(archive.stream, allowance)
        return
    with archive.seekable() as file:
        yield from zip_members(file, allowance)


def source_records(source: Source, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each whole row of some tables, with its place. A first row that names `columns` is a header."""
    request = Request(Reading(), columns, (), ReadReport(), False, False, whole_rows)
    for shard in plan_shards(source, request.reading):
        for rows in (rows for file in shard.files for rows in _FileWalk(file, request).rows(shard)):
            yield from ((rows.place(index), record) for index, record in enumerate(records_in(rows)))


def source_texts(source: Source, reading: Reading, title: str) -> Iterator[pa.Array]:
    report, has_text = ReadReport(), False
    with progress(title, source.size, "bytes") as work:
        for shard in plan_shards(source, reading):
            for rows in read_shard(shard, reading, (), (), report):
                texts = rows.text.drop_null()
                has_text = has_text or any(texts.to_pylist())
                yield texts
            work.advance(shard.size)
    for line in describe_reading(report.counts()):
        log.info("%s", line)
    if not has_text:
        raise KilnError(f"There is no text in {source.files[0].name}. Name a file that has some.")
