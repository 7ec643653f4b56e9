"""SHA-256 of values and of files. A file is read again only when the file system says it was touched."""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from lmkiln.runtime.environment import home_folder
from lmkiln.runtime.progress import progress

# The coarsest file systems count time in steps of two seconds, so a younger file could change and keep its times.
SETTLED_AFTER_SECONDS = 2
# For less than this, a thread or a look-up costs more than reading the file.
SMALL_BYTES = 128 << 10
MEMO = "checksums.sqlite"


def value_checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_checksum(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def named_checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    return dict(zip(names, file_checksums([folder / name for name in names]), strict=True))


def file_checksums(paths: Sequence[Path], reread: bool = False) -> list[str]:
    settled_before = time.time() - SETTLED_AFTER_SECONDS
    stats = [path.stat() for path in paths]
    if len(paths) < 10 and sum(stat.st_size for stat in stats) < SMALL_BYTES:
        return list(map(read_checksum, paths))
    checksums = [""] * len(paths)
    if not reread:
        with _forgiving(), closing(_open_memo()) as memo:
            # Or each look-up would lock and unlock the file.
            memo.execute("BEGIN")
            checksums = [_recall(memo, stat) for stat in stats]
    unknown = [index for index, checksum in enumerate(checksums) if not checksum]
    read = _read_checksums([paths[index] for index in unknown], [stats[index].st_size for index in unknown])
    for index, checksum in zip(unknown, read, strict=True):
        checksums[index] = checksum
    if settled := [(*_identity(stats[i]), checksums[i]) for i in unknown if stats[i].st_ctime < settled_before]:
        with _forgiving(), closing(_open_memo()) as memo, memo:
            memo.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", settled)
    return checksums


def _read_checksums(paths: list[Path], sizes: list[int]) -> Iterator[str]:
    with progress("Checksumming", sum(sizes), "bytes") as work:
        pool = ThreadPoolExecutor()
        try:
            large = pool.map(
                read_checksum, [path for path, size in zip(paths, sizes, strict=True) if size >= SMALL_BYTES]
            )
            for path, size in zip(paths, sizes, strict=True):
                yield next(large) if size >= SMALL_BYTES else read_checksum(path)
                work.advance(size)
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _forgiving() -> Iterator[None]:
    """The memo only saves time. When it is busy or the disk is full we do without, and a damaged one starts anew."""
    try:
        yield
    except sqlite3.OperationalError:
        pass
    except sqlite3.DatabaseError:
        (home_folder() / MEMO).unlink(missing_ok=True)


def _open_memo() -> sqlite3.Connection:
    home_folder().mkdir(parents=True, exist_ok=True)
    memo = sqlite3.connect(home_folder() / MEMO, timeout=60)
    memo.execute("CREATE TABLE IF NOT EXISTS files (inode TEXT PRIMARY KEY, state TEXT, checksum TEXT)")
    return memo


def _identity(stat: os.stat_result) -> tuple[str, str]:
    # A program can put a file's size and mtime back, but not its ctime.
    return f"{stat.st_dev}:{stat.st_ino}", f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def _recall(memo: sqlite3.Connection, stat: os.stat_result) -> str:
    row = memo.execute("SELECT checksum FROM files WHERE inode = ? AND state = ?", _identity(stat)).fetchone()
    return row[0] if row else ""
