"""Programs that start a command for each line of their input. Each function returns tasks a second."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

from benchmarks.machine import SLOTS, TASK_ENVIRONMENT
from benchmarks.plan import seconds

COMMAND = ["sh", "-c", "echo hi"]
OUTPUT = "hi\n"
XARGS = "`xargs -P`"


def xargs_rate(directory: Path, count: int) -> float:
    return _rate(["xargs", "-n1", f"-P{SLOTS}", *COMMAND], directory, count)


def parallel_rate(directory: Path, count: int) -> float:
    # It hands each line to a shell itself. Without --ungroup it would pass all output through temporary files.
    command = ["parallel", "--plain", "--ungroup", f"-j{SLOTS}", "-N0", COMMAND[-1]]
    return _rate(command, directory, count, HOME=str(directory), PARALLEL_SHELL="/bin/sh")


def seconds_for_lines(command: list[str], count: int, output: Path, **variables: str) -> float:
    env = TASK_ENVIRONMENT | variables
    with open(output, "ab") as file:
        return seconds(lambda: subprocess.run(command, input=b"x\n" * count, stdout=file, env=env, check=True))


def check_outputs(files: Iterable[Path], count: int) -> None:
    outputs = [file.read_text() for file in files]
    assert outputs == [OUTPUT] * count, f"{outputs.count(OUTPUT)} of {count} tasks left their output"


def _rate(command: list[str], directory: Path, count: int, **variables: str) -> float:
    took = seconds_for_lines(command, count, directory / "output", **variables)
    assert (directory / "output").read_text() == OUTPUT * count
    return count / took
