import pytest

from batchctl import Client


@pytest.fixture
def client(server):
    with Client(home=server.home) as client:
        yield client
