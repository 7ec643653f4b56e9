"""Decompression, with a limit on how far a file may grow."""

import errno
import lzma
import sys
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from io import BufferedReader, RawIOBase
from typing import IO, Any

from lmkiln.errors import KilnError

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
