"""HyperQueue, with the server and the worker that its wheel holds."""

import subprocess
from pathlib import Path

from benchmarks import isolation
from benchmarks.machine import SLOTS, TASK_ENVIRONMENT
from benchmarks.peers import starters
from benchmarks.peers.roster import HYPERQUEUE


def rate(directory: Path, count: int) -> float:
    """From its first output file to its last.

    The wheel waits by a coarse poll, and describes each task in Python, where `hq submit --array` would do neither.
    """
    script = Path(__file__).with_name("hyperqueue_job.py")
    command = [*isolation.ENTER, HYPERQUEUE.python, "-I", script, str(SLOTS), str(count), *starters.COMMAND]
    done = subprocess.run(command, cwd=directory, env=TASK_ENVIRONMENT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    outputs = list(directory.glob("*.stdout"))
    starters.check_outputs(outputs, count)
    times = [output.stat().st_mtime for output in outputs]
    return count / (max(times) - min(times))
