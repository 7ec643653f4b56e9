"""The training loop: steps, and between them readings, reviews and checkpoints."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event as Flag

import torch

from lmkiln.training.checkpoints import Standing, Weights, copy_weights, resume, save_checkpoint
from lmkiln.training.events import Events
from lmkiln.training.kept import Keeper
from lmkiln.training.meter import Meter
from lmkiln.training.pace import Pace
from lmkiln.training.review import Review
from lmkiln.training.trainer import Trainer, Work

SECONDS_BETWEEN_CHECKPOINTS = 600
SECONDS_BETWEEN_READINGS = 1


class Stopped(Exception):
    """The run was asked to stop, and has saved."""


class Loop:
    def __init__(self, trainer: Trainer, review: Review, events: Events, stop_asked: Flag) -> None:
        self.trainer, self.review, self.events, self.stop_asked = trainer, review, events, stop_asked
        self.standing, self.best = resume(trainer)
        for event in self.standing.history:
            events.emit(**event)
        self.standing.history = events.history
        self.meter = Meter(trainer, self.standing, events)
        self.pace = Pace(events, trainer.plan.steps, self.standing.seconds)
        self.keeper = Keeper(trainer.job.key, events.note)
        self.saved_at = time.monotonic()

    def run(self) -> tuple[Standing, Weights]:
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
        votes = torch.tensor([self.stop_asked.is_set(), overdue, step_seconds], device=self.trainer.ranks.device)
        stop, overdue, summed_seconds = self.trainer.ranks.sum(votes).tolist()
        if (stop or overdue or save_due) and not self._is_finished():
            self._save()
            if stop:
                raise Stopped
        self.meter.restart_clock()
        return max(1, int(SECONDS_BETWEEN_READINGS * self.trainer.ranks.count / summed_seconds))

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
        out_of_patience = self.standing.scores_since_best == self.trainer.job.learning.patience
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
