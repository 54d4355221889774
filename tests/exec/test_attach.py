"""A job reads its caller's stdin or terminal, and never takes a part of the input for the whole."""

import hashlib
import os
import queue

import pytest

from batchctl import Client, InvalidRequest
from batchctl.v1 import exec_service_pb2 as pb
from batchctl.v1.exec_service_pb2_grpc import ExecServiceStub
from harness.conditions import until
from harness.server import cause_of, refused

MIB = 1024 * 1024


@pytest.mark.on_both_engines
def test_the_work_gets_the_input_and_the_setup_does_not(server, client):
    job = client.submit(run="uniq -c; exit 4", setup="cat", stdin=True)
    assert job.attach([b"a\na", b"\nb\n"]).wait().exit_code == 4
    assert server.log(job.id).split() == [b"2", b"a", b"1", b"b"]


def test_a_job_may_end_before_its_input_does(server, client):
    job = client.submit(["head", "-c", "2"], stdin=True)
    assert job.attach(iter(lambda: b"y\n" * 4096, None)).wait().exit_code == 0
    assert server.log(job.id) == b"y\n"


@pytest.mark.on_both_engines
def test_a_job_whose_caller_goes_fails_without_seeing_an_end(server, client, tmp_path):
    line = "trap '' TERM; cat; touch whole"
    job, pieces = client.submit(run=line, stdin=True, workdir=tmp_path, grace=0.1), queue.Queue()
    pieces.put(b"half")
    with job.attach(iter(pieces.get, None)):
        until(lambda: server.log(job.id) == b"half")
        with pytest.raises(InvalidRequest, match="another client is attached"):
            job.attach(b"")
    assert cause_of(job.wait()) == "DISCONNECTED"
    assert not (tmp_path / "whole").exists()
    with pytest.raises(InvalidRequest, match="is not kept"):
        job.retry()


def test_a_job_that_has_all_of_its_input_goes_on_alone(server, client, gate):
    job = client.submit(run=f"cat; {gate}", stdin=True)
    with job.attach(b"all"):
        gate.wait_until_reached()
    until(lambda: is_free(job))
    gate.open()
    job.wait(check=True)


def is_free(job):
    """Whether the server has seen its caller go. A later caller is then refused for another reason."""
    with pytest.raises(InvalidRequest) as refusal:
        job.attach(b"")
    return "a part of its input" in str(refusal.value)


def test_a_waiting_job_whose_caller_goes_never_starts(server):
    job_id, requests = server.submit("true", tty=True, hold=True), queue.Queue()
    attach = pb.ExecRequest(attach=pb.ExecAttach(job_id=job_id))
    calls = []
    for _ in range(2):  # One of them is refused, which shows that the other has arrived.
        requests.put(attach)
        calls.append(ExecServiceStub(server.channel).Exec(iter(requests.get, None)))
        until(requests.empty)
        requests = queue.Queue()
    until(lambda: any(call.done() for call in calls))
    for call in calls:
        call.cancel()
    job = server.wait(job_id)
    assert (job.failure.message, job.HasField("start_time")) == ("its terminal has gone", False)


@pytest.mark.on_both_engines
def test_a_terminal_is_there_from_the_start_and_is_logged(server, client):
    job = client.submit(["bash", "--norc"], setup="echo prepared", tty=True)
    process = job.attach(b"stty size; exit 5\n", size=(30, 99))
    shown = process.read().stdout
    assert (b"prepared\r\n" in shown, b"30 99\r\n" in shown, process.wait().exit_code) == (True, True, 5)
    assert server.log(job.id) == shown


def test_a_shell_is_cancelled_without_waiting_for_its_grace_period(client):
    job = client.submit(["bash", "--norc"], tty=True, grace="10m")
    process = job.attach(iter(queue.Queue().get, None))
    next(process.output())
    job.cancel()
    assert process.wait().message == "the job was cancelled"


def test_the_input_goes_on_where_it_was_after_the_server_is_killed(serve, gate):
    server, data = serve(), os.urandom(12 * MIB)
    with Client(home=server.home, start_server=False) as client:
        job = client.submit(
            run=f"(dd bs=1000 count=1500 iflag=fullblock status=none; {gate}; cat) | md5sum", stdin=True
        )
        process = job.attach(data)
        gate.wait_until_reached()
        server.kill()
        gate.open()
        server.start()
        assert process.wait().exit_code == 0
        assert server.log(job.id).split()[0].decode() == hashlib.md5(data).hexdigest()


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"task_count": 2}, "one task"),
        ({"inputs": ["a", "b"]}, "one task"),
        ({"gang": 1}, "no gang"),
        ({"retries": 1}, "only once"),
        ({"unreadable_stdin": True}, "conflicts with"),
    ],
)
def test_a_job_that_could_not_use_the_input_is_refused(server, spec, words):
    with refused("INVALID_ARGUMENT", "stdin", words):
        server.submit("cat", stdin=True, **spec)


def test_an_ordinary_job_has_nothing_to_attach_to(job):
    with pytest.raises(InvalidRequest, match="nothing to attach to"):
        job.attach(b"")


def test_a_schedule_cannot_wait_for_a_caller(client):
    with pytest.raises(InvalidRequest, match="Nobody would attach"):
        client.create_schedule("attached", ["cat"], every="1h", stdin=True)
