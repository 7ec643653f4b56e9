"""A service's own process: `python -m lmkiln.services.serving NAME [ARGUMENT...]`."""

import asyncio
import gc
import sys
from typing import Any

from lmkiln.lifeline import exit_with_owner
from lmkiln.services.addresses import HOST
from lmkiln.services.idling import calm_prefect
from lmkiln.services.origins import App, for_own_pages

# An open page holds a connection for good, which would keep a server from stopping.
SECONDS_FOR_LAST_REQUESTS = 3


def prefect(port: str) -> None:
    calm_prefect()
    _serve(_prefect_app(), port)


def prefect_for_one_run(port: str) -> None:
    exit_with_owner()
    _serve(_prefect_app(), port, rest=0)


def mlflow(port: str, database: str, artifact_root: str) -> None:
    """In one process. `mlflow server` keeps a second, as large, only to wait for this one."""
    from mlflow.server.fastapi_app import create_fastapi_app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(database, database, artifact_root)
    # Its start-up work is for its assistant, and reaches for Docker.
    _serve(create_fastapi_app(), port, lifespan="off")


def worker() -> None:
    from lmkiln.services.working import work

    _start_collecting()
    work()


def _prefect_app() -> App:
    from prefect.server.api.server import create_app

    from lmkiln.services.prefect_database import create_database

    create_database()
    return create_app(final=True)


def _serve(app: App, port: str, rest: float = 0.4, **options: Any) -> None:
    """uvicorn wakes ten times a second to see whether it should stop. `rest` is added to that pause."""
    import uvicorn

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            await asyncio.sleep(rest)
            return await super().on_tick(counter)

    _start_collecting()
    options |= {"log_level": "warning", "timeout_graceful_shutdown": SECONDS_FOR_LAST_REQUESTS}
    Server(uvicorn.Config(for_own_pages(app), host=HOST, port=int(port), **options)).run()


def _start_collecting() -> None:
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    # The collector would walk these large imports again and again while they load.
    gc.disable()
    {serve.__name__: serve for serve in (prefect, prefect_for_one_run, mlflow, worker)}[sys.argv[1]](*sys.argv[2:])
