"""The tensors of one forward pass."""

from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import torch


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
