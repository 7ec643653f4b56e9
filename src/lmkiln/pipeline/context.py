"""How the graph is walked: a step runs as a task, runs directly, or is only looked up in a dry run."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

from lmkiln.store.disk_space import needing_room
from lmkiln.store.opening import open_store
from lmkiln.store.stage import WouldBuild, dry_running

log = logging.getLogger(__name__)
# What became of each step, by its name.
Stages = dict[str, dict[str, Any]]


class Result(Protocol):
    @property
    def cached(self) -> bool: ...


P = ParamSpec("P")
R = TypeVar("R", bound=Result)


@dataclass(frozen=True)
class Step(Generic[P, R]):
    """A node of the graph: one or more cached stages, or an effect on MLflow or the Hub."""

    name: str
    run: Callable[P, R]
    describe: Callable[[R], str]
    """The few words that follow its name and time in the log."""
    look_up: Callable[P, R]
    """Gives the result without an effect, or raises WouldBuild. A cached stage does that by itself in a dry run."""


def step(
    name: str, describe: Callable[[Any], str], look_up: Callable[..., Any] | None = None
) -> Callable[[Callable[P, R]], Step[P, R]]:
    return lambda run: Step(name, run, describe, look_up or run)


class Orchestrator(Protocol):
    """The system in which a run takes place, and in which people watch it."""

    def run_task(self, name: str, call: Callable[[], R], inputs: tuple[Any, ...]) -> R: ...
    def run_subflow(self, kind: str, label: str, settings: dict[str, Any], call: Callable[[], Any]) -> Any: ...
    def origin_tags(self) -> dict[str, str]: ...
    def show_link(self, mlflow_url: str) -> None: ...
    def show_data_report(self, markdown: str) -> None: ...
    def announce(self, model: str, outcome: str, version: int, reason: str, url: str) -> None: ...


class Unbuilt:
    """In a dry run, stands for the result of a step that would run, and for any part of that result."""

    def __getattr__(self, name: str) -> "Unbuilt":
        return self

    def __call__(self, *_: Any) -> "Unbuilt":
        return self

    __getitem__ = __call__
    __iter__ = None


@dataclass(frozen=True)
class Context:
    """Without an orchestrator, steps are plain calls that report nothing. They share a run's cache."""

    orchestrator: Orchestrator | None = None
    dry_run: bool = False
    tags: dict[str, str] = field(default_factory=dict)
    """For the MLflow runs that are started here."""
    stages: Stages = field(default_factory=dict)

    def run(self, step: Step[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        if self.dry_run:
            return self._look_up(step, args, kwargs)
        call = partial(_with_room, partial(step.run, *args, **kwargs))
        if not self.orchestrator:
            return call()

        def logged() -> R:
            started, result = time.monotonic(), call()
            status, seconds = "cached" if result.cached else "built", time.monotonic() - started
            # A step runs once for each part of a mix.
            before = self.stages.get(step.name, {"status": status, "seconds": 0})
            overall = status if before["status"] == "cached" else "built"
            self.stages[step.name] = {"status": overall, "seconds": round(before["seconds"] + seconds, 3)}
            log.info("%-15s %-6s %6.1f s  %s", step.name, status, seconds, step.describe(result))
            return result

        return self.orchestrator.run_task(step.name, logged, _flat(args))

    def run_subflow(self, kind: str, label: str, settings: dict[str, Any], call: Callable[[], Any]) -> Any:
        return self.orchestrator.run_subflow(kind, label, settings, call) if self.orchestrator else call()

    def _look_up(self, step: Step[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(isinstance(argument, Unbuilt) for argument in _flat((*args, *kwargs.values()))):
            self._expect(step.name, "may run", "follows a stage that would run")
            return Unbuilt()
        try:
            with dry_running():
                result = step.look_up(*args, **kwargs)
        except WouldBuild as miss:
            self._expect(step.name, "would run", str(miss))
            return Unbuilt()
        self._expect(step.name, "cached", "")
        return result

    def _expect(self, name: str, status: str, reason: str) -> None:
        if self.stages.get(name, {"status": "cached"})["status"] == "cached":
            self.stages[name] = {"status": status, "reason": reason}


def _flat(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the results for a mix's parts one by one."""
    return tuple(item for each in arguments for item in (each.values() if isinstance(each, dict) else [each]))


def _with_room(call: Callable[[], R]) -> R:
    with needing_room(open_store().root):
        return call()
