"""Where the services listen. Whatever the environment names comes first."""

import os
import re
import socket
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

from lmkiln.runtime.environment import home_folder, project_folder
from lmkiln.runtime.errors import KilnError
from lmkiln.runtime.redaction import without_secrets

HOST = "127.0.0.1"
DEFAULT_PREFECT_API = f"http://{HOST}:4200/api"
DEFAULT_MLFLOW_PORT = 5000
# On our own MLflow server, this leads to the list of all training runs.
MLFLOW_RUNS_PATH = "/runs"
CLOUD_API = re.compile(r"https://api([\w.]*\.prefect\.\w+)/api/accounts/([^/]+)/workspaces/([^/]+)")


def services_folder() -> Path:
    folder = home_folder() / "services"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def prefect_api() -> str:
    """The address that `prefect`, typed in the project folder, would use."""
    return (os.environ.get("PREFECT_API_URL") or _project_api() or DEFAULT_PREFECT_API).rstrip("/")


def prefect_is_external() -> bool:
    return bool(os.environ.get("PREFECT_API_URL")) or urlsplit(prefect_api()).hostname != HOST


def prefect_ui() -> str:
    """Prefect Cloud serves its pages from another host than its API, and under other paths."""
    cloud = CLOUD_API.fullmatch(api := prefect_api())
    inferred = cloud.expand(r"https://app\1/account/\2/workspace/\3") if cloud else api.removesuffix("/api")
    return (os.environ.get("PREFECT_UI_URL") or inferred).rstrip("/")


def flow_run_page(run_id: object) -> str:
    return without_secrets(f"{prefect_ui()}/runs/flow-run/{run_id}")


def move_prefect(project: Path, port: int) -> None:
    """The port is kept in prefect.toml, since that is where the `prefect` command looks."""
    import tomlkit

    path = project / "prefect.toml"
    settings = tomlkit.parse(path.read_text("utf-8-sig") if path.exists() else "")
    settings.setdefault("api", {})["url"] = f"http://{HOST}:{port}/api"
    path.write_text(tomlkit.dumps(settings), "utf-8")


def mlflow_ui() -> str:
    chosen = services_folder() / "mlflow.port"
    return f"http://{HOST}:{chosen.read_text() if chosen.exists() else DEFAULT_MLFLOW_PORT}"


def move_mlflow(port: int) -> None:
    (services_folder() / "mlflow.port").write_text(str(port))


def port_of(url: str) -> int:
    return urlsplit(url).port or 80


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _project_api() -> str | None:
    if not (project := project_folder()) or not (path := project / "prefect.toml").exists():
        return None
    try:
        return tomllib.loads(path.read_text("utf-8-sig")).get("api", {}).get("url")
    except tomllib.TOMLDecodeError as error:
        raise KilnError(f"{path} is not valid TOML: {error}.") from error
