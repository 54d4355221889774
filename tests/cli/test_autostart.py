"""The server that a command starts keeps nothing of whoever started it."""

import os
import subprocess
import sys
import time

from harness.cli import Cli
from harness.conditions import is_alive, pids_running, until


def test_twenty_racing_submits_start_exactly_one_server(cli):
    racers = [cli.start("submit", "true") for _ in range(20)]

    results = [racer.communicate() for racer in racers]

    assert sorted(int(stdout) for stdout, _ in results) == list(range(1, 21))
    assert not any(stderr for _, stderr in results)
    assert pids_running("batchctl.server.daemon", str(cli.home)) == [cli.server_pid]
    assert len((cli.home / "server.log").read_text().splitlines()) == 1
    cli("wait", "--all")


def test_a_task_has_its_own_callers_environment_mask_and_limits(cli):
    cli.shell("umask 077; ulimit -Sn 256; OLD=1 batchctl run -- true")
    result = cli.shell("umask 027; ulimit -Sn 777; batchctl run -c 'echo ${OLD-unset}; umask; ulimit -Sn'")
    assert result.stdout.split() == ["unset", "0027", "777"]


def test_the_server_releases_its_starters_directory_and_descriptors(cli):
    cli.shell("mkdir doomed; cd doomed; id=$(batchctl submit -- true 3>&1 2>&1); cd ..; rmdir doomed; [ $id = 1 ]")
    assert cli("run", "echo", "hi").stdout == "hi\n"


def test_a_server_on_demand_has_the_settings_of_the_last_serve(serve, cli):
    serve("--cpus", "1").kill()
    assert "largest node has 1." in cli("submit", "--cpus", "2", "true", code=125).stderr


def test_only_the_cpus_that_the_server_may_use_are_offered_also_later(serve, cli):
    server = serve(under=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    assert "with 1 CPU," in server.output
    server.kill()
    assert "largest node has 1." in cli("submit", "--cpus", "2", "true", code=125).stderr


def test_a_home_with_a_long_and_odd_path_works(tmp_path):
    cli = Cli(tmp_path, home=tmp_path / ("long " * 40) / "é?#%41")
    try:
        assert cli("run", "-c", "echo hi").stdout == "hi\n"
    finally:
        cli.clean_up()


def test_a_job_submitted_by_a_task_outlives_that_task(serve, new_gate):
    server, outer_gate, inner_gate = serve("--cpus", "4"), new_gate(), new_gate()
    inner_script = f"echo $BATCH_JOB_ID $BATCH_SIZE $OMP_NUM_THREADS; {inner_gate}"
    outer = server.cli.submit(
        "-c", f'batchctl submit --cpus 2 -c "$INNER"; {outer_gate}', env={"INNER": inner_script, "BATCH_SIZE": "32"}
    )
    outer_gate.wait_until_reached()
    inner_gate.wait_until_reached()

    server.cancel(outer)
    server.wait(outer)
    inner_gate.open()

    assert (server.outcome(2), server.log(2)) == ("SUCCEEDED", b"2 32 2\n")


def test_a_server_started_by_a_task_outlives_that_task(serve, cli, gate):
    server = serve()
    server.submit(f"{gate}; batchctl address")
    gate.wait_until_reached()
    server.kill()

    gate.open()
    until(lambda: list(cli.home.glob("logs/segments/*")))
    pid = cli.server_pid

    cli("wait", 1)
    assert cli.server_pid == pid


def test_stop_leaves_tasks_running_and_stop_kill_ends_them(cli, gate):
    job_id = cli.submit("-c", gate)
    [task], server = gate.wait_until_reached(), cli.server_pid

    cli("stop")
    until(lambda: not is_alive(server))
    assert is_alive(task)
    assert "no server" in cli("stop").stderr

    cli("stop", "--kill")
    assert not is_alive(task)
    cli("wait", job_id, code=103)


def test_a_follower_goes_on_where_it_was_when_the_server_returns_on_another_port(serve, gate):
    server = serve()
    run = server.cli.start("run", "-c", f"echo before; {gate}; echo after; exit 7")
    assert run.stdout.readline() == "before\n"

    server.kill()
    assert "unreachable" in run.stderr.readline()
    gate.open()
    server.start()

    assert (run.stdout.read(), run.wait()) == ("after\n", 7)


def test_overlapping_stops_start_no_waiting_job(serve, cli, gate):
    server = serve("--cpus", "1")
    server.submit(f"trap '' TERM; {gate}", grace={"seconds": 1})
    waiting = server.submit("true")
    gate.wait_until_reached()

    cli.shell("for pause in 0 0.3 0.6 0.9 1.2 1.5; do (sleep $pause; batchctl stop --kill) & done; wait")

    server.process.wait()
    restarted_at = time.time()
    server.start()
    assert server.outcome(waiting) == "SUCCEEDED"
    assert server.job(waiting).start_time.ToMicroseconds() / 1e6 > restarted_at


POLL = """
import select, sys, batchctl
with batchctl.Client() as client:
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        client.job(1).get()
"""


def test_other_clients_go_on_when_the_server_is_restarted_for_higher_limits(cli, gate):
    first = cli.shell(f"ulimit -n 256; batchctl submit --cpus 0.1 -c 'echo before; {gate}; echo after'").stdout.strip()
    follower, old_pid = cli.start("logs", "-f", first), cli.server_pid
    assert follower.stdout.readline() == "before\n"

    # This client would start the next server with its own low limit, if it got the chance.
    poller = subprocess.Popen(
        ["prlimit", "--nofile=256", sys.executable, "-c", POLL], env=cli.env, stdin=subprocess.PIPE
    )
    racers = [
        cli.start("run", "--cpus", "0.1", "-c", "ulimit -Sn", under=["prlimit", "--nofile=777:"]) for _ in range(3)
    ]
    results = [racer.communicate() for racer in racers]
    poller.communicate()
    gate.open()

    assert poller.returncode == 0
    assert [stdout for stdout, _ in results] == ["777\n"] * 3
    assert sum("restarting the server" in stderr for _, stderr in results) == 1
    assert cli.server_pid != old_pid
    assert (follower.stdout.read(), follower.wait()) == ("after\n", 0)
