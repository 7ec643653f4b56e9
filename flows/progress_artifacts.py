"""Shows long work in Prefect: as a bar in its UI, and as a line now and then in the terminal of `--watch`."""

import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from uuid import UUID

from prefect.artifacts import create_progress_artifact, update_progress_artifact

from lmkiln.progress import Progress, showing_progress, throttled

log = logging.getLogger(__name__)


@contextmanager
def showing_progress_in_prefect() -> Iterator[None]:
    with ThreadPoolExecutor(1) as thread, showing_progress(throttled(_Bars(thread).show, first_after=5, every=30)):
        yield


class _Bars:
    """Sends from a thread and never asks how that went: the work must not wait for a server that is away."""

    def __init__(self, thread: ThreadPoolExecutor) -> None:
        self.thread = thread
        self.sending: Future[None] | None = None
        self.ids: dict[Progress, UUID] = {}

    def show(self, work: Progress) -> None:
        if not work.closed:
            log.info("%s: %s", work.title, work.summary(), extra={"only_for_prefect": True})
        if work.closed or not self.sending or self.sending.done():
            self.sending = self.thread.submit(copy_context().run, self._send, work)

    def _send(self, work: Progress) -> None:
        description = f"{work.title}: {work.summary()}"
        if work in self.ids:
            update_progress_artifact(self.ids[work], 100 * work.fraction, description)
        else:
            self.ids[work] = create_progress_artifact(100 * work.fraction, description=description)  # type: ignore[assignment]
