"""AdamW for everything, or Muon for the matrices and AdamW for the rest, as one optimizer, and its rate's schedule."""

import math
from typing import Any

import torch
from torch.optim.adamw import adamw

from lmkiln.models.parameters import Role
from lmkiln.training.distributed import own_part, own_part_of, whole
from lmkiln.training.job import Plan

MOMENTUM = 0.9
# In each round, an odd quintic takes the singular values nearer to 1.
NewtonSchulzSteps = tuple[tuple[float, float, float], ...]
# Jordan et al., 2024.
FIVE_STEPS: NewtonSchulzSteps = ((3.4445, -4.7750, 2.0315),) * 5
# Each is the minimax fit to 1 of what the one before leaves, from 0.008 on, with 2% of room for rounding.
THREE_STEPS: NewtonSchulzSteps = ((7.5738, -20.8915, 14.7576), (3.8673, -3.0527, 0.6267), (2.8312, -2.0437, 0.4327))
# With no more tokens than this for each unit of width, the usual rounds add an eighth or more to a step.
SMALL_STEP_WIDTHS = 32

# Beside Muon, AdamW's rates are these multiples of Muon's.
RATES_FROM_SCRATCH = {"embedding": 7.5, "head": 0.2, "other": 0.5}
RATES_FOR_FINE_TUNING = {"embedding": 0.1, "head": 0.1, "other": 0.1}
BETAS_FROM_SCRATCH = (0.6, 0.99)
BETAS = (0.9, 0.999)
# Before torch 2.13, the fused AdamW of MPS takes grad_scale and ignores it.
DIVIDING_KERNELS = ("cpu", "cuda")

WIND_DOWN_SHARE = 0.7
# Each takes the share of the steps after the warm-up that are behind.
DECAYS = {
    "cosine": lambda behind: (1 + math.cos(math.pi * behind)) / 2,
    "linear": lambda behind: 1 - behind,
    "wind_down": lambda behind: min(1, (1 - behind) / WIND_DOWN_SHARE),
}


def newton_schulz_steps(shape: torch.Size, step_tokens: float) -> NewtonSchulzSteps:
    return THREE_STEPS if step_tokens <= SMALL_STEP_WIDTHS * min(shape) else FIVE_STEPS


def muon_step(
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    momenta: list[torch.Tensor],
    lr: float,
    weight_decay: float,
    dtype: torch.dtype,
    rounds: NewtonSchulzSteps,
) -> None:
    """The weights have one shape. The gradients are used up."""
    local_weights, local_gradients, local_momenta = ([own_part(t) for t in ts] for ts in (weights, gradients, momenta))
    torch._foreach_lerp_(local_momenta, local_gradients, 1 - MOMENTUM)
    torch._foreach_lerp_(local_gradients, local_momenta, MOMENTUM)
    stacked = torch.stack([whole(gradient) for gradient in gradients])
    updates = orthogonalize(stacked, dtype, rounds).to(weights[0].dtype)
    rows, columns = weights[0].shape
    if weight_decay:
        torch._foreach_mul_(local_weights, 1 - lr * weight_decay)
    local_updates = [own_part_of(update, weight) for update, weight in zip(updates, weights, strict=True)]
    torch._foreach_add_(local_weights, local_updates, alpha=-lr * max(1, rows / columns) ** 0.5)


def orthogonalize(matrices: torch.Tensor, dtype: torch.dtype, rounds: NewtonSchulzSteps) -> torch.Tensor:
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.div_(torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(1e-20)).to(dtype)
    for a, b, c in rounds:
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x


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
                "muon_rounds": newton_schulz_steps(muon_shape, step_tokens) if muon_shape else (),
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


def rate_share(plan: Plan, step: int, final: float) -> float:
    """Steps count from 0, and none is wasted on a rate of zero."""
    if step < plan.warmup:
        return (step + 1) / plan.warmup
    return final + (1 - final) * DECAYS[plan.schedule]((step - plan.warmup) / (plan.steps - plan.warmup))
