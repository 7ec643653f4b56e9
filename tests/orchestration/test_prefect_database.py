import os
import sqlite3
import subprocess
import sys
from contextlib import closing

OURS = "from lmkiln.orchestration.prefect_database import create_database; create_database()"
PREFECTS = "import asyncio, prefect.server.database as db; asyncio.run(db.provide_database_interface().create_db())"


def run(code, home):
    home.mkdir(exist_ok=True)
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PREFECT_HOME": str(home)}, check=True)
    return closing(sqlite3.connect(home / "prefect.db"))


def contents(database):
    """A migration writes a table's constraints in no fixed order."""
    return sorted(sorted(line.rstrip(", ") for line in statement.splitlines()) for statement in database.iterdump())


def test_a_new_database_is_the_one_that_prefect_makes_and_an_old_one_is_left_alone(tmp_path):
    with run(OURS, tmp_path / "ours") as ours, run(PREFECTS, tmp_path / "prefects") as prefects:
        assert contents(ours) == contents(prefects)
        with ours:
            ours.execute("INSERT INTO flow (name) VALUES ('kept')")
    with run(OURS, tmp_path / "ours") as again:
        assert again.execute("SELECT name FROM flow").fetchall() == [("kept",)]
