"""Creates a new home's Prefect database, by Prefect's own migrations.

The server would send each of their 8,000 statements to another thread and to the disk, which takes three times as long.
"""

import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from prefect.server.database import PrefectDBInterface, provide_database_interface
from prefect.server.database.alembic_commands import alembic_config
from sqlalchemy import Connection, create_engine, make_url
from sqlalchemy.exc import SAWarning


def create_database() -> None:
    """One that exists, or that is no SQLite file, is left to the server."""
    database = provide_database_interface()
    url = make_url(database.database_config.connection_url)
    if url.get_backend_name() != "sqlite" or not url.database or Path(url.database).exists():
        return
    with closing(sqlite3.connect(":memory:")) as memory:
        with create_engine("sqlite://", creator=lambda: memory).connect() as connection:
            _migrate(connection, database)
        # A backup is one transaction, so a killed start leaves no half schema.
        with closing(sqlite3.connect(url.database)) as file:
            memory.backup(file)


def _migrate(connection: Connection, database: PrefectDBInterface) -> None:
    scripts = ScriptDirectory.from_config(alembic_config())
    scripts.version_locations = [str(database.orm.versions_dir)]
    # The metadata holds the rules by which constraints are named.
    options = {"target_metadata": database.Base.metadata, "transactional_ddl": True}
    context = MigrationContext.configure(connection, opts=options)
    with Operations.context(context), warnings.catch_warnings(action="ignore", category=SAWarning):
        for revision in reversed(list(scripts.walk_revisions())):
            with context.begin_transaction():
                revision.module.upgrade()
    context.stamp(scripts, "head")
    connection.commit()
