"""Ends a child process when the process that it works for is gone, even after `kill -9`."""

import os
import threading
import time
from contextlib import suppress

import psutil

OWNER = "LMKILN_OWNER_PID"
# What training gets for a last checkpoint. Prefect kills a cancelled run after 30.
SECONDS_TO_SAVE = 25


def owned_environment(**settings: str) -> dict[str, str]:
    return os.environ | settings | {OWNER: str(os.getpid())}


def exit_with_owner(pid: int | None = None) -> None:
    """The owner is `pid`, or whoever made this process's environment. This process owns its own children in turn."""
    threading.Thread(target=_watch, args=(pid or int(os.environ[OWNER]),), daemon=True).start()
    os.environ[OWNER] = str(os.getpid())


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
