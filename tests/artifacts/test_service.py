"""Listing and reading artifacts."""

import base64
import os
import struct

import pytest

from harness.artifacts import kept_in, page_of, paths_of, pieces_of
from harness.server import refused

SOON = {"retry_delay": 0.001}


def walk(server, job_id, **fields):
    found, token = [], ""
    while True:
        page = page_of(server, job_id, page_token=token, **fields)
        assert 0 < len(page.artifacts) + len(page.warnings) <= fields["page_size"]
        found += [(one.task_index, "!") for one in page.warnings]
        found += [(one.task_index, one.path) for one in page.artifacts]
        if not (token := page.next_page_token):
            return sorted(found)


@pytest.mark.parametrize("size", [1, 2, 3, 1000])
def test_pages_hold_everything_once(server, run, size):
    job = run("touch a b", "a", "b", "missing", array="9999-10001", in_order=True)
    everything = [(index, name) for index in range(9999, 10002) for name in "!ab"]
    assert walk(server, job.id, page_size=size) == everything
    assert walk(server, job.id, page_size=size, task_index=10000) == everything[3:6]


def test_each_of_many_files_is_found_by_its_path(server, run):
    job = run("for n in $(seq 1200); do echo $n > f$n; done", "f*", "missing")
    assert [one.path for one in job.artifacts()] == sorted(f"f{number}" for number in range(1, 1201))
    for number in (1, 10, 555, 1200, 999):
        assert b"".join(job.read_artifact(f"f{number}")) == f"{number}\n".encode()
    for path in ("", "a", "f", "f1201", "z", "../run.log", "manifest", "/etc/hostname"):
        with refused("NOT_FOUND", "has no artifact"):
            pieces_of(server, job.id, path)


def test_a_stream_starts_at_any_offset(server, run, work):
    content = os.urandom(5 * 2**20 + 1)
    (work / "large").write_bytes(content)
    job = run("echo 1 > first", "first", "large")
    for offset in (0, 2**20 + 7, len(content)):
        first, *others = pieces = pieces_of(server, job.id, "large", offset=offset)
        assert b"".join(piece.data for piece in pieces) == content[offset:]
        assert (first.artifact.size, first.offset) == (len(content), offset)
        assert not any(piece.HasField("artifact") for piece in others)
    for offset in (-1, len(content) + 1):
        with refused("INVALID_ARGUMENT", "offset"):
            pieces_of(server, job.id, "large", offset=offset)


def test_the_latest_attempt_that_has_ended_counts_and_each_keeps_its_own(server, client, work, gate):
    line = f"echo $BATCH_TASK_RETRY_ATTEMPT | tee a > b; [ $BATCH_TASK_RETRY_ATTEMPT = 1 ] || exit 1; {gate}"
    job = client.submit(line, artifacts=["a", "b"], workdir=work, retries=1, **SOON)
    gate.wait_until_reached()
    assert b"".join(job.read_artifact("a")) == b"0\n"
    token = page_of(server, job.id, page_size=1).next_page_token
    with refused("NOT_FOUND", "attempt 1 has not"):
        pieces_of(server, job.id, "a", attempt=1)
    gate.open()
    job.wait(60)

    assert [b"".join(job.read_artifact("a", attempt=number)) for number in (None, 0, 1)] == [b"1\n", b"0\n", b"1\n"]
    assert [(one.attempt, one.path) for one in page_of(server, job.id, page_token=token).artifacts] == [(0, "b")]


def test_bad_requests_are_refused_by_field(server, run):
    job = run("touch a b", "a", "b", array=2, in_order=True)
    token = page_of(server, job.id, page_size=1).next_page_token
    for code, fields in [
        ("NOT_FOUND", {"task_index": 2}),
        ("NOT_FOUND", {"attempt": 1, "task_index": 0}),
        ("INVALID_ARGUMENT", {"attempt": -1}),
        ("INVALID_ARGUMENT", {"page_token": "nonsense"}),
        ("INVALID_ARGUMENT", {"page_token": token, "task_index": 1}),
    ]:
        with refused(code, f"{next(iter(fields))}: "):
            page_of(server, job.id, **fields)
    far = 2**63 - 1
    for position, rest in [((far, far, far), []), ((0, 0, far), ["a", "b"]), ((0, far, 0), ["a", "b"])]:
        forged = base64.urlsafe_b64encode(struct.pack("!3q", *position)).decode()
        assert paths_of(server, job.id, page_token=forged) == rest


def test_rm_removes_them(server, run):
    job = run("touch a", "a")
    assert (kept_in(server, job.id) / "manifest").exists()
    job.delete()
    assert not kept_in(server, job.id).exists()
    with refused("NOT_FOUND", "no job"):
        page_of(server, job.id)
