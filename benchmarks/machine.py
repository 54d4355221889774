"""What the figures depend on."""

import os
import platform
import re
import subprocess
from pathlib import Path
from statistics import median

from benchmarks.plan import seconds

SLOTS = len(os.sched_getaffinity(0))
# What a task of ours gets. Peers get no more, as each variable and each directory slows the start of a process.
TASK_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin"}


def fsync_milliseconds(directory: Path) -> float:
    with open(directory / "fsync", "wb", buffering=0) as file:
        return 1000 * median(seconds(lambda: (file.write(bytes(4096)), os.fsync(file))) for _ in range(100))


def description(directory: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    file_system = subprocess.check_output(["df", "--output=fstype", directory], text=True).split()[-1]
    return (
        f"{SLOTS} cores ({model[1] if model else platform.machine()}), Linux {platform.release()}, "
        f"Python {platform.python_version()}, {file_system} with an fsync of {fsync_milliseconds(directory):.2f} ms."
    )


def megabytes(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024 / 1e6
