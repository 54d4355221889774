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
    kept_jobs: int | None  # how many ended jobs retention had to keep


def gather(rig, load):
    """Stops the server."""
    client, observed = load.client, load.observed
    load.finish()
    comes_true(lambda: all(map(has_ended, client.jobs())))
    if load.kept_jobs:  # Retention would change what is being read.
        rig.stop()
        rig.home.configuration.unlink()
        rig.launch()
        rig.wait_until_serving()
    for check in load.lasting:
        load.attempt(check)
    jobs = {job.job_id: job for job in client.jobs()}
    attempts = {
        (job_id, attempt.task_index, attempt.attempt): attempt
        for job_id in jobs
        for attempt in client.job(job_id).attempts()
    }
    events, processes = list(client.events()), rig.task_pids()
    comes_true(lambda: len(observed.events) >= (events[-1].sequence if events else 0) or observed.errors)
    load.stop_watching()
    rig.stop()
    comes_true(lambda: not rig.runner_pids)
    runs = Counter(tuple(map(int, path.name.partition("-")[0].split("."))) for path in rig.runs.iterdir())
    with rig.sql("PRAGMA integrity_check") as integrity:
        output = "".join(rig.output) + rig.runner_output
        processes += rig.runner_pids
    if load.backup:
        load.attempt(load.backup)
    return Evidence(observed, jobs, attempts, events, runs, processes, integrity, output, load.kept_jobs)
