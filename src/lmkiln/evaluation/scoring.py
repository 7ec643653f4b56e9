"""A model's loss on the holdout."""

import torch
from transformers import PreTrainedModel

from lmkiln.corpus.tokens import Tokens
from lmkiln.evaluation.holdout import held_out_text
from lmkiln.models.kernels import fuse_activations
from lmkiln.models.loss import SummedLoss
from lmkiln.models.probe import fast_path_obstacle
from lmkiln.progress import progress

TOKENS_PER_PASS = 2048


@torch.no_grad()
def score_holdout(model: PreTrainedModel, holdout: Tokens, context_length: int) -> dict[str, float]:
    """In fp32, so that the score is the model's own and not the device's."""
    text = held_out_text(holdout, context_length)
    fuse_activations(model)
    loss = SummedLoss(model.eval(), fast=not fast_path_obstacle(model, int(text.examples.lengths.max())))
    batches = loss.layout(holdout.prompted, TOKENS_PER_PASS).micro_batches(text.examples)
    summed = 0.0
    with progress("Scoring", text.examples.supervised, "tokens") as work:
        for batch in batches:
            summed += loss(batch.to(model.device)).item()
            work.advance(len(batch.targets.ids))
    return text.scores(summed) | {"scored_tokens": text.examples.supervised}
