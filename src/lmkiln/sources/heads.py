"""The start of a file that is over data.limit, as a file of its own: whole lines, or whole row groups of Parquet."""

import json
import mmap
import uuid
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from posixpath import splitext
from typing import Any, BinaryIO

from rich.filesize import decimal

from lmkiln.runtime.errors import KilnError
from lmkiln.sources.archives import DAMAGE, Allowance, decompressed, is_damage
from lmkiln.sources.downloads import FILE_NAME, Advance, Interrupted, NoRanges, retrying, transfer_all
from lmkiln.sources.source import CHUNK_BYTES, GZIP_MARK, FileInfo, Kind
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.checksums import value_checksum
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Unhashed, stage

BY_LINE = ("text", "lines", "jsonl", "json", "csv", "tsv")
WHOLE_ONLY = "only text, JSON Lines, CSV, TSV and Parquet can"
MOST_LINES_IN_A_CELL = 10_000


class Uncuttable(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Head(Artifact):
    size: int = 0
    """How many of the file's bytes it stands for."""
    why_uncut: str = ""


def can_be_cut(kind: Kind) -> bool:
    return kind.format in BY_LINE or kind == Kind("parquet")


def head_of(info: FileInfo, kind: Kind, most_bytes: int, max_expansion: int) -> Head:
    # A path can hold a token, so the manifest gets only its checksum. A file without a version may have changed.
    file = value_checksum([info.address, info.version or uuid.uuid4().hex, info.size])
    return _head(file, kind, most_bytes, max_expansion, Unhashed(info))


def head_name(name: str, kind: Kind, taken: Container[str]) -> str:
    """A head is stored without compression."""
    plain = splitext(name)[0] if kind.compression else name
    return f"{name}/{plain}" if plain in taken else plain


@stage("head", 1, Head)
def _head(file: str, kind: Kind, most_bytes: int, max_expansion: int, info: Unhashed[FileInfo], *, out: Path) -> Counts:
    try:
        with open_store().scratch() as scratch:
            if kind.format == "parquet":
                size = _cut_parquet(info.value, most_bytes, scratch / FILE_NAME, scratch / "head")
            else:
                size = _cut_lines(info.value, kind, most_bytes, max_expansion, scratch / FILE_NAME, scratch / "head")
            (scratch / "head").rename(out / FILE_NAME)
    except NoRanges:
        return {"why_uncut": "its server sends only whole files"}
    except Uncuttable as reason:
        return {"why_uncut": str(reason)}
    return {"size": size}


def _cut_parquet(info: FileInfo, most_bytes: int, copy: Path, target: Path) -> int:
    """The first row groups, followed by the footer, are a file in which those groups can be read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    size = info.size or 0
    if not (ending := _download(info, max(size - 8, 0), size, copy).read_bytes()).endswith(b"PAR1"):
        raise Uncuttable("it does not end as Parquet does")
    footer = _download(info, max(size - 8 - int.from_bytes(ending[:4], "little"), 0), size, copy).read_bytes()
    try:
        metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + footer))
        ends = [_end_of(metadata.row_group(group)) for group in range(metadata.num_row_groups)]
        if not (groups := [group for group, end in enumerate(ends) if 0 < end <= most_bytes]):
            raise Uncuttable(f"its first row group alone has {decimal(min(filter(None, ends), default=size))}")
        with _download(info, 0, taken := max(ends[group] for group in groups), copy).open("ab") as file:
            file.write(footer)
        with pq.ParquetFile(copy) as source, pq.ParquetWriter(target, source.schema_arrow) as writer:
            for group in groups:
                writer.write_table(source.read_row_group(group))
    except (pa.ArrowException, OSError) as error:
        if not is_damage(error):
            raise
        raise KilnError(f"{info.address} is damaged, or is not Parquet ({error}). Get it again.") from None
    return taken


def _end_of(group: Any) -> int:
    columns = map(group.column, range(group.num_columns if group.num_rows else 0))
    return max(
        ((each.dictionary_page_offset or each.data_page_offset) + each.total_compressed_size for each in columns),
        default=0,
    )


def _cut_lines(info: FileInfo, kind: Kind, most_bytes: int, max_expansion: int, copy: Path, target: Path) -> int:
    with _download(info, 0, most_bytes, copy).open("rb") as file:
        compression = kind.compression or ("gzip" if file.read(len(GZIP_MARK)) == GZIP_MARK else None)
    if compression:
        _decompress(copy, compression, Allowance(info.address, most_bytes, max_expansion), target)
    else:
        copy.rename(target)
    with target.open("r+b") as file:
        _require_lines(file, kind)
        with mmap.mmap(file.fileno(), 0) as data:
            end = _last_record_end(data) if kind.format in ("csv", "tsv") else data.rfind(b"\n") + 1
        file.truncate(end)
    return most_bytes if compression else end


def _decompress(copy: Path, compression: str, allowance: Allowance, target: Path) -> None:
    with copy.open("rb") as packed, target.open("wb") as plain:
        stream: Any = decompressed(packed, compression)
        try:
            while chunk := stream.read1(1 << 20):
                allowance.spend(plain.write(chunk))
        except EOFError:
            return  # This is where it was cut.
        except DAMAGE as error:
            if not is_damage(error):
                raise
            raise KilnError(
                f"{allowance.name} is damaged, or not what its name says ({error}). Get it again."
            ) from None


def _require_lines(file: BinaryIO, kind: Kind) -> None:
    first = next((line for line in file if line.strip()), b"")
    if not first.endswith(b"\n"):
        raise Uncuttable("no line ends within the limit")
    if b"\0" in first[:1024]:
        raise Uncuttable("it is not UTF-8 text")
    if kind.format in ("json", "jsonl"):
        try:
            json.loads(first.decode("utf-8-sig", "replace"))
        except (ValueError, RecursionError):
            raise Uncuttable("it does not have a JSON record on each line") from None


def _last_record_end(data: mmap.mmap) -> int:
    """A line end after an odd number of quotes lies inside a cell. If all do, the quotes are text."""
    end = last = data.rfind(b"\n") + 1
    quotes = sum(data[at : min(at + CHUNK_BYTES, end)].count(b'"') for at in range(0, end, CHUNK_BYTES))
    for _ in range(MOST_LINES_IN_A_CELL):
        if not end or quotes % 2 == 0:
            return end or last
        start = data.rfind(b"\n", 0, end - 1) + 1
        quotes, end = quotes - data[start:end].count(b'"'), start
    return last


def _download(info: FileInfo, start: int, stop: int, target: Path) -> Path:
    with target.open("wb") as file:

        def append(advance: Advance) -> None:
            if start + file.tell() < stop:
                for chunk in info.read_range(start + file.tell(), stop):
                    advance(file.write(chunk))
            if start + file.tell() < stop:
                raise Interrupted("only a part arrived")

        transfer_all(
            [info], lambda _, advance: retrying(info.address, lambda: append(advance), file.tell), stop - start
        )
    return target
