"""This process's place among the ranks, what they do together, and tensors that FSDP has split over them."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import check_cuda_p2p_ib_support, gather_object

from lmkiln.models.devices import require_kernels
from lmkiln.models.kernels import layers
from lmkiln.models.loss import SummedLoss
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import counted

# The others wait while the first rank writes or fetches a checkpoint. NCCL would give that only ten minutes.
LONGEST_WAIT = timedelta(minutes=30)
# Freeing a gloo group joins its threads while holding the GIL, which one of them may be waiting for.
_never_freed: list[object] = []


class Ranks:
    def __init__(self, device: torch.device) -> None:
        _require_devices(device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if device.type == "cuda" and not check_cuda_p2p_ib_support():
            # As `accelerate launch` does for RTX 40 cards on old drivers. Without these, it refuses even one rank.
            os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")
        self.ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)
        handlers = [self.ddp, InitProcessGroupKwargs(backend=None, timeout=LONGEST_WAIT)]
        # Precision and accumulation are ours, since the loss is divided by the tokens of the whole step.
        self.accelerator = Accelerator(cpu=device.type == "cpu", mixed_precision="no", kwargs_handlers=handlers)
        self.rank: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.device: torch.device = self.accelerator.device
        if device.type == "cuda":
            require_kernels(self.device)

    @property
    def leads(self) -> bool:
        """Whether this rank reports. One on each host does."""
        return self.accelerator.is_local_main_process

    @property
    def is_first(self) -> bool:
        """Whether this rank saves. Only one of all does."""
        return self.rank == 0

    def shards(self, sharding: str) -> bool:
        return self.count > 1 and sharding == "fsdp"

    def wrap(self, loss: SummedLoss, sharding: str, dtype: torch.dtype) -> torch.nn.Module:
        if self.shards(sharding):
            return self._sharded(loss, dtype)
        if self.count == 1:
            return loss
        self.ddp.find_unused_parameters = loss.leaves_weights_out()
        return self.accelerator.prepare_model(loss)

    def _sharded(self, loss: SummedLoss, dtype: torch.dtype) -> torch.nn.Module:
        """A layer at a time comes to the device, and is split before the next."""
        # Called directly: accelerate's plugin refuses CPUs, and shards the head apart from the loss that reads it.
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (self.count,))
        only_first_has_it = any(self.from_each(loss.model.device.type == "meta"))
        for module in (*layers(loss.model), loss):
            self.settle(module, dtype)
            for tensor in _unsharded(module) if only_first_has_it else []:
                torch.distributed.broadcast(tensor.data, src=0)
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return loss

    def settle(self, module: torch.nn.Module, dtype: torch.dtype) -> None:
        """Brings each tensor to this rank's device, and those that are trained to a type."""
        for tensor in _unsharded(module):
            if tensor.is_meta:
                empty = torch.empty_like(tensor, device=self.device)
                is_weight = isinstance(tensor, torch.nn.Parameter)
                torch.utils.swap_tensors(
                    tensor, torch.nn.Parameter(empty, tensor.requires_grad) if is_weight else empty
                )
            tensor.data = tensor.data.to(self.device).to(dtype if tensor.requires_grad else tensor.dtype)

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


def _require_devices(device: torch.device, processes: int) -> None:
    """accelerate would put two ranks on one GPU, which NCCL refuses at length."""
    gpus = torch.cuda.device_count() if device.type == "cuda" else 1
    if device.type != "cpu" and processes > gpus:
        raise KilnError(f"train.processes is {processes}, but torch sees {counted(gpus, 'GPU')}. Set it to auto.")


def _unsharded(module: torch.nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if not is_sharded(tensor)]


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
