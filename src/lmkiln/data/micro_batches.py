"""Cuts a step's examples into micro-batches: padded rows, or a forest of prefixes in which a shared token stands once.

In depth-first order a token's descendants are the run of tokens after it. So `a` is an ancestor of `t` exactly when
a <= t < end[a], and all that a block of tokens can see outside itself are the ancestors of its first token.
"""

from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from lmkiln.data.batching import Examples

SMALLEST_BLOCK = 32
# Each block copies its ancestors' keys. Blocks grow with the examples, so that the copies stay within this multiple.
MOST_COPIES = 8


@dataclass(frozen=True)
class Targets:
    """What is predicted where. A token that several examples share has a target from each."""

    places: torch.Tensor  # the tokens that predict something, as indices into the flattened batch
    counts: torch.Tensor  # how many targets each place has
    rows: torch.Tensor  # for each target, its index in `places`; ascending
    ids: torch.Tensor  # ascending within a place
    starts: np.ndarray  # each place's first target; on the host, so that slicing by it never waits for a GPU

    @classmethod
    def one_each(cls, places: np.ndarray, ids: np.ndarray) -> Self:
        """For places that are distinct and ascending, and so need no sorting."""
        starts = np.arange(len(places) + 1)
        return cls(
            long_tensor(places), long_tensor(np.ones_like(places)), long_tensor(starts[:-1]), long_tensor(ids), starts
        )

    @classmethod
    def at(cls, places: np.ndarray, ids: np.ndarray) -> Self:
        order = np.lexsort((ids, places))
        distinct, counts = np.unique(places, return_counts=True)
        rows = np.repeat(np.arange(len(distinct)), counts)
        starts = np.concatenate([[0], counts.cumsum()])
        return cls(long_tensor(distinct), long_tensor(counts), long_tensor(rows), long_tensor(ids[order]), starts)


@dataclass(frozen=True)
class Tree:
    """A forest in depth-first order, cut into blocks. A block attends to itself and to its first token's ancestors."""

    positions: torch.Tensor  # [1, tokens]: each token's depth
    ancestors: torch.Tensor  # [blocks, most ancestors]
    visible: torch.Tensor  # [blocks, 1, block size, most ancestors + block size]


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor  # [1, tokens] with a tree, else [rows, width]
    targets: Targets
    tree: Tree | None = None

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self
        # A thread starts on the first GPU, where pinning would give every rank a context of its own.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            return _move(self, device)


def long_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array, dtype=np.int64))


def _move(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else value.to(device)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _move(getattr(value, field.name), device) for field in fields(value)})
    return value


def sorted_by_prefix(examples: Examples) -> Examples:
    # Big-endian bytes sort as their numbers do.
    words = np.ascontiguousarray(examples.inputs + 1, dtype=">u4")
    return examples[words.view(f"S{4 * words.shape[1]}").ravel().argsort(kind="stable")]


def unshared_tokens(examples: Examples) -> np.ndarray:
    """Marks the tokens of sorted examples that are not part of a prefix shared with the row above."""
    fresh = examples.inputs >= 0
    fresh[1:] &= np.logical_or.accumulate(examples.inputs[1:] != examples.inputs[:-1], axis=1)
    return fresh


def tree_batch(examples: Examples) -> Batch:
    """Lay out examples that are sorted by prefix."""
    fresh = unshared_tokens(examples)
    rows, depths = np.nonzero(fresh)
    # Each cell's token in the forest: its own if it is fresh, else that of the cell above.
    nodes = np.maximum.accumulate(np.where(fresh, fresh.cumsum().reshape(fresh.shape) - 1, 0), axis=0)
    block = max(SMALLEST_BLOCK, 1 << (fresh.shape[1] // MOST_COPIES).bit_length())
    size = -(-len(rows) // block) * block

    ends = np.arange(1, size + 1)
    present = examples.inputs >= 0
    np.maximum.at(ends, nodes[present], fresh.sum(axis=1).cumsum()[np.nonzero(present)[0]])
    ancestors, visible = _blocks(nodes[rows[::block]], depths[::block], ends, block)

    ids, positions = (
        long_tensor(np.pad(values, (0, size - len(rows))))[None] for values in (examples.inputs[fresh], depths)
    )
    learned = examples.targets >= 0
    tree = Tree(positions, long_tensor(ancestors), torch.from_numpy(visible)[:, None])
    return Batch(ids, Targets.at(nodes[learned], examples.targets[learned]), tree)


def _blocks(paths: np.ndarray, depths: np.ndarray, ends: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray]:
    """From the path to each block's first token: the block's ancestors, and which keys each of its tokens sees."""
    # Attention kernels want a multiple of 16 keys.
    width = -(-max(int(depths.max()), 1) // 16) * 16
    real = np.arange(width) < depths[:, None]
    ancestors = np.where(real, np.pad(paths, ((0, 0), (0, 16)))[:, :width], 0)
    own = np.arange(len(ends)).reshape(-1, block)
    keys = np.hstack([ancestors, own])[:, None]
    key_ends = np.hstack([np.where(real, ends[ancestors], 0), ends[own]])[:, None]
    return ancestors, (keys <= own[..., None]) & (own[..., None] < key_ends)


@dataclass(frozen=True)
class Layout:
    share_prefixes: bool
    micro_batch_tokens: int
    # Rows are padded to a multiple of this, for models that work in chunks and for graphs of one shape.
    row_multiple: int = 1

    def micro_batches(self, examples: Examples, rank: int = 0, ranks: int = 1) -> list[Batch]:
        """Every rank gets equally many, and at least one: ranks wait for each other inside a pass."""
        useful = examples if examples.lengths.all() else examples[examples.lengths > 0]
        groups = self._tree_groups(useful, ranks) if self.share_prefixes else self._row_groups(useful, ranks)
        groups += (useful[:0] for _ in range(len(groups), _round_up(max(len(groups), 1), ranks)))
        return [
            tree_batch(group) if self.share_prefixes and len(group) else self._row_batch(group)
            for group in groups[rank::ranks]
        ]

    def _tree_groups(self, examples: Examples, ranks: int) -> list[Examples]:
        """Runs of neighbours in prefix order, with about equally many tokens to compute."""
        if not len(examples):
            return []
        ordered = sorted_by_prefix(examples)
        tokens = unshared_tokens(ordered).sum(axis=1).cumsum()
        count = _round_up(-(-int(tokens[-1]) // self.micro_batch_tokens), ranks)
        cuts = np.unique([0, *np.searchsorted(tokens, np.linspace(0, tokens[-1], count + 1)[1:], side="right")])
        return [ordered[start:stop] for start, stop in pairwise(cuts)]

    def _row_groups(self, examples: Examples, ranks: int) -> list[Examples]:
        """Longest first, so that the rows of a group are of similar length."""
        widths = _round_up(examples.lengths, self.row_multiple)
        order = np.argsort(-widths, kind="stable")
        most_rows, groups, start = -(-len(order) // ranks), [], 0
        while start < len(order):
            rows = min(max(self.micro_batch_tokens // int(widths[order[start]]), 1), most_rows)
            groups.append(examples[order[start : start + rows]])
            start += rows
        return groups

    def _row_batch(self, examples: Examples) -> Batch:
        """Padding lies to the right of all that is scored, so a causal model needs no mask for it."""
        rows, width = examples.inputs.shape
        ids = np.zeros((max(rows, 1), _round_up(width, self.row_multiple)), np.int64)
        ids[:rows, :width] = np.maximum(examples.inputs, 0)
        learned = np.zeros(ids.shape, bool)
        learned[:rows, :width] = examples.targets >= 0
        targets = examples.targets[learned[:rows, :width]]
        return Batch(long_tensor(ids), Targets.one_each(np.flatnonzero(learned), targets))


def _round_up(value: Any, multiple: int) -> Any:
    return -(-value // multiple) * multiple
