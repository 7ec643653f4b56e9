"""The work pool, the deployments, and the worker that runs them."""

import os
import subprocess
import sys
from pathlib import Path

from lmkiln.orchestration.prefect_server import client_settings
from lmkiln.runtime.addresses import prefect_api, prefect_is_external
from lmkiln.runtime.daemons import Service
from lmkiln.runtime.environment import home_folder
from lmkiln.runtime.errors import KilnError

WORKER = Service("worker")
POOL = "lmkiln"
# Variables of the worker's process: its id, for its runs; and that the server is the project's own.
WORKER_PID = "LMKILN_WORKER_PID"
SOLE_WORKER = "LMKILN_SOLE_WORKER"
PREFECT_COMMAND = [sys.executable, "-P", "-m", "prefect"]


def prefect_environment(project: Path) -> dict[str, str]:
    """For `prefect` commands of ours. On someone else's server they need the user's own credentials."""
    own = {"PREFECT_API_URL": prefect_api()} if prefect_is_external() else client_settings(prefect_api())
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return own | {"LMKILN_HOME": str(home_folder()), "PWD": str(project), "PATH": path}


def start_worker(project: Path) -> None:
    """It creates its pool if there is none."""
    # Only a schedule's runs wait for its next question. It hears of the others at once.
    settings = {"PREFECT_WORKER_QUERY_SECONDS": "20", "PREFECT_WORKER_HEARTBEAT_SECONDS": "90"}
    settings |= {SOLE_WORKER: "" if prefect_is_external() else "1"}
    WORKER.start(settings | prefect_environment(project), project)


def has_started() -> bool:
    return "started!" in WORKER.log.read_text(errors="replace")


def apply_deployments(project: Path) -> None:
    command = [*PREFECT_COMMAND, "--no-prompt", "deploy", "--all"]
    done = subprocess.run(
        command, cwd=project, env=os.environ | prefect_environment(project), capture_output=True, text=True
    )
    if done.returncode:
        tail = "\n".join((done.stdout + done.stderr).splitlines()[-15:])
        raise KilnError(f"Prefect refused the deployments of {project / 'prefect.yaml'}:\n{tail}")
