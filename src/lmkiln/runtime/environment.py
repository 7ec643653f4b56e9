"""The project's folder, its home and its .env, and the settings that our dependencies read when they are imported."""

import gc
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmkiln.runtime.errors import KilnError

# For each variable that the file has set, the value before (None for none) and the value that it was given.
_changes: dict[str, tuple[str | None, str]] = {}

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}
# torch's threads spin while they wait for each other. When a server takes one of their cores, the default of 300,000
# turns makes training many times slower.
SHARING_CORES = {"GOMP_SPINCOUNT": "3000"}
# Standard output is for results.
QUIET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}


def project_folder() -> Path | None:
    """The nearest folder, from the working one upward, that holds a prefect.yaml."""
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / "prefect.yaml").is_file()), None)


def home_folder() -> Path:
    if chosen := os.environ.get("LMKILN_HOME"):
        return Path(chosen).expanduser().resolve()
    return (project_folder() or Path.home()) / ".lmkiln"


def read_env_file() -> dict[str, str]:
    project = project_folder()
    if not project or os.environ.get("PYTHON_DOTENV_DISABLED") == "1" or not (path := project / ".env").is_file():
        return {}
    from dotenv import dotenv_values

    try:
        values = dotenv_values(stream=io.StringIO(path.read_text("utf-8-sig")))
    except (OSError, UnicodeError) as error:
        raise KilnError(f"{path} cannot be read. It must be UTF-8 text that you may read.") from error
    # An empty value is a line that is still to be filled in.
    return {name: value for name, value in values.items() if value}


def load_env_file() -> None:
    """The file fills in what the shell has not set. What an earlier call took from it is replaced."""
    shell = shell_environment()
    _apply({name: value for name, value in read_env_file().items() if name not in shell})


def prefer_env_file() -> None:
    """For a worker, whose own variables are a copy of a shell as it once was."""
    _apply(worker_values())


def worker_values() -> dict[str, str]:
    """A running worker cannot move to another server or home."""
    fixed = ("PREFECT_", "LMKILN_HOME")
    in_force = {name: value for name, (_, value) in _changes.items() if name.startswith(fixed)}
    return {name: value for name, value in read_env_file().items() if not name.startswith(fixed)} | in_force


def shell_environment() -> dict[str, str]:
    """The environment as it would be without the file."""
    before = {name: old for name, (old, given) in _changes.items() if os.environ.get(name) == given}
    return {name: value for name, value in (os.environ | before).items() if value is not None}


def _apply(values: dict[str, str]) -> None:
    shell = shell_environment()
    for name in _changes.keys() - values.keys():
        if name in shell:
            os.environ[name] = shell[name]
        else:
            os.environ.pop(name, None)
    os.environ.update(values)
    _changes.clear()
    _changes.update({name: (shell.get(name), value) for name, value in values.items()})


def configure_dependencies() -> None:
    # A run reads it again, and then says what is wrong.
    with suppress(KilnError):
        load_env_file()
    for name, value in (NO_TELEMETRY | SHARING_CORES | QUIET).items():
        os.environ.setdefault(name, value)
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        _keep_loopback_from_the_proxy()


def _keep_loopback_from_the_proxy() -> None:
    """Prefect's and MLflow's clients would send it what is meant for our own servers."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    if direct != "*" and "127.0.0.1" not in direct.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{direct},127.0.0.1"))


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """By default the collector walks our large imports again and again while they load."""
    before = gc.get_threshold()
    gc.set_threshold(200_000, 20, 20)
    try:
        yield
    finally:
        gc.set_threshold(*before)
