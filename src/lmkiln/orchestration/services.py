"""`lmkiln up`, `status` and `down`: Prefect's server, MLflow's, a worker, and the deployments that it runs."""

import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock

from lmkiln.orchestration import prefect_server
from lmkiln.orchestration.crash_recovery import recover_in_subprocess
from lmkiln.orchestration.prefect_server import PREFECT
from lmkiln.runtime import addresses
from lmkiln.runtime.daemons import Service
from lmkiln.runtime.environment import home_folder, load_env_file, project_folder, worker_values
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.redaction import without_secrets
from lmkiln.tracking import server as mlflow_server
from lmkiln.tracking.server import MLFLOW

WORKER = Service("worker")
POOL = "lmkiln"
# Tells the worker that the server is the project's own.
SOLE_WORKER = "LMKILN_SOLE_WORKER"
PREFIXES = ("HF_", "AWS_", "MLFLOW_TRACKING_", "MLFLOW_S3_")
NAMES = ("LMKILN_STORE", "PREFECT_API_KEY", "PREFECT_API_AUTH_STRING")

log = logging.getLogger(__name__)
Status = dict[str, dict[str, Any]]


def differing_credentials(started_with: Mapping[str, str]) -> str | None:
    """A line that names the variables and the way out, and no value."""
    from_file = worker_values()
    theirs, ours = {**started_with, **from_file}, os.environ
    names = [name for name in sorted({*theirs, *ours}) if name.startswith(PREFIXES) or name in NAMES]
    if not (differing := [name for name in names if theirs.get(name) != ours.get(name)]):
        return None
    if from_file.keys() >= set(differing):
        way_out = "Its runs take them from .env, and this shell has its own."
    else:
        way_out = "Put the right values in .env, which each run reads, or run `lmkiln down` and `lmkiln up`."
    return f"The worker and this shell differ in {', '.join(differing)}. {way_out}"


def require_project() -> Path:
    if not (project := project_folder()):
        raise KilnError(f"There is no prefect.yaml in {Path.cwd()} or above it. Run this in the project folder.")
    return project


def up(prefect_port: int | None = None, mlflow_port: int | None = None) -> list[Service]:
    """Start whatever is not running, and give those. If one fails, none of them is left."""
    project = require_project()
    load_env_file()
    with _control_lock():
        started = [service for service in _own_services() if not service.process]
        # What is left of them: the runs of a worker that was killed may still be saving.
        _stop(started)
        _claim_ports(project, prefect_port, mlflow_port)
        try:
            _start(project, started)
        except BaseException:
            _stop(started)
            raise
    recover_in_subprocess(addresses.prefect_api())
    if (process := WORKER.process) and (difference := differing_credentials(process.environ())):
        log.warning("%s", difference)
    return started


def down(services: list[Service] | None = None) -> list[str]:
    with _control_lock():
        return _stop([PREFECT, MLFLOW, WORKER] if services is None else services)


def status() -> Status:
    external = mlflow_server.external_tracking_uri()
    healthy = {
        PREFECT: prefect_server.is_healthy(addresses.prefect_api()),
        MLFLOW: mlflow_server.is_healthy(),
        WORKER: True,
    }
    urls = {PREFECT: addresses.prefect_ui(), MLFLOW: external or addresses.mlflow_ui(), WORKER: ""}
    # MLflow's front page is about tracing, and shows no run.
    pages = {MLFLOW: "/#/experiments?workflowType=machine_learning" if external else addresses.MLFLOW_RUNS_PATH}
    urls = {service: without_secrets(url) for service, url in urls.items()}
    return {
        service.name: {
            "state": _state(service, healthy[service]),
            "url": urls[service],
            "page": urls[service].rstrip("/") + pages.get(service, "") * urls[service].startswith("http"),
            "log": str(service.log),
        }
        for service in healthy
    }


def _state(service: Service, healthy: bool) -> str:
    if service not in _own_services():
        return "external"
    return "down" if not service.process else "up" if healthy else "not answering"


def _own_services() -> list[Service]:
    external = {PREFECT: addresses.prefect_is_external(), MLFLOW: mlflow_server.external_tracking_uri(), WORKER: False}
    return [service for service, elsewhere in external.items() if not elsewhere]


def _claim_ports(project: Path, prefect_port: int | None, mlflow_port: int | None) -> None:
    current = {PREFECT: addresses.port_of(addresses.prefect_api()), MLFLOW: addresses.port_of(addresses.mlflow_ui())}
    wanted = {PREFECT: prefect_port or current[PREFECT], MLFLOW: mlflow_port or current[MLFLOW]}
    if wanted[PREFECT] == wanted[MLFLOW]:
        raise KilnError(
            f"Prefect and MLflow cannot share port {wanted[MLFLOW]}. Change --prefect-port or --mlflow-port."
        )
    for service, port in wanted.items():
        _check_port(service, port, current[service])
    if wanted[PREFECT] != current[PREFECT]:
        addresses.move_prefect(project, wanted[PREFECT])
        log.info("prefect.toml now names port %d, so the prefect command finds the server there.", wanted[PREFECT])
    addresses.move_mlflow(wanted[MLFLOW])


def _check_port(service: Service, port: int, current: int) -> None:
    if service not in _own_services():
        if port != current:
            raise KilnError(f"--{service.name}-port has no use here: your settings name another {service.name} server.")
    elif service.process:
        if port != current:
            raise KilnError(f"{service.name} is running on port {current}. Run `lmkiln down` before moving it.")
    elif not addresses.is_free(port):
        raise KilnError(
            f"Port {port}, for {service.name}, is taken. Choose another with `lmkiln up --{service.name}-port N`."
        )


def _start(project: Path, services: list[Service]) -> None:
    api = addresses.prefect_api()
    with ExitStack() as locks:
        if MLFLOW in services:
            locks.enter_context(mlflow_server.migration_lock())
            mlflow_server.start_mlflow(project)
        if PREFECT in services:
            locks.enter_context(prefect_server.migration_lock())
            prefect_server.start_prefect(project)
        if WORKER in services:
            _start_worker(project)
        if PREFECT in _own_services():
            PREFECT.wait_until(lambda: prefect_server.is_healthy(api))
        WORKER.wait_until(lambda: "started!" in WORKER.log.read_text(errors="replace"))
        apply_deployments(project)
        if MLFLOW in _own_services():
            MLFLOW.wait_until(mlflow_server.is_healthy)


def _start_worker(project: Path) -> None:
    """It creates its pool if there is none."""
    # Only a schedule's runs wait for its next question. It hears of the others at once.
    settings = {"PREFECT_WORKER_QUERY_SECONDS": "20", "PREFECT_WORKER_HEARTBEAT_SECONDS": "90"}
    settings |= {SOLE_WORKER: "" if addresses.prefect_is_external() else "1"}
    WORKER.start(settings | _prefect_environment(project), project)


def apply_deployments(project: Path) -> None:
    command = [sys.executable, "-P", "-m", "prefect", "--no-prompt", "deploy", "--all"]
    done = subprocess.run(
        command, cwd=project, env=os.environ | _prefect_environment(project), capture_output=True, text=True
    )
    if done.returncode:
        tail = "\n".join((done.stdout + done.stderr).splitlines()[-15:])
        raise KilnError(f"Prefect refused the deployments of {project / 'prefect.yaml'}:\n{tail}")


def _prefect_environment(project: Path) -> dict[str, str]:
    """For `prefect` commands of ours. On someone else's server they need the user's own credentials."""
    api = addresses.prefect_api()
    own = {"PREFECT_API_URL": api} if addresses.prefect_is_external() else prefect_server.client_settings(api)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return own | {"LMKILN_HOME": str(home_folder()), "PWD": str(project), "PATH": path}


def _stop(services: list[Service]) -> list[str]:
    """The worker first: its runs still have to tell the servers how they ended."""
    return [service.name for service in (WORKER, MLFLOW, PREFECT) if service in services and service.stop()]


def _control_lock() -> FileLock:
    return FileLock(addresses.services_folder() / "control.lock")
