"""The members of zip and tar archives, as streams. No name from an archive is ever used as a path."""

import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from lmkiln.corpus.readers.entries import Entry
from lmkiln.sources.expansion import Allowance

# A member's name, and what opens it. None for a link or a device, which has no bytes of its own.
Member = tuple[str, Callable[[], IO[bytes]] | None]


def zip_members(archive: Entry, allowance: Allowance) -> Iterator[Member]:
    with archive.seekable() as file, zipfile.ZipFile(file) as folder:
        for info in sorted(folder.infolist(), key=lambda info: info.filename):
            is_link = (info.external_attr >> 16) & 0o170000 == 0o120000
            if not info.filename.endswith("/"):
                yield info.filename, None if is_link else partial(_open_zip_member, folder, info, allowance)


def tar_members(archive: Entry, allowance: Allowance) -> Iterator[Member]:
    # Reading past the end marker finds joined archives, and lets the decompressor check its checksum.
    with tarfile.open(
        fileobj=archive.stream, mode="r|", ignore_zeros=True, tarinfo=_StrictHeader, errors="replace"
    ) as tar:
        end_of_members = 0
        while info := tar.next():
            end_of_members = tar.offset
            # Else it keeps every header that it has seen.
            tar.members.clear()  # type: ignore[attr-defined]
            if info.issparse():
                allowance.spend(info.size)
            if not info.isdir():
                yield info.name.removeprefix("./"), partial(_open_tar_member, tar, info) if info.isfile() else None
        if tar.offset == end_of_members:
            raise tarfile.ReadError("the end of the archive is missing")


def looks_like_tar(entry: Entry) -> bool:
    return entry.stream.peek(512)[257:262] == b"ustar"


def _open_zip_member(folder: zipfile.ZipFile, info: zipfile.ZipInfo, allowance: Allowance) -> IO[bytes]:
    try:
        return allowance.metered(folder.open(info))
    except RuntimeError as error:
        raise zipfile.BadZipFile("it needs a password" if info.flag_bits & 1 else str(error)) from None


def _open_tar_member(tar: tarfile.TarFile, info: tarfile.TarInfo) -> Any:
    return tar.extractfile(info)


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged header for the end of the archive, and says nothing."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if any(buf):
                raise tarfile.ReadError(str(error)) from None
            raise
