"""Brings a trial to rest, and gathers all that the checks need."""

from collections import Counter
from dataclasses import dataclass

from batchctl.client.calls import has_ended
from faults.load import Observed
from harness.conditions import comes_true


@dataclass
class Evidence:
    observed: Observed
    jobs: dict  # by id
    attempts: dict  # by (job, task, number)
    events: list
    runs: Counter  # how often each attempt ran, by its own account
    processes: list[int]
    integrity: str
    output: str  # of the servers and the runners


def gather(rig, load):
    """Stops the server."""
    client, observed = load.client, load.observed
    load.finish()
    comes_true(lambda: all(map(has_ended, client.jobs())))
    jobs = {job.job_id: job for job in client.jobs()}
    attempts = {
        (job_id, attempt.task_index, attempt.attempt): attempt
        for job_id in jobs
        for attempt in client.job(job_id).attempts()
    }
    events, processes = list(client.events()), rig.task_pids()
    comes_true(lambda: observed.events[-1:] == events[-1:] or observed.errors)
    load.close()
    rig.stop()
    comes_true(lambda: not rig.runner_pids)
    runs = Counter(tuple(map(int, path.name.partition("-")[0].split("."))) for path in rig.runs.iterdir())
    with rig.sql("PRAGMA integrity_check") as integrity:
        output = "".join(rig.output) + rig.runner_output
        return Evidence(observed, jobs, attempts, events, runs, processes + rig.runner_pids, integrity, output)
