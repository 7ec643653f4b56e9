"""Log lines and progress on standard error: bars on a terminal, plain lines now and then in a pipe."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, TaskID, TextColumn
from rich.progress import Progress as Bars

from lmkiln.runtime.formatting import printable
from lmkiln.runtime.progress import Progress, showing_progress, throttled
from lmkiln.runtime.redaction import redacting_logs


class _Terminal(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True)
        self.bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn("{task.fields[summary]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self.rows: dict[Progress, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "only_for_prefect", False):
            self.console.out(record.getMessage(), highlight=False)

    def show_line(self, work: Progress) -> None:
        if not work.closed:
            self.console.out(printable(f"{work.title}: {work.summary()}"), highlight=False)

    def show_bar(self, work: Progress) -> None:
        if work not in self.rows:
            self.rows[work] = self.bars.add_task(printable(work.title), total=1, summary="")
            self.bars.start()
        self.bars.update(self.rows[work], completed=work.fraction, summary=printable(work.summary()))
        if work.closed:
            self.bars.remove_task(self.rows.pop(work))
            if not self.rows:
                self.bars.stop()


@contextmanager
def showing_on_terminal() -> Iterator[None]:
    logger = logging.getLogger("lmkiln")
    if any(isinstance(handler, _Terminal) for handler in logger.handlers):
        yield
        return
    terminal, propagated = _Terminal(), logger.propagate
    display = (
        throttled(terminal.show_bar, 1, 0.2) if terminal.console.is_terminal else throttled(terminal.show_line, 10, 30)
    )
    logger.setLevel(logging.INFO)
    logger.addHandler(terminal)
    logger.propagate = False
    try:
        with showing_progress(display), redacting_logs():
            yield
    finally:
        logger.removeHandler(terminal)
        logger.propagate = propagated
