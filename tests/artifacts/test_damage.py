"""Artifacts in a directory that the server does not trust."""

import json
import os

import pytest

from batchctl import BatchctlError
from batchctl.data.artifacts import Entry, manifest_of
from harness.artifacts import kept_in, paths_of, pieces_of, tree, warnings_of
from harness.cli import Cli
from harness.server import Server, refused


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its quota keeps artifacts from moving into the blob store while a test damages them."""
    server = Server(cli := Cli(tmp_path_factory.mktemp("damage")), "--set", "blob_quota=1B")
    yield server
    server.stop(kill=True)
    cli.clean_up()


def relink(path):
    path.rename(moved := path.with_name("moved"))
    path.symlink_to(moved)


def listing(**changes):
    entry = Entry("a", 2, 64 * "0", False, 0)._replace(**changes)
    return lambda kept: (kept / "manifest").write_bytes(manifest_of([], [entry], 2))


DAMAGE = {
    "directory is a link": relink,
    "data is a link": lambda kept: relink(kept / "data"),
    "manifest is a link": lambda kept: relink(kept / "manifest"),
    "data is a FIFO": lambda kept: ((kept / "data").unlink(), os.mkfifo(kept / "data")),
    "data is cut": lambda kept: os.truncate(kept / "data", 1),
    "manifest is cut": lambda kept: (kept / "manifest").write_text((kept / "manifest").read_text().split("\n")[0]),
    "manifest is noise": lambda kept: (kept / "manifest").write_bytes(b"\xff[" * 50_000),
    "manifest is a list": lambda kept: (kept / "manifest").write_text(json.dumps([1])),
    "path leads up": listing(path="../a"),
    "path is absolute": listing(path="/a"),
    "path is no bytes": listing(path="\ud800"),
    "size is past the end": listing(size=3),
    "offset is negative": listing(offset=-1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_directory_that_is_not_whole_or_not_honest_shows_nothing(server, run, damage):
    job = run("echo 1 > a", "a")
    DAMAGE[damage](kept_in(server, job.id))
    assert paths_of(server, job.id) == []
    assert warnings_of(server, job.id) == ["its artifacts are incomplete or damaged on the server"]
    with refused("FAILED_PRECONDITION", "damaged"):
        pieces_of(server, job.id, "a")


def test_bytes_that_fail_their_checksum_replace_nothing_and_leave_nothing(server, run, tmp_path):
    job = run("echo 1 > a", "a")
    (kept_in(server, job.id) / "data").write_text("2\n")
    (to := tmp_path / "to").mkdir()
    (to / "a").write_text("mine")
    with pytest.raises(BatchctlError, match="does not match its checksum"):
        job.download(to, overwrite=True)
    assert tree(to) == {"a": "mine"}
