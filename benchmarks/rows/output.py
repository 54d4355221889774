"""How long a task takes to write much output, against the same command redirected to a file."""

import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost
from benchmarks.machine import TASK_ENVIRONMENT
from benchmarks.plan import Plan, seconds, timed
from benchmarks.server import Server, serving

BYTES = 10**9


def serving_whole_logs(plan: Plan) -> AbstractContextManager[Server]:
    return serving(plan.directory(), "--set", "max_log_size=1TiB")


def amount(size: int) -> str:
    return f"{size / 1e9:g} GB" if size >= 1e9 else f"{size / 1e6:g} MB"


def our_seconds(server: Server, size: int) -> float:
    took, job_id = timed(lambda: server.run(command=_command(size)))
    _check_and_remove(server.first_log(job_id), size)
    return took


def redirect_seconds(file: Path, size: int) -> float:
    with open(file, "wb") as output:
        took = seconds(lambda: subprocess.run(_command(size), stdout=output, env=TASK_ENVIRONMENT, check=True))
    _check_and_remove(file, size)
    return took


def measure(plan: Plan) -> Iterator[Figure]:
    size, file = plan.size(BYTES), plan.directory() / "output"
    with serving_whole_logs(plan) as server:
        our_seconds(server, size)
        sides = {"ours": lambda: our_seconds(server, size), "redirect": lambda: redirect_seconds(file, size)}
        ours, theirs = plan.take_turns(sides).values()
    yield Figure(_work(size), "s", ours, "A redirect to a file", theirs, Target("at most", 1.5))


def cost(plan: Plan) -> Cost:
    size = plan.size(BYTES)
    with serving_whole_logs(plan) as server:
        our_seconds(server, 1)
        return Cost(_work(size), our_seconds(server, size), server.peak_megabytes())


def _command(size: int) -> list[str]:
    return ["head", "-c", str(size), "/dev/zero"]


def _check_and_remove(file: Path, size: int) -> None:
    status = file.stat()
    assert status.st_size == size
    assert not file.with_name(f"{file.name}.gaps").exists(), "part of the log was not kept"
    file.unlink()


def _work(size: int) -> str:
    return f"A task that writes {amount(size)}"
