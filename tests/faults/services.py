"""A service that is updated and scaled while a job uses it, and a job that gets its input from the client."""

import sys
import time
from contextlib import suppress

from batchctl import NotFound, NotReady

# Like a task, a replica leaves a file for each run. It may not start twice under one number.
_REPLICA = """
import os, socket
env = os.environ
open(f"{env['STARTS']}/{env['WORD']}.{env['BATCH_REPLICA']}-{os.getpid()}", "w").close()
listener = socket.create_server((env["BATCH_HOST"], int(env["BATCH_PORT"])))
while True:
    listener.accept()[0].close()
"""


def service(load, chance):
    name = load.new_name()
    starts = load.rig.directory / name
    starts.mkdir()
    env = {"RUNS": load.rig.runs, "STARTS": starts, "WORD": "old"}
    options = {"ready_tcp": True, "cpus": 0.5, "env": env, "workdir": "/", "request_id": name}
    replica, idle_timeout = [sys.executable, "-ISc", _REPLICA], chance.choice([None, 0.1])
    made = load.retry(lambda: load.client.create_service(name, replica, idle_timeout=idle_timeout, **options))
    has_address = f'[ -n "$BATCH_SERVICE_{name.upper().replace("-", "_")}" ] || exit 9'
    job = load.submit(has_address, needs=name, array=chance.randint(5, 20), max_parallel=2, cpus=0.5)
    with suppress(NotReady):  # A fault can kill the new replica.
        load.retry(lambda: made.update(env={"WORD": "new"}, request_id=f"{name}-update"))
    load.retry(lambda: made.scale(chance.randint(1, 2)))
    load.wait(job)
    with suppress(NotFound):  # The answer to the first try may have been lost.
        load.retry(made.delete)
    numbers = [path.name.partition("-")[0] for path in starts.iterdir()]
    assert len(numbers) == len(set(numbers)), f"a replica of {name} was started twice"


def piped_input(load, chance):
    """A task that loses or repeats a line, or sees an early end of its input, exits with an unplanned code."""
    count = chance.randint(10, 50)

    def lines():
        for number in range(1, count + 1):
            time.sleep(0.01)
            yield b"%d\n" % number

    job = load.submit(f'[ "$(cat)" = "$(seq {count})" ] || exit 9', stdin=True)
    load.retry(lambda: job.attach(lines())).wait()
    load.wait(job)
