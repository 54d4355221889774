"""A user whose jobs report to a receiver that often refuses. Every end must arrive, and always under one id."""

import random
from contextlib import closing, suppress
from datetime import UTC, datetime

from standardwebhooks import Webhook

from batchctl import InvalidRequest, NotFound
from faults.workloads import PLANNED_EXIT_CODE
from harness.conditions import until
from harness.receiver import Receiver
from harness.server import state_of


def deliveries(load, chance):
    refusals, seen = random.Random(chance.random()), set()

    def answer(headers):
        is_first_try = headers["webhook-id"] not in seen
        seen.add(headers["webhook-id"])
        return 503 if is_first_try and refusals.random() < 0.3 else 200

    with closing(Receiver(answer)) as receiver:
        name, secret = _new_notifier(load, receiver)
        lines = ["true", f"exit {PLANNED_EXIT_CODE}", "sleep 0.1"]
        jobs = [load.submit(line, array=chance.randint(1, 3), notify=name) for line in lines]
        expected = {(job.id, f"job.{state_of(load.wait(job)).lower()}") for job in jobs}
        until(lambda: not any(one.pending for one in load.retry(load.client.notifiers) if one.name == name))
        with suppress(NotFound):  # The answer to the first try may have been lost.
            load.retry(lambda: load.client.delete_notifier(name))
    assert {_end_in(post) for post in receiver.posts if post.status == 200} == expected
    assert len({(post.id, _end_in(post)) for post in receiver.posts}) == len(seen) == len(expected)
    for post in receiver.posts:  # Not by `verify`, which refuses the time of a clock that a fault has stepped.
        time = datetime.fromtimestamp(int(post.headers["webhook-timestamp"]), UTC)
        assert post.headers["webhook-signature"] == Webhook(secret).sign(post.id, time, post.body.decode())


def _new_notifier(load, receiver):
    while True:
        name = load.new_name()
        with suppress(InvalidRequest):  # The first try has made it, and the answer with its secret was lost.
            return name, load.retry(lambda name=name: load.client.create_notifier(name, receiver.url)).secret


def _end_in(post):
    return post.json["data"]["job_id"], post.json["type"]
