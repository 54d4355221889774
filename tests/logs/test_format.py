"""What the runner writes, the server reads."""

import os

from hypothesis import given
from hypothesis import strategies as st

from batchctl.logs import reader
from batchctl.runner.logwriter import LogWriter


def written(path, chunks, cap=2**40, disk_floor=0):
    writer = LogWriter(str(path), cap, disk_floor)
    for chunk in chunks:
        writer.write(chunk)
    writer.close()
    return str(path)


def pieces_of(log):
    offset = 0
    while offset < reader.size(log):
        piece = reader.read(log, offset, 50_000)
        yield piece
        offset = piece.end


def test_a_task_that_prints_nothing_has_no_file(tmp_path):
    assert reader.size(written(tmp_path / "job/log", [])) == 0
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


@given(st.lists(st.sampled_from([b"\n", b"x", b"y" * 40_000]), max_size=12), st.integers(1, 6))
def test_the_last_lines_are_those_that_tail_gives(tmp_path_factory, chunks, count):
    whole, log = b"".join(chunks), written(tmp_path_factory.mktemp("log") / "log", chunks)
    start = reader.start_of_last_lines(log, count, len(whole))
    assert whole[start:] == b"".join(whole.splitlines(keepends=True)[-count:])
