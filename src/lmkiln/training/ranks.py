"""This process's place among the ranks, and what they do together."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import gather_object

from lmkiln.models.kernels import layers
from lmkiln.models.loss import SummedLoss

# Freeing a gloo group joins its threads while holding the GIL, which one of them may be waiting for.
_never_freed: list[object] = []


class Ranks:
    def __init__(self, device: torch.device) -> None:
        # Precision and accumulation are ours, since the loss is divided by the tokens of the whole step.
        options = DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)
        self.accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no", kwargs_handlers=[options])
        self.rank: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.device: torch.device = self.accelerator.device

    @property
    def leads(self) -> bool:
        """Whether this rank reports. One on each host does."""
        return self.accelerator.is_local_main_process

    @property
    def is_first(self) -> bool:
        """Whether this rank saves. Only one of all does."""
        return self.rank == 0

    def wrap(self, loss: SummedLoss, sharding: str) -> torch.nn.Module:
        if self.count == 1:
            return loss
        if sharding == "ddp":
            return self.accelerator.prepare_model(loss)
        # Called directly: accelerate's plugin refuses CPUs, and shards the head apart from the loss that reads it.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.count,))
        for module in (*layers(loss.model), loss):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return loss

    def accumulating(self, wrapped: torch.nn.Module, more_follow: bool) -> AbstractContextManager[Any]:
        """DDP exchanges gradients only after a step's last pass. FSDP does after each, to keep them sharded."""
        return self.accelerator.no_sync(wrapped) if more_follow else nullcontext()

    @contextmanager
    def gathered(self, loss: Any) -> Iterator[None]:
        """Makes the embeddings and the head whole, for calling a sharded model other than through its loss."""
        if not hasattr(loss, "unshard"):
            yield
            return
        loss.unshard()
        yield
        loss.reshard()

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return self.accelerator.reduce(values, "sum") if self.count > 1 else values

    def wait_for_all(self) -> None:
        self.from_each(None)

    def part(self) -> None:
        if self.count > 1:
            self.wait_for_all()
            _never_freed.append(torch.distributed.group.WORLD)
            torch.distributed.destroy_process_group()

    def from_each(self, value: Any) -> list[Any]:
        return gather_object([value])

    def from_first(self, value: Any) -> Any:
        return self.from_each(value)[0]
