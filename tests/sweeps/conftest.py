import pytest

import batchctl


@pytest.fixture
def client(server):
    with batchctl.Client(home=server.cli.home) as client:
        yield client
