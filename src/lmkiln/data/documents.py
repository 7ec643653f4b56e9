"""Prepared documents on disk: an Arrow file for each shard, and beside them the rows that were left out.

A row is a document or a passage of one. It has `text`, `hash`, `holdout`, and `opens` and `closes` for the
document's ends; then the table's own columns, and a chat's `messages` with its `rejected` or `label`. Only a document
too large for memory spans batches.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmkiln.data.arrays import as_numpy, keep_rows
from lmkiln.data.chats import Feedback
from lmkiln.data.split_rule import SplitName
from lmkiln.store.artifact import Artifact
from lmkiln.store.checksums import value_checksum

ROWS_FILE = "rows.arrow"
# Of chats: for each batch, a line with the file and line of each row.
PLACES_FILE = "places.jsonl"
HOLDOUT_FILE = "holdout.json"
# A bit for each row, shard after shard, each padded to whole bytes.
DROPPED_FILE = "dropped.bits"


@dataclass(frozen=True, kw_only=True)
class Documents(Artifact):
    """The cleaned corpus. Its parts are the shards."""

    documents_in: int
    documents: int
    train_bytes: int
    holdout_bytes: int

    @property
    def text_bytes(self) -> int:
        return self.train_bytes + self.holdout_bytes


@dataclass(frozen=True)
class Part:
    """One shard's rows, without those that were left out."""

    shard: Artifact
    dropped: bytes = field(default=b"", repr=False)

    @property
    def checksum(self) -> str:
        return value_checksum([self.shard.checksum, sha256(self.dropped).hexdigest()])

    @property
    def size(self) -> int:
        return self.shard.counts["bytes"]

    @property
    def kept(self) -> np.ndarray:
        rows = self.shard.counts["rows"]
        return np.unpackbits(np.frombuffer(self.dropped, np.uint8))[:rows] == 0 if self.dropped else np.ones(rows, bool)

    def batches(self, fields: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        keep, start = np.pad(self.kept, 1, constant_values=True), 1
        for batch in _read_batches(self.shard.path / ROWS_FILE, fields):
            around, start = keep[start - 1 : start + len(batch) + 1], start + len(batch)
            # Where a passage is left out, the text on either side of it is a document of its own.
            for name, gaps in (("opens", ~around[:-2]), ("closes", ~around[2:])):
                if (column := batch.schema.get_field_index(name)) >= 0 and gaps.any():
                    batch = batch.set_column(column, name, pa.array(as_numpy(batch[name]) | gaps))
            if len(kept := keep_rows(batch, around[1:-1])):
                yield kept

    def place_of(self, chat_hash: int) -> str:
        hashes = np.concatenate([as_numpy(batch["hash"]) for batch in Part(self.shard).batches(["hash"])])
        with (self.shard.path / PLACES_FILE).open() as lines:
            return [place for line in lines for place in json.loads(line)][int(np.argmax(hashes == chat_hash))]


def parts_of(shards: Sequence[Artifact], folder: Path) -> list[Part]:
    bits = (folder / DROPPED_FILE).read_bytes() if (folder / DROPPED_FILE).exists() else b""
    borders = pairwise(accumulate((-(-shard.counts["rows"] // 8) for shard in shards), initial=0))
    marks = (bits[start:stop] for start, stop in borders)
    # A shard without duplicates is the same part whatever the others have.
    return [Part(shard, some if some.strip(b"\0") else b"") for shard, some in zip(shards, marks, strict=True)]


def read_documents(documents: Documents, fields: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    for part in parts_of(documents.parts, documents.path):
        yield from part.batches(fields)


def holds_chats(documents: Documents) -> bool:
    return bool(documents.counts.get("chats"))


def feedback_in(documents: Documents) -> Feedback:
    return "pairs" if documents.counts.get("pairs") else "marks" if documents.counts.get("undesirable") else "none"


def column_field(name: str) -> str:
    """Marked, so that a table's column may have any name."""
    return f"column:{name}"


def in_split(batch: pa.RecordBatch, split_name: SplitName) -> np.ndarray:
    return as_numpy(batch["holdout"]) == (split_name == "holdout")


def document_starts(batch: pa.RecordBatch) -> np.ndarray:
    """The first row of each document, or of as much of it as the batch holds."""
    return np.flatnonzero(np.append(True, as_numpy(batch["opens"])[1:]))


def run_starts(batch: pa.RecordBatch) -> np.ndarray:
    """The first row of each run: neighbouring passages of one document that are on one split."""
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
