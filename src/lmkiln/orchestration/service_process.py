"""A service's own process: `python -m lmkiln.orchestration.service_process NAME [ARGUMENT...]`."""

import gc
import json
import re
import sys
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

from lmkiln.runtime.addresses import HOST, MLFLOW_RUNS_PATH
from lmkiln.runtime.processes import exit_with_owner

App = Callable[[Any, Any, Any], Awaitable[None]]
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
HOST_HEADER = re.compile(r"(.*?)(:\d+)?", re.DOTALL)
REFUSAL = b"This server answers only its own pages, at 127.0.0.1 or localhost.\n"

# An open page holds a connection for good, which would keep a server from stopping.
SECONDS_FOR_LAST_REQUESTS = 3


def is_own(headers: dict[str, str]) -> bool:
    """Any port will do, since a tunnel may change it, but a page must come from the one that it calls."""
    name, port = HOST_HEADER.fullmatch(headers.get("host", "").lower()).groups("")  # type: ignore[union-attr]
    if name not in LOOPBACK_NAMES:
        return False
    if "origin" in headers:
        return headers["origin"] in [f"http://{own}{port}" for own in LOOPBACK_NAMES]
    # A script, image or frame names no origin. Only a link may lead here from elsewhere.
    from_elsewhere = headers.get("sec-fetch-site") in ("same-site", "cross-site")
    return not from_elsewhere or headers.get("sec-fetch-dest") == "document"


def for_own_pages(app: App) -> App:
    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope.get("headers", ())}
        if scope["type"] == "lifespan" or is_own(headers):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403, "headers": [(b"content-type", b"text/plain")]})
            await send({"type": "http.response.body", "body": REFUSAL})

    return guarded


def prefect(port: str) -> None:
    from prefect.server.api.server import create_app

    _serve(create_app(final=True), port)


def prefect_for_one_run(port: str) -> None:
    exit_with_owner()
    prefect(port)


def mlflow(port: str, database: str, artifact_root: str) -> None:
    """`mlflow server` has no way to put our guard before it, and keeps a second process as large as this one."""
    from mlflow.server.fastapi_app import create_fastapi_app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(database, database, artifact_root)
    # Its start-up work is for its assistant, and reaches for Docker.
    _serve(_with_runs_page(create_fastapi_app(), database), port, lifespan="off")


def _with_runs_page(app: App, database: str) -> App:
    """MLflow's address for a list of runs names their experiments, which need not exist yet when ours is printed."""
    from mlflow import MlflowClient

    async def redirecting(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http" or scope["path"] != MLFLOW_RUNS_PATH:
            await app(scope, receive, send)
            return
        found = MlflowClient(database).search_experiments(max_results=100, filter_string="name != 'Default'")
        ids = [each.experiment_id for each in found] or ["0"]
        several = f"compare-experiments/s?experiments={quote(json.dumps(ids))}&"
        page = several if ids[1:] else f"experiments/{ids[0]}/runs?"
        location = f"/#/{page}workflowType=machine_learning".encode()
        await send({"type": "http.response.start", "status": 307, "headers": [(b"location", location)]})
        await send({"type": "http.response.body"})

    return redirecting


def worker() -> None:
    from lmkiln.orchestration.worker import work

    _start_collecting()
    work()


def _serve(app: App, port: str, **options: Any) -> None:
    import uvicorn

    _start_collecting()
    options |= {"log_level": "warning", "timeout_graceful_shutdown": SECONDS_FOR_LAST_REQUESTS}
    uvicorn.run(for_own_pages(app), host=HOST, port=int(port), **options)


def _start_collecting() -> None:
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    # The collector would walk these large imports again and again while they load.
    gc.disable()
    {serve.__name__: serve for serve in (prefect, prefect_for_one_run, mlflow, worker)}[sys.argv[1]](*sys.argv[2:])
