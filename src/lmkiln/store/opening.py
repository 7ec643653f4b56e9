"""Which store is in use: the one that LMKILN_STORE names, else a folder in the home."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from lmkiln.runtime.environment import home_folder
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.scopes import scoped
from lmkiln.store.checksums import value_checksum
from lmkiln.store.folder import Store
from lmkiln.store.leases import brief_lease
from lmkiln.store.s3 import Objects
from lmkiln.store.shared import Bucket, SharedStore

BUCKET_URL = re.compile(r"s3://[\w.-]+(/[^?#]*)?")
_location: ContextVar[str] = ContextVar("store", default="")


def open_store() -> Store:
    location = _location.get() or os.environ.get("LMKILN_STORE") or str(home_folder() / "store")
    if "://" not in location:
        return Store(Path(location).expanduser().resolve())
    if not BUCKET_URL.fullmatch(location):
        raise KilnError("LMKILN_STORE must be a folder or s3://BUCKET/PREFIX. Keys belong in the AWS variables.")
    url = location.rstrip("/")
    return SharedStore(home_folder() / "store-copies" / value_checksum(url)[:12], Bucket(Objects(url)))


@contextmanager
def using_store(location: str) -> Iterator[None]:
    """In place of LMKILN_STORE, for a thread that works for a run on another machine."""
    with scoped(_location, location), brief_lease(open_store().root):
        yield
