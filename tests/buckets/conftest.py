import itertools
import os

import pytest

from batchctl import Client
from harness.conditions import WAIT_TIMEOUT
from harness.object_storage import BUCKET, KEY, SECRET, UPPER, Proxy, SeaweedFs

_numbers = itertools.count()


class Place:
    """A prefix of the shared bucket that one test has to itself."""

    def __init__(self, store):
        self.prefix = f"test{next(_numbers)}"
        self.url = f"s3://{BUCKET}/{self.prefix}"
        self.store = store

    def put(self, objects):
        for name, text in objects.items():
            self.store.put(f"{self.prefix}/{name}", text.encode())

    def submit(self, client, command=UPPER, **options):
        return client.submit(command, **{"each_file": f"{self.url}/in/**", "output_dir": f"{self.url}/out", **options})

    def run(self, client, command=UPPER, **options):
        job = self.submit(client, command, **options)
        ended = job.wait(WAIT_TIMEOUT)
        assert ended.tasks.succeeded == ended.tasks.total, (ended.failure, b"".join(job.logs()))
        return ended

    def contents(self, directory="out"):
        start = f"{self.prefix}/{directory}/"
        keys = [one["path"] for one in self.store.list(start).collect() if one["size"]]
        return {key.removeprefix(start): bytes(self.store.get(key).bytes()).decode() for key in keys}


@pytest.fixture(scope="session")
def seaweed():
    server = SeaweedFs()
    yield server
    server.close()


@pytest.fixture(scope="session")
def own_store(seaweed):
    """The tests' own way in, which no fault touches."""
    stores, proxy = pytest.importorskip("obstore.store"), Proxy(seaweed.socket)
    keys = {"access_key_id": KEY, "secret_access_key": SECRET}
    yield stores.S3Store(BUCKET, aws_endpoint_url_s3=proxy.url, client_options={"allow_http": True}, **keys)
    proxy.close()


@pytest.fixture
def proxy(seaweed):
    proxy = Proxy(seaweed.socket)
    yield proxy
    proxy.close()


@pytest.fixture
def s3(own_store, proxy, monkeypatch, tmp_path):
    """Gives this process the credentials. Even a request for a machine's role would go to the proxy."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    variables = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "HOME": str(tmp_path)}
    for name, value in {**variables, "AWS_ENDPOINT_URL": proxy.url, "AWS_METADATA_ENDPOINT": proxy.url}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return Place(own_store)


@pytest.fixture
def client(local_server):
    with Client(home=local_server.home, start_server=False) as client:
        yield client
