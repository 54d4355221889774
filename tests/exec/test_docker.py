"""What the real `docker` client asks of an engine for an exec, for stdin and for a terminal."""

import queue
import signal

import pytest

from harness import outside, runtimes
from harness.docker_engine import Engine

IMAGE = "registry.test/tool:1"


@pytest.fixture(scope="module")
def engine():
    with runtimes.short_directory() as directory:
        engine = Engine(directory / "docker.sock")
        yield engine
        engine.close()


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    program, env = outside.program("docker"), {"DOCKER_HOST": engine.host}
    with runtimes.server_with(program, tmp_path_factory.mktemp("docker"), env) as server:
        yield server


def test_a_program_in_the_container_gets_input_variables_and_signals(engine, client, tmp_path):
    job = client.submit(["work"], image=IMAGE, workdir=tmp_path)
    process = job.exec(["sh", "-c", "cat; echo $SHADE; exit 3"], stdin=b"very ", env={"SHADE": "dark"})
    assert (process.read().stdout, process.wait().exit_code) == (b"very dark\n", 3)

    process = job.exec(["sh", "-c", "echo shown; exit 5"], stdin=iter(queue.Queue().get, None), tty=True)
    assert (process.read().stdout.strip(), process.wait().exit_code) == (b"shown", 5)
    assert [request["Tty"] for request in engine.execs.values()] == [False, True]

    for number in (signal.SIGUSR1, signal.SIGKILL):
        process = job.exec(["sh", "-c", "echo ready; exec sleep 600"])
        next(process.output())
        process.signal(number)
        assert process.wait().exit_code == 128 + number
    container = engine.running()
    assert (container.signals, container.request["OpenStdin"]) == ([], False)
    container.end()
    job.wait(check=True)


@pytest.mark.parametrize("option", ["stdin", "tty"])
def test_the_container_of_an_attached_job_has_its_stdin_open(engine, client, tmp_path, option):
    job = client.submit(["work"], image=IMAGE, workdir=tmp_path, **{option: True})
    process = job.attach(iter(queue.Queue().get, None))
    container = engine.running()
    assert (container.request["OpenStdin"], container.request["Tty"]) == (True, option == "tty")
    container.end(4)
    assert process.wait().exit_code == 4
