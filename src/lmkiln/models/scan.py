"""Mamba's selective scan, in time that grows with the length of a row and not with its square.

Without the mamba_ssm package, transformers indexes one large tensor at each token, and the backward pass of each of
those fills a gradient of the whole tensor's size.
"""

import sys
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel


def use_linear_scan(model: PreTrainedModel) -> None:
    source = sys.modules[type(model).__module__]
    has_kernels = model.device.type == "cuda" and find_spec("mamba_ssm")
    if hasattr(source, "mamba_selective_scan") and not has_kernels:
        source.mamba_selective_scan = selective_scan  # type: ignore[attr-defined]


@torch.compiler.disable  # a loop over a row's tokens would take far longer to compile than to run
def selective_scan(
    inputs: torch.Tensor,
    steps: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor,
    z: torch.Tensor,
    delta_bias: torch.Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **options: Any,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """As transformers calls it: inputs, steps and z are [rows, channels, tokens], B and C [rows, state, tokens]."""
    steps = steps.float() if delta_bias is None else steps.float() + delta_bias[:, None]
    steps = F.softplus(steps) if delta_softplus else steps
    by_token = (values.float().permute(2, 0, 1).contiguous() for values in (steps, steps * inputs, B, C))
    rates = A.T.contiguous()
    state, outputs = rates.new_zeros(len(inputs), *rates.shape), []
    with torch.autocast(inputs.device.type, enabled=False):
        for step, written, where, read in zip(*(values.unbind() for values in by_token), strict=True):
            state = torch.addcmul(where[:, :, None] * written[:, None], (step[:, None] * rates).exp(), state)
            outputs.append((read[:, :, None] * state).sum(1))
    output = ((torch.stack(outputs).permute(1, 2, 0) + inputs * D[:, None]) * F.silu(z)).to(inputs.dtype)
    return (output, state.mT) if return_last_state else output
