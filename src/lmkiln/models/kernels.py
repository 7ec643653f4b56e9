"""Faster ways to compute the same model. None of them shows in its config or its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation

from lmkiln.models.devices import cpu_bf16_units

MOST_SHAPES = 64
# They differ only in that the last two normalize what `x_proj` gives.
MIXERS = ("MambaMixer", "FalconMambaMixer", "JambaMambaMixer")
NORMS = ("dt_layernorm", "b_layernorm", "c_layernorm")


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
    if device.type == "cpu" and cpu_bf16_units() == "avx512":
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


def compile_layers(model: PreTrainedModel, shapes_vary: bool, cuda_graphs: bool = False) -> None:
    """The layers share one compiled graph, so compiling takes as long for forty as for one."""
    # Past this limit torch runs a new shape uncompiled, and flex attention then spells its scores out.
    torch.compiler.config.recompile_limit = MOST_SHAPES
    last_norm = getattr(model.base_model, "norm", None)
    for part in filter(None, [*layers(model), last_norm]):
        part.compile(dynamic=shapes_vary, mode="reduce-overhead" if cuda_graphs else None)


def use_linear_scan(model: PreTrainedModel) -> None:
    """Changes only this model's own mixers."""
    if model.device.type == "cuda" and find_spec("mamba_ssm"):
        return
    for mixer in (module for module in model.modules() if type(module).__name__ in MIXERS):
        mixer.forward = MethodType(_mix, mixer)


def _mix(
    mixer: Any,
    hidden_states: torch.Tensor,
    cache: object = None,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    """Generating, which has a cache, is left to transformers."""
    if cache is not None:
        return type(mixer).forward(mixer, hidden_states, cache, attention_mask, **options)

    def unpadded(states: torch.Tensor) -> torch.Tensor:
        return states if attention_mask is None else (states * attention_mask[:, :, None]).to(states.dtype)

    inputs, gate = mixer.in_proj(unpadded(hidden_states)).mT.chunk(2, dim=1)
    convolved = mixer.conv1d(inputs.to(mixer.conv1d.weight.dtype))[:, :, : inputs.shape[2]]
    inputs = unpadded(mixer.act(convolved).to(inputs.dtype).mT)
    parts = mixer.x_proj(inputs).split([mixer.time_step_rank, mixer.ssm_state_size, mixer.ssm_state_size], dim=-1)
    steps, B, C = (
        getattr(mixer, norm)(part) if hasattr(mixer, norm) else part for norm, part in zip(NORMS, parts, strict=True)
    )
    steps = F.softplus((mixer.dt_proj.weight @ steps.mT).float() + mixer.dt_proj.bias.float()[:, None])
    output = _scan(inputs.mT, steps, -mixer.A_log.float().exp(), B.mT, C.mT)
    gated = (output + inputs.mT * mixer.D[:, None]) * F.silu(gate)
    return mixer.out_proj(gated.to(inputs.dtype).mT.to(hidden_states.dtype))


@torch.compiler.disable  # a loop over a row's tokens would take far longer to compile than to run
def _scan(inputs: torch.Tensor, steps: torch.Tensor, A: torch.Tensor, B: torch.Tensor, C: torch.Tensor) -> torch.Tensor:
    """Inputs, steps and the result are [rows, channels, tokens], B and C [rows, state, tokens]."""
    by_token = (values.float().permute(2, 0, 1).contiguous() for values in (steps, steps * inputs, B, C))
    rates = A.T.contiguous()
    state, outputs = rates.new_zeros(len(inputs), *rates.shape), []
    with torch.autocast(inputs.device.type, enabled=False):
        for step, written, where, read in zip(*(values.unbind() for values in by_token), strict=True):
            state = torch.addcmul(where[:, :, None] * written[:, None], (step[:, None] * rates).exp(), state)
            outputs.append((read[:, :, None] * state).sum(1))
    return torch.stack(outputs).permute(1, 2, 0)
