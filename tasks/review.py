"""What MLflow is told of a run once it has trained: its results, its verdict, and how it ended."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmkiln.scopes import scoped
from lmkiln.store.artifact import Artifact
from lmkiln.store.stage import is_looking_only
from lmkiln.tasks.evaluate import Evaluated

if TYPE_CHECKING:
    from lmkiln.tracking.promotion import Verdict
    from lmkiln.tracking.results import ModelVersion, Run


@dataclass
class Tracked:
    endings: ExitStack
    run: "Run | None" = None


tracked: ContextVar[Tracked] = ContextVar("tracked")


@contextmanager
def tracked_run() -> Iterator[None]:
    """The run that `train` opens within this block ends as the block does, so it covers the evaluation too."""
    with ExitStack() as endings, scoped(tracked, Tracked(endings)):
        yield


def record_results(name: str, weights: Artifact, result: Evaluated) -> None:
    if run := tracked.get().run:
        from lmkiln.tracking.results import log_evaluation

        log_evaluation(name, run, weights, result.evaluation, result.base_bits_per_byte)


def record_verdict(version: "ModelVersion", verdict: "Verdict") -> None:
    if not is_looking_only():
        from lmkiln.tracking.results import log_verdict

        log_verdict(version, verdict.outcome, verdict.reason, verdict.champion)
