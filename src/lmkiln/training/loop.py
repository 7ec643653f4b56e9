"""The training loop: steps, and between them logging, validation and checkpoints."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event as Flag

import torch

from lmkiln.runtime.errors import KilnError
from lmkiln.training.checkpoint_store import CheckpointStore
from lmkiln.training.checkpoints import TrainState, Weights, copy_weights, resume, save_checkpoint
from lmkiln.training.job import Events
from lmkiln.training.memory import release_unused
from lmkiln.training.save_requests import save_request
from lmkiln.training.throughput import Throughput
from lmkiln.training.trainer import Trainer, Work
from lmkiln.training.validation import Validation

MOST_POINTS = 1000
MOST_SPEED_POINTS = 125

SECONDS_BETWEEN_CHECKPOINTS = 600
SECONDS_BETWEEN_READINGS = 1


class Meter:
    def __init__(self, trainer: Trainer, standing: TrainState, events: Events) -> None:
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


class Stopped(Exception):
    """The run was asked to stop, and has saved."""


class Loop:
    def __init__(self, trainer: Trainer, review: Validation, events: Events, stop_asked: Flag) -> None:
        self.trainer, self.review, self.events, self.stop_asked = trainer, review, events, stop_asked
        self.standing, self.best = resume(trainer)
        for event in self.standing.history:
            events.emit(**event)
        self.standing.history = events.history
        self.meter = Meter(trainer, self.standing, events)
        self.pace = Throughput(events, trainer.plan.steps, self.standing.seconds)
        self.keeper = CheckpointStore(trainer.job.key, events.note)
        self.saved_at, self.save_request = time.monotonic(), save_request(trainer.job.key)

    def run(self) -> tuple[TrainState, Weights]:
        """Gives how the run ended, and the weights that scored best."""
        with closing(self.keeper):
            self._take_steps()
        return self.standing, self.best

    def _take_steps(self) -> None:
        plan, standing = self.trainer.plan, self.standing
        next_reading = standing.step + 1
        self.meter.restart_clock()
        for work in prefetched(self.trainer, range(standing.step, plan.steps)):
            self.meter.add(work, self.trainer.step(work, self._after_pass))
            standing.step += 1
            review_due = standing.step % plan.evaluate_every == 0 or standing.step == plan.steps
            save_due = standing.step % self.trainer.job.execution.checkpoint_every == 0
            if review_due or save_due or standing.step >= next_reading:
                next_reading = standing.step + self._pause(review_due, save_due)
            if self._is_finished():
                break

    def _pause(self, review_due: bool, save_due: bool) -> int:
        """All that happens between steps. Gives the number of steps until the next pause."""
        step_seconds = self.meter.read()
        if review_due:
            self._review()
        # Clocks and signals differ among the ranks, so they must agree on what to do.
        overdue = time.monotonic() - self.saved_at + step_seconds > SECONDS_BETWEEN_CHECKPOINTS
        votes = [self.stop_asked.is_set(), self.save_request.exists(), overdue, step_seconds]
        ranks = self.trainer.ranks
        stop, asked, overdue, summed_seconds = ranks.sum(torch.tensor(votes, device=ranks.device)).tolist()
        if (stop or asked or overdue or save_due) and not self._is_finished():
            self._save()
            if asked and ranks.leads:
                self.events.note(f"Saved a checkpoint at step {self.standing.step:,}, as asked.")
                self.save_request.unlink(missing_ok=True)
            if stop:
                raise Stopped
        self.meter.restart_clock()
        return max(1, int(SECONDS_BETWEEN_READINGS * ranks.count / summed_seconds))

    def _after_pass(self, share: float) -> None:
        self.pace.reached(self.standing.step + share)
        # A step can take minutes on a CPU. A lone rank drops it: the weights have not changed yet.
        if share < 1 and self.stop_asked.is_set() and self.trainer.ranks.count == 1:
            if self.meter.unread:
                self.meter.read()
            self._save()
            raise Stopped

    def _review(self) -> None:
        standing = self.standing
        # What the steps have freed is in pieces too small for scoring, which would take its own on top.
        release_unused()
        loss = self.review.report(standing.step)
        standing.scores_since_best += 1
        if standing.best_loss is None or loss < standing.best_loss:
            self.best.clear()
            self.best = copy_weights(self.trainer)
            standing.best_step, standing.best_loss, standing.scores_since_best = standing.step, loss, 0
        if self._is_finished() and standing.step < self.trainer.plan.steps:
            self.events.note(
                f"Stopping early at step {standing.step:,}: step {standing.best_step:,} is still the best."
            )

    def _is_finished(self) -> bool:
        out_of_patience = self.standing.scores_since_best == self.trainer.job.train_config.patience
        return out_of_patience or self.standing.step == self.trainer.plan.steps

    def _save(self) -> None:
        if self.standing.step:
            save_checkpoint(self.trainer, self.standing, self.best, self.keeper)
        self.saved_at = time.monotonic()


def prefetched(trainer: Trainer, steps: range) -> Iterator[Work]:
    """Each step's batches are laid out while the step before it runs."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(trainer.prepare, steps.start)
        for index in steps:
            work, coming = coming.result(), thread.submit(trainer.prepare, index + 1)
            yield work
