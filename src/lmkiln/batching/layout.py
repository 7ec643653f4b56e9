"""Cuts the examples of a step into forward passes, and deals them to the ranks."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from lmkiln.batching.batch import Batch, Targets, long_tensor
from lmkiln.batching.examples import Examples
from lmkiln.batching.trees import sorted_by_prefix, tree_batch, unshared_tokens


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
