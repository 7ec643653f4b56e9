"""Ends a child process when the process that it works for is gone, even after `kill -9`."""

import os
import threading
import time

import psutil

OWNER = "LMKILN_OWNER_PID"


def owned_environment(**settings: str) -> dict[str, str]:
    return os.environ | settings | {OWNER: str(os.getpid())}


def exit_with_owner() -> None:
    threading.Thread(target=_watch, args=(int(os.environ[OWNER]),), daemon=True).start()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _watch(pid: int) -> None:
    try:
        owner = psutil.Process(pid)
        while is_alive(owner):
            time.sleep(0.25)
    finally:
        os._exit(1)
