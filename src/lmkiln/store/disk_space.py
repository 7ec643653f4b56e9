"""A full disk, however a library reports it, as one clear error."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lmkiln.runtime.errors import KilnError

# Libraries written in Rust or C++ pass on only the words.
NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)] + ["database or disk is full"]


class DiskFull(KilnError):
    pass


@contextmanager
def needing_room(place: Path) -> Iterator[None]:
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        if not (cause := lack_of_room(error)):
            raise
        raise DiskFull(
            f"The disk is full: writing under {place} failed ({cause}).\n"
            "Free some space (`lmkiln cache prune` shows what the store can spare), or move LMKILN_HOME or "
            "LMKILN_STORE. The same command then goes on from what is finished."
        ) from None


def lack_of_room(error: BaseException | None) -> str | None:
    while error:
        # Our own errors may quote a user's text.
        if not isinstance(error, KilnError) and (
            cause := next((words for words in NO_ROOM if words in str(error)), "")
        ):
            return cause
        error = error.__cause__ or error.__context__
    return None
