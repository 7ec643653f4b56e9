"""How long work reports itself, without knowing who is watching. Single lines go through `logging`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from lmkiln.runtime.formatting import spoken_duration

Display = Callable[["Progress"], None]
_displays: list[Display] = []


@dataclass(eq=False)
class Progress:
    title: str
    total: float
    unit: str
    done: float = 0
    detail: str = ""
    closed: bool = False
    # Work that knows its own pace better than the clock does (a resumed run) sets this.
    estimate: float | None = None
    started: float = field(default_factory=time.monotonic)

    def advance(self, amount: float = 1) -> None:
        self.done += amount
        for display in _displays:
            display(self)

    @property
    def fraction(self) -> float:
        return min(self.done / self.total, 1) if self.total else 0

    @property
    def seconds_left(self) -> float | None:
        if self.estimate is not None or not self.fraction:
            return self.estimate
        return (time.monotonic() - self.started) * (1 / self.fraction - 1)

    def summary(self) -> str:
        left = "" if self.closed or self.seconds_left is None else f"{spoken_duration(self.seconds_left)} left"
        amount = f"{self.fraction:.0%} of {self.total:,.0f} {self.unit}"
        return ", ".join(filter(None, [amount if self.total else f"{self.done:,.0f} {self.unit}", self.detail, left]))


@contextmanager
def progress(title: str, total: float, unit: str) -> Iterator[Progress]:
    """Report work of a known size; a total of 0 means unknown. Short work is never shown."""
    work = Progress(title, total, unit)
    try:
        yield work
    finally:
        work.closed = True
        work.advance(0)


@contextmanager
def showing_progress(display: Display) -> Iterator[None]:
    _displays.append(display)
    try:
        yield
    finally:
        _displays.remove(display)


def throttled(display: Display, first_after: float, every: float) -> Display:
    """Call a costly display only for work that lasts, at intervals, and once more when that work closes."""
    last_shown: dict[Progress, float] = {}

    def show(work: Progress) -> None:
        now = time.monotonic()
        if work.closed:
            if last_shown.pop(work, None):
                display(work)
        elif now >= (last_shown[work] + every if work in last_shown else work.started + first_after):
            last_shown[work] = now
            display(work)

    return show
