"""Backbone, head and cross-entropy as one module: this is what gets wrapped for several devices.

The head runs a chunk of tokens at a time. The gradient of the logits is their softmax less the targets, so it is taken
while the chunk is at hand, and the logits are never kept. An objective that weighs each example by its score
knows the weights only after the last chunk, so there the backward pass computes the earlier chunks again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, starmap
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from lmkiln.data.batching import Examples
from lmkiln.data.micro_batches import Batch, Layout, Spans, Targets
from lmkiln.models.attention import OUR_ATTENTION, attention, flex_tree, get_attention, set_attention
from lmkiln.models.frozen import product
from lmkiln.models.kernels import use_linear_scan
from lmkiln.models.lora import NewRows, table_parts

LOGITS_PER_CHUNK = {"cpu": 2**26, "mps": 2**26, "cuda": 2**29}
# Matrix kernels are several times slower on a vocabulary that is not a multiple of this.
VOCABULARY_MULTIPLE = 64
# Half of fp16's range, which leaves room for rounding.
LARGEST_FP16_SUM = 2**15


def logit_cap(model: PreTrainedModel) -> float | None:
    """The probe checks that the model applies it as `capped` does."""
    return getattr(model.config, "final_logit_softcapping", None)


def capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    return (logits / cap).tanh_() * cap if cap else logits


def head_loss(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: Targets,
    dtype: torch.dtype,
    new_rows: NewRows | None = None,
    softmax_error: Callable[..., tuple[torch.Tensor, torch.Tensor]] | None = None,
) -> torch.Tensor:
    """The summed loss of the targets, from the hidden states of their places."""
    with torch.autocast(hidden.device.type, enabled=False):
        how = dtype, softmax_error or _softmax_error, torch.is_grad_enabled()
        return _HeadLoss.apply(hidden, weight, *new_rows or (None, None), targets, *how)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        new_ids: Any,
        moves: Any,
        targets: Targets,
        dtype: torch.dtype,
        softmax_error: Any,
        learning: bool,
    ) -> torch.Tensor:
        vocabulary, padded = len(weight), _padded(weight, dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)
        # These gradients are sums over all the targets, which fp16 has too little range for.
        widen = dtype == torch.float16
        hidden_gradient, weight_gradient = torch.empty_like(hidden, dtype=torch.float32 if widen else None), None
        moves_gradient = None
        chunks = max(1, -(-len(hidden) * len(padded) // LOGITS_PER_CHUNK[hidden.device.type]))
        for number in range(chunks):
            start, stop = len(hidden) * number // chunks, len(hidden) * (number + 1) // chunks
            pairs = slice(targets.starts[start], targets.starts[stop])
            rows, ids = targets.rows[pairs] - start, targets.ids[pairs]
            states, counts = hidden[start:stop].to(dtype), targets.counts[start:stop, None]
            counts = counts.float() if widen else counts
            logits = product(states, padded)
            if moves is not None:
                logits.index_add_(1, new_ids, product(states, moves))
            chunk_loss, error = softmax_error(logits, vocabulary, rows, ids, counts[rows, 0])
            loss += chunk_loss
            if learning:
                # A place with several targets counts that often. That is cheaper to apply to the narrow side.
                hidden_gradient[start:stop] = product(error, padded.T) * counts
            if learning and moves is not None:
                hidden_gradient[start:stop] += product(error[:, new_ids], moves.T) * counts
                moves_gradient = _accumulate(moves_gradient, _weight_gradient(error[:, new_ids], states * counts))
            if learning and weight.requires_grad:
                weight_gradient = _accumulate(weight_gradient, _weight_gradient(error, states * counts))
        ctx.gradients = (
            hidden_gradient,
            None if weight_gradient is None else weight_gradient[:vocabulary].to(weight.dtype),
            None,
            moves_gradient,
        )
        return loss

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), *[None] * 4


def _padded(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not weight.requires_grad and weight.is_cpu:
        # Beside frozen weights, a copy of the head would be the largest thing in memory.
        return weight
    if not (spare := -len(weight) % VOCABULARY_MULTIPLE):
        return weight.to(dtype)
    padded = weight.new_empty((len(weight) + spare, weight.shape[1]), dtype=dtype)
    padded[: len(weight)], padded[len(weight) :] = weight, 0
    return padded


def _softmax_error(
    logits: torch.Tensor,
    vocabulary: int,
    rows: torch.Tensor,
    ids: torch.Tensor,
    counts: torch.Tensor,
    cap: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and each place's softmax less the share that each of its targets has."""
    logits = capped(logits, cap)
    slopes = 1 - (logits / cap).square_() if cap else None
    logits[:, vocabulary:].fill_(-torch.inf)
    # bf16 has the range of fp32, so a small probability survives in it. In fp16 it would not.
    probabilities = logits.softmax(-1, dtype=torch.float32 if logits.dtype == torch.float16 else None)
    hit = probabilities[rows, ids].float()
    # Counted rather than subtracted one by one, which bf16 would round away: a target may repeat hundreds of times.
    cells = rows * logits.shape[1] + ids
    repeats = torch.searchsorted(cells, cells, right=True) - torch.searchsorted(cells, cells)
    probabilities[rows, ids] = (hit - repeats / counts).to(probabilities.dtype)
    error = probabilities if slopes is None else probabilities.mul_(slopes)
    return -hit.clamp_min(torch.finfo(torch.float32).tiny).log().sum(), error.to(logits.dtype)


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


def target_log_probs(
    states: torch.Tensor, head: Callable[[torch.Tensor], torch.Tensor], targets: Targets, places_at_once: int
) -> torch.Tensor:
    """Of each target, from the states of the places."""

    def chunk(states: torch.Tensor, start: int) -> torch.Tensor:
        pairs = slice(targets.starts[start], targets.starts[start + len(states)])
        return head(states).float().log_softmax(-1)[targets.rows[pairs] - start, targets.ids[pairs]]

    *earlier, last = zip(states.split(places_at_once), count(0, places_at_once))
    forgetful = partial(checkpoint, chunk, use_reentrant=False) if torch.is_grad_enabled() else chunk
    return torch.cat([*starmap(forgetful, earlier), chunk(*last)])


def example_log_probs(batch: Batch, of_targets: torch.Tensor) -> torch.Tensor:
    """Unlike index_add, this sums in a fixed order on a GPU."""
    return of_targets.new_zeros(len(batch.members)).index_put((batch.targets.owners,), of_targets, accumulate=True)


def _head_log_probs(
    hidden: torch.Tensor, head: torch.nn.Module, targets: Targets, dtype: torch.dtype, cap: float | None
) -> torch.Tensor:
    weight, new_rows = table_parts(head)
    padded = _padded(weight, dtype)

    def logits_of(states: torch.Tensor) -> torch.Tensor:
        logits = product(states, padded)
        if new_rows:
            logits.index_add_(1, new_rows[0], product(states, new_rows[1]))
        return capped(logits[:, : len(weight)], cap)

    # Half a chunk, since these are kept in fp32.
    at_once = max(1, LOGITS_PER_CHUNK[hidden.device.type] // 2 // len(weight))
    return target_log_probs(hidden.to(dtype), logits_of, targets, at_once)


class SummedLoss(torch.nn.Module):
    """`fast` takes our attention and head. Otherwise padded rows go through the model's own forward pass."""

    def __init__(self, model: PreTrainedModel, fast: bool, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self.fast, self.dtype = model, fast, dtype
        self.own_attention = get_attention(model)
        self.cap = logit_cap(model)
        self.softmax_error: Any = partial(_softmax_error, cap=self.cap)
        if fast:
            set_attention(model, OUR_ATTENTION)
        else:
            use_linear_scan(model)

    def fuse_head(self) -> None:
        """Cap, softmax and gradient become one pass over the logits."""
        self.softmax_error = partial(torch.compile(_softmax_error, dynamic=True), cap=self.cap)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return capped(self.model.get_output_embeddings()(hidden), self.cap)

    def forward(self, batch: Batch, objective: Callable[[torch.Tensor], torch.Tensor] | None = None) -> torch.Tensor:
        """The sum over the tokens, or what an `objective` makes of each example's log-probability."""
        targets = batch.targets
        with torch.autocast(batch.ids.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.fast:
                hidden = hidden_states(self.model, batch).index_select(0, targets.places)
                head = self.model.get_output_embeddings()
                if not objective:
                    weight, new_rows = table_parts(head)
                    return head_loss(hidden, weight, targets, self.dtype, new_rows, self.softmax_error)
                return objective(example_log_probs(batch, _head_log_probs(hidden, head, targets, self.dtype, self.cap)))
            balance = balance_weight(self.model) if self.training else 0
            routing = {"output_router_logits": True, "attention_mask": _unpadded(batch)} if balance else {}
            output = self.model(input_ids=batch.ids, use_cache=False, **routing)
        logits = output.logits.flatten(0, 1).index_select(0, targets.places[targets.rows])
        loss = F.cross_entropy(logits.float(), targets.ids, reduction="none" if objective else "sum")
        loss = objective(example_log_probs(batch, -loss)) if objective else loss
        if balance and torch.is_tensor(imbalance := output.aux_loss):
            # It adds to the gradient and not to the value, so that the curves of all models can be compared.
            return loss + balance * len(batch.members if objective else targets.ids) * (imbalance - imbalance.detach())
        return loss

    @torch.compiler.set_stance("force_eager")
    def leaves_weights_out(self) -> bool:
        """Whether a pass may not reach some trained weight: a tower for images, or an expert that is not chosen."""
        one_token = Examples.of([(np.zeros(2, np.int64), np.ones(2, bool))])
        (batch,) = self.layout(False, 1).micro_batches(one_token)
        # In torch 2.11 the nodes do not keep their graph alive, so the loss is held while they are walked.
        loss = self(batch.to(self.model.device))
        reached, waiting = set(), [loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in reached:
                reached.add(node)
                waiting += (earlier for earlier, _ in node.next_functions)
        used = {getattr(node, "variable", None) for node in reached}
        return any(weight.requires_grad and weight not in used for weight in self.parameters())

    def layout(self, prompted: bool, micro_batch_tokens: int, together: int = 1) -> Layout:
        return Layout(self.fast and prompted, micro_batch_tokens, row_multiple(self.model), together)

    @contextmanager
    def plain_model(self) -> Iterator[PreTrainedModel]:
        """The model as transformers made it, for generating."""
        with attention(self.model, self.own_attention):
            yield self.model


def hidden_states(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """What the head is given, as [tokens, width]."""
    tree = flex_tree(batch.tree) if isinstance(batch.tree, Spans) else batch.tree
    layout = {"position_ids": batch.tree.positions, "tree": tree} if batch.tree else {}
    return model.base_model(input_ids=batch.ids, use_cache=False, **layout)[0].flatten(0, 1)


def row_multiple(model: PreTrainedModel) -> int:
    """Recurrent models that work in chunks take only whole ones."""
    return getattr(model.config, "chunk_size", None) or 1


def balance_weight(model: PreTrainedModel) -> float:
    """The weight of the auxiliary loss by which a mixture of experts spreads its tokens over them."""
    names = ("router_aux_loss_coef", "aux_loss_coef")
    return max(getattr(holder, name, None) or 0 for holder in (model, model.config) for name in names)


def _unpadded(batch: Batch) -> torch.Tensor:
    """Each row up to its last token that predicts something, so that padding counts for no expert."""
    predicts = torch.zeros_like(batch.ids).flatten().index_fill_(0, batch.targets.places, 1).view_as(batch.ids)
    predicts[:, 0] = 1
    return predicts.flip(1).cummax(1).values.flip(1)
