"""Whether the services run, or could."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import requests

from lmkiln.errors import KilnError, root_cause
from lmkiln.home import project_folder
from lmkiln.onboarding.finding import Finding
from lmkiln.services import addresses, control
from lmkiln.services.credentials import differing_credentials
from lmkiln.services.worker import WORKER
from lmkiln.sources.hub import ANSWER_WITHIN_SECONDS

VARIABLES = {"prefect": "PREFECT_API_URL", "mlflow": "MLFLOW_TRACKING_URI"}


def check_services() -> Iterator[Finding]:
    if project := project_folder():
        yield Finding("project", "ok", str(project))
    else:
        yield Finding("project", "note", "no prefect.yaml here or above, which `lmkiln up` needs", "lmkiln init DIR")
    services = control.status()
    for name, service in services.items():
        if service["state"] == "external":
            yield _external(name, addresses.prefect_api() if name == "prefect" else service["url"])
        elif project:
            yield from _own(name, service["state"], service["url"], service["log"])
    if project and (down := [name for name, service in services.items() if service["state"] == "down"]):
        yield Finding("services", "note", f"down: {', '.join(down)}; deployments and schedules need them", "lmkiln up")
    if (worker := WORKER.process) and (difference := differing_credentials(worker.environ())):
        yield Finding("worker", "note", *difference.split(". ", 1))
    folder = Path(sys.executable).parent
    if not (found := shutil.which("prefect")) or not Path(found).parent.samefile(folder):
        detail = f"`prefect` in this shell is {found or 'missing'}, not the one beside lmkiln"
        yield Finding("command", "note", detail, f'export PATH="{folder}:$PATH"')


def _own(name: str, state: str, url: str, log: str) -> Iterator[Finding]:
    if state == "up":
        yield Finding(name, "ok", f"up {url}".rstrip())
    elif state != "down":
        yield Finding(name, "problem", f"{state}; its log is {log}", "lmkiln down && lmkiln up")
    elif url and not addresses.is_free(port := addresses.port_of(url)):
        fix = f"lmkiln up --{name}-port {addresses.free_port()}"
        yield Finding(name, "problem", f"another program has its port {port}", fix)


def _external(name: str, url: str) -> Finding:
    if url.startswith("databricks"):
        return _mlflow(url)
    if not url.startswith("http"):
        return Finding(name, "note", f"{url} is no web address, and was not tried")
    try:
        status = requests.get(f"{url.rstrip('/')}/health", timeout=ANSWER_WITHIN_SECONDS).status_code
    except requests.RequestException as error:
        cause = root_cause(error)
    else:
        # No credentials were sent, so a refusal is an answer too.
        if status in (200, 401, 403):
            return _mlflow(url) if name == "mlflow" else Finding(name, "ok", f"{url} answers")
        cause = f"status {status}"
    fix = f"Start that server, or correct {VARIABLES[name]}. Without it, lmkiln uses its own."
    return Finding(name, "problem", f"{url} does not answer: {cause}", fix)


def _mlflow(url: str) -> Finding:
    """As a run would meet it, with its credentials."""
    from lmkiln.tracking.client import DEFAULT_EXPERIMENT_ID, connection, require_mlflow_3

    try:
        with connection() as client:
            require_mlflow_3(client, DEFAULT_EXPERIMENT_ID)
    except KilnError as error:
        return Finding.of("mlflow", error)
    return Finding("mlflow", "ok", f"{url} answers")
