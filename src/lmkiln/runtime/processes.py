"""Whether a process is alive, and the end of work that nobody waits for.

A process shows that it is alive by holding a lock on a file. The system releases the lock however the process ends,
even by `kill -9`. Services, flow runs, MLflow claims, store leases and the owners of child processes all do so.
"""

import fcntl
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

T = TypeVar("T")
# The variable that tells a child process its owner's file.
OWNER = "LMKILN_OWNER"
# What training gets for a last checkpoint. Prefect kills a cancelled run after 30.
SECONDS_TO_SAVE = 25


def hold(path: Path, wait: bool = True) -> BinaryIO:
    """Locks a file that exists, until it is closed. Without `wait`, one that is held raises BlockingIOError."""
    file = path.open("r+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BaseException:
        file.close()
        raise
    return file


@contextmanager
def held(path: Path, wait: bool = True) -> Iterator[None]:
    with hold(path, wait) as file:
        try:
            yield
        finally:
            # Closing is not enough if a child was forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)


def is_held(path: Path) -> bool:
    try:
        wait_for_release(path, fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def wait_for_release(path: Path, flags: int = 0) -> None:
    # Shared: on NFS an exclusive lock needs the right to write, which another user's file denies.
    with suppress(FileNotFoundError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | flags)


@contextmanager
def as_owner() -> Iterator[str]:
    """Gives the argument for `exit_with_owner`. Children that pass it last no longer than this block."""
    with tempfile.NamedTemporaryFile(prefix="lmkiln-owner-", delete=False) as file:
        path = Path(file.name)
    with held(path):
        try:
            yield str(path)
        finally:
            path.unlink(missing_ok=True)


def exit_with_owner(owner: str | None = None) -> None:
    path = Path(owner or os.environ[OWNER])

    def watch() -> None:
        wait_for_release(path)
        path.unlink(missing_ok=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def interruptibly(work: Callable[[], T]) -> T:
    """For a long native call, during which Python would not heed Ctrl-C or Cancel."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor's thread would be waited for at exit.
    threading.Thread(target=run, daemon=True).start()
    return outcome.result()
