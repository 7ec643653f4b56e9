"""Runs transfers side by side, under one progress bar."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from threading import Event
from typing import TypeVar

from lmkiln.progress import progress

T = TypeVar("T")
R = TypeVar("R")
Advance = Callable[[float], None]
PARALLEL_TRANSFERS = 8


def transfer_all(
    items: Sequence[T], transfer: Callable[[T, Advance], R], total_bytes: int, abort: Callable[[], None] = lambda: None
) -> list[R]:
    """`transfer` reports the bytes that it moves. The first failure, or an interrupt, stops the others.

    They stop at their next report, or through `abort` if they run in native code that no exception ends.
    """
    moved: list[float] = []
    stopping = Event()

    def advance(amount: float) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt
        moved.append(amount)

    with progress("Downloading", total_bytes, "bytes") as work, ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        futures = [pool.submit(copy_context().run, transfer, item, advance) for item in items]
        try:
            for future in futures:
                # Progress is shown from this thread, which alone has the run's context.
                while wait([future], timeout=0.2).not_done or moved:
                    work.advance(sum(moved.pop() for _ in range(len(moved))))
                future.result()
        finally:
            stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)
            # Again and again, since a transfer may be just about to enter that code.
            while running := [future for future in futures if future.running()]:
                abort()
                wait(running, timeout=0.2)
    return [future.result() for future in futures]
