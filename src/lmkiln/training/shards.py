"""Lets one piece of code serve both ordinary tensors and those that FSDP has split over the ranks."""

from typing import Any

import torch


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "placements")


def whole(tensor: Any) -> torch.Tensor:
    """Every rank must call this for a sharded tensor."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def own_part(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def own_part_of(full: torch.Tensor, like: Any) -> torch.Tensor:
    """The rows of `full` that this rank holds of `like`."""
    if not is_sharded(like):
        return full
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full.to(like.device), like.device_mesh, like.placements, src_data_rank=None).to_local()
