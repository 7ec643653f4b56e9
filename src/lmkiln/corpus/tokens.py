"""Tokens on disk: for each shard and side, one flat file of ids and an index of its examples. Both are mapped.

A chat has many spans with loss, so a third file holds a byte for each of its tokens.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmkiln.corpus.holdout import NO_HOLDOUT, Side
from lmkiln.errors import KilnError
from lmkiln.store.artifact import Artifact

INDEX_ENTRY = np.dtype(
    [("stop", "<i8"), ("hash", "<u8"), ("length", "<i4"), ("text_start", "<i4"), ("text_stop", "<i4"), ("bytes", "<i4")]
)
# Linux allows a process 65,530 maps.
MAPPED_SHARDS = 8192
FIRST_SORTED = 1 << 12


def ids_file(folder: Path, side: Side) -> Path:
    return folder / f"{side}.ids"


def index_file(folder: Path, side: Side) -> Path:
    return folder / f"{side}.index"


def mask_file(folder: Path, side: Side) -> Path:
    return folder / f"{side}.mask"


class Tokens:
    """One side's examples in source order. In plain text, an example is a run of a document's passages."""

    def __init__(self, tokens: Artifact, side: Side) -> None:
        self.prompted: bool = tokens.counts["prompted"]
        self.documents_of_both_sides: int = tokens.counts["documents"]
        self.vocab_size: int = tokens.counts["vocab_size"]
        self.end_id: int = tokens.counts["end_id"]
        self.opening_id: int = tokens.counts["opening_id"]
        self.longest: int = tokens.counts["longest"][side]
        self.total_text_bytes: int = tokens.counts[f"{side}_text_bytes"]
        self._dtype, self._side = np.dtype(tokens.counts["dtype"]), side
        self._is_chat = tokens.counts["is_chat"]
        self._shards = [shard for shard in tokens.parts if shard.counts[f"{side}_examples"]]
        self._first_examples = [0, *accumulate(shard.counts[f"{side}_examples"] for shard in self._shards)]
        self._first_tokens = [0, *accumulate(shard.counts[f"{side}_tokens"] for shard in self._shards)]
        self.stream_length = self._first_tokens[-1]
        self._mapped = lru_cache(MAPPED_SHARDS)(self._map)

    def __len__(self) -> int:
        return self._first_examples[-1]

    def count_longer(self, length: int) -> int:
        shards = (number for number, shard in enumerate(self._shards) if shard.counts["longest"][self._side] > length)
        return sum(int((self._mapped(shard)[1]["length"] > length).sum()) for shard in shards)

    def count_unlearned(self, length: int) -> int:
        """The examples in which no token with loss is among the first `length`."""
        unlearned = 0
        for shard, first in enumerate(self._first_examples[:-1]):
            longer = first + np.flatnonzero(self._mapped(shard)[1]["length"] > length)
            unlearned += sum(not self.example(number)[1][1:length].any() for number in longer.tolist())
        return unlearned

    def by_hash(self) -> Iterator[int]:
        """The examples' numbers, lowest hash first. Only about as many are sorted as are taken."""
        given, wanted = 0, FIRST_SORTED
        while given < len(self):
            yield from self._lowest_hashes(wanted)[given:].tolist()
            given, wanted = wanted, 16 * wanted

    def text_bytes_of(self, index: int) -> int:
        shard = bisect_right(self._first_examples, index) - 1
        return int(self._mapped(shard)[1]["bytes"][index - self._first_examples[shard]])

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and which of them carry loss."""
        shard = bisect_right(self._first_examples, index) - 1
        ids, entries, masks = self._mapped(shard)
        stop, _, length, text_start, text_stop, _ = entries.item(index - self._first_examples[shard])
        if masks is not None:
            return ids[stop - length : stop], masks[stop - length : stop]
        mask = np.zeros(length, bool)
        mask[text_start:text_stop] = mask[max(length - 1, text_start) :] = True
        return ids[stop - length : stop], mask

    def stream(self, start: int, stop: int) -> np.ndarray:
        """A stretch of all the examples, one after the other."""
        pieces = [np.empty(0, self._dtype)]
        while start < min(stop, self.stream_length):
            shard = bisect_right(self._first_tokens, start) - 1
            first = self._first_tokens[shard]
            pieces.append(self._mapped(shard)[0][start - first : stop - first])
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def _lowest_hashes(self, count: int) -> np.ndarray:
        hashes, numbers = np.empty(0, np.uint64), np.empty(0, np.int64)
        for shard, first in enumerate(self._first_examples[:-1]):
            more = self._mapped(shard)[1]["hash"]
            rivals = np.flatnonzero(more < hashes[-1]) if len(hashes) == count else np.arange(len(more))
            hashes, numbers = np.append(hashes, more[rivals]), np.append(numbers, first + rivals)
            lowest = np.argsort(hashes, kind="stable")[:count]
            hashes, numbers = hashes[lowest], numbers[lowest]
        return numbers

    def _map(self, shard: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        folder, side = self._shards[shard].path, self._side
        masks = _map_file(mask_file(folder, side), np.dtype(bool)) if self._is_chat else None
        return _map_file(ids_file(folder, side), self._dtype), _map_file(index_file(folder, side), INDEX_ENTRY), masks


def require_holdout(tokens: Artifact) -> None:
    if not tokens.counts["holdout_tokens"]:
        raise KilnError(NO_HOLDOUT)


def open_tokens(tokens: Artifact, side: Side) -> Tokens:
    if side == "holdout":
        require_holdout(tokens)
    return Tokens(tokens, side)


def _map_file(path: Path, dtype: np.dtype) -> np.ndarray:
    """Unlike numpy's, Arrow's map outlives its file descriptor, of which a process may have as few as 256."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)
