"""A program runs beside a task, through the SDK and through the bare stream."""

import asyncio
import hashlib
import itertools
import os
import queue
import signal
import sys

import pytest

from batchctl import AsyncClient, Client, Denied, InvalidRequest, NotFound
from batchctl.v1 import exec_service_pb2 as pb
from batchctl.v1.exec_service_pb2_grpc import ExecServiceStub
from harness.conditions import is_alive, until
from harness.server import refused

MIB = 1024 * 1024


def read_until(process, text):
    seen = b""
    for piece in process.output():
        if text in (seen := seen + piece.stdout):
            return seen
    raise AssertionError(seen)


@pytest.mark.on_both_engines
def test_it_has_the_tasks_place_and_its_own_streams_and_exit_code(server, job, gate, tmp_path):
    line = 'echo "$PWD $COLOUR $SHADE $BATCH_JOB_ID"; sha256sum >&2; exit 7'
    data = os.urandom(9 * MIB + 1)
    process = job.exec(["sh", "-c", line], stdin=data, env={"SHADE": "dark"})
    stdout, stderr = process.read()
    assert stdout.decode() == f"{tmp_path} teal dark {job.id}\n"
    assert stderr.decode().split()[0] == hashlib.sha256(data).hexdigest()
    assert process.wait().exit_code == 7
    gate.open()
    job.wait(check=True)
    assert server.log(job.id) == b""
    [event] = [event for event in job.events() if event.task.message.startswith("exec")]
    assert "sha256sum" in event.task.message


def test_it_runs_beside_the_task_that_is_named(client, gate):
    job = client.submit(run=str(gate), array="3-4")
    gate.wait_until_reached(2)
    said = [job.exec(["printenv", "BATCH_TASK_INDEX"], task).read().stdout for task in (None, 4)]
    assert said == [b"3\n", b"4\n"]
    with pytest.raises(NotFound, match="has no task 5"):
        job.exec(["true"], 5)


@pytest.mark.on_both_engines
def test_a_terminal_has_a_size_and_turns_ctrl_c_into_a_signal(server, job):
    keys = queue.Queue()
    line = "trap 'stty size' WINCH; trap 'exit 9' INT; stty size </dev/tty; while :; do sleep 0.05; done"
    process = job.exec(["sh", "-c", line], stdin=iter(keys.get, None), tty=True, size=(31, 101))
    read_until(process, b"31 101\r\n")
    process.resize(40, 120)
    read_until(process, b"40 120\r\n")
    keys.put(b"\x03")
    assert process.wait().exit_code == 9
    keys.put(None)


def test_the_end_of_the_input_reaches_a_shell_on_a_terminal(job):
    process = job.exec(["bash", "--norc"], stdin=b"echo $((6 * 7)); (exit 3)\n", tty=True)
    assert b"42" in process.read().stdout
    assert process.wait().exit_code == 3


@pytest.mark.on_both_engines
def test_a_signal_passes_input_that_the_program_does_not_read(server, job):
    taken = []
    process = job.exec(
        ["sh", "-c", "echo ready; exec sleep 600"], stdin=(taken.append(n) or bytes(MIB) for n in itertools.count())
    )
    read_until(process, b"ready")
    until(lambda: len(taken) > 4)
    process.signal(signal.SIGUSR1)
    ending = process.wait()
    assert (ending.exit_code, ending.signal) == (128 + signal.SIGUSR1, signal.SIGUSR1)
    assert len(taken) < 10


def test_a_reader_that_stalls_holds_up_only_its_own_program(job, tmp_path):
    stalled = job.exec(["sh", "-c", f"head -c {64 * MIB} /dev/zero; touch written"])
    assert job.exec(["echo", "served"]).read().stdout == b"served\n"
    assert not (tmp_path / "written").exists()
    assert sum(len(piece.stdout) for piece in stalled.output()) == 64 * MIB


def test_it_ends_with_the_task_and_does_not_delay_or_fail_it(client, gate, tmp_path):
    job = client.submit(run=f'{gate}; echo made > "$BATCH_OUTPUT"', output_dir=tmp_path / "out", grace="10m")
    gate.wait_until_reached()
    process = job.exec(["bash", "--norc", "-i"], stdin=iter(queue.Queue().get, None), tty=True)
    gate.open()
    ending = process.wait()
    assert (ending.signal, ending.message) == (signal.SIGHUP, "the task has ended, and the program with it")
    job.wait(check=True)
    with pytest.raises(InvalidRequest, match="is not running, as it has ended"):
        job.exec(["true"])


@pytest.mark.on_both_engines
def test_a_program_whose_caller_goes_is_ended_and_never_sees_an_end_of_its_input(server, client, gate, tmp_path):
    job = client.submit(run=str(gate), workdir=tmp_path, grace=0.1)
    gate.wait_until_reached()
    line = "trap '' HUP; echo $$; cat > /dev/null; touch whole"
    with job.exec(["sh", "-c", line], stdin=iter(queue.Queue().get, None)) as process:
        pid = int(read_until(process, b"\n"))
    until(lambda: not is_alive(pid))
    assert not (tmp_path / "whole").exists()


def test_an_error_in_the_input_is_raised(job):
    def broken():
        yield b"half"
        raise OSError("the disk has gone")

    with pytest.raises(OSError, match="the disk has gone"):
        job.exec(["wc", "-c"], stdin=broken()).read()


def test_a_program_that_is_missing_exits_as_in_a_shell(job):
    ending = job.exec(["no-such-program"]).wait()
    assert (ending.exit_code, "no program 'no-such-program'" in ending.message) == (127, True)


def test_for_a_task_of_a_pool_it_runs_beside_the_worker(server, client, gate):
    worker = f"import os, batchctl.worker\nfor task in batchctl.worker.tasks(): os.system({str(gate)!r})"
    pool = client.create_pool("exec-pool", [sys.executable, "-c", worker], size=1, env={"COLOUR": "red"})
    job = client.submit(pool=pool.name)
    gate.wait_until_reached()
    assert job.exec(["printenv", "COLOUR"]).read().stdout == b"red\n"
    pool.delete()


def test_a_task_that_waits_is_named(client):
    job = client.submit(["true"], hold=True)
    with pytest.raises(InvalidRequest, match=f"is not running. `batchctl why {job.id}`"):
        job.exec(["true"])
    job.cancel()


def test_only_the_owner_or_an_administrator_may(server, job):
    for name, role in (("exec-writer", "READ_WRITE"), ("exec-reader", "READ_ONLY")):
        with Client(server.address, token=server.new_token(name, role)) as other, pytest.raises(Denied):
            other.job(job.id).exec(["true"])
    with Client(server.address, token=server.new_token("exec-admin", "ADMIN")) as admin:
        assert admin.job(job.id).exec(["true"]).wait().exit_code == 0
    [line] = [line for line in server.cli("events", job.id).stdout.splitlines() if "exec" in line]
    assert line.split()[-6:] == ["exec", "RUNNING", "exec", "'true'", "(by", "exec-admin)"]


def test_the_asyncio_client_takes_an_asynchronous_input(server, job):
    async def lines():
        yield b"b\n"
        yield b"a\n"

    async def main():
        async with AsyncClient(home=server.home) as client:
            process = await client.job(job.id).exec(["sort"], stdin=lines())
            return (await process.read()).stdout, (await process.wait()).exit_code

    assert asyncio.run(main()) == (b"a\nb\n", 0)


def test_a_bare_client_needs_only_the_first_request(server, job):
    start = pb.ExecRequest(start=pb.ExecStart(job_id=job.id, command=["wc", "-c"]))
    replies = list(ExecServiceStub(server.channel).Exec(iter([start])))
    assert [reply.WhichOneof("message") for reply in replies] == ["started", "stdout", "exit"]
    assert replies[1].stdout == b"0\n"


@pytest.mark.parametrize(
    ("start", "rest", "words"),
    [
        (None, [{"stdin": b"x"}], "the first must be"),
        ({"command": []}, [], "Name a program"),
        ({"command": ["a\0b"]}, [], "NUL"),
        ({"env": {"A=B": "c"}}, [], "env"),
        ({"size": {"rows": 70_000}}, [], "size.rows"),
        ({"stdin": False, "command": ["sleep", "600"]}, [{"stdin": b"x"}], "is closed"),
        ({}, [{"signal": "LOUD"}], "is not a signal"),
        ({}, [{"stdin": bytes(MIB + 1)}], "Send it in pieces"),
        ({}, [{}], "each after the first"),
        ({}, [{"stdin": b"half"}], "may be cut short"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, job, start, rest, words):
    first = [] if start is None else [{"start": {"job_id": job.id, "command": ["cat"], "stdin": True} | start}]
    with refused("INVALID_ARGUMENT", words):
        list(ExecServiceStub(server.channel).Exec(pb.ExecRequest(**fields) for fields in first + rest))
