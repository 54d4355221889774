"""What the runner writes, the server reads."""

import errno
import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchctl.data import log_files
from batchctl.data.log_store import LogStore
from batchctl.runner import linux
from batchctl.runner.logwriter import LogWriter


def written(path, chunks, cap=2**40, disk_floor=0):
    writer = LogWriter(str(path), cap, disk_floor)
    for chunk in chunks:
        writer.write(chunk)
    writer.close()
    return str(path)


def pieces_of(log):
    offset = 0
    while offset < log_files.size(log):
        piece = log_files.read(log, offset, 50_000)
        yield piece
        offset = piece.end


def test_a_task_that_prints_nothing_has_no_file(tmp_path):
    assert log_files.size(written(tmp_path / "job/log", [])) == 0
    assert not list(tmp_path.iterdir())


def test_past_its_cap_a_log_keeps_its_start_and_its_end_at_their_offsets(tmp_path):
    chunks, cap = [os.urandom(60_000) for _ in range(100)], 2**20
    whole, log = b"".join(chunks), written(tmp_path / "log", chunks, cap)

    pieces = list(pieces_of(log))

    assert all(piece.data == whole[piece.offset : piece.end] for piece in pieces)
    assert (pieces[0].offset, pieces[-1].end) == (0, len(whole))
    assert sum(len(piece.data) + piece.dropped for piece in pieces) == len(whole)
    assert cap * 3 // 4 <= sum(len(piece.data) for piece in pieces) <= cap
    assert os.stat(log).st_blocks * 512 < 2 * cap


def test_below_the_floor_of_free_disk_output_becomes_a_gap(tmp_path):
    log = written(tmp_path / "log", [b"abc", b"de"], disk_floor=2**62)
    assert [(piece.dropped, piece.data) for piece in pieces_of(log)] == [(5, b"")]


@pytest.fixture
def disk(monkeypatch):
    """A disk of 1,000 MiB, whose free space the test sets."""
    disk = SimpleNamespace(f_frsize=2**20, f_blocks=1000, f_bavail=1000)
    monkeypatch.setattr(os, "fstatvfs", lambda _: disk)
    return disk


def test_a_disk_that_others_fill_stops_a_logs_growth_and_takes_no_space_from_it(tmp_path, disk):
    writer, chunk = LogWriter(str(tmp_path / "log"), 2**40, 0), b"x" * 2**16
    for count in range(200):
        disk.f_bavail = 1000 if count < 64 else 10
        writer.write(chunk)
    writer.close()
    assert 3 * 2**20 <= sum(len(piece.data) for piece in pieces_of(str(tmp_path / "log"))) <= 4 * 2**20


def test_where_files_cannot_have_holes_a_log_stops_at_its_cap(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(linux, "punch_hole", refuse)
    log = written(tmp_path / "log", [b"x" * 2**16] * 100, cap=2**20)
    assert (log_files.size(log), os.stat(log).st_size) == (100 * 2**16, 2**20 + 2**16)


@pytest.mark.parametrize("text", ["", "7", "[[1]]", "[[1, null]]", "[[1, 1e999]]", "[" * 100_000], ids=range(6))
def test_a_damaged_list_of_gaps_does_not_hide_the_log(tmp_path, text):
    log = written(tmp_path / "log", [b"abc"])
    (tmp_path / "log.gaps").write_text(text)
    assert [piece.data for piece in pieces_of(log)] == [b"abc"]


@given(st.lists(st.sampled_from([b"\n", b"x", b"y" * 40_000]), max_size=12), st.integers(1, 6))
def test_the_last_lines_are_those_that_tail_gives(tmp_path_factory, chunks, count):
    whole, logs = b"".join(chunks), LogStore(tmp_path_factory.mktemp("logs"))
    written(logs.path_for_writing((1, 0, 0)), chunks)
    start = logs.log((1, 0, 0)).start_of_last_lines(count, len(whole))
    assert whole[start:] == b"".join(whole.splitlines(keepends=True)[-count:])
