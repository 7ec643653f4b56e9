"""Which process answers for a run's state.

While it works it holds a lock, and a file in the home says how the run ends if nothing else is said: killed. The lock
ends with the process, however that ends, so a file whose lock is free belongs to a dead one. MLflow is imported only
when there is something to tell it.
"""

import json
import logging
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from lmkiln.runtime.atomic_files import replace_text
from lmkiln.runtime.environment import home_folder
from lmkiln.runtime.processes import held, is_held
from lmkiln.runtime.redaction import redacted
from lmkiln.store.checksums import value_checksum
from lmkiln.tracking.server import external_tracking_uri

if TYPE_CHECKING:
    from lmkiln.tracking.runs import MlflowClient, Run, RunDescription

log = logging.getLogger(__name__)
CLAIM_FORMAT = 1


@dataclass(frozen=True)
class Claim:
    name: str
    key: str
    holder: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: str = "KILLED"
    cause: str = "The same command continues it."
    format: int = CLAIM_FORMAT

    @property
    def path(self) -> Path:
        return claims_folder() / f"{value_checksum([self.name, self.key])[:32]}.json"

    def save(self) -> None:
        replace_text(self.path, json.dumps(asdict(self)))

    def start(self, client: "MlflowClient", description: "RunDescription") -> "Run":
        from lmkiln.tracking.runs import start_run

        return start_run(client, self.name, self.key, self.holder, description)

    def tell(self) -> None:
        from lmkiln.tracking.client import connection
        from lmkiln.tracking.runs import end_run

        with connection() as client:
            end_run(client, self.name, self.key, self.holder, self.status, self.cause)


def claims_folder() -> Path:
    """One for each tracking server, since only that one knows the runs."""
    return home_folder() / "claims" / value_checksum(external_tracking_uri())[:12]


def _lock_of(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    (lock := path.with_suffix(".lock")).touch()
    return lock


def holding(claim: Claim) -> AbstractContextManager[object]:
    """A second, identical run waits here, so that it neither makes another MLflow run nor ends the first one's."""
    if is_held(lock := _lock_of(claim.path)):
        log.info("Another process is at work on this same run. Waiting for it.")
    return held(lock)


@contextmanager
def ending_as_the_block_does(claim: Claim) -> Iterator[None]:
    """The caller is `holding` the claim. What MLflow cannot be told now stays in the file for the next run."""
    claim.save()
    try:
        yield
    except BaseException as error:
        from lmkiln.tracking.client import on_the_way_out

        if isinstance(error, Exception):
            cause = redacted(str(error)).partition("\n")[0] or type(error).__name__
            claim = replace(claim, status="FAILED", cause=cause)
        if on_the_way_out(error, lambda: _end(claim)):
            claim.path.unlink(missing_ok=True)
        raise
    _end(replace(claim, status="FINISHED"))
    claim.path.unlink(missing_ok=True)


def _end(claim: Claim) -> None:
    # On a full disk MLflow can still be told.
    with suppress(OSError):
        claim.save()
    claim.tell()


def close_abandoned_runs() -> None:
    """Only those of this home: of a process elsewhere, nobody here can know that it is gone."""
    for path in claims_folder().glob("*.json"):
        # Its process lives, or has just ended well, or the power failed while it wrote.
        with suppress(BlockingIOError, FileNotFoundError, json.JSONDecodeError), held(_lock_of(path), wait=False):
            if (fields := json.loads(path.read_bytes()))["format"] == CLAIM_FORMAT:
                Claim(**fields).tell()
                path.unlink()
