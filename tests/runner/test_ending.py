"""An attempt ends only when all of its processes have."""

import random
import signal
import time

import pytest

from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb
from harness.conditions import is_alive, pids_running, until
from harness.server import cause_of, state_of

SHORT_GRACE = {"nanos": 200_000_000}
ESCAPES = {
    "child": "bash {script} &",
    "double fork": "(bash {script} &)",
    "setsid": "setsid bash {script} &",
    "setsid with no variable of ours": "(env -i setsid bash {script} >/dev/null 2>&1 &)",
}

pytestmark = pytest.mark.on_both_engines


@pytest.fixture(params=ESCAPES.values(), ids=ESCAPES)
def escape(request, gate, tmp_path):
    """A line that starts a process which ignores SIGTERM and waits at the gate."""
    script = tmp_path / "stubborn.sh"
    script.write_text(f"trap '' TERM; {gate}")
    return request.param.format(script=script)


def test_cancel_kills_a_job_that_ignores_sigterm_after_its_grace(server, gate):
    job_id = server.submit(f"trap '' TERM; {gate}", grace={"seconds": 1})
    [pid] = gate.wait_until_reached()

    assert state_of(server.cancel(job_id)) == "CANCELLING"
    assert server.status(job_id) == "CANCELLED"
    assert server.outcome(job_id) == "CANCELLED"
    assert not is_alive(pid)
    assert server.attempts(job_id)[0].signal == signal.SIGKILL


def test_cancel_reaches_a_process_that_left_its_parent(server, escape, gate, new_gate):
    server.submit(new_gate())  # An older attempt, which could have started it too.
    job_id = server.submit(f"{escape}\nsleep 600", grace=SHORT_GRACE)
    [pid] = gate.wait_until_reached()

    server.cancel(job_id)

    assert server.outcome(job_id) == "CANCELLED"
    assert not is_alive(pid)


def test_what_a_finished_job_leaves_behind_is_ended(server, escape, gate, new_gate):
    last_line = new_gate()
    job_id = server.submit(f"{escape}\n{last_line}", grace=SHORT_GRACE)
    [pid] = gate.wait_until_reached()

    last_line.open()

    assert server.outcome(job_id) == "SUCCEEDED"
    assert not is_alive(pid)


def test_ending_one_job_spares_the_orphans_of_another(server, escape, gate, new_gate):
    last_line = new_gate()
    server.submit(f"{escape}\n{last_line}", grace=SHORT_GRACE)
    [pid] = gate.wait_until_reached()

    server.output_of("(setsid sleep 600 &)")

    assert is_alive(pid)


def test_cancel_ends_a_job_that_keeps_forking(server, gate, tmp_path):
    marker = f"{tmp_path}/sleeper"
    loop = f"for _ in $(seq 300); do (setsid bash -c 'exec -a {marker} sleep 600' &); done"
    job_id = server.submit(f"trap '' TERM; {loop}; {gate}", grace={"nanos": 1})
    until(lambda: len(pids_running(marker)) > 5)

    server.cancel(job_id)

    assert server.outcome(job_id) == "CANCELLED"
    assert not pids_running(marker)


def test_a_stopped_process_gets_to_handle_its_sigterm(server, gate):
    job_id = server.submit(f"trap 'echo bye; exit' TERM; (kill -STOP $$; {gate}) & wait", grace={"seconds": 600})
    gate.wait_until_reached()
    server.cancel(job_id)
    assert server.log(job_id, follow=True).endswith(b"bye\n")


def test_a_death_by_signal_is_reported_as_one(server):
    job = server.wait(server.submit("kill -USR1 $$"))
    assert (cause_of(job), job.exit_code) == ("SIGNAL", 128 + signal.SIGUSR1)


def test_cancel_racing_with_start_and_finish_leaves_one_final_state(server):
    chance, outcomes = random.Random(1), {}
    for _ in range(150):
        job_id = server.submit(command=["true"])
        time.sleep(chance.uniform(0, 0.004))  # Aims at each moment of a short life.
        was_cancelled = server.jobs.BatchCancelJobs(pb.BatchCancelJobsRequest(job_ids=[job_id])).cancelled_job_ids
        outcomes[job_id] = "CANCELLED" if was_cancelled else "SUCCEEDED"
        assert server.outcome(job_id) == outcomes[job_id]

    finals = (job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_FAILED, job_pb2.JOB_STATE_CANCELLED)
    for job_id, outcome in outcomes.items():
        assert state_of(server.cancel(job_id)) == outcome
        assert len({event.job_state for event in server.events(job_id) if event.job_state in finals}) == 1


def test_cancelling_1000_stubborn_jobs_overlaps_their_grace_and_starts_none(serve, gate):
    server = serve("--cpus", "100")
    request = pb.CreateJobRequest(spec={"run": f"trap '' TERM; {gate}", "grace": {"seconds": 2}})
    for call in [server.jobs.CreateJob.future(request) for _ in range(1000)]:
        call.result()
    pids = gate.wait_until_reached(100)

    assert "1,000 jobs" in server.cli("cancel", "--all").stderr

    server.cli("wait", "1-100", "--timeout", "100", code=103)  # One after another, they would need 200 seconds.
    assert gate.pids == pids
    assert not any(map(is_alive, pids))
    assert len({event.time.ToNanoseconds() for event in server.events() if event.job.type == 3}) == 1


def test_no_shell_goes_on_to_its_next_command_because_its_child_was_stopped_first(server, gate, tmp_path):
    shell = f"setsid sh -c 'sleep 600 & touch {tmp_path}/waits.$$; wait; echo > {tmp_path}/went-on'"
    job_id = server.submit(f"for _ in $(seq 40); do {shell} & done; {gate}")
    until(lambda: len(list(tmp_path.glob("waits.*"))) == 40)

    server.cancel(job_id)

    assert (server.outcome(job_id), (tmp_path / "went-on").exists()) == ("CANCELLED", False)
