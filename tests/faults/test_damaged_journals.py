"""A journal that lacks records in its middle, as a power cut can leave it, holds up no server."""

import signal

from faults.rig import kill, send
from harness.conditions import until
from harness.server import cause_of


def drop_records(server, *kinds):
    [journal] = server.home.glob("runners/*/journal")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(line for line in lines if not any(f'"type":"{kind}"' in line for kind in kinds)))


def test_a_success_counts_though_the_record_of_its_start_is_gone(serve):
    server = serve()
    [runner] = server.cli.runner_pids
    send(signal.SIGSTOP, runner)
    job_id = server.submit("true")
    server.submit("true", hold=True)  # By its answer, the first job has been sent.
    server.kill()
    send(signal.SIGCONT, runner)
    until(lambda: not server.cli.runner_pids)

    drop_records(server, "spawned")
    server.start()

    until(lambda: server.state(job_id) == "SUCCEEDED" or "Traceback" in server.output)
    assert server.state(job_id) == "SUCCEEDED"


def test_an_attempt_that_is_known_to_run_is_lost_though_its_records_are_gone(serve, gate):
    server = serve()
    job_id = server.submit(gate)
    server.wait_until_running(job_id)
    gate.wait_until_reached()
    server.kill()
    kill(*server.cli.runner_pids)

    drop_records(server, "began", "spawned")
    server.start()

    until(lambda: server.state(job_id) == "FAILED" or "Traceback" in server.output)
    assert cause_of(server.job(job_id)) == "LOST"
    assert len(gate.pids) == 1
