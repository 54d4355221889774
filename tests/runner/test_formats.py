"""Whatever bytes come over the runner's socket or lie in its journal, they are read rightly or not at all."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchctl.core.model.records import AttemptId
from batchctl.engines.messages import report_from
from batchctl.runner import journal
from batchctl.runner.ipc import json_lines
from batchctl.runner.results import ResultBuilder

TEXT = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\n\udc80\udcff"), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
MESSAGES = st.lists(st.fixed_dictionaries({"type": TEXT, "rest": JSON}), max_size=4)
NOISE = st.binary(max_size=20) | JSON.map(json_lines.encode) | st.sampled_from([b"\n", b"[" * 100_000, b"1,2\n", b"]"])
FAILURE = {"kind": "exit_code", "message": "exited with code 1", "in_setup": False}
RECORDS = [
    {"type": "began", "id": "1.0.0", "stamp": 5, "scratch": None},
    {"type": "spawned", "id": "1.0.0", "pid": 7, "time": 1.5, "tick": 9},
    {"type": "began", "id": "2.0.0", "stamp": 6, "scratch": "/scratch"},
    {"type": "set_up", "id": "1.0.0", "time": 2.5},
    ResultBuilder("1.0.0").ended | {"time": 3.5, "exit_code": 1, "failure": FAILURE},
    {"type": "acknowledge", "ids": ["2.0.0"]},
]
LINES = [json_lines.encode(record) for record in [{"version": 1, "boot_id": "boot"}, *RECORDS]]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("runner") / "journal"

    def load(*parts):
        path.write_bytes(b"".join(parts))
        return journal.load(str(path))

    return load


@given(MESSAGES, st.lists(st.integers(0, 300), max_size=6))
def test_messages_arrive_whole_however_the_stream_is_cut(messages, cuts):
    stream, decoder, cuts = b"".join(map(json_lines.encode, messages)), json_lines.Decoder(), sorted(cuts)
    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert [message for piece in pieces for message in decoder.feed(piece)] == messages


@given(st.lists(NOISE | st.just(b'{"type":"stop"}') | st.just(b'{"type":"stop"}\n'), max_size=4).map(b"".join))
def test_each_line_is_one_message_or_is_refused(stream):
    try:
        messages = json_lines.Decoder().feed(stream)
    except json_lines.Garbled:
        return
    assert messages == [json.loads(line) for line in stream.split(b"\n")[:-1]]
    assert all("type" in message for message in messages)


def test_a_journal_that_is_cut_anywhere_reads_as_its_whole_records(load):
    assert load(*LINES).entries["1.0.0"].records() == [record for record in RECORDS if record.get("id") == "1.0.0"]
    for count, line in enumerate(LINES):
        without = load(*LINES[:count], *LINES[count + 1 :])
        for length in range(len(line) - 1):
            assert load(*LINES[:count], line[:length]) == load(*LINES[:count])
            assert load(*LINES[:count], line[:length], b"\n", *LINES[count + 1 :]) == without


@given(NOISE, st.integers(0, len(LINES)))
def test_noise_in_a_journal_costs_no_record(load, noise, place):
    assert load(*LINES[:place], noise, b"\n", *LINES[place:]) == load(*LINES)


@given(st.integers(0, len(LINES) - 1), st.data())
def test_a_record_with_a_wrong_field_cannot_make_its_reader_fail(load, place, data):
    record = json.loads(LINES[place])
    name = data.draw(st.sampled_from(list(record)))
    del record[name]
    record |= data.draw(st.dictionaries(st.just(name), JSON))

    contents = load(*LINES[:place], json_lines.encode(record), *LINES[place + 1 :])

    assert isinstance(contents.version, int)
    for attempt_id, entry in contents.entries.items():
        assert all(report_from(report).attempt_id == AttemptId.parse(attempt_id) for report in entry.reports())
        assert all(isinstance(report["time"], int | float) for report in entry.reports())


def test_each_record_of_the_first_format_is_still_read(load):
    """One that is skipped makes an attempt pass for never started, and so run twice. Never change this text."""
    lines = b"""{"version":1,"boot_id":"boot"}
        {"type":"began","id":"-1.0.0","stamp":5,"scratch":"/caf\\udce9"}
        {"type":"spawned","id":"-1.0.0","pid":7,"time":1.5,"tick":9}
        {"type":"pull","id":"-1.0.0","time":1.5,"end":null}
        {"type":"set_up","id":"-1.0.0","time":2.5}
        {"type":"at_barrier","id":"-1.0.0","step":2}
        {"type":"ended","id":"-1.0.0","time":3.5,"exit_code":null,"signal":9,"stopped":false,"warned_at":3.0,\
            "failure":{"kind":"timeout","message":"why","in_setup":true},\
            "collecting_at":null,"peak_memory":4096,"cpu_time":0.5}
        {"type":"began","id":"2.0.0","stamp":6,"scratch":null}
        {"type":"acknowledge","ids":["2.0.0"]}""".splitlines(keepends=True)

    contents = load(*lines)

    [entry] = contents.entries.values()
    assert (contents.boot_id, entry.records()) == ("boot", [json.loads(line) for line in lines[1:7]])
    assert len([report_from(report) for report in entry.reports()]) == 5


def test_a_line_without_an_end_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(json_lines, "LONGEST_LINE", 1000)
    decoder = json_lines.Decoder()
    assert decoder.feed(b"x" * 600) == []
    with pytest.raises(json_lines.Garbled, match="longer than 1,000 bytes"):
        decoder.feed(b"x" * 600)


def test_a_huge_line_in_a_journal_is_never_held_whole_and_costs_no_record(load, tmp_path):
    with open(tmp_path / "journal", "wb") as file:
        file.seek(64 * 2**20)
        file.writelines([b"\n", *LINES])

    tracemalloc.start()
    contents, peak = journal.load(file.name), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert contents == load(*LINES)
    assert peak < 32 * 2**20
