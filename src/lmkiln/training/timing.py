"""Turns `train.minutes` into steps, by timing a trainer that is then thrown away."""

import statistics
import time
from dataclasses import replace
from itertools import count

from lmkiln.training.trainer import Trainer

PROBE_SECONDS = 2
# The rest goes to held-out scores, samples and checkpoints.
SHARE_IN_STEPS = 0.95


def steps_in(seconds: float, trainer: Trainer) -> int:
    _timed_step(trainer, 0)
    timings = []
    for index in count(1):
        timings.append(_timed_step(trainer, index))
        if trainer.ranks.from_first(sum(timings) >= min(PROBE_SECONDS, seconds / 10)):
            break
    return trainer.ranks.from_first(max(1, int(SHARE_IN_STEPS * seconds / statistics.median(timings))))


def _timed_step(trainer: Trainer, index: int) -> float:
    """On a CPU a large step takes minutes, so only some of its passes are run."""
    work = replace(trainer.prepare(index), index=0)
    passes = work.batches[:3] if trainer.ranks.device.type == "cpu" else work.batches
    started = time.perf_counter()
    trainer.step(replace(work, batches=passes)).tolist()
    return (time.perf_counter() - started) * len(work.batches) / len(passes)
