import pytest

from harness.slurm import Slurm


@pytest.fixture
def slurm(cli, serve):
    """The commands, beside a new server with 4 CPUs."""
    return Slurm(serve("--cpus", "4"), cli.directory)


@pytest.fixture
def shared_slurm(server, tmp_path):
    return Slurm(server, tmp_path)
