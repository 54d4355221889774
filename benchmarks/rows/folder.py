"""Small files from one directory to another, each copied by a task and synced, against `xargs -P` and one `sync`."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from batchctl import Client
from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.machine import SLOTS, TASK_ENVIRONMENT
from benchmarks.peers.starters import XARGS
from benchmarks.plan import Plan, seconds
from benchmarks.rows.array import WARM_UP
from benchmarks.server import Server, serving

FILES, SIZE = 10_000, 1000
OUR_LINE, THEIR_LINE = 'cp "$BATCH_INPUT" "$BATCH_OUTPUT"', 'cp "$0/$2" "$1/$2"'
# Our command for each shell that `xargs` starts. A line by itself, as `run -c` takes it, is run by bash.
COMMANDS = {"sh": ["sh", "-c", OUR_LINE], "bash": OUR_LINE}


def measure(plan: Plan) -> Iterator[Figure]:
    count = plan.size(FILES, least=WARM_UP)
    inputs = _inputs(plan, count)
    with _warm(plan) as (_, client):
        for shell in COMMANDS:
            sides = {"xargs": partial(_by_xargs, shell), "ours": partial(_by_batchctl, client, shell)}
            rates = plan.take_turns({name: partial(_rate, plan, copy, inputs) for name, copy in sides.items()})
            baseline, target = f"{XARGS} and `sync`", Target("at least", 0.6)
            yield Figure(_work(count, shell), "files/s", rates["ours"], baseline, rates["xargs"], target)


def cost(plan: Plan) -> Cost:
    count = plan.size(FILES)
    with _warm(plan) as (server, client):
        rate = _rate(plan, partial(_by_batchctl, client, "sh"), _inputs(plan, count))
        return Cost(_work(count, "sh"), count / rate, server.peak_megabytes())


@contextmanager
def _warm(plan: Plan) -> Iterator[tuple[Server, Client]]:
    with serving(plan.directory(), "--cpus", str(SLOTS)) as server, Client(home=server.home) as client:
        _rate(plan, partial(_by_batchctl, client, "sh"), _inputs(plan, WARM_UP))
        yield server, client


def _by_batchctl(client: Client, shell: str, inputs: Path, outputs: Path) -> None:
    with mock.patch.dict(os.environ, TASK_ENVIRONMENT, clear=True):  # The job inherits it.
        job = client.submit(COMMANDS[shell], each_file=inputs / "*", output_dir=outputs)
    job.wait(check=True)


def _by_xargs(shell: str, inputs: Path, outputs: Path) -> None:
    names = "\n".join(sorted(os.listdir(inputs))).encode()
    command = ["xargs", "-n1", f"-P{SLOTS}", shell, "-c", THEIR_LINE, inputs, outputs]
    subprocess.run(command, input=names, env=TASK_ENVIRONMENT, check=True)
    os.sync()


def _inputs(plan: Plan, count: int) -> Path:
    directory = plan.directory()
    for number in range(count):
        (directory / f"{number}.bin").write_bytes(os.urandom(SIZE))
    return directory


def _rate(plan: Plan, copy: Callable[[Path, Path], None], inputs: Path) -> float:
    outputs = plan.directory()
    took = seconds(lambda: copy(inputs, outputs))
    expected = _contents(inputs)
    assert _contents(outputs) == expected, "the output directory is not a copy of the inputs"
    return len(expected) / took


def _contents(directory: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def _work(count: int, shell: str) -> str:
    return f"{count:,} files of {SIZE:,} bytes from folder to folder, synced, by `cp` in {shell}"
