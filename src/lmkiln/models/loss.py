"""Backbone, head and loss as one module: this is what gets wrapped for several devices."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from lmkiln.batching.batch import Batch
from lmkiln.batching.layout import Layout
from lmkiln.models.attention import OUR_ATTENTION, attention, set_attention
from lmkiln.models.head import head_loss


class SummedLoss(torch.nn.Module):
    """`fast` takes our attention and head. Otherwise padded rows go through the model's own forward pass."""

    def __init__(self, model: PreTrainedModel, fast: bool, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self.fast, self.dtype = model, fast, dtype
        self.own_attention = model.config._attn_implementation
        if fast:
            set_attention(model, OUR_ATTENTION)

    def forward(self, batch: Batch) -> torch.Tensor:
        targets = batch.targets
        with torch.autocast(batch.ids.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.fast:
                hidden = hidden_states(self.model, batch).index_select(0, targets.places)
                return head_loss(hidden, self.model.get_output_embeddings().weight, targets, self.dtype)
            logits = self.model(input_ids=batch.ids, use_cache=False).logits.flatten(0, 1)
        return F.cross_entropy(
            logits.index_select(0, targets.places[targets.rows]).float(), targets.ids, reduction="sum"
        )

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
