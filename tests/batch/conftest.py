import pytest

from batchctl import Client


@pytest.fixture
def client(server):
    with Client(home=server.home, start_server=False) as client:
        yield client
