"""Collects each step's loss where it was computed, and reads them back together, so that a GPU is seldom waited for."""

import math
import time

import torch

from lmkiln.errors import KilnError
from lmkiln.training.checkpoints import Standing
from lmkiln.training.events import Events
from lmkiln.training.trainer import Trainer, Work

MOST_POINTS = 1000
MOST_SPEED_POINTS = 125


class Meter:
    def __init__(self, trainer: Trainer, standing: Standing, events: Events) -> None:
        self.trainer, self.standing, self.events = trainer, standing, events
        self.unread: list[tuple[int, float, torch.Tensor]] = []
        self.tokens = self.computed = 0
        self.since = time.monotonic()

    def add(self, work: Work, reading: torch.Tensor) -> None:
        if not self.unread:
            self.tokens = self.computed = 0
        self.unread.append((work.index + 1, self.trainer.plan.lr * self.trainer.optimizer.rate_share, reading))
        self.tokens += work.tokens
        self.computed += sum(batch.ids.numel() for batch in work.batches) * self.trainer.ranks.count

    def restart_clock(self) -> None:
        self.since = time.monotonic()

    def read(self) -> float:
        """Report the steps since the last reading, and give the seconds that each took."""
        unread, self.unread = self.unread, []
        readings = self.trainer.ranks.sum(torch.stack([reading for _, _, reading in unread])).tolist()
        seconds = time.monotonic() - self.since
        self.standing.seconds += seconds
        self.standing.tokens += self.tokens
        speeds, steps = self._speeds(len(unread), seconds), self.trainer.plan.steps
        for (step, lr, _), (loss, norm) in zip(unread, readings, strict=True):
            if not math.isfinite(loss + norm):
                raise KilnError(
                    f"The loss or its gradient is not finite at step {step}, so training stopped; the last good "
                    f"checkpoint is kept. Try a train.lr under {self.trainer.plan.lr:g}, or train.precision=fp32."
                )
            if _is_drawn(step, steps, MOST_POINTS):
                values = {"loss": loss, "lr": lr, "gradient_norm": norm}
                with_speeds = _is_drawn(step, steps, MOST_SPEED_POINTS)
                self.events.emit("point", step=step, values=values | speeds if with_speeds else values)
        return seconds / len(unread)

    def _speeds(self, steps: int, seconds: float) -> dict[str, float]:
        trainer = self.trainer
        speeds = {
            "examples_per_second": steps * trainer.plan.batch_size / seconds,
            "tokens_per_second": self.tokens / seconds,
            "memory_gb": trainer.hardware.peak_memory() / 1e9,
        }
        if peak := trainer.hardware.peak_flops:
            speeds["share_of_peak_flops"] = self.computed * trainer.flops_per_token / seconds / peak
        return speeds


def _is_drawn(step: int, steps: int, most_points: int) -> bool:
    """The stride is a power of two, so a sparser curve's steps are among a denser one's."""
    return step % (1 << ((steps - 1) // most_points).bit_length()) == 0 or step in (1, steps)
