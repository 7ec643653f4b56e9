"""Prepared documents on disk: an Arrow file for each shard, and beside them the rows that deduplication dropped.

A row is a document or a passage of one. It has `text`, `hash`, `holdout`, and `opens` and `closes` for the
document's ends; then the table's own columns, and a chat's `messages`. Only a document too large for memory spans
batches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmkiln.corpus.arrays import as_numpy, keep_rows
from lmkiln.corpus.holdout import Side
from lmkiln.store.artifact import Artifact
from lmkiln.store.checksums import read_checksum, value_checksum

ROWS_FILE = "rows.arrow"
HOLDOUT_FILE = "holdout.json"


@dataclass(frozen=True)
class Part:
    """One shard's rows, without the duplicates."""

    shard: Artifact
    dropped_file: Path | None = None

    @property
    def checksum(self) -> str:
        return value_checksum([self.shard.checksum, self.dropped_file and read_checksum(self.dropped_file)])

    @property
    def size(self) -> int:
        return self.shard.counts["bytes"]

    def batches(self, fields: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        keep = np.ones(self.shard.counts["rows"], bool)
        if self.dropped_file:
            keep[np.load(self.dropped_file)] = False
        for batch in _read_batches(self.shard.path / ROWS_FILE, fields):
            kept, keep = keep_rows(batch, keep[: len(batch)]), keep[len(batch) :]
            if len(kept):
                yield kept


def dropped_file(folder: Path, shard_index: int) -> Path:
    return folder / f"dropped-{shard_index}.npy"


def parts_of(shards: Sequence[Artifact], folder: Path) -> list[Part]:
    files = (dropped_file(folder, index) for index in range(len(shards)))
    return [Part(shard, file if file.exists() else None) for shard, file in zip(shards, files, strict=True)]


def read_documents(documents: Artifact, fields: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    for part in parts_of(documents.parts, documents.path):
        yield from part.batches(fields)


def holds_chats(documents: Artifact) -> bool:
    return bool(documents.counts.get("chats"))


def column_field(name: str) -> str:
    """Marked, so that a table's column may have any name."""
    return f"column:{name}"


def on_side(batch: pa.RecordBatch, side: Side) -> np.ndarray:
    return as_numpy(batch["holdout"]) == (side == "holdout")


def document_starts(batch: pa.RecordBatch) -> np.ndarray:
    """The first row of each document, or of as much of it as the batch holds."""
    return np.flatnonzero(np.append(True, as_numpy(batch["opens"])[1:]))


def run_starts(batch: pa.RecordBatch) -> np.ndarray:
    """The first row of each run: neighbouring passages of one document that are on one side."""
    sides = as_numpy(batch["holdout"])
    return np.flatnonzero(np.append(True, as_numpy(batch["opens"])[1:] | (sides[1:] != sides[:-1])))


def _read_batches(path: Path, fields: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
    if not path.exists():
        return
    with pa.OSFile(str(path)) as file:
        schema = pa.ipc.open_file(file).schema
        wanted = [schema.get_field_index(name) for name in fields or ()]
        reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False))
        yield from map(reader.get_batch, range(reader.num_record_batches))
