"""TailLogs, with the output that real programs make and the readers that real networks have."""

import os

import pytest

from batchctl.jobs.v1 import jobs_pb2 as sky
from batchctl.jobs.v1.jobs_pb2_grpc import JobsServiceStub
from harness.conditions import counter, stays_asleep, until


def follow(stub, job_id):
    return stub.TailLogs(sky.TailLogsRequest(job_id=job_id, follow=True))


def text_of(stream):
    return "".join(reply.log_line for reply in stream)


def test_a_line_arrives_while_the_job_still_runs(server, gate):
    stream = follow(server.sky, server.queue(f"echo first; {gate}; echo second"))

    assert next(stream).log_line == "first\n"
    gate.open()
    assert text_of(stream) == "second\n"


def test_python_shows_a_line_at_once(server, gate):
    stream = follow(
        server.sky, server.queue(f"#!/usr/bin/env python3\nimport os\nprint('x')\nos.system({str(gate)!r})")
    )
    assert next(stream).log_line.startswith("x")
    stream.cancel()


def test_a_progress_bar_arrives_before_any_newline(server, gate):
    stream = follow(server.sky, server.queue(rf"printf '10%%\r'; {gate}; printf '100%%\rdone'"))

    assert next(stream).log_line == "10%\r"
    gate.open()
    assert text_of(stream) == "100%\rdone"


def test_invalid_utf8_is_replaced_here_and_exact_in_the_command(server):
    job_id = server.queue(r"printf 'a\xff\xfeb\0c\xe2\x82'")

    assert server.tail(job_id) == ("a\ufffd\ufffdb\0c\ufffd", 0)
    assert server.cli("logs", job_id, text=False).stdout == b"a\xff\xfeb\0c\xe2\x82"


def test_a_character_split_across_two_writes_stays_whole(server, gate):
    stream = follow(server.sky, server.queue(rf"printf 'a\xe2\x82'; {gate}; printf '\xac'"))

    assert next(stream).log_line == "a"
    gate.open()
    assert text_of(stream) == "€"


@pytest.mark.slow
def test_a_line_of_50_mb_arrives_in_chunks_that_any_client_takes(server):
    job_id = server.queue("""python3 -c 'print("€" * 17_000_000, end="")'""")

    chunks = [reply.log_line for reply in follow(server.sky, job_id)]

    assert "".join(chunks) == "€" * 17_000_000
    assert max(len(chunk.encode()) for chunk in chunks) <= 64 * 1024


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"tail": 2}, "4\n5\n"),
        ({"tail": 9}, "1\n2\n3\n4\n5\n"),
        ({"tail": 2, "tail_offset": 1}, "3\n4\n"),
        ({"tail_offset": 3}, "1\n2\n"),
        ({"tail": 1, "tail_offset": 9}, ""),
    ],
)
def test_tail_and_its_offset_count_lines_from_the_end(server, fields, text):
    job_id = server.wait(server.queue("seq 5")).job_id
    assert server.tail(job_id, follow=False, **fields) == (text, 0)


def test_the_tail_of_a_1_gb_log_reads_only_its_end(serve):
    server = serve()
    job_id = server.wait(server.queue("echo start")).job_id
    with open(server.home / f"logs/{job_id}/run.log", "r+") as log:
        log.seek(2**30)
        log.writelines(f"\n{number}" for number in range(100))
    read_before = counter(server.process.pid, "io", "rchar")

    last_ten = "\n".join(map(str, range(90, 100)))
    assert server.tail(job_id, tail=10) == (last_ten, 0)
    assert server.cli("logs", job_id, "--tail", 10).stdout == last_ten
    assert counter(server.process.pid, "io", "rchar") - read_before < 2**21


def test_the_last_message_gives_the_outcome(server, gate):
    running = server.queue(gate)

    assert server.tail(running, follow=False) == ("", 0)
    assert server.tail(10**9) == ("Job 1000000000 not found.\n", 102)
    assert server.tail(10**9, managed_job_id=7) == ("Managed job 7 not found.\n", 102)
    server.cancel(running)
    assert server.tail(running)[1] == 103


def test_a_follower_gets_what_a_cancelled_job_prints_as_it_ends(server, gate):
    job_id = server.queue(f"trap 'sleep 0.2; echo saved; exit' TERM; exec 2>&-; {gate}")
    gate.wait_until_reached()
    stream = follow(server.sky, job_id)

    server.cancel(job_id)

    assert [(reply.log_line, reply.exit_code) for reply in stream] == [("saved\n", 0), ("", 103)]


def test_a_stalled_reader_holds_back_neither_the_job_nor_other_readers(serve):
    server = serve()
    job_id, size = server.add(), 200_000_000
    with server.connect() as channel:
        stalled = follow(JobsServiceStub(channel), job_id)
        resident_kb = counter(server.process.pid, "status", "VmRSS")
        server.sky.QueueJob(sky.QueueJobRequest(job_id=job_id, codegen=f"yes | head -c {size}"))

        assert server.outcome(job_id) == "SUCCEEDED"
        assert sum(len(reply.log_line) for reply in follow(server.sky, job_id)) == size
        assert counter(server.process.pid, "status", "VmRSS") - resident_kb < 60_000
        assert next(stalled).log_line.startswith("y\n")
    os.unlink(server.home / f"logs/{job_id}/run.log")


def test_readers_that_leave_leak_nothing(serve, gate):
    server = serve()
    job_id, pid = server.queue(f"echo hi; {gate}"), server.process.pid

    def come_and_go(times):
        for _ in range(times):
            with server.connect() as channel:
                streams = [follow(JobsServiceStub(channel), job_id) for _ in range(100)]
                assert all(next(stream).log_line == "hi\n" for stream in streams)

    come_and_go(10)
    descriptors, resident_kb = len(os.listdir(f"/proc/{pid}/fd")), counter(pid, "status", "VmRSS")
    come_and_go(12)

    until(lambda: len(os.listdir(f"/proc/{pid}/fd")) <= descriptors)
    assert counter(pid, "status", "VmRSS") - resident_kb < 10_000  # One that stays takes about 20 kB.


def test_following_a_log_that_somebody_emptied_does_not_spin(serve, gate):
    server = serve()
    job_id = server.queue(f"echo hello; {gate}")
    until(lambda: server.log(job_id))
    (server.home / f"logs/{job_id}/run.log").write_text("")

    stream = follow(server.sky, job_id)

    until(lambda: stays_asleep(server.process.pid, *server.cli.runner_pids))
    stream.cancel()
