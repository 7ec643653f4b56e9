"""The output head and its cross-entropy, a chunk of tokens at a time.

The gradient of the logits is their softmax less the targets, so it is taken at once, while the chunk is at hand, and
the logits are never kept.
"""

from typing import Any

import torch

from lmkiln.batching.batch import Targets

LOGITS_PER_CHUNK = {"cpu": 2**26, "mps": 2**26, "cuda": 2**29}
# Matrix kernels are several times slower on a vocabulary that is not a multiple of this.
VOCABULARY_MULTIPLE = 64
# Half of fp16's range, which leaves room for rounding.
LARGEST_FP16_SUM = 2**15


def head_loss(hidden: torch.Tensor, weight: torch.Tensor, targets: Targets, dtype: torch.dtype) -> torch.Tensor:
    """The summed loss of the targets, from the hidden states of their places."""
    with torch.autocast(hidden.device.type, enabled=False):
        return _HeadLoss.apply(hidden, weight, targets, dtype, torch.is_grad_enabled())


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: Targets, dtype: torch.dtype, learning: bool
    ) -> torch.Tensor:
        vocabulary, padded = len(weight), _padded(weight, dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)
        # These gradients are sums over all the targets, which fp16 has too little range for.
        widen = dtype == torch.float16
        hidden_gradient, weight_gradient = torch.empty_like(hidden, dtype=torch.float32 if widen else None), None
        chunks = max(1, -(-len(hidden) * len(padded) // LOGITS_PER_CHUNK[hidden.device.type]))
        for number in range(chunks):
            start, stop = len(hidden) * number // chunks, len(hidden) * (number + 1) // chunks
            pairs = slice(targets.starts[start], targets.starts[stop])
            rows, ids = targets.rows[pairs] - start, targets.ids[pairs]
            states, counts = hidden[start:stop].to(dtype), targets.counts[start:stop, None]
            counts = counts.float() if widen else counts
            chunk_loss, error = _softmax_error(states @ padded.T, vocabulary, rows, ids, counts[rows, 0])
            loss += chunk_loss
            if learning:
                # A place with several targets counts that often. That is cheaper to apply to the narrow side.
                hidden_gradient[start:stop] = (error @ padded) * counts
            if learning and weight.requires_grad:
                weight_gradient = _accumulate(weight_gradient, _weight_gradient(error, states * counts))
        ctx.gradients = (
            hidden_gradient,
            None if weight_gradient is None else weight_gradient[:vocabulary].to(weight.dtype),
        )
        return loss

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None, None, None


def _padded(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not (spare := -len(weight) % VOCABULARY_MULTIPLE):
        return weight.to(dtype)
    padded = weight.new_empty((len(weight) + spare, weight.shape[1]), dtype=dtype)
    padded[: len(weight)], padded[len(weight) :] = weight, 0
    return padded


def _softmax_error(
    logits: torch.Tensor, vocabulary: int, rows: torch.Tensor, ids: torch.Tensor, counts: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and each place's softmax less the share that each of its targets has."""
    logits[:, vocabulary:].fill_(-torch.inf)
    # bf16 has the range of fp32, so a small probability survives in it. In fp16 it would not.
    probabilities = logits.softmax(-1, dtype=torch.float32 if logits.dtype == torch.float16 else None)
    hit = probabilities[rows, ids].float()
    # Counted rather than subtracted one by one, which bf16 would round away: a target may repeat hundreds of times.
    cells = rows * logits.shape[1] + ids
    repeats = torch.searchsorted(cells, cells, right=True) - torch.searchsorted(cells, cells)
    probabilities[rows, ids] = (hit - repeats / counts).to(probabilities.dtype)
    return -hit.clamp_min(torch.finfo(torch.float32).tiny).log().sum(), probabilities.to(logits.dtype)


def _weight_gradient(error: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """A matrix product adds in fp32, but gives its result in fp16. So that is scaled to fit, and scaled back in fp32.

    No error is over 1, so a column's absolute sum bounds its result. An fp32 product would forgo the tensor cores.
    """
    if error.dtype != torch.float16:
        return error.T @ states.to(error.dtype)
    unit = states.abs().sum(0).clamp_min(1) / LARGEST_FP16_SUM
    return (error.T @ (states / unit).half()) * unit


def _accumulate(total: torch.Tensor | None, part: torch.Tensor) -> torch.Tensor:
    return part.float() if total is None else total.add_(part)
