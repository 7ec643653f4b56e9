"""Faster ways to compute the same model. None of them shows in its config or its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation


def fuse_activations(model: PreTrainedModel) -> None:
    """GPT-2 spells its GELU out in eight passes over memory. torch has the same formula as one."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))


@contextmanager
def quick_fp32(device: torch.device) -> Iterator[None]:
    """On AMD's processors oneDNN multiplies fp32 twice as fast as MKL, but torch asks it only if bf16 is allowed.

    oneDNN takes that leeway only with AMX, so elsewhere the products stay those of fp32.
    """
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported():
        matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def narrow_residual_stream(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Under autocast the stream between layers keeps the embeddings' fp32, which doubles most memory traffic."""

    def narrow(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        return output.to(dtype) if torch.is_autocast_enabled(output.device.type) else output

    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.register_forward_hook(narrow)


def spare_tied_gradient(model: PreTrainedModel) -> None:
    """Tied embeddings add their few rows to the head's gradient, not a second table that is nearly all zeros."""
    embeddings = model.get_input_embeddings()
    embeddings.sparse = embeddings.weight is model.get_output_embeddings().weight


def layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The repeated blocks: the list of modules that holds the most weights."""
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return list(max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()), default=[]))


def compile_layers(model: PreTrainedModel, shapes_vary: bool) -> None:
    """The layers share one compiled graph, so compiling takes as long for forty as for one."""
    last_norm = getattr(model.base_model, "norm", None)
    for part in filter(None, [*layers(model), last_norm]):
        part.compile(dynamic=shapes_vary)
