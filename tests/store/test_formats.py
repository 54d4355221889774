"""A home of every format opens, whole. scripts/make_format_fixture.py says what each holds."""

import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import Struct
from msgspec.structs import asdict

from batchctl import Client
from batchctl.core.controllers import pools
from batchctl.core.cycle import decide
from batchctl.core.inputs.attempts import on_report
from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.reports import Adopted
from batchctl.core.state.state import State
from batchctl.serialization import from_json
from batchctl.spec.spec import JobSpec
from batchctl.store import tables
from batchctl.store.store import Store
from harness.cloud_batch import CloudBatch
from harness.server import counts_of

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize("revision", range(1, tables.REVISION + 1))
def test_a_home_of_this_format_opens_and_its_jobs_go_on(serve, cli, tmp_path, revision):
    shutil.copytree(FORMATS / f"{revision}/home", cli.home)
    server = serve()

    assert (server.job(1).labels, server.job(1).user, server.log(1)) == ({"team": "vision"}, "ann", b"hello\n")
    assert counts_of(server.job(2)) == {"total": 2, "succeeded": 1, "failed": 1, "retried": 1}
    assert server.log(2, task_index=1, attempt=1) == b"b 2 k\n"
    assert len(server.events(1)) == 9
    assert (server.wait(10).exit_code, server.log(10)) == (7, b"started\n")

    with Client(server.address, token=(FORMATS / f"{revision}/token").read_text()) as client:
        client.job(3).release()
        retried = client.job(2).retry()
        client.job(5).download(tmp_path / "out")
        assert len(client.pipeline(6).retry()) == 1
        pooled = client.submit(pool="warm")
    assert [path.read_text() for path in (tmp_path / "out").rglob("result.txt")] == ["kept\n"]
    assert (server.log(8), server.log(server.wait(pooled.id).job_id)) == (b"pooled\n", b"pooled\n")
    cloud_job = CloudBatch(server).client.get_job(name="projects/demo/locations/here/jobs/cloud")
    assert cloud_job.status.state.name == "SUCCEEDED"
    assert counts_of(server.wait(3)) == {"total": 3, "succeeded": 2, "cancelled": 1}
    assert server.outcome(4) == "SUCCEEDED"
    assert (retried.id, server.log(server.wait(retried.id).job_id)) == (11 if revision == 1 else 13, b"b 2 k\n")


_KILLED_MIGRATIONS = """
import itertools, os, sys
from pathlib import Path
import alembic.command, sqlalchemy
from batchctl.store import schema

for last in itertools.count(1, 29):
    if os.fork() == 0:
        counter = itertools.count()
        die = lambda *_: next(counter) == last and os.kill(os.getpid(), 9)
        sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", die)
        schema.prepare(Path(sys.argv[1]))
        os._exit(0)
    if (status := os.wait()[1]) != 9:
        print(last)
        sys.exit(status != 0)
"""


def test_logs_of_format_1_outlast_a_migration_that_is_killed_again_and_again(serve, cli):
    shutil.copytree(FORMATS / "1/home", cli.home)
    statements = subprocess.check_output([sys.executable, "-c", _KILLED_MIGRATIONS, cli.home / "batchctl.db"])
    assert int(statements) > 50
    server = serve()

    assert (server.log(1), server.log(2, task_index=1, attempt=1)) == (b"hello\n", b"b 2 k\n")
    server.cli("rm", 1)
    assert not (cli.home / "logs/1").exists()


@pytest.mark.parametrize("revision", range(2, tables.REVISION + 1))
def test_results_uploads_and_declared_objects_of_this_format_are_kept(serve, cli, revision):
    shutil.copytree(FORMATS / f"{revision}/home", cli.home)
    server = serve()

    with Client(server.address) as client:
        assert [(row["n"], row["score"]) for row in client.job(11).results()] == [(1, 1), (2, 2)]
        client.job(12).release()
        assert b"BATCH_RESULT" in server.log(server.wait(12).job_id)
        [fired] = client.schedule("yearly").trigger().job_ids
        assert server.log(server.wait(fired).job_id) == b"fired\n"
        client.service("idle").scale(1)
        assert len(client.service("idle").wait().replicas) == 1
        assert [(one.user, one.limit.queued) for one in client.limits() if one.user] == [("ann", 100)]
        assert [one.name for one in client.notifiers()] == ["ops"]


def rewind_to_running_worker(path):
    """Puts the pool and its job 8 back to when the task ran. Job 10 runs too, and each has its own slot 0."""
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("""
            UPDATE jobs SET policy = json_remove(policy, '$.held') WHERE id = -1;
            UPDATE jobs SET state = 'running', ended_at = NULL, succeeded = 0, running = 1 WHERE id = 8;
            UPDATE attempts SET state = 'running', ended_at = NULL, stopped_at = NULL WHERE job_id IN (-1, 8);
        """)


def test_a_server_finishes_the_task_that_a_worker_of_format_1_ran_and_the_pool_goes_on(serve, cli):
    shutil.copytree(FORMATS / "1/home", cli.home)
    rewind_to_running_worker(cli.home / "batchctl.db")
    [journal] = cli.home.glob("runners/*/journal")
    # The task ended while no server ran, and the worker was still there when the machine went down.
    later = ('"ids":["8.0.0"]', '"ids":["-1.0.0"]', '"ended","id":"-1.0.0"')
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(line for line in lines if not any(text in line for text in later)))
    server = serve()

    assert (counts_of(server.wait(8)), server.log(8)) == ({"total": 1, "succeeded": 1}, b"pooled\n")
    assert server.wait(10).exit_code == 7
    with Client(server.address, token=(FORMATS / "1/token").read_text()) as client:
        pooled = client.submit(pool="warm")
    assert (server.outcome(pooled.id), server.log(pooled.id)) == ("SUCCEEDED", b"pooled\n")


def test_a_pool_of_format_1_keeps_its_running_worker_and_that_workers_task(tmp_path):
    path = shutil.copy(FORMATS / "1/home/batchctl.db", tmp_path / "db")
    rewind_to_running_worker(path)

    with closing(Store(path)) as store:
        state = State(Cluster({"node": Node(Capacity(4000))}), store.reader.live_records())
        assert store.reader.submission(-1).pool.name == "warm"
    for attempt_id in state.attempts_on_nodes():
        on_report(state, Adopted(attempt_id), time.time())
    decision = decide(state, time.time())

    pool = pools.view_of(state, "warm", time.time())
    assert (pool.state, pool.size, [(str(one.id), job) for one, job in pool.workers]) == ("ready", 1, [("-1.0.0", 8)])
    assert (decision.orders, decision.starts) == ([], {})
    assert sorted(slot.record.number for slot in state.slots) == [0, 1, 2]


def test_what_a_stored_spec_leaves_out_keeps_its_meaning():
    spec = from_json('{"steps": [{}]}', JobSpec)

    assert not_empty(spec) == {
        "steps": [{}],
        "grace": 10,
        "policy": {
            "shape": {"cpu_milli": 1000},
            "priority": 50,
            "task_count": 1,
            "retries": {"delay": 1, "max_delay": 300},
        },
    }


def not_empty(value):
    if isinstance(value, Struct):
        return {name: not_empty(field) for name, field in asdict(value).items() if field}
    return list(map(not_empty, value)) if isinstance(value, tuple) else value
