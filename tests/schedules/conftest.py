import uuid

import pytest

import batchctl


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with batchctl.Client(home=server.home, start_server=False) as client:
        yield client


@pytest.fixture
def name():
    return f"s{uuid.uuid4().hex[:8]}"


@pytest.fixture
def create(client, name):
    """Makes a schedule that is removed afterwards. By default it fires only when it is triggered."""

    def create(command=None, **options):
        return client.create_schedule(
            name, command, **(options if "cron" in options else {"every": "1000d", **options})
        )

    yield create
    if any(one.spec.name == name for one in client.schedules()):
        client.schedule(name).delete()
