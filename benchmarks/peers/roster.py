"""The peers that need installing, and which of them this run has."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import isolation


@dataclass(frozen=True)
class DebianPeer:
    name: str
    keeps: str
    package: str
    program: str

    def is_installed(self) -> bool:
        return bool(shutil.which(self.program))

    def install(self) -> None:
        apt = [*["sudo"] * bool(os.geteuid()), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        _run(*apt, "update")
        _run(*apt, "install", "--yes", "--no-install-recommends", self.package)


@dataclass(frozen=True)
class PypiPeer:
    """Each listens on every address, and so runs only in isolation."""

    name: str
    keeps: str
    requirement: str
    directory: str

    @property
    def python(self) -> Path:
        return self._environment / "bin/python"

    @property
    def _environment(self) -> Path:
        return isolation.ROOT / ".tools" / self.directory

    def is_installed(self) -> bool:
        marker = self._environment / "installed"
        return marker.exists() and marker.read_text() == self.requirement

    def install(self) -> None:
        _run(sys.executable, "-m", "venv", "--clear", "--without-pip", self._environment)
        _run(sys.executable, "-m", "pip", "--python", self.python, "install", "--quiet", self.requirement)
        (self._environment / "installed").write_text(self.requirement)


Peer = DebianPeer | PypiPeer

HYPERQUEUE = PypiPeer(
    "HyperQueue",
    "keeps a file of output for each task, and their states in memory: the server in its wheel has no journal",
    "hyperqueue==0.27.0",
    "hyperqueue",
)
SKYLET = PypiPeer(
    "SkyPilot's job server",
    "keeps each job in SQLite, and its log in a file",
    "skypilot[remote]==0.14.1",
    "skylet",
)
TASK_SPOOLER = DebianPeer(
    "task-spooler", "keeps a file of output for each job, and its queue and results in memory", "task-spooler", "tsp"
)
PARALLEL = DebianPeer("GNU parallel", "keeps nothing, and all output goes to one file", "parallel", "parallel")


class Roster:
    def __init__(self, *, may_install: bool, is_wanted: bool) -> None:
        self._may_install, self._is_wanted = may_install, is_wanted
        self._obstacles: dict[Peer, str | None] = {}

    def has(self, peer: Peer) -> bool:
        """Installs it at the first question."""
        if peer not in self._obstacles:
            self._obstacles[peer] = self._prepare(peer)
        return self._obstacles[peer] is None

    @property
    def notes(self) -> list[str]:
        return [
            f"{peer.name} was not measured: {obstacle}" if obstacle else f"{peer.name} {peer.keeps}."
            for peer, obstacle in self._obstacles.items()
        ]

    def _prepare(self, peer: Peer) -> str | None:
        if not self._is_wanted:
            return "--no-peers leaves it out."
        if not peer.is_installed() and not self._may_install:
            return "it is not installed, and --no-install was given."
        try:
            if isinstance(peer, PypiPeer):
                _run(*isolation.ENTER, "true")
            if not peer.is_installed():
                print(f"Installing {peer.name} ...", file=sys.stderr)
                peer.install()
        except OSError as error:
            return str(error)
        return None


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise OSError(f"`{Path(command[0]).name}` failed. {last_words}")
