"""SHA-256 of values and of files. A file is read again only when the file system says it was touched."""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from lmkiln.home import home_folder
from lmkiln.progress import progress

# The coarsest file systems count time in steps of two seconds, so a younger file could change and keep its times.
SETTLED_AFTER_SECONDS = 2


def value_checksum(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_checksums(paths: Sequence[Path]) -> list[str]:
    settled_before = time.time() - SETTLED_AFTER_SECONDS
    stats = [path.stat() for path in paths]
    with closing(_open_memo()) as memo:
        checksums = [_recall(memo, stat) for stat in stats]
        unknown = [index for index, checksum in enumerate(checksums) if not checksum]
        with (
            progress("Checksumming", sum(stats[i].st_size for i in unknown), "bytes") as work,
            ThreadPoolExecutor() as pool,
        ):
            for index, checksum in zip(unknown, pool.map(read_checksum, (paths[i] for i in unknown)), strict=True):
                checksums[index] = checksum
                work.advance(stats[index].st_size)
        settled = [(*_identity(stats[i]), checksums[i]) for i in unknown if stats[i].st_ctime < settled_before]
        with memo:
            memo.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", settled)
    return checksums


def _open_memo() -> sqlite3.Connection:
    home_folder().mkdir(parents=True, exist_ok=True)
    memo = sqlite3.connect(home_folder() / "checksums.sqlite", timeout=60)
    memo.execute("CREATE TABLE IF NOT EXISTS files (inode TEXT PRIMARY KEY, state TEXT, checksum TEXT)")
    return memo


def _identity(stat: os.stat_result) -> tuple[str, str]:
    # A program can put a file's size and mtime back, but not its ctime.
    return f"{stat.st_dev}:{stat.st_ino}", f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def _recall(memo: sqlite3.Connection, stat: os.stat_result) -> str:
    row = memo.execute("SELECT checksum FROM files WHERE inode = ? AND state = ?", _identity(stat)).fetchone()
    return row[0] if row else ""
