"""AdamW for everything, or Muon for the matrices and AdamW for the rest, as one optimizer."""

import math
from typing import Any

import torch
from torch.optim.adamw import adamw

from lmkiln.models.parameters import Role
from lmkiln.training.job import Plan
from lmkiln.training.muon import muon_step, rounds_for
from lmkiln.training.shards import own_part

# Beside Muon, AdamW's rates are these multiples of Muon's.
RATES_FROM_SCRATCH = {"embedding": 7.5, "head": 0.2, "other": 0.5}
RATES_FOR_FINE_TUNING = {"embedding": 0.1, "head": 0.1, "other": 0.1}
BETAS_FROM_SCRATCH = (0.6, 0.99)
BETAS = (0.9, 0.999)
# Before torch 2.13, the fused AdamW of MPS takes grad_scale and ignores it.
DIVIDING_KERNELS = ("cpu", "cuda")


class Optimizer(torch.optim.Optimizer):
    """Its state exists from the start and is all tensors, so a checkpoint is a plain safetensors file."""

    def __init__(self, roles: dict[torch.Tensor, Role], plan: Plan, pretrained: bool) -> None:
        multiples = {} if plan.optimizer == "adamw" else RATES_FOR_FINE_TUNING if pretrained else RATES_FROM_SCRATCH
        members: dict[tuple[Role, Any], list[torch.Tensor]] = {}
        for weight, role in ((weight, role) for weight, role in roles.items() if weight.requires_grad):
            muon_shape = weight.shape if role == "matrix" and plan.optimizer == "muon" else None
            members.setdefault((role, muon_shape), []).append(weight)
        # Fewer rounds have been tried from scratch only.
        step_tokens = math.inf if pretrained else plan.batch_size * plan.context_length
        groups = [
            {
                "params": weights,
                "muon_rounds": rounds_for(muon_shape, step_tokens) if muon_shape else (),
                "lr": plan.lr * multiples.get(role, 1),
                "weight_decay": plan.weight_decay if role == "matrix" else 0,
            }
            for (role, muon_shape), weights in members.items()
        ]
        super().__init__(groups, {"betas": BETAS if pretrained else BETAS_FROM_SCRATCH})
        self.rate_share = 1.0
        self.muon_dtype = torch.bfloat16 if plan.precision == "bf16" else torch.float32
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight] = _first_state(weight, muon=bool(group["muon_rounds"]))

    @torch.no_grad()
    def step(self, divisor: torch.Tensor | None = None) -> None:  # type: ignore[override]
        """Step on the gradients over `divisor`. AdamW's kernel divides as it goes, which saves clipping a pass."""
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            kernel_divides = not group["muon_rounds"] and weights[0].device.type in DIVIDING_KERNELS
            if divisor is not None and not kernel_divides:
                torch._foreach_div_([own_part(weight.grad) for weight in weights], divisor)
            if group["muon_rounds"]:
                self._muon(group, weights)
            else:
                self._adamw(group, weights, divisor if kernel_divides else None)

    def _muon(self, group: dict[str, Any], weights: list[Any]) -> None:
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        lr = group["lr"] * self.rate_share
        muon_step(weights, gradients, momenta, lr, group["weight_decay"], self.muon_dtype, group["muon_rounds"])

    def _adamw(self, group: dict[str, Any], weights: list[Any], divisor: torch.Tensor | None) -> None:
        means, squares, steps = (
            [own_part(self.state[w][name]) for w in weights] for name in ("mean", "square", "step")
        )
        adamw(
            [own_part(weight) for weight in weights],
            [own_part(weight.grad) for weight in weights],
            means,
            squares,
            [],
            steps,
            fused=True,
            grad_scale=divisor,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"] * self.rate_share,
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def _first_state(weight: torch.Tensor, muon: bool) -> dict[str, torch.Tensor]:
    if muon:
        return {"momentum": torch.zeros_like(weight)}
    step = torch.zeros((), dtype=torch.float32, device=weight.device)
    return {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight), "step": step}
