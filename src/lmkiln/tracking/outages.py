"""While MLflow does not answer, its client tries again for about four minutes. This keeps that from being a hang."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

log = logging.getLogger(__name__)
SECONDS_WHEN_FAILING = 100
SECONDS_WHEN_STOPPED = 5
SECONDS_BETWEEN_NOTICES = 300


class WaitingNotice(logging.Filter):
    """For urllib3's logger: one line of ours in place of its warning at every retry."""

    due = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not (record.levelno == logging.WARNING and "/mlflow" in record.getMessage()):
            return True
        if time.monotonic() >= self.due:
            self.due = time.monotonic() + SECONDS_BETWEEN_NOTICES
            log.warning("MLflow does not answer. Trying again; nothing is lost meanwhile.")
        return False


def on_the_way_out(error: BaseException, action: Callable[[], None]) -> bool:
    """Tells MLflow something without hiding the error or holding a stop up. Says whether that worked."""
    done = threading.Event()

    def attempt() -> None:
        with suppress(Exception):
            action()
            done.set()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(SECONDS_WHEN_FAILING if isinstance(error, Exception) else SECONDS_WHEN_STOPPED)
    return done.is_set()
