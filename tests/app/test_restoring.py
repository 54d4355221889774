"""After a restore no number comes again, no job shows another's files, and nothing runs unowned."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import batchctl
from harness.cli import Cli
from harness.cloud_batch import CloudBatch, number_of
from harness.conditions import is_alive, until
from harness.server import Server, refused

FORMAT_1 = Path(__file__).parents[1] / "store/formats/1"


@pytest.fixture
def elsewhere(tmp_path):
    """Restores a backup into a second home, and serves that."""
    cli = Cli(tmp_path, home=tmp_path / "elsewhere")

    def restore(backup):
        cli("restore", backup)
        return Server(cli)

    yield restore
    cli.clean_up()


def test_a_new_home_has_the_logs_and_artifacts_and_no_number_of_any_earlier_home(serve, cli, elsewhere, tmp_path):
    server = serve()
    kept = server.wait(server.submit("echo hi; echo x > kept", workdir=str(tmp_path), artifacts=["kept"])).job_id
    cli("backup", "saved.tar")

    for _ in range(2):
        used = server.wait(server.submit("exit 1")).job_id
        last_sequence = server.events(used)[-1].sequence
        server.stop()
        shutil.rmtree(server.home)
        server = elsewhere("saved.tar")
        new = server.wait(server.submit("echo new")).job_id
        assert used < new < 2**53
        assert last_sequence < server.events(new)[0].sequence < 2**53
        assert server.status(used) == "UNSPECIFIED"

    assert (server.log(kept), server.tail(new)) == (b"hi\n", ("new\n", 0))
    with batchctl.Client(home=server.home) as client:
        assert b"".join(client.job(kept).read_artifact("kept")) == b"x\n"


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_logs_of_another_home_are_not_served_as_those_of_the_backup(serve, cli, tmp_path, is_damaged):
    server = serve()
    server.output_of("echo theirs")
    server.stop()
    if is_damaged:
        (cli.home / "batchctl.db").write_text("ruined")

    cli("restore", FORMAT_1 / "home/batchctl.db")

    server.start()
    with refused("OUT_OF_RANGE", "is missing"):
        server.log(1)
    assert [b"theirs" in log.read_bytes() for log in cli.home.glob("before-restore-*/logs/segments/*")] == [True]


def test_an_old_backup_keeps_its_logs_in_its_own_home_and_a_revoked_token_stays_revoked(serve, cli):
    shutil.copytree(FORMAT_1 / "home", cli.home)
    server = serve()
    cli("token", "rm", "ann")
    server.stop()
    (cli.home / "revoked-tokens").unlink()  # as if a server of format 1 had revoked it

    assert "stay so: ann" in cli("restore", FORMAT_1 / "home/batchctl.db").stderr

    server.start()
    assert (server.log(1), server.log(6), server.submit("true")) == (b"hello\n", b"", 11)
    assert "result.txt" in cli("download", 5, "--list").stdout
    assert "ann" not in cli("token", "ls").stdout


def test_an_old_backup_keeps_its_tokens_in_a_new_home_of_format_1(serve, cli):
    server = serve()
    server.stop()
    with closing(sqlite3.connect(cli.home / "batchctl.db")) as database, database:
        database.execute("DELETE FROM home")  # Format 1 gave a home no id.

    assert "revoked" not in cli("restore", FORMAT_1 / "home/batchctl.db").stderr

    server.start()
    assert "ann" in cli("token", "ls").stdout


def test_a_damaged_home_keeps_its_logs_and_knows_what_it_has_revoked(serve, cli):
    server = serve()
    revoked, valid = server.new_token("ann"), server.new_token("bob")
    server.output_of("echo hi")
    cli("backup", "--no-logs", "saved.tar")
    later = server.submit("true", hold=True)
    cli("token", "rm", "ann")
    server.stop()
    (cli.home / "batchctl.db").write_text("ruined")

    cli("restore", "saved.tar")

    server.start()
    assert server.submit("true") > later
    with batchctl.Client(server.address, token=valid) as bob, batchctl.Client(server.address, token=revoked) as ann:
        assert list(bob.job(1).logs()) == [b"hi\n"]
        with pytest.raises(batchctl.BatchctlError, match="revoked"):
            ann.job(1).get()


def test_the_task_of_a_dead_runner_is_ended_and_its_retry_is_held(serve, cli, gate):
    server = serve()
    on_purpose = server.submit("true", hold=True)
    job_id = server.submit(gate, lost_retries=1)
    [task] = gate.wait_until_reached()
    cli("backup", "saved.tar")
    server.stop()
    os.kill(*cli.runner_pids, signal.SIGKILL)

    said = cli("restore", "saved.tar").stderr

    until(lambda: not is_alive(task))
    assert f"held 1 unfinished job ({job_id})" in said
    assert f"`batchctl release {job_id}`" in said
    server.start()
    assert [server.why(one)[0] for one in (on_purpose, job_id)] == ["HELD", "HELD"]


def test_what_a_backup_lacks_is_missing_however_often_it_is_restored(serve, cli):
    for _ in range(2):
        cli("restore", FORMAT_1 / "home/batchctl.db")

    with refused("OUT_OF_RANGE", "is missing"):
        serve().log(1)


def test_the_artifacts_of_a_failed_task_are_missing_and_not_uncollected(serve, cli, elsewhere, tmp_path):
    server = serve()
    failed = server.wait(server.submit("echo x | tee kept; false", workdir=str(tmp_path), artifacts=["kept"])).job_id
    cli("backup", "--no-logs", "saved.tar")

    other = elsewhere("saved.tar")

    assert "are missing" in other.cli("download", failed, "--list", code=125).stderr


def test_a_token_stays_revoked_when_an_older_database_is_copied_back_by_hand(serve, cli, tmp_path):
    server = serve()
    server.new_token("ann")
    cli("backup", "saved.tar")
    cli("token", "rm", "ann")
    server.stop()

    cli.shell(f"tar xf saved.tar -C {cli.home} batchctl.db")

    server.start()
    assert "ann" not in cli("token", "ls").stdout


def test_cloud_batch_serves_the_long_ids_of_a_new_home(serve, cli, elsewhere):
    serve()
    cli("backup", "saved.tar")
    batch = CloudBatch(elsewhere("saved.tar"))

    first, second = batch.run(job_id="a"), batch.create("sleep 60", job_id="b")

    assert number_of(first) > 2**32
    assert batch.ids(page_size=1) == ["b", "a"]
    assert [task.status.state.name for task in batch.tasks(first)] == ["SUCCEEDED"]
    assert batch.client.get_job(name=f"projects/batchctl/locations/local/jobs/{first.uid}").uid == first.uid
    for started in (batch.client.cancel_job(name=second.name), batch.client.delete_job(name=first.name)):
        until(lambda name=started.operation.name: batch.operation(name).done)
    assert (batch.ids(), batch.get(second).status.state.name) == (["b"], "CANCELLED")
