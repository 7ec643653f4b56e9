"""A model's loss on held-out rows."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from transformers import PreTrainedModel

from lmkiln.batching.examples import Examples
from lmkiln.corpus.framing import Framing
from lmkiln.evaluation.framed import block_starts, framed_blocks
from lmkiln.evaluation.scores import Scores
from lmkiln.models.kernels import fuse_activations, quick_fp32
from lmkiln.models.loss import SummedLoss
from lmkiln.models.probe import fast_path_obstacle
from lmkiln.progress import progress
from lmkiln.tokenizer.encoder import Encoder

TOKENS_PER_PASS = 4096


class Scorer:
    """In fp32, so that a score is the model's own and not the device's. The model can no longer generate."""

    def __init__(
        self, model: PreTrainedModel, encoder: Encoder, framing: Framing, context_length: int, rows: pa.RecordBatch
    ) -> None:
        self.rows, self.blocks = rows, framed_blocks(rows, encoder, framing, context_length)
        longest = max(block.examples.inputs.shape[1] for block in self.blocks)
        fuse_activations(model)
        self.loss = SummedLoss(model.eval(), fast=not fast_path_obstacle(model, longest))
        self.layout = self.loss.layout(framing.prompted, TOKENS_PER_PASS)

    def scores(self, sizes: np.ndarray) -> Scores:
        """`sizes` are the bytes of each row."""
        examples = [block.examples for block in self.blocks]
        return Scores(
            self.summed_losses(examples),
            [block.lost_bytes for block in self.blocks],
            np.add.reduceat(sizes, block_starts(self.rows)).tolist(),
            sum(some.supervised for some in examples),
        )

    def summed_loss(self, examples: Examples) -> float:
        return self.summed_losses([examples])[0]

    @torch.no_grad()
    def summed_losses(self, groups: Sequence[Examples]) -> list[float]:
        summed = [0.0] * len(groups)
        tokens, device = sum(examples.supervised for examples in groups), self.loss.model.device
        with quick_fp32(device), progress("Scoring", tokens, "tokens") as work:
            for number, examples in enumerate(groups):
                for batch in self.layout.micro_batches(examples):
                    summed[number] += self.loss(batch.to(device)).item()
                    work.advance(len(batch.targets.ids))
        return summed
