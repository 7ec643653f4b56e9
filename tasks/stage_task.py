"""Makes a stage a Prefect task, and keeps the record of one walk through the graph."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar

from lmkiln.redaction import redacted
from lmkiln.scopes import scoped
from lmkiln.store.opening import open_store
from lmkiln.store.room import needing_room
from lmkiln.store.stage import WouldBuild, is_looking_only

log = logging.getLogger(__name__)
Stages = dict[str, dict[str, Any]]
_walk: ContextVar[Stages] = ContextVar("walk")


class Outcome(Protocol):
    @property
    def cached(self) -> bool: ...


P = ParamSpec("P")
R = TypeVar("R", bound=Outcome)


class Unbuilt:
    """In a plan, stands for the result of a stage that would run, and for any part of that result."""

    def __getattr__(self, name: str) -> "Unbuilt":
        return self


def recording_stages() -> AbstractContextManager[Stages]:
    return scoped(_walk, {})


def stage_task(name: str, describe: Callable[[Any], str]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`describe` gives the few words that follow the stage's name and time in the log."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def walk(*args: P.args, **kwargs: P.kwargs) -> R:
            if is_looking_only():
                return _look_up(name, function, args, kwargs)
            started = time.monotonic()
            result = _run_as_task(name, function, args, kwargs)
            status, seconds = "cached" if result.cached else "built", time.monotonic() - started
            _walk.get({})[name] = {"status": status, "seconds": round(seconds, 3)}
            log.info("%-15s %-6s %6.1f s  %s", name, status, seconds, describe(result))
            return result

        return walk

    return decorate


def failed(error: Exception) -> Any:
    """The state to return for an error. Raised, Prefect would log a traceback and store its text, secrets and all."""
    from prefect.states import Failed

    return Failed(message=redacted(str(error)).partition("\n")[0] or type(error).__name__, data=error)


def _run_as_task(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Not at the top: `plan` and `inspect` walk the graph without Prefect, and would wait a second for it.
    from prefect import task
    from prefect.cache_policies import NO_CACHE
    from prefect.states import Completed, State
    from prefect.utilities.annotations import opaque

    def run(*inputs: Any) -> State:
        try:
            with needing_room(open_store().root):
                result = function(*args, **kwargs)
        except Exception as error:
            return failed(error)
        return Completed(name="Cached" if result.cached else "Completed", data=result)

    # Prefect draws an edge for each argument that another task returned. It need not look inside them.
    state = task(name=name, cache_policy=NO_CACHE, persist_result=False)(run)(*map(opaque, args), return_state=True)
    return state.result()


def _look_up(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    stages = _walk.get()
    if any(isinstance(argument, Unbuilt) for argument in (*args, *kwargs.values())):
        stages[name] = {"status": "may run", "reason": "follows a stage that would run"}
        return Unbuilt()
    try:
        result = function(*args, **kwargs)
    except WouldBuild as miss:
        stages[name] = {"status": "would run", "reason": str(miss)}
        return Unbuilt()
    stages[name] = {"status": "cached", "reason": ""}
    return result
