"""Brings a database to the schema of this version, or says why it cannot be used."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, insert, inspect, text
from sqlalchemy.exc import DBAPIError

from batchctl import durable
from batchctl.errors import CannotServe, quoted
from batchctl.home import APPLICATION_ID
from batchctl.store import connections, tables

# Checking every page takes time in proportion to the file, which a restart may not. Past this size, SQLite
# still finds a damaged header, a file cut short, and any damaged page that it comes to read.
_CHECK_WHOLE_BELOW = 64 * 1024 * 1024
_VERSION = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))
_SHORTAGES = ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_NOMEM")


def prepare(path: Path) -> None:
    """Creates the database, or backs it up and migrates it if it is of an older format."""
    if not path.exists():
        _create(path)
    elif (revision := check(path)) < tables.REVISION:
        _back_up(path, path.with_name(f"{path.name}.schema-{revision}.backup"))
        _migrate(path)


def check(path: Path, *, thoroughly: bool = False, name: str = "") -> int:
    """Returns the database's revision. It changes nothing, and raises CannotServe if the file cannot be used.

    Errors call it by `name`, which is for a copy of the file that the user knows.
    """
    name = name or str(path)
    engine = connections.for_inspecting(path)
    try:
        with engine.connect() as connection:
            return _checked_revision(connection, name, thoroughly or path.stat().st_size < _CHECK_WHOLE_BELOW)
    except DBAPIError as error:
        raise damaged(name, error.orig) from error
    finally:
        engine.dispose()


def unfinished(path: Path) -> Path:
    """A name under which `path` can be made. It is renamed only when complete, so an empty file there is damage."""
    for leftover in path.parent.glob(f"{path.name}.new*"):
        leftover.unlink()
    return path.with_name(f"{path.name}.new")


def is_shortage(cause: object) -> bool:
    """Whether an error of SQLite's is about the machine, such as a full disk, and not about the file's content."""
    return str(getattr(cause, "sqlite_errorname", "")).startswith(_SHORTAGES)


def damaged(path: Path | str, cause: object) -> CannotServe:
    if is_shortage(cause):
        return CannotServe(f"cannot use the database {path} ({cause}). Check its disk, and that nothing locks it.")
    return CannotServe(f"the database {path} is damaged ({cause}). Put a sound backup in with `batchctl restore`.")


def _create(path: Path) -> None:
    new = unfinished(path)
    with _changing(new) as connection:
        # Not by the migrations, since loading Alembic would delay the first job. A test shows that both make the same.
        tables.metadata.create_all(connection)
        connection.execute(insert(tables.counters).values(dict.fromkeys(tables.counters.c.keys(), 0)))
        connection.execute(insert(tables.home).values(id=secrets.token_hex(16)))
        _VERSION.create(connection)
        connection.execute(insert(_VERSION).values(version_num=str(tables.REVISION)))
        connection.exec_driver_sql(f"PRAGMA application_id={APPLICATION_ID}")
    durable.rename(new, path)


def _back_up(path: Path, backup: Path) -> None:
    new = unfinished(backup)
    try:
        connections.copy(path, new)
    except sqlite3.Error as error:
        new.unlink(missing_ok=True)
        raise CannotServe(f"cannot back up {path} before its upgrade: {error}. Free some space on its disk.") from error
    durable.rename(new, backup)


def _checked_revision(connection: Connection, path: str, every_page: bool) -> int:
    names = set(inspect(connection).get_table_names())
    if "alembic_version" not in names:
        raise damaged(path, "it has none of batchctl's tables")
    revision = str(connection.scalar(text("SELECT version_num FROM alembic_version")))
    if revision not in map(str, range(1, tables.REVISION + 1)):
        raise CannotServe(
            f"the database {path} is from a newer batchctl (schema {quoted(revision)}, and this one reads up "
            f"to {tables.REVISION}). Upgrade batchctl."
        )
    if int(revision) == tables.REVISION and (missing := tables.metadata.tables.keys() - names):
        raise damaged(path, f"it lacks the table {min(missing)}")
    if every_page:
        verdict = connection.scalar(text("PRAGMA quick_check(1)"))
        if verdict != "ok":
            raise damaged(path, verdict.splitlines()[-1])
    return int(revision)


def _migrate(path: Path) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", "batchctl.store:migrations")
    with _changing(path) as config.attributes["connection"]:
        command.upgrade(config, "head")


@contextmanager
def _changing(path: Path) -> Iterator[Connection]:
    # SQLite changes a column by copying its table, and dropping the old one would delete the rows that refer to it.
    engine = connections.for_writing(path, foreign_keys=False)
    try:
        with engine.begin() as connection:
            yield connection
    except DBAPIError as error:
        raise CannotServe(f"cannot write the database {path}: {error.orig}.") from error
    finally:
        engine.dispose()
