"""The project's own MLflow: a SQLite file and a folder, and the server that shows them."""

import os
from pathlib import Path

from filelock import FileLock

from lmkiln.home import home_folder
from lmkiln.services.addresses import mlflow_ui, port_of
from lmkiln.services.processes import Service, answers
from lmkiln.services.relocation import follow_move

MLFLOW = Service("mlflow")
# Its job runners are for features that we do not use, and take 2 GB.
SERVER_SETTINGS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


def external_tracking_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def tracking_uri() -> str:
    """The server if it is up, since opening the database directly takes longer."""
    return external_tracking_uri() or (mlflow_ui() if is_healthy() else _database())


def artifact_root() -> str | None:
    """A folder that is the same with the server up or down. Another server decides for itself."""
    return None if external_tracking_uri() else (_folder() / "artifacts").as_uri()


def is_healthy() -> bool:
    return MLFLOW.process is not None and answers(f"{mlflow_ui()}/health")


def migration_lock() -> FileLock:
    """Two first uses of a new database would both create its tables."""
    return FileLock(_folder() / "migration.lock")


def start_mlflow(project: Path) -> None:
    MLFLOW.start(SERVER_SETTINGS, project, str(port_of(mlflow_ui())), _database(), str(artifact_root()))


def _folder() -> Path:
    folder = home_folder() / "mlflow"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _database() -> str:
    follow_move(path := _folder() / "mlflow.db", str(artifact_root()))
    return f"sqlite:///{path}"
