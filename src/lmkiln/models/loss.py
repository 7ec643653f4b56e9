"""Backbone, head and loss as one module: this is what gets wrapped for several devices."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from lmkiln.batching.batch import Batch
from lmkiln.batching.examples import Examples
from lmkiln.batching.layout import Layout
from lmkiln.models.attention import OUR_ATTENTION, attention, set_attention
from lmkiln.models.head import head_loss
from lmkiln.models.scan import use_linear_scan


class SummedLoss(torch.nn.Module):
    """`fast` takes our attention and head. Otherwise padded rows go through the model's own forward pass."""

    def __init__(self, model: PreTrainedModel, fast: bool, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self.fast, self.dtype = model, fast, dtype
        self.own_attention = model.config._attn_implementation
        if fast:
            set_attention(model, OUR_ATTENTION)
        else:
            use_linear_scan(model)

    def forward(self, batch: Batch) -> torch.Tensor:
        targets = batch.targets
        with torch.autocast(batch.ids.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.fast:
                hidden = hidden_states(self.model, batch).index_select(0, targets.places)
                return head_loss(hidden, self.model.get_output_embeddings().weight, targets, self.dtype)
            balance = balance_weight(self.model) if self.training else 0
            routing = {"output_router_logits": True, "attention_mask": _unpadded(batch)} if balance else {}
            output = self.model(input_ids=batch.ids, use_cache=False, **routing)
        logits = output.logits.flatten(0, 1).index_select(0, targets.places[targets.rows])
        loss = F.cross_entropy(logits.float(), targets.ids, reduction="sum")
        if balance and torch.is_tensor(imbalance := output.aux_loss):
            # It adds to the gradient and not to the value, so that the curves of all models can be compared.
            return loss + balance * len(targets.ids) * (imbalance - imbalance.detach())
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

    def layout(self, prompted: bool, micro_batch_tokens: int) -> Layout:
        return Layout(self.fast and prompted, micro_batch_tokens, row_multiple(self.model))

    @contextmanager
    def plain_model(self) -> Iterator[PreTrainedModel]:
        """The model as transformers made it, for generating."""
        with attention(self.model, self.own_attention):
            yield self.model


def hidden_states(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    """What the head is given, as [tokens, width]."""
    layout = {"position_ids": batch.tree.positions, "tree": batch.tree} if batch.tree else {}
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
