"""What one model's runs have used in the store, so that a later run can free what it no longer needs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lmkiln.drafts import replace_text
from lmkiln.home import home_folder
from lmkiln.store.folder import noting_use
from lmkiln.store.manifests import Name
from lmkiln.store.opening import open_store
from lmkiln.store.pruning import prune_named

log = logging.getLogger(__name__)
SUFFIX = ".used-1"


class Ledger:
    """A line for each artifact, written at once, so that what a killed run made is freed too."""

    def __init__(self, name: str) -> None:
        self.path = home_folder() / "retraining" / f"{name}{SUFFIX}"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.earlier, self.used = set[Name](), set[Name]()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """One run of a model at a time, since each frees what the others used."""
        lock = FileLock(self.path.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for the retraining of %s that is under way.", self.path.stem)
            held = lock.acquire()
        with held, noting_use(self._note):
            self.earlier = _read(self.path)
            yield

    def prune(self) -> int:
        """Frees what only this model's earlier runs used, and gives its bytes."""
        others = (name for path in self.path.parent.glob(f"*{SUFFIX}") if path != self.path for name in _read(path))
        pruning = prune_named(open_store(), self.earlier - self.used - set(others))
        # A checkpoint's key is that of its training, and its step.
        spared = {holding.key.partition("-")[0] for holding, _ in pruning.spared}
        self.earlier = self.used | {name for name in self.earlier if name[1].partition("-")[0] in spared}
        replace_text(self.path, "".join(_line(*name) for name in sorted(self.earlier)))
        return sum(holding.size for holding in pruning.taken)

    def _note(self, stage: str, key: str) -> None:
        if (stage, key) not in self.used and (stage, key) not in self.earlier:
            with self.path.open("a") as file:
                file.write(_line(stage, key))
        self.used.add((stage, key))


def _line(stage: str, key: str) -> str:
    return f"{stage} {key}\n"


def _read(path: Path) -> set[Name]:
    # A full disk may have cut a line short.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {(words[0], words[1]) for words in map(str.split, lines) if len(words) == 2}
