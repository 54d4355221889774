import pytest

import batchctl


@pytest.fixture
def client(server):
    with batchctl.Client(home=server.home, start_server=False) as client:
        yield client
