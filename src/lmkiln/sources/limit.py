"""Which files of a source are fetched: those within data.limit, and none that the disk or the run has no use for."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from rich.filesize import decimal

from lmkiln.recipe.data import Origin
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.formatting import counted, listed
from lmkiln.sources.downloads import require_room
from lmkiln.sources.heads import WHOLE_ONLY, Head, can_be_cut
from lmkiln.sources.source import FileInfo, Found, kind_of
from lmkiln.store.opening import open_store

# The most text that the run could train on. It is asked for only if a download is large.
UsableBytes = Callable[[], float]
ALWAYS_FETCHED_BYTES = 2_000_000_000
MOST_TIMES_USABLE = 10
# With no more than this share of the limit left, no file is cut to fill it.
SLACK = 0.1


@dataclass(frozen=True, eq=False)
class Candidate:
    found: Found
    name: str
    info: FileInfo

    @property
    def size(self) -> int:
        return self.info.size or 0

    @property
    def shown(self) -> str:
        return self.found.shown(self.name)


@dataclass(frozen=True)
class Choice:
    limit: int
    whole: list[Candidate]
    left_out: list[Candidate]
    to_cut: Candidate | None = None

    @property
    def room(self) -> int:
        return self.limit - sum(file.size for file in self.whole)

    def describe(self, head: Head | None) -> str:
        """Raises if nothing was taken."""
        cut_bytes, why_uncut = (head.size, head.why_uncut) if head else (0, "")
        left_out = sorted(
            [*self.left_out, *([self.to_cut] if self.to_cut and not cut_bytes else [])], key=lambda file: file.name
        )
        if not cut_bytes and not any(file.size for file in self.whole):
            file = self.to_cut or min(left_out, key=lambda file: file.size)
            raise KilnError(
                f"No file fits data.limit of {decimal(self.limit)}. {file.shown} has {decimal(file.size)}, and cannot "
                f"be cut: {why_uncut or WHOLE_ONLY}.\nSet data.limit={as_limit(file.size)} or more."
            )
        taken = [counted(len(self.whole), "whole file")] if self.whole else []
        total = sum(file.size for file in (*self.whole, *self.left_out, *filter(None, [self.to_cut])))
        if self.to_cut and cut_bytes:
            taken.append(f"the first {decimal(cut_bytes)} of {self.to_cut.shown}")
        note = (
            f"data.limit took {decimal(self.limit - self.room + cut_bytes)} of {decimal(total)}: {' and '.join(taken)}."
        )
        if left_out:
            note += f" It left out {counted(len(left_out), 'file')}: {listed([file.shown for file in left_out], 5)}."
        return note + (f" {self.to_cut.shown} cannot be cut: {why_uncut}." if self.to_cut and why_uncut else "")


def choose_files(finds: Sequence[Found], origin: Origin, usable_bytes: UsableBytes | None) -> Choice | None:
    """None if all are taken."""
    if not origin.limit_bytes:
        _check_download([file for found in finds if found.downloads_to for file in _candidates(found)], usable_bytes)
        return None
    # A file that two entries of a list both name counts once.
    files = list({file.info.address: file for found in finds for file in _candidates(found)}.values())
    if unsized := [file.shown for file in files if file.info.size is None]:
        raise KilnError(
            f"The server does not tell the size of {listed(unsized)}. Leave out data.limit, or name a copy."
        )
    choice = _fill(origin.limit_bytes, files, origin.format)
    _check_download(choice.whole, None, head_bytes=choice.room if choice.to_cut and choice.to_cut.info.missing else 0)
    return choice if len(choice.whole) < len(files) else None


def check_whole_download(found: Found, why: str, origin: Origin, usable_bytes: UsableBytes | None) -> None:
    """For a file that is of no use in part."""
    (file,) = _candidates(found)
    if origin.limit_bytes and file.info.missing > origin.limit_bytes:
        raise KilnError(
            f"{why}, so all {decimal(file.size)} of it would be downloaded, which is over data.limit.\n"
            f"Set data.limit={as_limit(file.size)}, or name a local copy."
        )
    _check_download([file], None if origin.limit_bytes else usable_bytes)


def as_limit(size: float) -> str:
    """Rounded up."""
    unit, scale = ("GB", 10**9) if size > 10**10 else ("MB", 10**6) if size > 10**6 else ("kB", 10**3)
    return f"{math.ceil(size / scale)}{unit}"


def _candidates(found: Found) -> list[Candidate]:
    return [Candidate(found, name, found.info(name)) for name in found.names]


def _fill(limit: int, files: list[Candidate], format: str | None) -> Choice:
    """In the order of the names' hashes: a sample of the whole source, in which a new file moves no other."""
    order = sorted(files, key=lambda file: sha256(file.name.encode(errors="replace")).digest())
    whole: list[Candidate] = []
    room, to_cut = limit, None
    for file in order:
        if file.size <= room:
            whole.append(file)
            room -= file.size
        elif room <= SLACK * limit:
            break
        elif can_be_cut(kind_of(file.name, format or file.found.forced_format)):
            to_cut = file
            break
    taken = {*whole, to_cut}
    return Choice(limit, whole, [file for file in files if file not in taken], to_cut)


def _check_download(files: list[Candidate], usable_bytes: UsableBytes | None, head_bytes: int = 0) -> None:
    files = list({file.info.address: file for file in files}.values())
    missing = sum(file.info.missing for file in files)
    if usable_bytes and missing > ALWAYS_FETCHED_BYTES and missing > MOST_TIMES_USABLE * (usable := usable_bytes()):
        raise KilnError(
            f"data.source would download {decimal(missing)}, but with its train.steps or train.minutes this run can "
            f"train on about {decimal(int(usable))} at most.\nSet data.limit={as_limit(max(2 * usable, 1e7))} for a "
            f"sample that is enough, or data.limit={as_limit(sum(file.size for file in files))} to fetch it all."
        )
    folders: dict[Path, int] = Counter()
    for file in files:
        if file.found.downloads_to:
            folders[file.found.downloads_to] += file.info.missing
    require_room([*folders.items(), (open_store().root, head_bytes)], " Or fetch less, with data.limit.")
