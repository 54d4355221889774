"""Simulated GPUs, for the real nvidia-ml-py.

Each is a directory. A file there that is named by a pid says how many MiB that process holds, for as long as it lives.
"""

import subprocess
from pathlib import Path

HOST_PID = 5_000_000  # Linux has no such pid, so it is like one that the driver gives to a server in a container.


def hold(mib):
    """A shell line with which a task computes on its first GPU."""
    return f'echo {mib} > "$SIMULATED_GPUS/${{CUDA_VISIBLE_DEVICES%%,*}}/$BASHPID"'


class Gpus:
    def __init__(self, directory, *models):
        """Each model is a name and its GiB."""
        self._directory = directory
        for index, (name, gib) in enumerate(models):
            (directory / str(index)).mkdir(parents=True)
            self.set(index, model=name, memory=gib * 1024, drawing=0, busy=0)
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", directory / "libnvidia-ml.so.1", source], check=True)
        self.task_env = {"SIMULATED_GPUS": str(directory)}
        self.env = {**self.task_env, "LD_LIBRARY_PATH": str(directory)}

    def set(self, index, **files):
        """`drawing` is the MiB that a display holds, and `busy` a percentage, or -1 where that is not supported."""
        for name, value in files.items():
            (self._directory / "new").write_text(str(value))
            (self._directory / "new").rename(self._directory / str(index) / name)

    def occupy(self, index, pid, mib=100):
        self.set(index, **{str(pid): mib})

    def reset(self):
        for index in (path.name for path in self._directory.glob("[0-9]")):
            self.set(index, drawing=0, busy=0)
        for process in self._directory.glob("[0-9]/[0-9]*"):
            process.unlink()

    @property
    def calls(self):
        """So far, each as `open`, `read` or `close`."""
        return (self._directory / "0/calls").read_text().split()
