import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations

from batchctl.store import connections, schema, tables


@pytest.mark.parametrize("make", [schema.prepare, schema._migrate], ids=["a new home", "the migrations"])
def test_the_tables_are_those_that_the_code_expects(tmp_path, make):
    make(tmp_path / "db")
    engine = connections.for_writing(tmp_path / "db")
    with engine.connect() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == str(tables.REVISION)
        assert [set(row) for row in connection.execute(tables.counters.select())] == [{0}]
    engine.dispose()


def test_every_commit_is_synced_to_a_write_ahead_log(tmp_path):
    engine = connections.for_writing(tmp_path / "db")
    with engine.connect() as connection:
        names = ("journal_mode", "synchronous", "foreign_keys")
        assert [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in names] == ["wal", 2, 1]
    engine.dispose()


def test_a_database_is_backed_up_before_it_is_migrated(tmp_path, monkeypatch):
    schema.prepare(tmp_path / "db")
    revision = tables.REVISION
    monkeypatch.setattr(tables, "REVISION", revision + 1)

    schema.prepare(tmp_path / "db")

    assert schema.check(tmp_path / f"db.schema-{revision}.backup", thoroughly=True) == revision


def test_the_migration_from_format_1_works_out_what_that_did_not_record(tmp_path):
    def broken(other, how):
        failure = {"kind": "dependency", "message": f"its dependency, job {other}, had to {how}", "in_setup": False}
        return json.dumps(failure), json.dumps({"after": [{"job_id": other, "condition": "succeeded"}]})

    shutil.copy(Path(__file__).with_name("formats") / "1/home/batchctl.db", tmp_path / "db")
    with closing(sqlite3.connect(tmp_path / "db")) as old, old:
        old.execute("UPDATE jobs SET retry_of = 2 WHERE id IN (5, 8)")
        old.execute("UPDATE submissions SET remarks = 'kept' WHERE job_id = 1")
        update = "UPDATE jobs SET failure = ?, policy = ? WHERE id = ?"
        old.execute(update, [*broken(1, "fail, but succeeded"), 5])
        old.execute(update, [*broken(5, "succeed, but failed"), 8])
        old.execute(update, [*broken(2, "succeed, but failed"), 9])

    schema.prepare(tmp_path / "db")

    with closing(sqlite3.connect(tmp_path / "db")) as new:
        assert new.execute("SELECT id, retried_by FROM jobs WHERE retried_by").fetchall() == [(2, 8)]
        assert new.execute("SELECT id FROM jobs WHERE is_unneeded").fetchall() == [(5,), (8,)]
        assert sorted(new.execute("SELECT * FROM dependencies")) == [(4, 3), (5, 1), (7, 6), (8, 5), (9, 2)]
        assert new.execute("SELECT job_id, worker FROM endings WHERE worker IS NOT NULL").fetchall() == [(-1, 0)]
        assert new.execute("SELECT last_internal_id FROM counters").fetchall() == [(-1,)]
        assert new.execute("SELECT annotations FROM submissions WHERE job_id = 1").fetchall() == [("kept",)]


def test_a_migration_that_rebuilds_the_jobs_keeps_their_specs(tmp_path, monkeypatch):
    def rebuild(config, _):
        operations = Operations(MigrationContext.configure(config.attributes["connection"]))
        with operations.batch_alter_table("jobs", recreate="always"):
            pass

    def specs():
        with closing(sqlite3.connect(tmp_path / "db")) as connection:
            return connection.execute("SELECT spec FROM submissions").fetchall()

    shutil.copy(Path(__file__).with_name("formats") / f"{tables.REVISION}/home/batchctl.db", tmp_path / "db")
    before = specs()
    monkeypatch.setattr(tables, "REVISION", tables.REVISION + 1)
    monkeypatch.setattr(command, "upgrade", rebuild)

    schema.prepare(tmp_path / "db")

    assert specs() == before != []
