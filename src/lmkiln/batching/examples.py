"""Examples side by side in one matrix, so that laying them out needs no loop over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

Example = tuple[np.ndarray, np.ndarray]


def cut_to_context(example: Example, context_length: int) -> Example:
    """One that is cut loses its end token too, so the model is never taught to end there."""
    ids, loss_mask = example
    return ids[: context_length + 1], loss_mask[: context_length + 1]


@dataclass(frozen=True)
class Examples:
    """Each row's `inputs[t]` predicts `targets[t]`. -1 stands where there is no input, or nothing to learn."""

    inputs: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, examples: Sequence[Example]) -> Self:
        """From pairs of token ids and loss mask."""
        lengths = np.array([len(ids) for ids, _ in examples], dtype=np.int64)
        present = np.arange(lengths.max(initial=2)) < lengths[:, None]
        ids, learned = np.full(present.shape, -1, np.int32), np.zeros(present.shape, bool)
        if examples:
            ids[present] = np.concatenate([example[0] for example in examples])
            learned[present] = np.concatenate([example[1] for example in examples])
        # What follows the last token with loss is an input to nothing.
        needed = np.logical_or.accumulate(learned[:, :0:-1], axis=1)[:, ::-1]
        return cls(np.where(needed, ids[:, :-1], -1), np.where(learned[:, 1:], ids[:, 1:], -1))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        width = self.lengths[rows].max(initial=1)
        return type(self)(self.inputs[rows, :width], self.targets[rows, :width])

    @cached_property
    def lengths(self) -> np.ndarray:
        return (self.inputs >= 0).sum(axis=1)

    @property
    def supervised(self) -> int:
        return int(np.count_nonzero(self.targets >= 0))
