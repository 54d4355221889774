"""A place in a script where tasks wait until the test lets them through."""

import fcntl
import os
import shlex

from harness.conditions import until


class Gate:
    def __init__(self, directory):
        directory.mkdir()
        self._arrivals = directory / "arrivals"
        self._arrivals.touch()
        self._lock = os.open(directory / "lock", os.O_RDWR | os.O_CREAT)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        arrivals, lock = (shlex.quote(str(directory / name)) for name in ("arrivals", "lock"))
        self._line = f"echo $$ >> {arrivals}; flock --shared {lock} true"

    def __str__(self):
        """The shell line that waits here."""
        return self._line

    @property
    def pids(self):
        """The shells that have arrived so far."""
        return [int(line) for line in self._arrivals.read_text().split()]

    def wait_until_reached(self, times=1):
        until(lambda: len(self.pids) >= times)
        return self.pids

    def open(self):
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def remove(self):
        os.close(self._lock)
