"""What stops `serve` does so with one clear line, and touches nothing."""

import os
import shutil
import socket
import sqlite3
import stat
from contextlib import closing

import pytest

from harness.cli import Cli
from harness.conditions import WAIT_TIMEOUT, until


def refusal(cli, listen="127.0.0.1:0"):
    [line] = cli("serve", "--listen", listen, code=125).stderr.splitlines()
    assert line.startswith("error: ")
    return line


def stored(cli):
    return {path: path.read_bytes() for path in cli.home.rglob("*") if path.is_file() and path.suffix != ".lock"}


def test_a_taken_port(cli):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        assert "already in use" in refusal(cli, f"127.0.0.1:{taken.getsockname()[1]}")
    assert not cli.home.exists()


def test_a_second_server_on_one_home(serve, cli):
    first = serve()
    assert f"pid {first.process.pid}" in refusal(cli)
    assert cli("run", "echo", "hi").stdout == "hi\n"


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--listen", "50051", "HOST:PORT"),
        ("--listen", "127.0.0.1:port", "HOST:PORT"),
        ("--web", "127.0.0.1:70000", "HOST:PORT"),
        ("--engine", "steam", "local, ray"),
    ],
)
def test_a_malformed_setting_is_wrong_usage(cli, option, value, words):
    message = cli("serve", "--listen", "127.0.0.1:0", option, value, code=2).stderr.splitlines()[-1]
    assert option in message
    assert words in message
    assert not cli.home.exists()


def test_a_home_that_is_a_file(cli):
    cli.home.write_text("mine")
    assert str(cli.home) in refusal(cli)
    assert cli.home.read_text() == "mine"


def from_the_future(database):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '999'")


DAMAGE = {
    "text": (lambda path: path.write_text("not a database" * 100), "damaged"),
    "emptied": (lambda path: path.write_bytes(b""), "damaged"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:10_000]), "damaged"),
    "overwritten": (lambda path: path.write_bytes(path.read_bytes()[:-8192] + b"\xff" * 8192), "damaged"),
    "deleted": (lambda path: path.unlink(), "missing"),
    "newer": (from_the_future, "newer batchctl"),
}


@pytest.fixture(scope="module")
def used_home(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("used"))
    try:
        cli("run", "echo", "hi")
    finally:
        cli.clean_up()
    return cli.home


@pytest.mark.parametrize(("damage", "words"), DAMAGE.values(), ids=DAMAGE)
def test_a_database_that_cannot_be_used(used_home, cli, damage, words):
    shutil.copytree(used_home, cli.home, ignore=shutil.ignore_patterns("*.sock", "socket", "transfers"))
    damage(cli.home / "batchctl.db")
    before = stored(cli)

    assert words in refusal(cli)
    assert words in cli("ls", code=125).stderr
    assert stored(cli) == before


def test_a_directory_that_all_users_share(cli):
    cli.home.mkdir()
    cli.home.chmod(0o1777)
    assert "shared by all users" in refusal(cli)
    assert stat.S_IMODE(cli.home.stat().st_mode) == 0o1777


def test_files_that_were_in_the_home_before_stay(serve, cli):
    theirs = [cli.home / "runners/mine/file", cli.home / "runners/mine.new/file", cli.home / "logs/notes"]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.touch()
    serve().output_of("true")
    assert all(path.exists() for path in theirs)


def test_a_server_whose_home_is_deleted_exits(serve, cli):
    server = serve()
    # A new server may still be making files there.
    until(lambda: shutil.rmtree(cli.home, ignore_errors=True) or not cli.home.exists())
    assert server.process.wait(WAIT_TIMEOUT) == 0


def test_a_server_on_demand_sheds_its_starters_taskset_and_ulimit(cli):
    cli.shell(f"ulimit -Sf 100; taskset -c {min(os.sched_getaffinity(0))} batchctl address")
    assert os.sched_getaffinity(cli.server_pid) >= os.sched_getaffinity(0)
    assert len(cli("run", "head", "-c", "1M", "/dev/zero").stdout) == 2**20
