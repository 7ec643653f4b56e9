"""One shard's work, packed for a worker on another machine. No data travels with it: that lies in the store."""

import pickle
from dataclasses import dataclass, replace
from importlib import import_module
from io import BytesIO
from pathlib import Path
from socket import gethostname
from typing import Any

from lmkiln.errors import KilnError
from lmkiln.sources.source import SourceFile
from lmkiln.store.artifact import Artifact
from lmkiln.store.folder import Store
from lmkiln.store.opening import open_store, using_store
from lmkiln.store.stage import Stage

SHARE = "Mount it there at the same path, or keep the data and LMKILN_STORE in S3."


@dataclass(frozen=True)
class Errand:
    store: str
    witness: Path | None
    """A new folder in a store that is a folder. A worker that sees it has that very store, and not one of its name."""
    module: str
    function: str
    key: str
    arguments: bytes

    def __call__(self) -> None:
        if self.witness and not self.witness.exists():
            raise KilnError(f"The Dask worker on {gethostname()} does not see this run's store, {self.store}. {SHARE}")
        with using_store(self.store):
            stage = getattr(import_module(self.module), self.function)
            arguments = _Unpacker(BytesIO(self.arguments)).load()
            if stage.key(*arguments) != self.key:
                raise KilnError(f"The Dask worker on {gethostname()} has another version of lmkiln. Install this one.")
            stage(*arguments)


def pack_errand(store: Store, scratch: Path, stage: Stage, call: tuple[Any, ...]) -> Errand:
    is_folder = store.local is store
    _Packer(arguments := BytesIO(), None if is_folder else store.root).dump(call)
    name = stage.function.__module__, stage.function.__name__
    return Errand(store.location, scratch if is_folder else None, *name, stage.key(*call), arguments.getvalue())


class _Packer(pickle.Pickler):
    """Leaves out where this machine keeps its copy of a store in a bucket. The worker fetches a copy of its own."""

    def __init__(self, file: BytesIO, copy: Path | None) -> None:
        super().__init__(file)
        self.copy = copy

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, Artifact):
            return "artifact", value.stage, value.key
        if not isinstance(value, SourceFile):
            return None
        fields = value.name, value.checksum, value.size, value.modified, value.forced_format
        if self.copy and value.path.is_relative_to(self.copy):
            stage, key, _, *name = value.path.relative_to(self.copy).parts
            return "download", stage, key, Path(*name), fields
        return "file", value.path, fields


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.found: dict[tuple[str, str], Artifact] = {}

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        kind, *details = reference
        finders: dict[str, Any] = {"artifact": self._artifact, "download": self._download, "file": _shared_file}
        return finders[kind](*details)

    def _artifact(self, stage: str, key: str) -> Artifact:
        if not (artifact := self.found.get((stage, key)) or open_store().find(stage, key, fetch_parts=False)):
            raise KilnError(f"The Dask worker on {gethostname()} finds {stage}/{key} missing or damaged. Run again.")
        return self.found.setdefault((stage, key), artifact)

    def _download(self, stage: str, key: str, name: Path, fields: tuple[Any, ...]) -> SourceFile:
        path = self._artifact(stage, key).path / name
        return replace(SourceFile(path, *fields), modified=path.stat().st_mtime_ns)


def _shared_file(path: Path, fields: tuple[Any, ...]) -> SourceFile:
    if not path.exists():
        raise KilnError(f"The Dask worker on {gethostname()} does not see {path}. {SHARE}")
    return SourceFile(path, *fields)
