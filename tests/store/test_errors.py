"""What SQLite refuses comes out as a StoreError, and leaves nothing behind that would hinder the next commit."""

import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import insert

from batchctl.core.model.decision import Decision
from batchctl.store import connections
from batchctl.store.store import Store, StoreError
from batchctl.store.tables import labels
from batchctl.store.writer import Writer

PAGE = 4096


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(connections, "BUSY_TIMEOUT", 0)
    Store(tmp_path / "db").close()
    return tmp_path / "db"


def test_a_commit_that_finds_the_database_locked_works_later(path):
    decision = Decision(totals={"licence": 1})
    with closing(Store(path)) as store, closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="locked"):
            store.writer.commit(decision)
        other.rollback()

        store.writer.commit(decision)
        assert store.reader.live_records().totals == {"licence": 1}


def test_staging_waits_for_no_lock_and_shows_nothing_before_the_commit(path, monkeypatch):
    monkeypatch.setattr(connections, "BUSY_TIMEOUT", 3600)
    first, second = Decision(totals={"licence": 1}), Decision(totals={"licence": 2})
    with closing(Store(path)) as store, closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        store.writer.stage(first)
        other.rollback()
        store.writer.commit(first)

        store.writer.stage(second)
        assert store.reader.live_records().totals == {"licence": 1}
        store.writer.commit(second)
        assert store.reader.live_records().totals == {"licence": 2}


def test_a_transaction_that_a_failed_commit_leaves_open_is_undone(path):
    engine = connections.for_writing(path)
    with engine.connect() as connection:
        transaction = connection.begin()
        connection.exec_driver_sql("PRAGMA defer_foreign_keys=ON")
        connection.execute(insert(labels).values(job_id=1, key="of", value="no job"))
        with pytest.raises(StoreError, match="FOREIGN KEY"), transaction:
            pass

        Writer(connection).probe()
        assert not connection.execute(labels.select()).all()
    engine.dispose()


def test_space_that_damage_keeps_from_being_given_back_stays(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.executescript("CREATE TABLE filler AS SELECT zeroblob(100000); DROP TABLE filler")
    size = path.stat().st_size

    with closing(Store(path)) as store, open(path, "r+b", buffering=0) as file:
        first_free_page = int.from_bytes(file.read(36)[32:])
        file.seek((first_free_page - 1) * PAGE)
        file.write(b"\xff" * PAGE)
        assert not store.pruner.shrink()
    assert path.stat().st_size == size
