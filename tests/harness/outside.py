"""Programs and clients of other projects. scripts/install_peers.sh puts them in .tools/."""

import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_TOOLS = ROOT / ".tools"


def program(name):
    found = shutil.which(name, path=_TOOLS / "conda/bin") or shutil.which(name)
    return found or pytest.skip(f"needs {name}")


def wheel(name):
    """The directory into which that project's wheel was unpacked."""
    if not (_TOOLS / name).is_dir():
        pytest.skip(f"needs the wheel of {name}: run scripts/install_peers.sh")
    return _TOOLS / name
