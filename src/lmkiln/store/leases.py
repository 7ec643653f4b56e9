"""What is in use: whatever was looked up since the oldest living process first used the store.

A process holds one file however many artifacts it uses. Its lease also covers what its children looked up.
"""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import BinaryIO

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.processes import hold, is_held
from lmkiln.runtime.scopes import scoped

LOCKS = "locks"
_has_brief_lease = ContextVar("has_brief_lease", default=False)


def take_lease(root: Path) -> None:
    if not _has_brief_lease.get() and not _lease(root)[0].exists():
        # The store was deleted under a process that lives on, such as a notebook's.
        _lease.cache_clear()
        _lease(root)


@contextmanager
def brief_lease(root: Path) -> Iterator[None]:
    """In place of the process's own, for a worker that lives for weeks and would keep everything from being pruned."""
    path, file = _new_lease(root)
    try:
        with scoped(_has_brief_lease, True):
            yield
    finally:
        with _gate(root, fcntl.LOCK_SH):
            path.unlink()
        file.close()


def mark_used(root: Path, folder: Path) -> None:
    take_lease(root)
    with _gate(root, fcntl.LOCK_SH), suppress(FileNotFoundError):
        os.utime(folder)


def last_used(folder: Path) -> float:
    return folder.stat().st_mtime


def in_use_since(root: Path) -> float:
    """When the oldest lease that is still held began, or infinity. Those of dead processes are cleared away."""
    began = [float("inf")]
    (root / LOCKS).mkdir(exist_ok=True)
    with holding_users_back(root):
        for path in (root / LOCKS / "leases").glob("*"):
            if is_held(path):
                began.append(path.stat().st_mtime)
            else:
                path.unlink()
    return min(began)


@contextmanager
def holding_users_back(root: Path) -> Iterator[None]:
    """While this lasts, no lease begins and nothing is marked as used."""
    with _gate(root, fcntl.LOCK_EX):
        yield


@cache
def _lease(root: Path) -> tuple[Path, BinaryIO]:
    # Never closed: the operating system does that.
    return _new_lease(root)


def _new_lease(root: Path) -> tuple[Path, BinaryIO]:
    path = root / LOCKS / "leases" / uuid.uuid4().hex
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _gate(root, fcntl.LOCK_SH):
            path.touch()
            return path, hold(path)
    except OSError as error:
        raise KilnError(
            f"Cannot write to the store at {root}: {error.strerror}. Put that right, or move LMKILN_STORE."
        ) from None


@contextmanager
def _gate(root: Path, mode: int) -> Iterator[None]:
    with (root / LOCKS / "gate").open("a+b") as file:
        fcntl.flock(file, mode)
        try:
            yield
        finally:
            # Closing is not enough if a child was forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)
