import pytest

import batchctl


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with batchctl.Client(home=server.home, start_server=False) as client:
        yield client
