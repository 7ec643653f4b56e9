"""Mamba's selective scan, in time that grows with the length of a row and not with its square.

Without the mamba_ssm package, transformers indexes one large tensor at each token, and the backward pass of each of
those fills a gradient of the whole tensor's size.
"""

from importlib.util import find_spec
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

# They differ only in that the last two normalize what `x_proj` gives.
MIXERS = ("MambaMixer", "FalconMambaMixer", "JambaMambaMixer")
NORMS = ("dt_layernorm", "b_layernorm", "c_layernorm")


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
