"""A remote file as an artifact. An interrupted download goes on where it stopped, also in a later run."""

import random
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import BinaryIO, TypeVar

from rich.filesize import decimal

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.progress import progress
from lmkiln.sources.source import SourceUnavailable
from lmkiln.store.artifact import Artifact, Counts
from lmkiln.store.checksums import read_checksum, value_checksum
from lmkiln.store.disk_space import DiskFull
from lmkiln.store.folder import UNFINISHED
from lmkiln.store.opening import open_store
from lmkiln.store.stage import Unhashed, WouldBuild, is_dry_run, stage

T = TypeVar("T")
R = TypeVar("R")
Advance = Callable[[float], None]
PARALLEL_TRANSFERS = 8
FILE_NAME = "data"
PAUSES = (0.25, 0.5, 1, 2)
# A server that answers is there, and is given longer to recover than an address at which nobody listens.
PAUSES_FOR_A_BUSY_SERVER = (0.5, 1, 2, 4, 8, 16)
LONGEST_PAUSE = 120


def transfer_all(
    items: Sequence[T], transfer: Callable[[T, Advance], R], total_bytes: int, abort: Callable[[], None] = lambda: None
) -> list[R]:
    """`transfer` reports the bytes that it moves. The first failure, or an interrupt, stops the others.

    They stop at their next report, or through `abort` if they run in native code that no exception ends.
    """
    moved: list[float] = []
    stopping = Event()

    def advance(amount: float) -> None:
        if stopping.is_set():
            raise KeyboardInterrupt
        moved.append(amount)

    with progress("Downloading", total_bytes, "bytes") as work, ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        futures = [pool.submit(copy_context().run, transfer, item, advance) for item in items]
        try:
            for future in futures:
                # Progress is shown from this thread, which alone has the run's context.
                while wait([future], timeout=0.2).not_done or moved:
                    work.advance(sum(moved.pop() for _ in range(len(moved))))
                future.result()
        finally:
            stopping.set()
            pool.shutdown(wait=False, cancel_futures=True)
            # Again and again, since a transfer may be just about to enter that code.
            while running := [future for future in futures if future.running()]:
                abort()
                wait(running, timeout=0.2)
    return [future.result() for future in futures]


class Interrupted(Exception):
    """A failure that another attempt may not meet: a cut connection, throttling, a server error."""


class NoRanges(Exception):
    """The server sends only whole files."""


class Busy(Interrupted):
    """The server answered, with 408, 429 or 5xx."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


@dataclass(frozen=True)
class RemoteFile:
    label: str
    """Without login and query."""
    version: str | None
    """Changes whenever the bytes do. None if the server gives no way to tell."""
    append_to: Callable[[BinaryIO, Advance], None]
    """Completes a partial copy, or empties it first if it cannot."""


def download_file(sha256: str | None, remote: RemoteFile, advance: Advance) -> Artifact:
    if sha256 or remote.version:
        return _stored(_identity(sha256, remote), Unhashed(lambda target: _fetch(remote, sha256, advance, target)))
    if is_dry_run():
        raise WouldBuild(f"{remote.label} has no ETag, so only a download can tell whether it changed")
    with open_store().scratch() as scratch:
        _fetch(remote, None, advance, copy := scratch / FILE_NAME)
        return _stored({"sha256": read_checksum(copy)}, Unhashed(copy.rename))


def missing_bytes(sha256: str | None, remote: RemoteFile, size: int) -> int:
    root = open_store().root
    if (root / _stored.name / _stored.key(_identity(sha256, remote))).exists():
        return 0
    partial = root / UNFINISHED / _partial_key(sha256, remote) / FILE_NAME
    return max(size - (partial.stat().st_size if partial.exists() else 0), 0)


def require_room(downloads: Iterable[tuple[Path, int]], way_out: str = "") -> None:
    """Each download is a folder and its bytes. Those that go to one disk count together."""
    disks: dict[int, tuple[Path, int]] = {}
    for folder, size in downloads:
        existing = next(each for each in (folder, *folder.parents) if each.exists())
        disk = existing.stat().st_dev
        disks[disk] = existing, size + (disks[disk][1] if disk in disks else 0)
    for folder, size in disks.values():
        if size > (free := shutil.disk_usage(folder).free):
            raise DiskFull(
                f"The download needs {decimal(size)}, but the disk of {folder} has only {decimal(free)} free.\n"
                "Free some space (`lmkiln cache prune` shows what the store can spare), or move LMKILN_STORE, or "
                f"HF_HOME for the Hub's files.{way_out}"
            )


def bytes_from(
    start: int, stop: int, status: int, headers: Mapping[str, str], body: Iterable[bytes]
) -> Iterator[bytes]:
    """The answer to a request for a range. A server that knows none sends the whole file, which has its start."""
    if start and not (status == 206 and headers.get("Content-Range", "").startswith(f"bytes {start}-")):
        raise NoRanges
    for chunk in body:
        yield chunk[: stop - start]
        if (start := start + len(chunk)) >= stop:
            return


def find_download(sha256: str) -> Artifact | None:
    return open_store().find(_stored.name, _stored.key({"sha256": sha256.lower()}))


def check_sha256(label: str, actual: str, expected: str) -> None:
    if actual != expected.lower():
        raise KilnError(
            f"{label} has the SHA-256 {actual}, but data.sha256 is {expected}.\n"
            "The file is damaged or has changed. If you trust it, correct data.sha256 or set it to null."
        )


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a server asks for, as a number or a date. 0 if it does not say."""
    from urllib3 import Retry
    from urllib3.exceptions import InvalidHeader

    try:
        return Retry().parse_retry_after(headers.get("Retry-After", ""))
    except InvalidHeader:
        return 0


def retrying(label: str, attempt: Callable[[], T], headway: Callable[[], int] = lambda: 0) -> T:
    """Gives up only after several attempts in a row have got no further."""
    failures, furthest = 0, headway()
    while True:
        try:
            return attempt()
        except Interrupted as error:
            if headway() > furthest:
                failures, furthest = 0, headway()
            pauses, asked = (PAUSES_FOR_A_BUSY_SERVER, error.retry_after) if isinstance(error, Busy) else (PAUSES, 0)
            if failures >= len(pauses) or asked > LONGEST_PAUSE:
                raise SourceUnavailable(
                    f"Cannot download {label}: {error}.\nRun again to go on from there, or name a local copy."
                ) from None
            # Spread, so that transfers which were throttled together do not come back together.
            time.sleep(max(asked, pauses[failures] * random.uniform(1, 1.5)))
            failures += 1


@stage("download", version=1)
def _stored(file: dict[str, str], fetch: Unhashed[Callable[[Path], object]], *, out: Path) -> Counts:
    fetch.value(out / FILE_NAME)
    return {}


def _identity(sha256: str | None, remote: RemoteFile) -> dict[str, str | None]:
    # A path can hold a token too, so the manifest gets only its checksum.
    return {"sha256": sha256.lower()} if sha256 else {"url": value_checksum(remote.label), "version": remote.version}


def _partial_key(sha256: str | None, remote: RemoteFile) -> str:
    return value_checksum([remote.label, remote.version, sha256])[:32]


def _fetch(remote: RemoteFile, sha256: str | None, advance: Advance, target: Path) -> None:
    with open_store().unfinished(_partial_key(sha256, remote)) as folder:
        partial = folder / FILE_NAME
        with partial.open("ab") as file:
            advance(file.tell())
            retrying(remote.label, lambda: remote.append_to(file, advance), file.tell)
        # Moved before it is checked, so that wrong bytes are never resumed.
        partial.rename(target)
    if sha256:
        check_sha256(remote.label, read_checksum(target), sha256)
