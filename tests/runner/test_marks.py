"""After a reboot, only the attempts that may have started are lost."""

import json
import os
import signal
from contextlib import suppress

import pytest

from batchctl.runner import journal
from harness.conditions import is_alive, until
from harness.server import cause_of

TASKS, LONG = 130, 100


def lost_after_a_reboot(server, gate, runs, edit):
    """Short tasks are followed by one that kills the server and stays. `edit` changes the journal's records."""
    stay = f"kill -9 {server.process.pid}; {gate}"
    script = f"#!/bin/sh\necho $BATCH_TASK_INDEX >> {runs}; if [ $BATCH_TASK_INDEX = {LONG} ]; then {stay}; fi"
    job_id = server.submit(script, task_count=TASKS)
    gate.wait_until_reached()
    [runner], [path] = server.cli.runner_pids, server.home.glob("runners/*/journal")
    until(lambda: (left := journal.load(str(path))).marked <= left.entries.keys())
    server.kill()
    os.kill(runner, signal.SIGKILL)
    until(lambda: not is_alive(runner))
    header, *records = map(json.loads, path.read_text().split())
    records = edit(header | {"boot_id": "an earlier one"}, records)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))

    server.start()
    server.wait(job_id)

    started = list(map(int, runs.read_text().split()))
    assert len(started) == len(set(started))
    lost = {attempt.task_index for attempt in server.attempts(job_id) if cause_of(attempt) == "LOST"}
    assert lost | set(started) == set(range(TASKS))
    return lost, set(started)


def test_the_tasks_that_waited_behind_a_long_one_run(serve, gate, tmp_path):
    lost, _ = lost_after_a_reboot(serve("--cpus", "1"), gate, tmp_path / "runs", lambda header, rest: [header, *rest])
    assert lost == {LONG}


@pytest.mark.parametrize("has_marks", [True, False])
def test_no_task_runs_twice_if_nothing_but_the_marks_was_saved_or_an_older_runner_wrote_none(
    serve, gate, tmp_path, has_marks
):
    def edit(header, records):
        if has_marks:
            return [header, *(record for record in records if record["type"].endswith("marked"))]
        return [{"version": 1, "boot_id": header["boot_id"]}]

    lost, started = lost_after_a_reboot(serve("--cpus", "1"), gate, tmp_path / "runs", edit)

    assert LONG in lost
    assert lost <= started or not has_marks


def test_the_death_of_several_runners_runs_no_task_twice_and_forgets_none(serve, further_runners, tmp_path):
    server, runs = serve("--cpus", "4", env=further_runners), tmp_path / "runs"
    runs.touch()
    job_id = server.submit(f"#!/bin/sh\necho $BATCH_TASK_INDEX $PPID >> {runs}", task_count=1000)
    # On a busy machine, the job may end before a further runner is ready.
    until(lambda: len(set(runs.read_text().split()[1::2])) > 1 or server.state(job_id) == "SUCCEEDED")
    server.kill()
    for runner in server.cli.runner_pids:
        with suppress(ProcessLookupError):  # An idle one exits with its server.
            os.kill(runner, signal.SIGKILL)

    server.start()
    server.wait(job_id)

    started = list(map(int, runs.read_text().split()[::2]))
    lost = {attempt.task_index for attempt in server.attempts(job_id) if cause_of(attempt) == "LOST"}
    assert len(started) == len(set(started))
    assert lost | set(started) == set(range(1000))
