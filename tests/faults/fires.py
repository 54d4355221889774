"""Workloads in which the server makes jobs or tasks by itself: schedules, follow-up jobs and late inputs."""

import time
from contextlib import suppress
from itertools import pairwise

from batchctl import NotFound
from harness.server import state_of

_MOST_FIRES = 1000


def fires(load, chance):
    """Each second has one record, and each record of a submission has one job, which knows that second."""
    name = load.new_name()
    # Not `all`: after a step of the clock, that would run a thousand jobs.
    rules = {"overlap": chance.choice(["skip", "queue", "allow"]), "catch_up": chance.choice(["none", "last"])}
    options = {"every": 1, "workdir": "/", "request_id": name, **rules}
    schedule = load.retry(lambda: load.client.create_schedule(name, load.command("sleep 0.2"), **options))
    time.sleep(chance.uniform(1, 3))
    load.retry(schedule.pause)
    recorded = load.retry(lambda: schedule.get(_MOST_FIRES)).fires[::-1]
    for earlier, later in pairwise(recorded):
        assert later.scheduled_time.seconds == earlier.last_scheduled_time.seconds + 1, f"{name} has {recorded}"
    made = load.retry(lambda: [job.job_id for job in load.client.jobs(name=name)])
    assert made[::-1] == [job_id for fire in recorded for job_id in fire.job_ids], f"{name} has the jobs {made}"
    for fire in recorded:
        assert bool(fire.job_ids) != bool(fire.reason), f"{name} has {fire}"
        for job in map(load.client.job, fire.job_ids):
            load.acknowledged(job.id, name)
            load.wait(job)
            assert load.retry(job.get).spec.env["BATCH_SCHEDULED_TIME"] == fire.scheduled_time.ToJsonString()
    with suppress(NotFound):  # The answer to the first try may have been lost.
        load.retry(schedule.delete)


def follow_up_of_late_inputs(load, chance):
    (listing := load.rig.directory / load.new_name()).write_text("input\n" * (count := chance.randint(1, 5)))
    line = load.script("true")
    ended = load.wait(load.submit("true", each_line=listing, expand_at_start=True, on_success=line, on_failure=line))
    assert ended.tasks.total == count, f"job {ended.job_id} has the wrong tasks: {ended.failure.message}"
    [follow_up] = load.retry(lambda: list(load.client.jobs(name=f"{ended.name}-on-*")))
    assert follow_up.name.endswith("success" if state_of(ended) == "SUCCEEDED" else "failure")
    load.wait(load.client.job(follow_up.job_id))
