"""Tokens on disk: for each shard and split, one flat file of ids and an index of its examples. Both are mapped.

A chat has many spans with loss, so a third file holds a byte for each of its tokens. Pairs and marked chats
have a fourth, with a byte for each example.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from lmkiln.data.chats import Feedback
from lmkiln.data.sampling import lowest_hashes
from lmkiln.data.split_rule import NO_HOLDOUT, SplitName
from lmkiln.runtime.errors import KilnError
from lmkiln.store.artifact import Artifact

INDEX_ENTRY = np.dtype(
    [("stop", "<i8"), ("hash", "<u8"), ("length", "<i4"), ("text_start", "<i4"), ("text_stop", "<i4"), ("bytes", "<i4")]
)
# Linux allows a process 65,530 maps.
MAPPED_SHARDS = 8192
FIRST_SORTED = 1 << 12


@dataclass(frozen=True, kw_only=True)
class TokenFiles(Artifact):
    documents: int
    train_tokens: int
    holdout_tokens: int
    longest: dict[SplitName, int]
    prompted: bool
    is_chat: bool
    vocab_size: int
    dtype: str
    end_id: int
    opening_id: int
    feedback: Feedback = "none"
    """With pairs, each chosen example is followed by its rejected one."""
    other_end_ids: list[int] = field(default_factory=list)
    """Such as the one that ends a tool call."""
    template_uses: dict[str, int] = field(default_factory=dict)
    """How many chats needed each of the chat template's preambles and switches."""
    shares: list[tuple[str, float]] = field(default_factory=list)
    """Of a mix, whose parts are token files too: the name and the share of each."""

    @property
    def sizes(self) -> dict[str, int]:
        return {"documents": self.documents, "train_tokens": self.train_tokens, "holdout_tokens": self.holdout_tokens}


def ids_file(folder: Path, split_name: SplitName) -> Path:
    return folder / f"{split_name}.ids"


def index_file(folder: Path, split_name: SplitName) -> Path:
    return folder / f"{split_name}.index"


def mask_file(folder: Path, split_name: SplitName) -> Path:
    return folder / f"{split_name}.mask"


def desirable_file(folder: Path, split_name: SplitName) -> Path:
    return folder / f"{split_name}.desirable"


class Tokens:
    """One split's examples in source order. In plain text, an example is a run of a document's passages."""

    def __init__(self, tokens: TokenFiles, split_name: SplitName) -> None:
        self.prompted: bool = tokens.prompted
        self.documents_of_both_splits: int = tokens.documents
        self.vocab_size: int = tokens.vocab_size
        self.end_id: int = tokens.end_id
        self.stop_ids: list[int] = [tokens.end_id, *tokens.other_end_ids]
        self.feedback: Feedback = tokens.feedback
        self.opening_id: int = tokens.opening_id
        self.longest: int = tokens.longest[split_name]
        self.total_text_bytes: int = tokens.counts[f"{split_name}_text_bytes"]
        self._dtype, self._split_name = np.dtype(tokens.dtype), split_name
        self._is_chat = tokens.is_chat
        self._shards = [shard for shard in tokens.parts if shard.counts[f"{split_name}_examples"]]
        self._first_examples = [0, *accumulate(shard.counts[f"{split_name}_examples"] for shard in self._shards)]
        self._first_tokens = [0, *accumulate(shard.counts[f"{split_name}_tokens"] for shard in self._shards)]
        self.stream_length = self._first_tokens[-1]
        self._mapped = lru_cache(MAPPED_SHARDS)(self._map)

    def __len__(self) -> int:
        return self._first_examples[-1]

    def lengths(self) -> np.ndarray:
        return self._column("length")

    def count_longer(self, length: int) -> int:
        shards = (
            number for number, shard in enumerate(self._shards) if shard.counts["longest"][self._split_name] > length
        )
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
        while given < len(self) and (lowest := lowest_hashes(self._numbered_hashes(), wanted)):
            yield from lowest["number"][given:].to_pylist()
            given, wanted = wanted, 16 * wanted

    def text_bytes_of(self, index: int) -> int:
        shard = bisect_right(self._first_examples, index) - 1
        return int(self._mapped(shard)[1]["bytes"][index - self._first_examples[shard]])

    @cached_property
    def desirable(self) -> np.ndarray:
        """Of each example. False for the rejected one of a pair, and for a label that is false."""
        if self.feedback == "none" or not self._shards:
            return np.ones(len(self), bool)
        return np.concatenate([np.fromfile(desirable_file(each.path, self._split_name), bool) for each in self._shards])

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

    def _numbered_hashes(self) -> Iterator[pa.RecordBatch]:
        for shard, first in enumerate(self._first_examples[:-1]):
            hashes = np.ascontiguousarray(self._mapped(shard)[1]["hash"])
            yield pa.record_batch({"hash": hashes, "number": first + np.arange(len(hashes))})

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([np.empty(0, int), *(self._mapped(shard)[1][name] for shard in range(len(self._shards)))])

    def _map(self, shard: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        folder, split_name = self._shards[shard].path, self._split_name
        masks = _map_file(mask_file(folder, split_name), np.dtype(bool)) if self._is_chat else None
        return (
            _map_file(ids_file(folder, split_name), self._dtype),
            _map_file(index_file(folder, split_name), INDEX_ENTRY),
            masks,
        )


class DesirableTokens(Tokens):
    """Of pairs or labelled chats, the good answers alone, as if they were plain chats."""

    def __init__(self, tokens: TokenFiles, split_name: SplitName) -> None:
        super().__init__(tokens, split_name)
        self._all, self.feedback = Tokens(tokens, split_name), "none"
        self._numbers = np.flatnonzero(self._all.desirable)
        self._lengths, sizes = (self._column(name)[self._numbers] for name in ("length", "bytes"))
        self.longest, self.stream_length = int(self._lengths.max(initial=0)), int(self._lengths.sum())
        self.total_text_bytes = int(sizes.sum())

    def __len__(self) -> int:
        return len(self._numbers)

    def count_longer(self, length: int) -> int:
        return int((self._lengths > length).sum())

    def count_unlearned(self, length: int) -> int:
        longer = np.flatnonzero(self._lengths > length).tolist()
        return sum(not self.example(number)[1][1:length].any() for number in longer)

    def by_hash(self) -> Iterator[int]:
        return (int(self._numbers.searchsorted(each)) for each in self._all.by_hash() if self._all.desirable[each])

    def text_bytes_of(self, index: int) -> int:
        return self._all.text_bytes_of(int(self._numbers[index]))

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self._all.example(int(self._numbers[index]))


def require_holdout(tokens: TokenFiles) -> None:
    if not tokens.holdout_tokens:
        raise KilnError(NO_HOLDOUT)


def open_tokens(tokens: TokenFiles, split_name: SplitName) -> Tokens:
    if split_name == "holdout":
        require_holdout(tokens)
    return Tokens(tokens, split_name)


def open_desirable(tokens: TokenFiles, split_name: SplitName) -> Tokens:
    return open_tokens(tokens, split_name) if tokens.feedback == "none" else DesirableTokens(tokens, split_name)


def _map_file(path: Path, dtype: np.dtype) -> np.ndarray:
    """Unlike numpy's, Arrow's map outlives its file descriptor, of which a process may have as few as 256."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)
