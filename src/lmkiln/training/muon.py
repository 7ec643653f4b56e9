"""Muon's update: momentum, made nearly orthogonal.

torch.optim.Muon takes one matrix at a time. Small models spend their time between those calls, so here all the
matrices of one shape go through together.
"""

import torch

from lmkiln.training.shards import own_part, own_part_of, whole

MOMENTUM = 0.9
# A quintic that takes singular values from near 0 to near 1 in five rounds (Jordan et al., 2024).
QUINTIC = (3.4445, -4.7750, 2.0315)
ROUNDS = 5


def muon_step(
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    momenta: list[torch.Tensor],
    lr: float,
    weight_decay: float,
    dtype: torch.dtype,
) -> None:
    """The weights have one shape. The gradients are used up."""
    local_weights, local_gradients, local_momenta = ([own_part(t) for t in ts] for ts in (weights, gradients, momenta))
    torch._foreach_lerp_(local_momenta, local_gradients, 1 - MOMENTUM)
    torch._foreach_lerp_(local_gradients, local_momenta, MOMENTUM)
    updates = orthogonalize(torch.stack([whole(gradient) for gradient in gradients]), dtype).to(weights[0].dtype)
    rows, columns = weights[0].shape
    if weight_decay:
        torch._foreach_mul_(local_weights, 1 - lr * weight_decay)
    local_updates = [own_part_of(update, weight) for update, weight in zip(updates, weights, strict=True)]
    torch._foreach_add_(local_weights, local_updates, alpha=-lr * max(1, rows / columns) ** 0.5)


def orthogonalize(matrices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.div_(torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(1e-20)).to(dtype)
    a, b, c = QUINTIC
    for _ in range(ROUNDS):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x
