"""A stage is a function from artifacts and settings to one artifact. Caching is written here, once."""

import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.scopes import scoped
from lmkiln.store.artifact import Artifact, Composite, Counts
from lmkiln.store.checksums import value_checksum
from lmkiln.store.keys import differences, fingerprint
from lmkiln.store.opening import open_store
from lmkiln.store.recheck import require_whole

StageFunction = Callable[..., Counts | Composite]
_looking_only: ContextVar[bool] = ContextVar("looking_only", default=False)


class WouldBuild(Exception):
    """Raised in place of work while `looking_only`. Its message says why the work is needed."""


def looking_only() -> AbstractContextManager[object]:
    return scoped(_looking_only, True)


def is_looking_only() -> bool:
    return _looking_only.get()


@dataclass(frozen=True)
class Stage:
    name: str
    version: int
    function: StageFunction

    def __call__(self, *args: Any, **kwargs: Any) -> Artifact:
        inputs = self._inputs(args, kwargs)
        key, store = self._key(inputs), open_store()

        def build(out: Path) -> Counts | Composite:
            require_whole(store, [*args, *kwargs.values()])
            return self.function(*args, **kwargs, out=out)

        if not is_looking_only():
            return store.find_or_build(self.name, key, inputs, build)
        if found := store.find(self.name, key, fetch_parts=False):
            return found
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


def stage(name: str, version: int) -> Callable[[StageFunction], Stage]:
    """Cache a function that writes its files to `out`. Raise the version whenever the same inputs give other files."""
    return lambda function: Stage(name, version, function)
