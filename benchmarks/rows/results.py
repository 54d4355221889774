"""`results` over a sweep of a million tasks. Ten of them really run, and their rows are copied with other scores."""

import os
import sqlite3
import subprocess
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks import homes, machine
from benchmarks.figures import Figure, Target
from benchmarks.plan import Plan, seconds, timed
from benchmarks.server import BATCHCTL, Server, serving

_MODELS = 10


def _home_with_sweep(plan: Plan, tasks: int) -> Path:
    home, copies = plan.directory(), tasks // _MODELS
    grid = [{"name": "seed", "range": "1..1"}, {"name": "lr", "values": [f"{n}e-4" for n in range(_MODELS)]}]
    with serving(home) as server:
        server.run(run='echo {} > "$BATCH_RESULT"', grid=grid, task_count=_MODELS)
    with closing(sqlite3.connect(home / "batchctl.db")) as database, database:
        homes.copy_rows(database, "attempts", copies - 1, {"task_index": _MODELS})
        database.execute("UPDATE attempts SET result = json_object('score', random() / 1e19, 'steps', task_index)")
        policy = "json_set(policy, '$.task_count', :n)"
        database.execute(f"UPDATE jobs SET total = :n, next_task = :n, succeeded = :n, policy = {policy}", {"n": tasks})
        spec = "json_set(spec, '$.policy.task_count', ?, '$.sweep.grid[0].count', ?)"
        database.execute(f"UPDATE submissions SET spec = {spec}", [tasks, copies])
    return home


def _print_all(server: Server, tasks: int) -> float:
    """Returns the command's peak memory."""
    command = [BATCHCTL, "results", "1", "--sort=-score", "--csv"]
    env = {"BATCHCTL_HOME": str(server.home), "HOME": os.fspath(Path.home())}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        score, last, peak, count = next(process.stdout).split(",").index("score"), 1.0, 0.0, 0
        for count, line in enumerate(process.stdout, 1):
            assert last >= (last := float(line.split(",")[score]))
            if count == max(tasks - 5000, 1):  # It still has more to write than the pipe holds.
                peak = machine.megabytes(process.pid, "VmHWM") if tasks > 5000 else 0.0
    assert (process.returncode, count) == (0, tasks)
    return peak


def measure(plan: Plan) -> Iterator[Figure]:
    tasks = max(plan.size(homes.MILLION) // _MODELS, 1) * _MODELS
    with serving(_home_with_sweep(plan, tasks)) as server:
        server.command("status", "1")
        before = machine.megabytes(server.pid, "VmHWM")
        best = seconds(lambda: server.command("results", "1", "--sort=-score", "--limit", "10"))
        took, peak = timed(lambda: _print_all(server, tasks))
        growth = machine.megabytes(server.pid, "VmHWM") - before
    yield Figure(f"`results --sort=-score --limit 10` over {tasks:,} tasks", "s", [best])
    yield Figure("The same with all rows, as CSV", "s", [took])
    yield Figure("The memory that both add to the server", "MB", [growth], target=Target("at most", 50))
    yield Figure("The peak memory of that command", "MB", [peak], target=Target("at most", 100))
