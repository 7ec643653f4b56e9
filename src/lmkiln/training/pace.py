"""How fast a run goes and how long it has left, from its first forward passes on."""

import time

from lmkiln.training.events import Events
from lmkiln.wording import spoken_duration

SETTLED_AFTER_SECONDS = 5
# They allocate memory and compile.
UNTIMED_PASSES = 3
LONG_RUN_SECONDS = 3600
WAYS_TO_SHORTEN = "To shorten it, set train.minutes=30, or fewer train.epochs or train.steps, or use a GPU."


class Pace:
    def __init__(self, events: Events, steps: int, seconds_before: float) -> None:
        self.events, self.steps = events, steps
        self.started = time.monotonic() - seconds_before
        self.passes = 0
        self.origin = (0.0, 0.0)
        self.last_told = 0.0
        self.has_announced = False

    def reached(self, step: float) -> None:
        now = time.monotonic()
        self.passes += 1
        if self.passes <= UNTIMED_PASSES:
            self.origin = now, step
        elapsed, done = now - self.origin[0], step - self.origin[1]
        if done <= 0 or now < self.last_told + 0.5:
            return
        self.last_told, left = now, (self.steps - step) * elapsed / done
        self.events.emit("pace", step=step, seconds_left=left)
        if elapsed >= SETTLED_AFTER_SECONDS and not self.has_announced:
            self.has_announced = True
            self.events.note(
                expectation(f"At {elapsed / done:.3g} s a step, training takes about", now - self.started + left)
            )


def expectation(opening: str, seconds: float) -> str:
    return f"{opening} {spoken_duration(seconds)} in all." + (
        f" {WAYS_TO_SHORTEN}" if seconds > LONG_RUN_SECONDS else ""
    )
