"""Where the home lies: on the test's own disk, or on a small one that can be filled."""

import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Disk:
    path: Path
    under: tuple[str, ...] = ()  # The command under which a program sees it. SQLite cannot from outside.


@contextmanager
def small_disk(directory):
    """A tmpfs in a mount namespace of its own, which goes with its last process."""
    directory.mkdir()
    script = 'mount -t tmpfs -o size=128m,mode=700 small "$0" && echo mounted && read _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["unshare", "-Urm", "sh", "-c", script, directory], text=True, **pipes) as holder:
        if (answer := holder.stdout.readline()) != "mounted\n":
            pytest.skip(f"needs user namespaces: {answer}")
        enter = ("nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials")
        yield Disk(Path(f"/proc/{holder.pid}/root{directory}"), enter)
