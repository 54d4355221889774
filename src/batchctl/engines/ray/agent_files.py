"""Each agent has a file in the home from before its first attempt until all that it knew is stored.

So a file with no agent means that an attempt which no agent knows may have run all the same.
"""

import os
from pathlib import Path

_AGENTS = "agents"


def names(directory: Path) -> set[str]:
    """`directory` is Ray's in the home."""
    return {path.name for path in directory.glob(f"{_AGENTS}/*")}


def add(directory: Path, name: str) -> None:
    """Blocks until it is on disk."""
    (directory / _AGENTS).mkdir(parents=True, exist_ok=True)
    (directory / _AGENTS / name).touch()
    fd = os.open(directory / _AGENTS, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def remove(directory: Path, name: str) -> None:
    (directory / _AGENTS / name).unlink(missing_ok=True)
