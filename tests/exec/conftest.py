import pytest

from batchctl import Client


@pytest.fixture
def client(server):
    with Client(home=server.home, start_server=False) as client:
        yield client


@pytest.fixture
def job(client, gate, tmp_path):
    """A job that runs until its gate opens."""
    job = client.submit(run=str(gate), env={"COLOUR": "teal"}, workdir=tmp_path)
    gate.wait_until_reached()
    return job
