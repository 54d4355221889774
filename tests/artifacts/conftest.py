import pytest

from batchctl import Client


@pytest.fixture
def work(tmp_path):
    """The directory in which tasks start."""
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def client(server):
    with Client(home=server.home) as client:
        yield client


@pytest.fixture
def run(client, work):
    """Runs a job to its end, and returns its handle."""

    def run(line, *patterns, **options):
        job = client.submit(line, artifacts=patterns, workdir=work, **options)
        job.wait(60)
        return job

    return run
