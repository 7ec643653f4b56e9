"""The project's own MLflow: a SQLite file and a folder, and the server that shows them."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from lmkiln.runtime.addresses import mlflow_ui, port_of
from lmkiln.runtime.daemons import Service, answers
from lmkiln.runtime.environment import home_folder

COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}

MLFLOW = Service("mlflow")
# Its job runners are for features that we do not use, and take 2 GB.
SERVER_SETTINGS = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


def follow_move(database: Path, artifact_root: str) -> None:
    record = database.with_suffix(".root")
    with FileLock(database.with_suffix(".root.lock")):
        if (before := record.read_text() if record.exists() else None) == artifact_root:
            return
        if before and database.exists():
            _replace_root(database, f"{before}/", f"{artifact_root}/")
        record.write_text(artifact_root)


def _replace_root(database: Path, old: str, new: str) -> None:
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        for table, column in ((table, column) for table, columns in COLUMNS.items() for column in columns):
            moved = f":new || substr({column}, length(:old) + 1)"
            update = f"UPDATE {table} SET {column} = {moved} WHERE instr({column}, :old) = 1"
            connection.execute(update, {"old": old, "new": new})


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
