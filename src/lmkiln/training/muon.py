"""Muon's update: momentum, made nearly orthogonal.

torch.optim.Muon takes one matrix at a time. Small models spend their time between those calls, so here all the
matrices of one shape go through together.
"""

import torch

from lmkiln.training.shards import own_part, own_part_of, whole

MOMENTUM = 0.9
# In each round, an odd quintic takes the singular values nearer to 1.
Rounds = tuple[tuple[float, float, float], ...]
# Jordan et al., 2024.
USUAL_ROUNDS: Rounds = ((3.4445, -4.7750, 2.0315),) * 5
# Each is the minimax fit to 1 of what the one before leaves, from 0.008 on, with 2% of room for rounding.
FEW_ROUNDS: Rounds = ((7.5738, -20.8915, 14.7576), (3.8673, -3.0527, 0.6267), (2.8312, -2.0437, 0.4327))
# With no more tokens than this for each unit of width, the usual rounds add an eighth or more to a step.
SMALL_STEP_WIDTHS = 32


def rounds_for(shape: torch.Size, step_tokens: float) -> Rounds:
    return FEW_ROUNDS if step_tokens <= SMALL_STEP_WIDTHS * min(shape) else USUAL_ROUNDS


def muon_step(
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    momenta: list[torch.Tensor],
    lr: float,
    weight_decay: float,
    dtype: torch.dtype,
    rounds: Rounds,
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


def orthogonalize(matrices: torch.Tensor, dtype: torch.dtype, rounds: Rounds) -> torch.Tensor:
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.div_(torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(1e-20)).to(dtype)
    for a, b, c in rounds:
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x
