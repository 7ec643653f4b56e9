"""Runs a stranger's program, such as a chat template or a pickle, in a process whose memory and time are limited.

Only the kernel can stop one in the middle of compiled code. The process is kept, so that calls are cheap.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import psutil

T = TypeVar("T")


class OverLimit(Exception):
    """The call ran out of memory or time."""


def confined(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a module's function in the other process. It sets its own limits there, after its imports."""
    # Each fork of this process needs one of its own.
    return _helper(os.getpid()).call(function, arguments)


@contextmanager
def limited_memory(most_bytes: int) -> Iterator[None]:
    """For a confined function: that much beyond what its process has now."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    # Refused where a lower limit is in force already.
    with suppress(ValueError, OverflowError):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + most_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def limit_time(seconds: float) -> None:
    """For a confined function: from now on. It counts the processor's time, so a busy machine refuses nothing."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


class _Helper:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        request = pickle.dumps((function, arguments))
        with self.lock:
            self.process = process = self.process if self.process and self.process.poll() is None else _start()
            assert process.stdin and process.stdout
            try:
                process.stdin.write(request)
                process.stdin.flush()
                result, error = pickle.load(process.stdout)
            except BaseException as cause:
                # After Ctrl-C its answer would be taken for that to the next call.
                process.kill()
                process.communicate()
                if process.returncode == -signal.SIGPROF:
                    raise OverLimit from None
                if isinstance(cause, EOFError | BrokenPipeError | pickle.UnpicklingError):
                    raise ChildProcessError(f"its process ended with status {process.returncode}") from None
                raise
        if error:
            raise OverLimit if isinstance(error, MemoryError) else error
        return result


@cache
def _helper(owner: int) -> _Helper:
    return _Helper()


def _start() -> "subprocess.Popen[bytes]":
    # -P keeps the user's files from being imported. Each further thread would take its stack from the limit.
    command, environment = [sys.executable, "-P", "-m", __name__], os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _serve() -> None:
    """Until the owner is gone, which closes the pipes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Whatever a library prints must not get among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError), answers:
        while True:
            answers.write(_answer(*pickle.load(sys.stdin.buffer)))
            answers.flush()


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    try:
        return pickle.dumps((function(*arguments), None))
    except Exception as error:
        return pickle.dumps((None, error))
    finally:
        limit_time(0)


if __name__ == "__main__":
    _serve()
