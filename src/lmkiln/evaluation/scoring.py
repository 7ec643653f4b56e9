"""A model's loss on the holdout."""

import torch
from transformers import PreTrainedModel

from lmkiln.batching.examples import Examples
from lmkiln.corpus.tokens import Tokens
from lmkiln.evaluation.holdout import held_out_text
from lmkiln.models.kernels import fuse_activations
from lmkiln.models.loss import SummedLoss
from lmkiln.models.probe import fast_path_obstacle
from lmkiln.progress import progress

TOKENS_PER_PASS = 2048


class Scorer:
    """In fp32, so that a score is the model's own and not the device's. The model can no longer generate."""

    def __init__(self, model: PreTrainedModel, holdout: Tokens, context_length: int) -> None:
        self.text = held_out_text(holdout, context_length)
        fuse_activations(model)
        self.loss = SummedLoss(model.eval(), fast=not fast_path_obstacle(model, int(self.text.examples.lengths.max())))
        self.layout = self.loss.layout(holdout.prompted, TOKENS_PER_PASS)

    def holdout_scores(self) -> dict[str, float]:
        return self.text.scores(self.summed_loss(self.text.examples)) | {"scored_tokens": self.text.examples.supervised}

    @torch.no_grad()
    def summed_loss(self, examples: Examples) -> float:
        summed = 0.0
        with progress("Scoring", examples.supervised, "tokens") as work:
            for batch in self.layout.micro_batches(examples):
                summed += self.loss(batch.to(self.loss.model.device)).item()
                work.advance(len(batch.targets.ids))
        return summed
