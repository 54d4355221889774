"""A segment gives each attempt its own bytes or nothing, whatever was printed, removed or damaged."""

import errno
import os

from hypothesis import given
from hypothesis import strategies as st

from batchctl.data.log_segments import Segments, SmallLog

_PARTS = st.sampled_from([b"\n", b"%", b"%0A", b"%25", b" ", b"\0\xff", b"\n1.0.0 "])
_MARKS = st.lists(st.tuples(st.integers(0, 4096), st.just(1.7e9 + 0.25)), max_size=2).map(tuple)
_LOGS = st.dictionaries(
    st.tuples(st.integers(-2, 2), st.integers(0, 11), st.just(0)),
    st.builds(SmallLog, st.lists(_PARTS, min_size=1).map(b"".join), _MARKS),
    min_size=1,
)


@given(_LOGS, st.integers(-2, 2), st.integers(0, 300), st.integers(0, 30))
def test_a_log_reads_as_it_was_written_or_not_at_all(tmp_path_factory, logs, removed, damage_at, length):
    segments = Segments(tmp_path_factory.mktemp("segments"))
    number = segments.append(logs.items(), disk_floor=0)
    assert {attempt: segments.find(number, attempt) for attempt in logs} == logs

    segments.remove([number], lambda attempt: attempt[0] == removed)
    kept = {attempt: log for attempt, log in logs.items() if attempt[0] != removed}
    assert (segments.logs_in(number), segments.numbers()) == (kept, [number] * bool(kept))

    with open(os.open(segments.directory / str(number), os.O_RDWR | os.O_CREAT), "wb") as file:
        file.seek(damage_at)
        file.write(bytes(length))
    assert all(segments.find(number, attempt) in (None, kept.get(attempt)) for attempt in logs)


def test_a_log_that_is_appended_during_a_removal_stays(tmp_path, monkeypatch):
    segments, log = Segments(tmp_path), SmallLog(b"hi")
    segments.append([((1, 0, 0), log), ((2, 0, 0), log)], disk_floor=0)
    monkeypatch.setattr(os, "fsync", lambda _: segments.append([((3, 0, 0), log)], disk_floor=0))

    segments.remove([1], lambda attempt: attempt[0] == 1)

    assert segments.logs_in(1) == {(2, 0, 0): log, (3, 0, 0): log}


def test_a_full_disk_does_not_keep_a_log_from_being_erased(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "no space")

    segments = Segments(tmp_path)
    segments.append([((1, 0, 0), SmallLog(b"secret")), ((2, 0, 0), SmallLog(b"kept"))], disk_floor=0)
    monkeypatch.setattr(os, "fsync", refuse)

    segments.remove([1], lambda attempt: attempt[0] == 1)

    assert [b"secret" in path.read_bytes() for path in tmp_path.iterdir()] == [False]
    assert segments.logs_in(1) == {(2, 0, 0): SmallLog(b"kept")}
