"""Ends work that nobody waits for, such as a child process whose owner is gone, even after `kill -9`."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import psutil

T = TypeVar("T")
OWNER = "LMKILN_OWNER_PID"
# What training gets for a last checkpoint. Prefect kills a cancelled run after 30.
SECONDS_TO_SAVE = 25


def owned_environment(**settings: str) -> dict[str, str]:
    return os.environ | settings | {OWNER: str(os.getpid())}


def exit_with_owner(pid: int | None = None) -> None:
    """The owner is `pid`, or whoever made this process's environment. This process owns its own children in turn."""
    threading.Thread(target=_watch, args=(pid or int(os.environ[OWNER]),), daemon=True).start()
    os.environ[OWNER] = str(os.getpid())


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


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_end(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while is_alive(process):
            time.sleep(0.25)


def _watch(pid: int) -> None:
    wait_for_end(pid)
    os._exit(1)
