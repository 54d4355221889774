import itertools
import sys
from contextlib import suppress

import pytest

import batchctl

NAMES = (f"web{number}" for number in itertools.count())
# Answers with $WORD and its replica's number. While the file $GATE is missing it does not listen, and while the file
# $SICK exists it answers with 503.
_SERVER = """
import os, socket, time
while not os.path.exists(os.environ.get("GATE", "/")):
    time.sleep(0.01)
listener = socket.create_server((os.environ["BATCH_HOST"], int(os.environ["BATCH_PORT"])))
print("listening", flush=True)
while True:
    with listener.accept()[0] as peer:
        if request := peer.recv(65536):
            open(os.environ.get("REQUESTS", os.devnull), "wb").write(request)
            status = 503 if os.path.exists(os.environ.get("SICK", "")) else 200
            body = f"{os.environ.get('WORD')} {os.environ['BATCH_REPLICA']}"
            peer.sendall(f"HTTP/1.0 {status} X\\r\\n\\r\\n{body}".encode())
"""
SERVER = [sys.executable, "-ISc", _SERVER]


@pytest.fixture
def web_server():
    return SERVER


@pytest.fixture
def fetch():
    """The shell line that prints the answer of the service with this name."""

    def line(name):
        address = f"BATCH_SERVICE_{name.upper().replace('-', '_')}"
        return f"exec 3<>/dev/tcp/${{{address}/://}}; printf GET >&3; tail -1 <&3"

    return line


@pytest.fixture
def client(server):
    with batchctl.Client(home=server.home, start_server=False) as client:
        yield client


@pytest.fixture
def new_service(client):
    services = []

    def make(command=SERVER, **options):
        if not options.keys() & {"ready_tcp", "ready_exec"}:
            options.setdefault("ready_http", "/")
        services.append(client.create_service(next(NAMES), command, **{"ready_period": 0.05, **options}))
        return services[-1]

    yield make
    for service in services:
        with suppress(batchctl.NotFound):
            service.delete()
