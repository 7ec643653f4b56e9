"""A stage is a function from artifacts and settings to one artifact. Caching is written here, once."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar, overload

from pydantic import BaseModel

from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.scopes import scoped
from lmkiln.store.artifact import Artifact, Composite, Counts
from lmkiln.store.checksums import named_checksums, value_checksum
from lmkiln.store.folder import Store
from lmkiln.store.opening import open_store

T = TypeVar("T")
A = TypeVar("A", bound=Artifact)

StageFunction = Callable[..., Counts | Composite]
# As the metadata of a dataclass's field: a setting that was added later changes no key while it is unset.
KEYED_IF_SET = {"keyed": "if set"}
_dry_run: ContextVar[bool] = ContextVar("dry_run", default=False)


@dataclass(frozen=True)
class Unhashed(Generic[T]):
    """An argument that changes only speed or place, and so stays out of the key."""

    value: T


def fingerprint(value: Any) -> Any:
    """The JSON that stands for a value in a key. Anything with a `checksum` is known by that alone."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(checksum := getattr(value, "checksum", None), str):
        return checksum
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return {name: fingerprint(item) for name, item in value.items() if not isinstance(item, Unhashed)}
    if isinstance(value, list | tuple):
        return [fingerprint(item) for item in value]
    if is_dataclass(value):
        keyed = (each.name for each in fields(value) if each.metadata != KEYED_IF_SET or getattr(value, each.name))
        return fingerprint({name: getattr(value, name) for name in keyed})
    raise TypeError(f"A {type(value).__name__} cannot be part of a key. Resolve it to a checksum, or mark it Unhashed.")


def differences(before: Any, after: Any, name: str = "") -> list[str]:
    """The dotted names under which two fingerprints differ."""
    if isinstance(before, dict) and isinstance(after, dict):
        inner = (differences(before.get(key), after.get(key), f"{name}.{key}".lstrip(".")) for key in after | before)
        return [found for names in inner for found in names]
    return [] if before == after else [name]


def require_whole(store: Store, arguments: Iterable[object]) -> None:
    for artifact in (argument for argument in arguments if isinstance(argument, Artifact)):
        if not _is_whole(store.local, artifact):
            raise KilnError(
                f"{artifact.path} was changed or deleted during this run.\n"
                "The same command rebuilds it, and keeps all else that is finished."
            )
        require_whole(store, artifact.parts)


def _is_whole(store: Store, artifact: Artifact) -> bool:
    """Only what has been touched is read. Deleting a file touches its folder."""
    with suppress(FileNotFoundError):
        if all(path.stat().st_ctime < artifact.checked for path in (artifact.path, *artifact.path.rglob("*"))):
            return True
        if manifest := store.manifest(artifact.stage, artifact.key):
            return named_checksums(artifact.path, manifest["files"]) == manifest["files"]
    return False


class WouldBuild(Exception):
    """Raised in place of work while `dry_running`. Its message says why the work is needed."""


def dry_running() -> AbstractContextManager[object]:
    return scoped(_dry_run, True)


def is_dry_run() -> bool:
    return _dry_run.get()


@dataclass(frozen=True)
class Stage(Generic[A]):
    name: str
    version: int
    function: StageFunction
    result: type[A]

    def __call__(self, *args: Any, **kwargs: Any) -> A:
        inputs = self._inputs(args, kwargs)
        key, store = self._key(inputs), open_store()

        def build(out: Path) -> Counts | Composite:
            require_whole(store, [*args, *kwargs.values()])
            return self.function(*args, **kwargs, out=out)

        if not is_dry_run():
            return self.result.of(store.find_or_build(self.name, key, inputs, build))
        if found := store.find(self.name, key, fetch_parts=False):
            return self.result.of(found)
        raise WouldBuild(self._explain_miss(inputs))

    def key(self, *args: Any, **kwargs: Any) -> str:
        return self._key(self._inputs(args, kwargs))

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = inspect.signature(self.function).bind_partial(*args, **kwargs)
        arguments.apply_defaults()
        return {"version": self.version, **fingerprint(arguments.arguments)}

    def _key(self, inputs: dict[str, Any]) -> str:
        return value_checksum([self.name, inputs])[:32]

    def _explain_miss(self, inputs: dict[str, Any]) -> str:
        """Name what differs from the most similar artifact of this stage."""
        store = open_store()
        with ThreadPoolExecutor() as pool:
            manifests = filter(None, pool.map(partial(store.manifest, self.name), store.keys(self.name)))
        nearest = min((differences(manifest["inputs"], inputs) for manifest in manifests), key=len, default=None)
        if nearest is None:
            return "never built"
        return f"changed: {', '.join(nearest)}" if nearest else "its files are missing or damaged"


@overload
def stage(name: str, version: int) -> Callable[[StageFunction], Stage[Artifact]]: ...
@overload
def stage(name: str, version: int, result: type[A]) -> Callable[[StageFunction], Stage[A]]: ...
def stage(name: str, version: int, result: type[Artifact] = Artifact) -> Callable[[StageFunction], Stage[Any]]:
    """Cache a function that writes its files to `out`. Raise the version whenever the same inputs give other files."""
    return lambda function: Stage(name, version, function, result)
