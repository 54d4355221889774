"""Workloads of limits and preemption. Their tasks take a lock without waiting, so two that overlap fail."""

import time

from harness.server import cause_of, state_of


def _alone(load, name, line):
    return f"exec flock --nonblock {load.rig.directory}/{name}.lock sh -c '{line}'"


def limit(load, chance):
    load.retry(lambda: load.client.set_limit(None, memory="1G"))
    jobs = [load.submit(_alone(load, "limit", "sleep 0.01"), array=chance.randint(1, 4), memory="1G") for _ in "ab"]
    for job in jobs:
        load.wait(job)


def preemption(load, chance):
    """The preemptible job ends only after the other has, so one of the two has to go first or be evicted."""
    done = load.rig.directory / load.new_name()
    seat = {"named_resources": {"seat": 1}}
    line = chance.choice(["", 'trap "" TERM; ']) + f"until [ -e {done} ]; do sleep 0.05; done"
    spot = load.submit(_alone(load, "seat", line), priority=10, preemptible=True, grace=0.1, **seat)
    time.sleep(chance.uniform(0, 0.3))
    load.wait(load.submit(_alone(load, "seat", "true"), **seat))
    done.touch()
    ended = load.wait(spot)
    assert state_of(ended) == "SUCCEEDED" or cause_of(ended) == "LOST", f"job {spot.id} was not queued again"
