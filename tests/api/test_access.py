"""Only the server's own OS user gets in."""

import os
import socket
import stat
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchctl.api.peers import Peers
from batchctl.app.settings import Address
from batchctl.jobs.v1 import jobs_pb2
from batchctl.v1 import admin_service_pb2, job_service_pb2, node_service_pb2
from harness.server import OPTIONS, refused

# Passes one connection on to the server, from a socket of the user `nobody`.
_RELAY = """
import os, select, socket, sys
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
near = listener.accept()[0]
os.setuid(65534)
far = socket.socket()
far.connect(("127.0.0.1", int(sys.argv[1])))
while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
    (far if source is near else near).sendall(data)
"""


@pytest.fixture
def strangers_channel(server):
    if os.geteuid() != 0:
        pytest.skip("needs root, to call as another user")
    port = server.address.rpartition(":")[2]
    with (
        subprocess.Popen([sys.executable, "-c", _RELAY, port], stdout=subprocess.PIPE) as relay,
        grpc.insecure_channel(f"127.0.0.1:{int(relay.stdout.readline())}", OPTIONS) as channel,
    ):
        yield channel
        relay.kill()


def test_another_user_is_refused_by_every_method_but_health(strangers_channel):
    files = (jobs_pb2, job_service_pb2, node_service_pb2, admin_service_pb2)
    services = [service for file in files for service in file.DESCRIPTOR.services_by_name.values()]
    for path in (f"/{service.full_name}/{method.name}" for service in services for method in service.methods):
        with refused("UNAUTHENTICATED"):
            list(strangers_channel.unary_stream(path)(b""))

    health = health_pb2_grpc.HealthStub(strangers_channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_only_an_established_socket_with_the_callers_very_address_counts():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_server(("127.0.0.1", 0)) as other:
        peers = Peers(Address(*listener.getsockname()))
        with socket.create_connection(listener.getsockname()) as caller, listener.accept()[0]:
            name = f"ipv4:127.0.0.1:{caller.getsockname()[1]}"
            assert peers.is_own_user(name)
            caller.close()
            assert not peers.is_own_user(name)
        assert not peers.is_own_user(f"ipv4:127.0.0.1:{other.getsockname()[1]}")
        assert not peers.is_own_user("nonsense")
        peers.close()


def test_the_home_is_closed_to_others_even_if_it_was_open(serve, cli):
    cli.home.mkdir(mode=0o777)
    serve()
    assert stat.S_IMODE(cli.home.stat().st_mode) == 0o700


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_an_address_other_than_loopback_is_refused(cli, address):
    assert "loopback" in cli("serve", "--listen", address, code=125).stderr
    assert not cli.home.exists()
