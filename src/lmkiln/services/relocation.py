"""MLflow records its files by absolute path. A home that was moved would lose them, and a copy prune the original's."""

import sqlite3
from contextlib import closing
from pathlib import Path

from filelock import FileLock

COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}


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
