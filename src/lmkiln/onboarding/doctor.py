"""lmkiln doctor: every check, none of which can keep another from reporting."""

import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import requests
from rich.filesize import decimal

from lmkiln.onboarding.finding import Finding
from lmkiln.onboarding.hub_checks import check_hub
from lmkiln.orchestration.services import WORKER, differing_credentials, status
from lmkiln.recipe.loading import Overrides, RecipeNames, load_recipe
from lmkiln.recipe.schema import Publishing
from lmkiln.runtime import addresses
from lmkiln.runtime.environment import project_folder
from lmkiln.runtime.errors import KilnError, root_cause
from lmkiln.runtime.redaction import redacted_values
from lmkiln.sources.hub import ANSWER_WITHIN_SECONDS
from lmkiln.store.artifact import Counts
from lmkiln.store.opening import open_store

VARIABLES = {"prefect": "PREFECT_API_URL", "mlflow": "MLFLOW_TRACKING_URI"}

# Fine-tuning GPT-2 takes about this, with its checkpoints and registered copy.
LITTLE_ROOM = 5e9


def check_services() -> Iterator[Finding]:
    if project := project_folder():
        yield Finding("project", "ok", str(project))
    else:
        yield Finding("project", "note", "no prefect.yaml here or above, which `lmkiln up` needs", "lmkiln init DIR")
    services = status()
    for name, service in services.items():
        if service["state"] == "external":
            yield _external(name, addresses.prefect_api() if name == "prefect" else service["url"])
        elif project:
            yield from _own(name, service["state"], service["page"], service["log"])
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


def run_checks(recipe: RecipeNames, overrides: Overrides | None) -> list[dict[str, Any]]:
    spec = load_recipe(recipe, overrides) if recipe else None
    # The network is waited for while torch loads.
    with ThreadPoolExecutor() as pool:
        others = [
            pool.submit(_found, "services", check_services),
            pool.submit(_found, "store", _check_store),
            pool.submit(_found, "publish", check_hub, spec.publish if spec else Publishing()),
        ]
        findings = _found("device", _check_devices, spec.train.device if spec else "auto")
        findings += [finding for other in others for finding in other.result()]
    return redacted_values([asdict(finding) for finding in findings])


def _found(name: str, check: Callable[..., Iterator[Finding]], *arguments: Any) -> list[Finding]:
    findings: list[Finding] = []
    try:
        findings.extend(check(*arguments))
    except KilnError as error:
        findings.append(Finding.of(name, error))
    except OSError as error:
        fix = "Give yourself the right to write there, or name another folder in LMKILN_HOME or LMKILN_STORE."
        findings.append(Finding(name, "problem", str(error), fix))
    return findings


def _check_devices(asked: str) -> Iterator[Finding]:
    try:
        from lmkiln.onboarding.device_checks import check_devices
    except (ImportError, OSError) as error:
        raise KilnError(f"torch or transformers does not load: {error}\npip install --force-reinstall torch") from None
    yield from check_devices(asked)


def _check_store() -> Iterator[Finding]:
    """By storing an artifact, since that needs hard links of a disk and conditional writes of a bucket."""
    store, key = open_store(), uuid.uuid4().hex
    store.find_or_build("doctor", key, {}, _write_probe)
    store.remove("doctor", key)
    free = shutil.disk_usage(store.root).free
    detail = f"{store.location} takes artifacts; {decimal(free)} free on this machine"
    if free < LITTLE_ROOM:
        yield Finding("store", "note", detail, "Run `lmkiln cache prune`, or move LMKILN_HOME to a larger disk.")
    else:
        yield Finding("store", "ok", detail)


def _write_probe(out: Path) -> Counts:
    (out / "probe").write_text("lmkiln doctor")
    return {}
