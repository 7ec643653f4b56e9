"""Frozen weights stay in the type in which they came, or in 4 bits, and are widened only while they are in use.

So a model of 16 bits takes the memory of its files, and still computes what its copy in fp32 would.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from lmkiln.models.devices import Hardware
from lmkiln.runtime.errors import KilnError

# So many weights are widened at a time. On a CPU they then stay in its cache.
WIDENED_AT_ONCE = {"cpu": 2**21, "mps": 2**24, "cuda": 2**26}
FEWEST_ROWS = 256
MOST_COPIED = 2**25
NF4_BLOCK = 64


def arithmetic(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def in_own_type(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """For generating, where widening every matrix for each token would take several times as long as the token."""
    is_narrow = any(type(each) is FrozenLinear and each.weight.dtype == torch.bfloat16 for each in model.modules())
    has_units = Hardware(model.device).best_precision == "bf16"
    return torch.autocast(model.device.type, torch.bfloat16) if is_narrow and has_units else nullcontext()


def _is_used_whole(matrix: torch.Tensor, states: torch.Tensor) -> bool:
    """A CPU's bf16 kernels first copy the matrix into their own layout, which for a large head is half a gigabyte."""
    is_copied = states.device.type == "cpu" and matrix.dtype == torch.bfloat16 and matrix.numel() > MOST_COPIED
    return (matrix.dtype, matrix.device) == (states.dtype, states.device) and not is_copied


def product(states: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`states @ matrix.T`, in the type and on the device of the states."""
    if matrix.requires_grad or _is_used_whole(matrix, states):
        return F.linear(states, matrix.to(states))
    return _frozen_product(states, matrix, None, *matrix.shape, False)


# As an operator, so that neither autograd nor the compiler keeps the widened matrix for the backward pass.
@torch.library.custom_op("lmkiln::frozen_product", mutates_args=())
def _frozen_product(
    states: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor | None, rows: int, columns: int, backward: bool
) -> torch.Tensor:
    if scales is not None:
        state = _nf4().QuantState(scales, (rows, columns), blocksize=NF4_BLOCK, quant_type="nf4", dtype=states.dtype)
        weight = _nf4().dequantize_4bit(weight, state)
    matrix = weight.T if backward else weight
    if _is_used_whole(matrix, states):
        return F.linear(states, matrix)
    step = max(FEWEST_ROWS, WIDENED_AT_ONCE[states.device.type] // matrix.shape[1])
    # One block serves all: new ones, with results in between, would leave malloc holding the whole widened matrix.
    block = torch.empty_like(matrix[:step], dtype=states.dtype, device=states.device)
    output = states.new_empty((*states.shape[:-1], len(matrix)))
    for part, result in zip(matrix.split(step), output.split(step, -1), strict=True):
        result.copy_(F.linear(states, block[: len(part)].copy_(part.to(states.device))))
    return output


@_frozen_product.register_fake
def _(states: torch.Tensor, weight: Any, scales: Any, rows: int, columns: int, backward: bool) -> torch.Tensor:
    return states.new_empty((*states.shape[:-1], columns if backward else rows))


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.shape = inputs[3:5]


def _gradient(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _frozen_product(gradient, *ctx.saved_tensors, *ctx.shape, True), *[None] * 5


_frozen_product.register_autograd(_gradient, setup_context=_keep_weights)


class FrozenLinear(torch.nn.Linear):
    """With `scales`, its weight is packed in nf4."""

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        states = states.to(arithmetic(states.device))
        if _is_used_whole(self.weight, states):
            return F.linear(states, self.weight, self.bias)
        scales = getattr(self, "scales", None)
        output = _frozen_product(states, self.weight, scales, self.out_features, self.in_features, False)
        return output if self.bias is None else output + self.bias.to(output)


def freeze(model: PreTrainedModel) -> None:
    """Linear layers, token embeddings and stacked experts keep their type. What else there is is small, and widened."""
    model.requires_grad_(False)
    vocabulary, narrow = len(model.get_input_embeddings().weight), set()
    for module in model.modules():
        own = [weight for weight in module.parameters(recurse=False) if weight.ndim > 1]
        if type(module) in (torch.nn.Linear, FrozenLinear):
            module.__class__ = FrozenLinear
        elif isinstance(module, torch.nn.Embedding) and len(module.weight) == vocabulary:
            _hook(module, _wide_rows)
        elif own and _holds_experts(module):
            _hook(module, _narrow_experts, before=_wide_experts)
        else:
            continue
        narrow.update(own)
    for weight in model.parameters():
        if weight not in narrow:
            weight.data = weight.data.float()


def thaw(model: PreTrainedModel) -> PreTrainedModel:
    """A plain model again, all of it trainable. Its weights are still of several types, for the caller to widen."""
    for part in model.modules():
        if type(part) is FrozenLinear:
            part.__class__ = torch.nn.Linear  # type: ignore[assignment]
        for hook in part.__dict__.pop("frozen_hooks", []):
            hook.remove()
    return model.requires_grad_()


def _holds_experts(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("Experts")


def _hook(module: Any, after: Any, before: Any = None) -> None:
    if "frozen_hooks" not in module.__dict__:
        module.frozen_hooks = [module.register_forward_hook(after, always_call=bool(before))]
        module.frozen_hooks += [module.register_forward_pre_hook(before)] if before else []


def embedding_scale(table: torch.nn.Module) -> Any:
    """Gemma and others multiply their embeddings."""
    return getattr(table, "scalar_embed_scale", getattr(table, "embed_scale", 1))


def _wide_rows(table: Any, inputs: tuple[torch.Tensor, ...], rows: torch.Tensor | None) -> torch.Tensor | None:
    if rows is None or rows.dtype == torch.float32:
        return rows
    # A scale has been applied in 16 bits, and so is applied anew.
    return rows.float() if (scale := embedding_scale(table)) == 1 else table.weight[inputs[0]].float() * scale


def _wide_experts(experts: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    device, experts.stored = inputs[0].device, dict(experts.named_parameters(recurse=False))
    experts._parameters.update({name: each.to(device, arithmetic(device)) for name, each in experts.stored.items()})


def _narrow_experts(experts: Any, *_: Any) -> None:
    experts._parameters.update(experts.__dict__.pop("stored", {}))


def place(model: PreTrainedModel, device: torch.device, room: float) -> None:
    """Matrices beyond `room` bytes stay on the host, and are copied over at each use: slow, but it runs."""
    holders = (module for module in model.modules() if type(module) is FrozenLinear or _holds_experts(module))
    matrices = {weight for module in holders for weight in module.parameters(recurse=False) if weight.ndim > 1}
    movable = matrices - {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    # The others must be on the device, and so come first.
    for weight in sorted(model.parameters(), key=movable.__contains__):
        room -= weight.nbytes
        if room >= 0 or weight not in movable:
            weight.data = weight.data.to(device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))


def quantize_nf4(model: PreTrainedModel, device: torch.device) -> None:
    """Every linear layer but the head, as QLoRA does. One matrix at a time is on the device unpacked."""
    if not find_spec("bitsandbytes"):
        raise KilnError("model.quantize needs bitsandbytes: pip install 'lmkiln[nf4]'.")
    head = model.get_output_embeddings()
    if not (layers := [each for each in model.modules() if type(each) is FrozenLinear and each is not head]):
        raise KilnError(f"model.quantize packs linear layers, and this {model.config.model_type} has none. Remove it.")
    for layer in layers:
        packed, state = _nf4().quantize_4bit(layer.weight.data.to(device), blocksize=NF4_BLOCK, quant_type="nf4")
        del layer.weight
        layer.register_buffer("weight", packed, persistent=False)
        layer.register_buffer("scales", state.absmax, persistent=False)
    for weight in model.parameters():
        # A copy, or it would keep the whole file mapped.
        weight.data = weight.data.to(device, copy=True)


def weight_count(model: PreTrainedModel) -> int:
    packed = (each for each in model.modules() if type(each) is FrozenLinear and hasattr(each, "scales"))
    return model.num_parameters() + sum(each.in_features * each.out_features for each in packed)


def _nf4() -> Any:
    import_bitsandbytes()
    return sys.modules["bitsandbytes.functional"]


def import_bitsandbytes() -> None:
    """If it is installed. Its import would fetch a kernel from the Hub and load it, unless `kernels` seems absent."""
    if "bitsandbytes" not in sys.modules and find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        with _hidden("kernels"):
            import bitsandbytes  # noqa: F401


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    before, modules[package] = modules.get(package), None
    try:
        yield
    finally:
        del modules[package]
        modules.update({package: before} if before else {})
