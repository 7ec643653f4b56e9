"""A model's loss on each held-out row."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedModel

from lmkiln.batching.batch import Batch
from lmkiln.batching.examples import Example, Examples
from lmkiln.corpus.framing import Framing
from lmkiln.evaluation.framed import framed_rows
from lmkiln.evaluation.scores import SCORE
from lmkiln.models.kernels import fuse_activations, quick_fp32
from lmkiln.models.loss import SummedLoss, hidden_states
from lmkiln.models.probe import fast_path_obstacle
from lmkiln.progress import progress
from lmkiln.tokenizer.encoder import Encoder

TOKENS_PER_PASS = 4096
LOGITS_AT_ONCE = 2**25
# A target's id carries the number of its group above these bits, and so keeps it through any layout.
ID_BITS = 32


class Scorer:
    """In fp32, so that a score is the model's own and not the device's. The model can no longer generate."""

    def __init__(self, model: PreTrainedModel, encoder: Encoder, framing: Framing, context_length: int) -> None:
        self.encoder, self.framing, self.context_length = encoder, framing, context_length
        fuse_activations(model)
        self.loss = SummedLoss(model.eval(), fast=not fast_path_obstacle(model, context_length))
        self.layout = self.loss.layout(framing.prompted, TOKENS_PER_PASS)

    def framed(self, rows: pa.RecordBatch) -> tuple[list[list[Example]], list[int]]:
        return framed_rows(rows, self.encoder, self.framing, self.context_length)

    def scores(self, rows: pa.RecordBatch) -> np.ndarray:
        scores = np.zeros(len(rows), SCORE)
        windows, scores["lost_bytes"] = self.framed(rows)
        scores["nats"], scores["tokens"] = self.summed_losses(windows)
        return scores

    @torch.no_grad()
    def summed_losses(self, groups: Sequence[Sequence[Example]]) -> np.ndarray:
        """Each group's loss, and below it how many tokens that is of."""
        examples, device = Examples.of([example for group in groups for example in group]), self.loss.model.device
        owners = np.repeat(np.arange(len(groups)), [len(group) for group in groups])[:, None]
        marked = replace(examples, targets=np.where(examples.targets >= 0, owners << ID_BITS | examples.targets, -1))
        sums = np.zeros((2, len(groups)))
        with quick_fp32(device), progress("Scoring", examples.supervised, "tokens") as work:
            for batch in self.layout.micro_batches(marked):
                of_group, losses = batch.targets.ids.numpy() >> ID_BITS, self._target_losses(batch.to(device))
                sums += [np.bincount(of_group, weights, len(groups)) for weights in (losses.cpu().numpy(), None)]
                work.advance(len(of_group))
        return sums

    def _target_losses(self, batch: Batch) -> torch.Tensor:
        model, targets = self.loss.model, batch.targets
        if self.loss.fast:
            states, head = hidden_states(model, batch), model.get_output_embeddings()
        else:
            states, head = model(input_ids=batch.ids, use_cache=False).logits.flatten(0, 1), torch.nn.Identity()
        step, losses = max(1, LOGITS_AT_ONCE // self.encoder.vocab_size), [states.new_empty(0)]
        for start, stop in pairwise([*range(0, len(targets.places), step), len(targets.places)]):
            pairs = slice(targets.starts[start], targets.starts[stop])
            log_probabilities = head(states[targets.places[start:stop]]).float().log_softmax(-1)
            losses.append(-log_probabilities[targets.rows[pairs] - start, targets.ids[pairs] % 2**ID_BITS])
        return torch.cat(losses)
