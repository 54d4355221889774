"""How long a task takes to write much output, against a redirect to a file, and how much disk little output takes."""

import subprocess
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.figures import Figure, Target
from benchmarks.growth import Cost, in_both_orders
from benchmarks.machine import TASK_ENVIRONMENT
from benchmarks.peers.starters import COMMAND, OUTPUT
from benchmarks.plan import Plan, seconds, timed
from benchmarks.server import Server, serving

BYTES = 10**9
SMALL_LOGS = 1000
_WARM_UP_BYTES = 10_000  # enough for a file of its own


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


def disk_for_a_small_log(plan: Plan, jobs: int, tasks: int) -> float:
    """It counts blocks, as `du` does, and those of directories too."""
    with serving(plan.directory()) as server:
        job_ids = [server.submit(command=COMMAND, task_count=tasks) for _ in range(jobs)]
        assert sum(server.wait(job_id).tasks.succeeded for job_id in job_ids) == jobs * tasks
        assert server.command("logs", str(job_ids[-1]), "--task", str(tasks - 1)) == OUTPUT
        logs = server.home / "logs"
        return sum(512 * path.lstat().st_blocks for path in (logs, *logs.rglob("*"))) / (jobs * tasks)


def measure(plan: Plan) -> Iterator[Figure]:
    size, file = plan.size(BYTES), plan.directory() / "output"
    with serving_whole_logs(plan) as server:
        our_seconds(server, size)
        sides = {"ours": lambda: our_seconds(server, size), "redirect": lambda: redirect_seconds(file, size)}
        ours, theirs = plan.take_turns(sides).values()
    yield Figure(_work(size), "s", ours, "A redirect to a file", theirs, Target("at most", 1.5))

    count = plan.size(SMALL_LOGS, least=100)
    for title, jobs, tasks in (("an array", 1, count), ("separate jobs", count, 1)):
        disk = disk_for_a_small_log(plan, jobs, tasks)
        work = f"Disk in `logs/` for a log of three bytes, of {count:,} in {title}"
        yield Figure(work, "bytes", [disk], target=Target("at most", 200))


def cost(plan: Plan) -> Cost:
    size = plan.size(BYTES)
    with serving_whole_logs(plan) as server:
        our_seconds(server, _WARM_UP_BYTES)
        file = plan.directory() / "output"
        ours, theirs = in_both_orders(plan, lambda: our_seconds(server, size), lambda: redirect_seconds(file, size))
        return Cost(_work(size), ours, server.peak_megabytes(), theirs)


def _command(size: int) -> list[str]:
    return ["head", "-c", str(size), "/dev/zero"]


def _check_and_remove(file: Path, size: int) -> None:
    status = file.stat()
    assert status.st_size == size
    assert not file.with_name(f"{file.name}.gaps").exists(), "part of the log was not kept"
    file.unlink()


def _work(size: int) -> str:
    return f"A task that writes {amount(size)}"
