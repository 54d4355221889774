"""Slurm's commands: an array beside a real Slurm, how long `sbatch` and `squeue` take, and `sacct` in a large home.

A real Slurm is used only if BENCHMARK_SLURM names the directory of its commands, since it may be somebody's cluster.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import homes
from benchmarks.figures import Figure, Target
from benchmarks.plan import Plan, seconds
from benchmarks.rows.cli import import_milliseconds
from benchmarks.server import Server, serving

TASKS = 200
CPUS = 4
FEW_JOBS = 1000
Commands = Callable[..., str]


def commands_in(directory: Path, **env: str) -> Commands:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BATCHCTL_")}
    return lambda name, *arguments: subprocess.check_output(
        [directory / name, *arguments], env=inherited | env, text=True
    )


def installed(plan: Plan, server: Server) -> Commands:
    server.command("slurm", "install", str(directory := plan.directory()))
    return commands_in(directory, BATCHCTL_HOME=str(server.home))


def array_seconds(plan: Plan, run: Commands, count: int) -> float:
    """Until the last task's output, as Slurm's `--wait` looks only every few seconds."""
    directory, start = plan.directory(), time.time()
    run("sbatch", "--wait", f"--chdir={directory}", f"--array=1-{count}", "--wrap=echo hi")
    outputs = list(directory.glob("slurm-*.out"))
    assert [output.read_text() for output in outputs] == ["hi\n"] * count
    return max(output.stat().st_mtime for output in outputs) - start


def milliseconds(run: Commands, *command: str) -> float:
    return 1000 * seconds(lambda: run(*command))


def measure(plan: Plan) -> Iterator[Figure]:
    count = plan.size(TASKS, least=CPUS)
    with serving(plan.directory(), "--cpus", str(CPUS)) as server:
        ours = installed(plan, server)
        sides = {"ours": ours} | (
            {"real": commands_in(Path(real))} if (real := os.environ.get("BENCHMARK_SLURM")) else {}
        )
        array_seconds(plan, ours, CPUS)
        took = plan.take_turns({name: partial(array_seconds, plan, run, count) for name, run in sides.items()})
        work = f"`sbatch --array` of {count} trivial tasks, {CPUS} at once"
        yield Figure(work, "s", took["ours"], "Slurm", took.get("real", ()), Target("at most", 0.1))
        commands = {"sbatch": ("sbatch", "--hold", "--wrap=true"), "squeue": ("squeue",)}
        sides = {name: partial(milliseconds, ours, *command) for name, command in commands.items()}
        took = plan.take_turns(sides | {"import": import_milliseconds}, times=5)
    for name in commands:
        yield Figure(f"`{name}`", "ms", took[name], '`python -c "import grpc"`', took["import"], Target("at most", 2))

    many = plan.size(homes.MILLION, least=2 * FEW_JOBS)
    with serving(homes.with_jobs(plan, FEW_JOBS)) as small, serving(homes.with_jobs(plan, many)) as large:
        query = ("sacct", "-j", str(FEW_JOBS // 2))
        commands = {"small": installed(plan, small), "large": installed(plan, large)}
        assert all("COMPLETED" in run(*query) for run in commands.values())
        took = plan.take_turns({name: partial(milliseconds, run, *query) for name, run in commands.items()}, times=5)
    work = f"`sacct -j ID` with {many:,} jobs stored"
    yield Figure(work, "ms", took["large"], f"With {FEW_JOBS:,}", took["small"], Target("at most", 1.1))
