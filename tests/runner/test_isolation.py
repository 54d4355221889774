"""What one job does to a runner costs no other job anything."""

import os
import shutil
import signal
import sys

import pytest

from batchctl import Client
from batchctl.runner.event_loop import EventLoop
from batchctl.runner.processes import proc
from batchctl.runner.processes.memory import SamplingBudget
from faults.disks import small_disk
from harness import runtimes
from harness.cli import Cli
from harness.conditions import is_alive, until
from harness.server import cause_of

TINY = {"cpus": 0.01}
WORKER = "while echo next >&3 && read -r task <&3; do echo done >&3; done"
FEW_DESCRIPTORS = ["prlimit", "--nofile=128"]
BARRIER = {"barrier": {"name": "all here"}}

# It makes one of the runner's methods fail for as long as a file of that name exists.
BREAKER = """
import os, sys
if "batchctl.runner" in sys.orig_argv:
    from batchctl.runner.runner import Attempt, Worker
    from batchctl.runner.processes.memory import MemoryGuard
    from batchctl.runner.attempt_log import AttemptLog
    from batchctl.runner.steps import StepStarter

    def wrap(owner, name):
        original = getattr(owner, name)
        def method(*arguments):
            if os.path.exists(f"{os.path.dirname(__file__)}/{owner.__name__}.{name}"):
                raise RecursionError("on purpose")
            return original(*arguments)
        setattr(owner, name, method)

    wrap(Attempt, "__init__"), wrap(Attempt, "on_leader_exit"), wrap(Worker, "give")
    wrap(StepStarter, "start"), wrap(MemoryGuard, "_used"), wrap(AttemptLog, "write")
"""
# A publisher notes its pid, and then syncs nothing until the file "disk" exists.
HANGING_PUBLISHER = """
import os, sys, time
if "batchctl.runner" in sys.orig_argv:
    from batchctl.runner import runner
    from batchctl.runner.outputs import syncs

    def hang(wanted, sync=syncs.sync):
        with open(f"{os.path.dirname(__file__)}/publisher", "w") as file:
            file.write(str(os.getpid()))
        while not os.path.exists(f"{os.path.dirname(__file__)}/disk"):
            time.sleep(0.01)
        return sync(wanted)
    syncs.sync, runner._EXIT_TIMEOUT = hang, 0
"""
COUNTER = """
import os, sys
if "batchctl.runner" in sys.orig_argv:
    from batchctl.runner.processes.proc import OwnChildren

    def pids(self, original=OwnChildren.pids):
        found = original(self)
        with open(f"{os.path.dirname(__file__)}/listed", "a") as file:
            print(len(found), file=file)
        return found
    OwnChildren.pids = pids
"""


def injecting(code, directory):
    (directory / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(directory)}


def test_an_error_in_handling_one_attempt_fails_that_attempt_alone(serve, new_gate, tmp_path):
    server, gate = serve("--cpus", "4", env=injecting(BREAKER, tmp_path)), new_gate()
    with Client(home=server.home, start_server=False) as client:
        client.create_pool("one", ["sh", "-c", WORKER], size=1)
    server.output_of(pool="one")
    bystander = server.submit(f"{gate}; echo unharmed")
    gate.wait_until_reached()
    runners = server.cli.runner_pids  # Until it becomes its program, a task looks like a runner.
    leave_a_daemon = f"setsid sleep 600 & echo $! > {tmp_path}/daemon"

    for method, cause, spec in [
        ("Attempt.__init__", "COULD_NOT_START", {"run": "true"}),
        ("StepStarter.start", "COULD_NOT_START", {"run": "true"}),
        ("Attempt.on_leader_exit", "LOST", {"run": leave_a_daemon}),
        ("AttemptLog.write", "LOST", {"run": "echo; sleep 600"}),
        ("MemoryGuard._used", "LOST", {"run": "sleep 600", "resources": {"memory": 2**30}}),
        ("Worker.give", "LOST", {"pool": "one"}),
    ]:
        (tmp_path / method).touch()
        job = server.wait(server.submit(**spec))
        (tmp_path / method).unlink()
        assert (method, cause_of(job), "RecursionError: on purpose" in job.failure.message) == (method, cause, True)

    gate.open()
    assert not is_alive(int((tmp_path / "daemon").read_text()))
    assert (server.outcome(bystander), server.log(bystander)) == ("SUCCEEDED", b"unharmed\n")
    assert server.outcome(server.submit(pool="one")) == "SUCCEEDED"
    assert server.cli.runner_pids == runners


def test_tasks_that_end_together_share_a_listing_of_the_runners_children(serve, tmp_path):
    server, count = serve("--cpus", "4", env=injecting(COUNTER, tmp_path)), 300
    job_id = server.submit(command=["sleep", "600"], task_count=count, resources=TINY)
    until(lambda: server.job(job_id).tasks.running == count)

    server.cancel(job_id)

    assert server.outcome(job_id) == "CANCELLED"
    assert sum(map(int, (tmp_path / "listed").read_text().split())) < count * count // 4


def test_among_many_sampled_tasks_the_one_over_its_limit_is_found_and_the_rest_can_be_cancelled(serve):
    server, resources = serve("--cpus", "4", "--memory", "64G"), {**TINY, "memory": 32 * 2**20}
    many = server.submit(command=["sleep", "600"], task_count=300, resources=resources)
    until(lambda: server.job(many).tasks.running == 300)

    hog = [sys.executable, "-c", "import time; held = b'x' * 2**26; time.sleep(600)"]
    assert cause_of(server.wait(server.submit(command=hog, resources=resources))) == "MEMORY_LIMIT"
    server.cancel(many)
    assert server.outcome(many) == "CANCELLED"


def test_the_pause_between_samples_grows_with_the_number_of_sampled_attempts():
    budget = SamplingBudget()
    pauses = [budget.charge(0.1) for _ in range(1000)]
    assert pauses[-1] > 4 * 1000 * 0.1


def test_a_timer_that_is_always_due_does_not_keep_the_loop_from_its_descriptors(monkeypatch):
    monkeypatch.setattr("signal.set_wakeup_fd", lambda *_, **__: None)
    loop, calls = EventLoop(), []

    def again():
        calls.append("timer")
        assert len(calls) == 1
        loop.after(0, again)

    loop.after(0, again)
    loop.turn(0)
    assert calls == ["timer"]


def test_gangs_and_pools_past_the_limit_on_descriptors_run_and_hold_back_nobody(serve):
    server = serve("--cpus", "4", under=FEW_DESCRIPTORS)
    gang = server.submit(steps=[BARRIER, {"run": "true"}], gang=40, resources=TINY)
    assert server.outcome(gang) == "SUCCEEDED"
    until(lambda: len(server.cli.runner_pids) == 1)

    with Client(home=server.home, start_server=False) as client:
        client.create_pool("wide", ["sh", "-c", WORKER], size=20, cpus=0.01)
    assert server.output_of("echo other") == "other\n"
    assert server.outcome(server.submit(pool="wide", task_count=50)) == "SUCCEEDED"


def test_a_gang_that_one_runner_must_hold_and_cannot_fails_and_names_the_limit(serve, tmp_path):
    """As on a Ray node, which has one runner."""
    code = "import batchctl.runner.runner as r, sys\nif 'batchctl.runner' in sys.orig_argv: r.capacity = lambda: 2"
    server = serve("--cpus", "4", env=injecting(code, tmp_path))
    assert "ulimit -n" in server.wait(server.submit(steps=[BARRIER, {"run": "true"}], gang=3)).failure.message
    assert server.outcome(server.submit("true", task_count=8)) == "SUCCEEDED"


@pytest.mark.parametrize("has_a_server", [True, False])
def test_nothing_is_left_running_when_the_home_is_deleted(serve, gate, has_a_server):
    server = serve()
    server.submit(gate)
    with Client(home=server.home, start_server=False) as client:
        client.create_pool("one", ["sh", "-c", f"echo $$ > {server.cli.directory}/worker; {WORKER}"], size=1)
    server.output_of(pool="one")
    pids = [*gate.wait_until_reached(), *server.cli.runner_pids, int((server.cli.directory / "worker").read_text())]
    if not has_a_server:
        server.kill()

    shutil.rmtree(server.home)

    until(lambda: not any(map(is_alive, pids)) and server.process.poll() is not None)


@pytest.mark.parametrize("is_home_deleted", [False, True])
def test_a_runner_that_must_exit_waits_for_an_output_while_a_server_can_read_the_result(
    serve, gate, tmp_path, is_home_deleted
):
    server = serve(env=injecting(HANGING_PUBLISHER, tmp_path))
    finished = server.submit('echo > "$BATCH_OUTPUT"', output_dir=str(tmp_path / "out"), grace={"seconds": 0})
    running = server.submit(gate, grace={"seconds": 0})
    gate.wait_until_reached()
    publisher = int(until(lambda: (tmp_path / "publisher").exists() and (tmp_path / "publisher").read_text()))
    runner = proc.inspect(publisher).parent

    os.kill(runner, signal.SIGTERM)

    assert server.outcome(running) == "FAILED"
    if is_home_deleted:
        server.kill()
        shutil.rmtree(server.home)
    else:
        (tmp_path / "disk").touch()
        assert server.outcome(finished) == "SUCCEEDED"
    until(lambda: not is_alive(runner) and not is_alive(publisher))


def test_a_server_that_started_on_demand_can_cancel_a_container(cli):
    for directory in ("bin", "tmp", "proc", "dev", "etc"):
        (cli.directory / "tree" / directory).mkdir(parents=True)
    for name in ("sh", "sleep"):
        shutil.copy(shutil.which("busybox"), cli.directory / "tree/bin" / name)
    cli.home.mkdir(mode=0o700)
    (cli.home / "config.toml").write_text(f'listen = "127.0.0.1:0"\ncontainer_runtime = "{runtimes.apptainer()}"\n')
    job_id = cli.submit("--image", "./tree", "--", "sh", "-c", "echo up; exec sleep 600")
    until(lambda: "up" in cli("logs", job_id).stdout)

    cli("cancel", job_id)

    cli("wait", job_id, "--timeout", "60s", code=103)


def test_loud_tasks_are_cut_before_they_cost_another_its_log(tmp_path):
    with small_disk(tmp_path / "small") as disk:
        cli = Cli(tmp_path, tmp_path / "small/home")
        script = """
            trap 'batchctl stop --kill' EXIT; set -e
            mkdir -m 700 "$BATCHCTL_HOME"; echo 'listen = "127.0.0.1:0"' > "$BATCHCTL_HOME/config.toml"
            batchctl submit -c 'seq 200000' | xargs batchctl wait
            batchctl submit --array 12 --cpus 0.1 -c 'echo start; yes | head -c 150M; echo end' | xargs batchctl wait
            batchctl run -- seq 1000 | wc -l
            batchctl logs 1 | wc -l
            batchctl logs 2 --task 11 | sed -n '1p;$p'
        """
        (tmp_path / "script").write_text(script)
        result = cli.shell(f"{' '.join(disk.under)} bash {tmp_path}/script")
        free = os.statvfs(disk.path)

    assert result.stdout.split() == ["1000", "200000", "start", "end"]
    assert "bytes were not kept" in result.stderr
    assert free.f_bavail * free.f_frsize > 64 * 2**20


def test_a_log_that_is_deleted_while_its_task_runs_reads_as_a_gap(serve, gate):
    server = serve()
    job_id = server.queue(f"echo before; {gate}; echo after")  # Its log has a file from the start.
    until(lambda: server.log(job_id) == b"before\n")

    shutil.rmtree(server.home / f"logs/{job_id}")
    gate.open()
    server.wait(job_id)

    result = server.cli("logs", str(job_id))
    assert (result.stdout, "7 bytes were not kept" in result.stderr) == ("after\n", True)
