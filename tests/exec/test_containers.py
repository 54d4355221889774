"""Exec, stdin and terminals reach into a task's container and its volumes."""

import os
import queue
import signal

import pytest

from batchctl.v1.spec_pb2 import JobSpec, Volume
from harness import outside, runtimes
from harness.conditions import until
from harness.registry import Registry


@pytest.fixture(scope="module", params=runtimes.working())
def server(request, tmp_path_factory):
    program = runtimes.apptainer() if request.param == "apptainer" else outside.program(request.param)
    with runtimes.short_directory() as storage:
        env = runtimes.podman_env(storage)
        env |= {name: os.environ[name] for name in ("DOCKER_HOST", "XDG_RUNTIME_DIR") if name in os.environ}
        with runtimes.server_with(program, tmp_path_factory.mktemp(request.param), env) as server:
            yield server


@pytest.fixture(scope="module")
def image():
    registry = Registry()
    yield registry.image()
    registry.close()


def test_a_program_shares_the_files_variables_and_processes_of_the_container(server, client, image, tmp_path):
    line = "echo inside > /mark; echo $$ > /pid; echo ready; sleep 600"
    job = client.submit(run=line, image=image, env={"COLOUR": "teal"}, workdir=tmp_path, grace=1)
    until(lambda: b"ready" in server.log(job.id))
    process = job.exec(["sh", "-c", 'kill -0 $(cat /pid) && cat /mark -; echo "$COLOUR $PWD" >&2; exit 3'], stdin=b"in")
    assert (*process.read(), process.wait().exit_code) == (b"inside\nin", f"teal {tmp_path}\n".encode(), 3)
    assert job.exec(["no-such-program"]).wait().exit_code in (126, 127)

    keys = queue.Queue()
    waiting = "trap 'exit 9' INT; trap 'exit 8' USR1; stty size; while :; do sleep 0.05; done"
    for tty, code in ((True, 9), (False, 8)):
        process = job.exec(["sh", "-c", waiting], stdin=iter(keys.get, None), tty=tty, size=(31, 101))
        assert (b"31 101" in next(process.output()).stdout) == tty
        keys.put(b"\x03") if tty else process.signal(signal.SIGUSR1)
        assert process.wait().exit_code == code

    process = job.exec(["sh", "-c", "echo inside; exec sleep 600"])
    assert next(process.output()).stdout == b"inside\n"  # Until then, a cancel can keep it from starting.
    job.cancel()
    assert process.wait().exit_code > 128


def test_a_container_gets_stdin_or_a_terminal_or_a_read_that_fails(server, client, image, tmp_path):
    options = {"image": image, "workdir": tmp_path}
    piped = client.submit(run="wc -l", stdin=True, **options)
    assert piped.attach(b"a\nb\n").wait().exit_code == 0
    assert server.log(piped.id).split() == [b"2"]

    shell = client.submit(["sh"], tty=True, **options).attach(b"stty size; exit 5\n", size=(30, 99))
    shown = shell.read().stdout
    assert (b"30 99" in shown, b"job control" in shown, shell.wait().exit_code) == (True, False, 5)

    assert "--stdin" in client.submit(run="cat", unreadable_stdin=True, **options).wait().failure.message


def test_a_program_sees_the_volumes_of_a_task_with_no_container(server, client, gate, tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/file").write_text("mounted")
    volume = Volume(source=str(tmp_path / "source"), mount_path=str(tmp_path / "target"))
    job = client.submit(spec=JobSpec(run=str(gate), volumes=[volume]), workdir=tmp_path)
    gate.wait_until_reached()
    assert job.exec(["cat", "target/file"]).read() == (b"mounted", b"")


def test_a_follower_keeps_its_container_for_the_programs_of_its_leader(server, client, image, tmp_path):
    (tmp_path / "d").mkdir()
    line = 'echo "ready $1"; until test -e done; do sleep 0.1; done'
    job = client.submit(run=line, arguments=["now"], image=image, gang=2, leader_only=True, workdir=tmp_path, grace=1)
    until(lambda: b"ready now" in server.log(job.id))

    process = job.exec(["sh", "-c", "echo $NODE_RANK; touch ../done"], 1, cpus=1, workdir="d", stdout_file="out")

    process.wait()
    job.wait(check=True)
    assert (tmp_path / "d/out").read_text() == "1\n"
