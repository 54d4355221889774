"""A server or a runner that runs out of descriptors or disk loses nothing, and recovers."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from batchctl import Client, Unavailable
from batchctl.v1.job_service_pb2 import ReadLogRequest, WatchEventsRequest
from faults.disks import small_disk
from faults.outages import full_disk, limited
from faults.rig import Rig, kill
from harness.conditions import is_alive, proc_file, until
from harness.server import cause_of, refused


def wait_until_exit_is_handled(pid, runner):
    """The runner has one thread, which sleeps again only when it has done all that it can about the exit."""
    until(lambda: not proc_file(pid, "stat"))
    until(lambda: b"State:\tS" in proc_file(runner, "status") or not is_alive(runner))


def test_a_runner_without_descriptors_loses_no_attempt(serve, gate):
    server = serve()
    job_id = server.submit(f"{gate}; exit 7")
    [pid], [runner] = gate.wait_until_reached(), server.cli.runner_pids

    with limited(runner, resource.RLIMIT_NOFILE, 0):
        gate.open()
        wait_until_exit_is_handled(pid, runner)

    assert server.wait(job_id).exit_code == 7


def test_a_limit_that_was_lifted_from_a_runner_stays_lifted(serve):
    server = serve()
    with Client(home=server.home) as client:
        server.output_of("true")
        [runner] = server.cli.runner_pids
        before = resource.prlimit(runner, resource.RLIMIT_FSIZE)

        with limited(runner, resource.RLIMIT_FSIZE, 1_000_000):
            client.submit(["true"]).wait(check=True)
        client.submit(["true"]).wait(check=True)

    assert resource.prlimit(runner, resource.RLIMIT_FSIZE) == before


def test_a_server_without_descriptors_gets_over_the_death_of_its_runner(serve, gate):
    server = serve()
    job_id = server.submit(gate)
    [pid] = gate.wait_until_reached()

    with limited(server.process.pid, resource.RLIMIT_NOFILE, 0):
        kill(*server.cli.runner_pids)
        until(lambda: "Too many open files" in server.output)

    assert "Traceback" not in server.output
    assert cause_of(server.wait(job_id)) == "LOST"
    assert not is_alive(pid)
    assert server.output_of("echo next") == "next\n"


def test_a_server_without_descriptors_loses_no_small_log(serve, gate):
    server = serve()
    job_id = server.submit(f"{gate}; echo kept")
    server.wait_until_running(job_id)

    with limited(server.process.pid, resource.RLIMIT_NOFILE, 0):
        gate.open()
        until(lambda: "cannot commit" in server.output)

    until(lambda: "commits work again" in server.output)
    assert server.outcome(job_id) == "SUCCEEDED"
    assert server.log(job_id) == b"kept\n"


def test_a_follower_is_told_of_the_end_of_a_log_that_could_not_be_written(serve, gate):
    server = serve()
    job_id = server.submit(f"head -c 5000 /dev/zero; {gate}; head -c 700 /dev/zero")
    pieces = server.jobs.ReadLog(ReadLogRequest(job_id=job_id, follow=True))
    next(piece for piece in pieces if piece.offset + len(piece.data) == 5000)
    [runner] = server.cli.runner_pids

    with limited(runner, resource.RLIMIT_FSIZE, 0):  # So it cannot record the gap either.
        gate.open()
        assert sum(piece.dropped_bytes for piece in pieces) == 700


def read_on_many_threads(server):
    for stream in [server.jobs.WatchEvents(WatchEventsRequest()) for _ in range(20)]:
        list(stream)


def test_a_server_without_descriptors_asks_its_callers_to_try_again(serve):
    server = serve()
    job_id = server.wait(server.submit("echo kept")).job_id

    with limited(server.process.pid, resource.RLIMIT_NOFILE, 0):
        with refused("UNAVAILABLE", "Too many open files"):
            server.log(job_id)
        with refused("UNAVAILABLE", "Try again"):
            until(lambda: read_on_many_threads(server))  # Sooner or later, one has no connection yet.

    assert server.log(job_id) == b"kept\n"


def test_a_server_without_descriptors_does_not_call_its_user_unauthenticated(serve):
    server = serve()
    HealthStub(server.channel).Check(HealthCheckRequest())  # Connects without authenticating.

    with limited(server.process.pid, resource.RLIMIT_NOFILE, 0), refused("UNAVAILABLE", "Too many open files"):
        server.nodes()


def test_a_result_that_finds_the_disk_full_and_no_server_is_kept(serve, gate):
    server = serve()
    job_id = server.submit(f"{gate}; exit 7")
    server.wait_until_running(job_id)
    [pid], [runner] = gate.wait_until_reached(), server.cli.runner_pids
    server.kill()

    with limited(runner, resource.RLIMIT_FSIZE, 0):
        gate.open()
        wait_until_exit_is_handled(pid, runner)
    until(lambda: not is_alive(runner))
    server.start()

    assert server.wait(job_id).exit_code == 7


def test_closing_a_client_ends_its_streams_after_a_refusal_too(serve):
    server = serve()
    job_id = server.wait(server.submit("seq 10000")).job_id  # Its log is a file, which takes a descriptor to read.
    with ThreadPoolExecutor() as threads, Client(home=server.home, timeout=1) as client:
        events = client.events(after_sequence=1, follow=True)  # It has no deadline, so a slow machine cannot fail it.
        next(events)
        watcher = threads.submit(list, events)
        with limited(server.process.pid, resource.RLIMIT_NOFILE, 0), pytest.raises(Unavailable):
            list(client.job(job_id).logs())
        client.close()
        until(watcher.done)


def test_a_server_that_cannot_start_on_a_full_disk_says_so_and_starts_later(tmp_path):
    with small_disk(tmp_path / "small") as disk, closing(Rig(tmp_path, disk)) as rig:
        rig.launch()
        rig.wait_until_serving()
        rig.stop()

        with full_disk(rig, None):
            rig.launch()
            until(lambda: rig.has_ended)

        assert "Check its disk" in rig.output[-2]
        rig.launch()
        rig.wait_until_serving()
