"""Where an export is put together, so that a failed one leaves nothing half-written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from lmkiln.runtime.errors import KilnError


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """On the destination's own disk, from where finished files are moved without a copy. Readers pass over it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".lmkiln-export-", dir=folder) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise KilnError(f"Cannot write to {folder}: {error.strerror or error}. Name another folder.") from None
