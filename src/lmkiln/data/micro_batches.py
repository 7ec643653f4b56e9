"""Cuts a step's examples into micro-batches: padded rows, or a forest of prefixes in which a shared token stands once.

In depth-first order a token's descendants are the run of tokens after it. So `a` is an ancestor of `t` exactly when
a <= t < end[a], and all that a block of tokens can see outside itself are the ancestors of its first token.
"""

from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from lmkiln.data.batching import Examples, members_of

SMALLEST_BLOCK = 32
# Each block copies its ancestors' keys. Blocks grow with the examples, so that the copies stay within this multiple.
MOST_COPIES = 8
# The side of the squares in which flex attention works, and skips work.
FLEX_BLOCK = 128


@dataclass(frozen=True)
class Targets:
    """What is predicted where. A token that several examples share has a target from each."""

    places: torch.Tensor  # the tokens that predict something, as indices into the flattened batch
    counts: torch.Tensor  # how many targets each place has
    rows: torch.Tensor  # for each target, its index in `places`; ascending
    ids: torch.Tensor  # ascending within a place
    owners: torch.Tensor  # for each target, which of the batch's `members` it belongs to
    starts: np.ndarray  # each place's first target; on the host, so that slicing by it never waits for a GPU

    @classmethod
    def one_each(cls, places: np.ndarray, ids: np.ndarray, owners: np.ndarray) -> Self:
        """For places that are distinct and ascending, and so need no sorting."""
        starts = np.arange(len(places) + 1)
        return cls._of(starts, places=places, counts=np.ones_like(places), rows=starts[:-1], ids=ids, owners=owners)

    @classmethod
    def at(cls, places: np.ndarray, ids: np.ndarray, owners: np.ndarray) -> Self:
        order = np.lexsort((ids, places))
        distinct, counts = np.unique(places, return_counts=True)
        rows = np.repeat(np.arange(len(distinct)), counts)
        starts = np.concatenate([[0], counts.cumsum()])
        return cls._of(starts, places=distinct, counts=counts, rows=rows, ids=ids[order], owners=owners[order])

    @classmethod
    def _of(cls, starts: np.ndarray, **arrays: np.ndarray) -> Self:
        return cls(starts=starts, **{name: long_tensor(array) for name, array in arrays.items()})


@dataclass(frozen=True)
class Tree:
    """A forest in depth-first order, cut into blocks. A block attends to itself and to its first token's ancestors."""

    positions: torch.Tensor  # [1, tokens]: each token's depth
    ancestors: torch.Tensor  # [blocks, most ancestors]
    visible: torch.Tensor  # [blocks, 1, block size, most ancestors + block size]


@dataclass(frozen=True)
class Spans:
    """The same forest for flex attention, which needs no copies of keys."""

    positions: torch.Tensor
    ends: torch.Tensor  # [tokens]: where each token's descendants end


@dataclass(frozen=True)
class FewShapes:
    """Pads forests to a few shapes, since each is compiled anew."""

    longest: int
    flex: bool


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor  # [1, tokens] with a tree, else [rows, width]
    targets: Targets
    members: torch.Tensor  # which of the examples it holds; ascending
    tree: Tree | Spans | None = None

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


def prefix_order(examples: Examples) -> np.ndarray:
    # Big-endian bytes sort as their numbers do.
    words = np.ascontiguousarray(examples.inputs + 1, dtype=">u4")
    return words.view(f"S{4 * words.shape[1]}").ravel().argsort(kind="stable")


def sorted_by_prefix(examples: Examples) -> Examples:
    return examples[prefix_order(examples)]


def unshared_tokens(examples: Examples) -> np.ndarray:
    """Marks the tokens of sorted examples that are not part of a prefix shared with the row above."""
    fresh = examples.inputs >= 0
    fresh[1:] &= np.logical_or.accumulate(examples.inputs[1:] != examples.inputs[:-1], axis=1)
    return fresh


def tree_batch(examples: Examples, numbers: np.ndarray | None = None, few: FewShapes | None = None) -> Batch:
    """Lay out examples that are sorted by prefix. `numbers` are their places among those that they were taken from."""
    fresh = unshared_tokens(examples)
    rows, depths = np.nonzero(fresh)
    # Each cell's token in the forest: its own if it is fresh, else that of the cell above.
    nodes = np.maximum.accumulate(np.where(fresh, fresh.cumsum().reshape(fresh.shape) - 1, 0), axis=0)
    deepest = few.longest if few else fresh.shape[1]
    block = FLEX_BLOCK if few and few.flex else max(SMALLEST_BLOCK, 1 << (deepest // MOST_COPIES).bit_length())
    size = _round_up(_bucket(len(rows)) if few else len(rows), block)

    ends = np.arange(1, size + 1)
    present = examples.inputs >= 0
    np.maximum.at(ends, nodes[present], fresh.sum(axis=1).cumsum()[np.nonzero(present)[0]])

    ids, positions = (
        long_tensor(np.pad(values, (0, size - len(rows))))[None] for values in (examples.inputs[fresh], depths)
    )
    learned = examples.targets >= 0
    tree: Tree | Spans = Spans(positions, long_tensor(ends))
    if not (few and few.flex):
        first_rows, first_depths = (np.pad(values, (0, size - len(rows)))[::block] for values in (rows, depths))
        most_ancestors = deepest if few else int(first_depths.max())
        ancestors, visible = _blocks(nodes[first_rows], first_depths, ends, block, most_ancestors)
        tree = Tree(positions, long_tensor(ancestors), torch.from_numpy(visible)[:, None])
    members, owners = _owners(np.arange(len(examples)) if numbers is None else numbers, learned)
    return Batch(ids, Targets.at(nodes[learned], examples.targets[learned], owners), members, tree)


def _owners(numbers: np.ndarray, learned: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
    members = np.sort(numbers)
    return long_tensor(members), np.repeat(np.searchsorted(members, numbers), learned.sum(axis=1))


def _bucket(tokens: int) -> int:
    """Four sizes from one power of two to the next, so a tenth or so of the tokens is padding."""
    return _round_up(tokens, 1 << max(0, tokens.bit_length() - 3))


def _blocks(
    paths: np.ndarray, depths: np.ndarray, ends: np.ndarray, block: int, most_ancestors: int
) -> tuple[np.ndarray, np.ndarray]:
    """From the path to each block's first token: the block's ancestors, and which keys each of its tokens sees."""
    # Attention kernels want a multiple of 16 keys.
    width = _round_up(max(most_ancestors, 1), 16)
    real = np.arange(width) < depths[:, None]
    ancestors = np.where(real, np.pad(paths, ((0, 0), (0, width)))[:, :width], 0)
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
    # This many consecutive examples always lie in one micro-batch: the loss of a pair needs both of its answers.
    together: int = 1
    few_shapes: FewShapes | None = None

    def micro_batches(self, examples: Examples, rank: int = 0, ranks: int = 1) -> list[Batch]:
        """Every rank gets equally many, and at least one: ranks wait for each other inside a pass."""
        numbers = np.flatnonzero(examples.lengths.reshape(-1, self.together).any(axis=1).repeat(self.together))
        useful = examples if len(numbers) == len(examples) else examples[numbers]
        groups = self._tree_groups(useful, ranks) if self.share_prefixes else self._row_groups(useful, ranks)
        groups += (numbers[:0] for _ in range(len(groups), _round_up(max(len(groups), 1), ranks)))
        as_tree = partial(tree_batch, few=self.few_shapes)
        return [
            (as_tree if self.share_prefixes and len(group) else self._row_batch)(useful[group], numbers[group])
            for group in groups[rank::ranks]
        ]

    def _tree_groups(self, examples: Examples, ranks: int) -> list[np.ndarray]:
        """Runs of neighbours in prefix order, with about equally many tokens to compute."""
        if not len(examples):
            return []
        order = prefix_order(examples)
        places = order.argsort()
        costs = unshared_tokens(examples[order]).sum(axis=1)[places].reshape(-1, self.together).sum(axis=1)
        sets = places[:: self.together].argsort()
        tokens = costs[sets].cumsum()
        count = _round_up(-(-int(tokens[-1]) // self.micro_batch_tokens), ranks)
        cuts = np.unique([0, *np.searchsorted(tokens, np.linspace(0, tokens[-1], count + 1)[1:], side="right")])
        return [order[np.sort(places[members_of(sets[start:stop], self.together)])] for start, stop in pairwise(cuts)]

    def _row_groups(self, examples: Examples, ranks: int) -> list[np.ndarray]:
        """Longest first, so that the rows of a group are of similar length."""
        widths = _round_up(examples.lengths, self.row_multiple).reshape(-1, self.together).max(axis=1)
        order = np.argsort(-widths, kind="stable")
        most_sets, groups, start = -(-len(order) // ranks), [], 0
        while start < len(order):
            count = min(max(self.micro_batch_tokens // int(self.together * widths[order[start]]), 1), most_sets)
            groups.append(members_of(order[start : start + count], self.together))
            start += count
        return groups

    def _row_batch(self, examples: Examples, numbers: np.ndarray) -> Batch:
        """Padding lies to the right of all that is scored, so a causal model needs no mask for it."""
        rows, width = examples.inputs.shape
        ids = np.zeros((max(rows, 1), _round_up(width, self.row_multiple)), np.int64)
        ids[:rows, :width] = np.maximum(examples.inputs, 0)
        learned = np.zeros(ids.shape, bool)
        learned[:rows, :width] = examples.targets >= 0
        members, owners = _owners(numbers, learned[:rows])
        targets = Targets.one_each(np.flatnonzero(learned), examples.targets[learned[:rows, :width]], owners)
        return Batch(long_tensor(ids), targets, members)


def _round_up(value: Any, multiple: int) -> Any:
    return -(-value // multiple) * multiple
