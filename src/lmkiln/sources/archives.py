"""Compressed files and archives' members, as streams with a limit on their growth. No name is used as a path."""

import bz2
import copy
import errno
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BufferedReader, RawIOBase
from typing import IO, Any

from lmkiln.runtime.errors import KilnError

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

ALWAYS_ALLOWED_BYTES = 256_000_000
# What the libraries raise for a cut or corrupt file.
DAMAGE = (
    NotImplementedError,
    UnicodeError,
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    ZstdError,
    tarfile.TarError,
    zipfile.BadZipFile,
)

# A member's name, and what opens it. None for a link or a device, which has no bytes of its own.
Member = tuple[str, Callable[[], IO[bytes]] | None]
# tarfile holds these in memory, and searches them in quadratic time.
EXTENDED_HEADERS = b"LKxgX"
MOST_HEADER_BYTES = 1 << 15
MOST_READS_AT_THE_END = 100


def is_damage(error: BaseException) -> bool:
    """Of an error in DAMAGE: whether the file is at fault, and not this machine."""
    return getattr(error, "errno", None) in (None, errno.EINVAL)


@dataclass
class Allowance:
    """Shared by everything that comes out of one file, so that nesting multiplies nothing."""

    name: str
    size: int
    max_expansion: int
    spent: int = 0

    def spend(self, count: int) -> None:
        self.spent += count
        if self.spent > max(ALWAYS_ALLOWED_BYTES, self.size * self.max_expansion):
            raise KilnError(
                f"{self.name} expands to more than {self.max_expansion:,} times its size of {self.size:,} bytes.\n"
                "If you trust it, raise data.max_expansion."
            )

    def metered(self, stream: IO[bytes]) -> BufferedReader:
        return BufferedReader(_Metered(stream, self))


class _Metered(RawIOBase):
    def __init__(self, stream: Any, allowance: Allowance) -> None:
        self.stream, self.allowance = stream, allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.stream.readinto(buffer)
        self.allowance.spend(count)
        return count


def decompressed(stream: IO[bytes], compression: str) -> IO[bytes]:
    from fsspec.compression import compr

    return compr[compression](stream, mode="rb")


def zip_members(file: IO[bytes], allowance: Allowance) -> Iterator[Member]:
    with zipfile.ZipFile(file) as folder:
        for info in sorted(folder.infolist(), key=lambda info: info.filename):
            is_link = (info.external_attr >> 16) & 0o170000 == 0o120000
            if not info.filename.endswith("/"):
                yield info.filename, None if is_link else partial(_open_zip_member, folder, info, allowance)


def tar_members(stream: IO[bytes], allowance: Allowance) -> Iterator[Member]:
    # Reading past the end marker finds joined archives, and lets the decompressor check its checksum.
    options: dict[str, Any] = {"ignore_zeros": True, "tarinfo": _StrictHeader, "errors": "replace"}
    with tarfile.open(fileobj=_Ending(stream), mode="r|", **options) as tar:  # type: ignore[call-overload]
        end_of_members = 0
        while info := tar.next():
            end_of_members = tar.offset
            # Else it keeps every header that it has seen.
            tar.members.clear()
            if info.issparse():
                allowance.spend(info.size)
            if not info.isdir():
                yield info.name.removeprefix("./"), partial(tar.extractfile, info) if info.isfile() else None
        if tar.offset == end_of_members:
            raise tarfile.ReadError("the end of the archive is missing")


def _open_zip_member(folder: zipfile.ZipFile, info: zipfile.ZipInfo, allowance: Allowance) -> IO[bytes]:
    """Except for deflate, zipfile expands all that it has read at once, before the allowance could stop it."""
    try:
        if info.compress_type == zipfile.ZIP_BZIP2:
            packed = copy.copy(info)
            packed.compress_type, packed.file_size = zipfile.ZIP_STORED, info.compress_size
            # bzip2 has checksums of its own.
            del packed.CRC
            return allowance.metered(bz2.BZ2File(folder.open(packed)))
        member: Any = folder.open(info)
        return allowance.metered(_InSips(member) if info.compress_type == zipfile.ZIP_LZMA else member)  # type: ignore[arg-type]
    except (RuntimeError, ValueError, OverflowError) as error:
        raise zipfile.BadZipFile("it needs a password" if info.flag_bits & 1 else str(error)) from None


class _InSips(RawIOBase):
    def __init__(self, member: zipfile.ZipExtFile) -> None:
        self.member = member

    def readinto(self, buffer: Any) -> int:
        return self.member.readinto(memoryview(buffer)[: zipfile.ZipExtFile.MIN_READ_SIZE])


class _Ending:
    """To pass over a member, tarfile reads as often as its header says, however long ago the file ended."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.reads_at_the_end = stream, 0

    def read(self, size: int) -> bytes:
        data = self.stream.read(size)
        self.reads_at_the_end += not data
        if self.reads_at_the_end > MOST_READS_AT_THE_END:
            raise tarfile.ReadError("unexpected end of data")
        return data


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged header for the end of the archive, and says nothing."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        try:
            info = super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if any(buf):
                raise tarfile.ReadError(str(error)) from None
            raise
        if info.size < 0 or (info.type in EXTENDED_HEADERS and info.size > MOST_HEADER_BYTES):
            raise tarfile.ReadError(f"a header gives a size of {info.size:,} bytes")
        return info

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except (ValueError, IndexError, RecursionError, tarfile.InvalidHeaderError):  # type: ignore[attr-defined]
            raise tarfile.ReadError("invalid extended header") from None
