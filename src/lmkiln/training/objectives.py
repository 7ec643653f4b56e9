"""What training minimises. An objective turns the log-probabilities of a step's examples into a loss.

It gives the sum over one micro-batch. The trainer divides by a count of the whole step, so that neither the ranks nor
the size of a micro-batch change the gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lmkiln.data.batching import Examples


@dataclass(frozen=True)
class Objective:
    summed_loss: Callable[[torch.Tensor], torch.Tensor]
    count: Callable[[Examples], int]
    """What a step's loss is the mean over."""


def next_token(log_probs: torch.Tensor) -> torch.Tensor:
    return -log_probs.sum()


OBJECTIVES = {
    "next_token": Objective(next_token, count=lambda examples: examples.supervised),
}
