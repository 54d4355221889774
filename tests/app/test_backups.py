"""A backup that is made while serving can be restored."""

import sqlite3
import stat
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from batchctl.data.log_store import LogStore
from harness.cli import Cli
from harness.conditions import until
from harness.server import cause_of


def test_a_backup_made_under_load_restores_into_a_new_home(serve, cli, tmp_path, gate):
    server = serve()
    running = server.submit(f"echo so far; {gate}")
    until(lambda: server.log(running))
    token = server.new_token("ann")
    done = server.wait(server.submit("exit 7", name="kept")).job_id
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(lambda: [server.cancel(server.submit("true", hold=True)) for _ in range(300)])
        cli("backup", "saved.tar")
        load.result()
    assert stat.S_IMODE((tmp_path / "saved.tar").stat().st_mode) == 0o600
    assert not list(server.home.glob("*copy*"))

    elsewhere = Cli(tmp_path, home=tmp_path / "elsewhere")
    try:
        elsewhere("restore", "saved.tar")
        assert "kept" in elsewhere("status", done, env={"BATCHCTL_TOKEN": token}).stdout
        assert elsewhere("logs", running).stdout == "so far\n"
        assert elsewhere("run", "echo", "hi").stdout == "hi\n"
    finally:
        elsewhere.clean_up()


def test_after_a_restore_nothing_runs_twice_silently_and_no_number_comes_again(serve, cli, gate):
    server = serve("--cpus", "1")
    running, waiting = server.submit(f"echo 1; {gate}"), server.submit(f"echo 2; {gate}")
    server.wait_until_running(running)
    cli("backup", "--no-logs", "saved.tar")
    assert "already running" in cli("restore", "saved.tar", code=125).stderr
    server.stop()
    assert "tasks" in cli("restore", "saved.tar", code=125).stderr
    gate.open()
    server.start()
    later = server.wait(server.submit("echo 3")).job_id
    last_sequence = server.events()[-1].sequence
    server.stop()
    until(lambda: not cli.runner_pids)

    said = cli("restore", "saved.tar").stderr
    assert f"ended 1 job ({running})" in said
    assert f"held 1 unfinished job ({waiting})" in said

    server.start()
    assert cause_of(server.wait(running)) == "LOST"
    assert server.wait(server.submit("true")).job_id == later + 1
    assert server.events(running)[-1].sequence > last_sequence
    assert (server.job(waiting).held, len(gate.pids)) == (True, 2)
    [aside] = server.home.glob("before-restore-*")
    assert (aside / "batchctl.db").exists()
    assert [log.data for log in LogStore(aside / "logs").segments.logs_in(1).values()] == [b"1\n", b"2\n", b"3\n"]
    assert list(LogStore(server.home / "logs").segments.logs_in(1)) == [(running, 0, 0)]
    assert server.log(running) == b"1\n"
    assert (server.log(running), server.log(waiting)) == (b"1\n", b"")
    cli("release", "--all")
    assert server.outcome(waiting) == "SUCCEEDED"


def test_a_backup_replaces_a_damaged_database_and_a_damaged_one_replaces_nothing(serve, cli, tmp_path):
    server = serve()
    server.output_of("echo hi")
    cli("backup", "saved.tar")
    server.stop()
    until(lambda: not cli.runner_pids)
    (tmp_path / "cut.tar").write_bytes((tmp_path / "saved.tar").read_bytes()[:20_000])
    (server.home / "batchctl.db").write_text("ruined")

    assert "cut.tar: it is damaged" in cli("restore", "cut.tar", code=125).stderr
    assert (server.home / "batchctl.db").read_text() == "ruined"
    cli("restore", "saved.tar")
    assert cli("logs", 1).stdout == "hi\n"


@pytest.mark.parametrize(
    ("path", "words"),
    [("notes.txt", "not an earlier backup"), ("home/batchctl.db", "of a home"), ("no/such/file", "no directory")],
)
def test_a_backup_overwrites_only_an_earlier_backup(server, path, words):
    (server.cli.directory / "notes.txt").write_text("mine")
    assert words in server.cli("backup", path, code=125).stderr
    assert (server.cli.directory / "notes.txt").read_text() == "mine"


def test_a_backup_replaces_an_earlier_one_and_no_other_database(server, tmp_path):
    with closing(sqlite3.connect(tmp_path / "theirs.db")) as theirs:
        theirs.execute("CREATE TABLE precious (x)")
    precious = (tmp_path / "theirs.db").read_bytes()
    server.cli("backup", tmp_path / "theirs.db", code=125)
    assert (tmp_path / "theirs.db").read_bytes() == precious

    server.cli("backup", tmp_path / "ours.tar")
    job_id = server.wait(server.submit("true")).job_id
    server.cli("backup", tmp_path / "ours.tar")
    with tarfile.open(tmp_path / "ours.tar") as tar:
        (tmp_path / "ours.db").write_bytes(tar.extractfile("batchctl.db").read())
    with closing(sqlite3.connect(tmp_path / "ours.db")) as ours:
        assert ours.execute("SELECT id FROM jobs WHERE id = ?", [job_id]).fetchall() == [(job_id,)]


def test_the_database_of_a_crashed_server_restores_with_its_newest_commits(serve, tmp_path):
    server = serve()
    server.output_of("true")
    server.kill()

    elsewhere = Cli(tmp_path, home=tmp_path / "elsewhere")
    try:
        elsewhere("restore", server.home / "batchctl.db")
        elsewhere("wait", 1)
    finally:
        elsewhere.clean_up()
