"""Who gets in, and what each may call."""

import os
import socket
import stat
import subprocess
import sys

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from batchctl.api.auth import Peers
from batchctl.app.config.settings import Settings
from batchctl.app.config.values import Address
from batchctl.v1 import job_service_pb2
from batchctl.v1.job_service_pb2_grpc import JobServiceStub
from harness.server import OPTIONS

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
def other_users_channel(server):
    if os.geteuid() != 0:
        pytest.skip("needs root, to call as another user")
    port = server.address.rpartition(":")[2]
    with (
        subprocess.Popen([sys.executable, "-c", _RELAY, port], stdout=subprocess.PIPE) as relay,
        grpc.insecure_channel(f"127.0.0.1:{int(relay.stdout.readline())}", OPTIONS) as channel,
    ):
        yield channel
        relay.kill()


def every_method(channel):
    """As the server itself lists them, so that a new one cannot be forgotten here."""
    database = ProtoReflectionDescriptorDatabase(channel)
    pool = DescriptorPool(database)
    names = [name for name in database.get_services() if not name.startswith(("grpc.health.", "grpc.reflection."))]
    methods = [method for name in names for method in pool.FindServiceByName(name).methods]
    one_of_each = {"AddJob", "CreateJob", "ListNodes", "CreateToken", "Backup", "GetTask", "GetOperation"}
    assert one_of_each <= {method.name for method in methods}
    return methods


def status_of(channel, method, token=None):
    """Of a call with an empty request."""
    metadata = [("authorization", f"Bearer {token}")] if token else []
    try:
        list(channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")(b"", metadata=metadata))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


@pytest.mark.slow
def test_another_os_user_is_refused_by_every_method_but_health_and_reflection(other_users_channel):
    assert {status_of(other_users_channel, method) for method in every_method(other_users_channel)} == {
        "UNAUTHENTICATED"
    }

    health = health_pb2_grpc.HealthStub(other_users_channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.slow
def test_another_os_user_gets_in_with_a_token(server, other_users_channel):
    metadata = [("authorization", f"Bearer {server.new_token('nobody')}")]
    request = job_service_pb2.CreateJobRequest(spec={"run": "true"})
    assert JobServiceStub(other_users_channel).CreateJob(request, metadata=metadata).job.user == "nobody"


def test_every_method_refuses_an_unknown_caller_and_too_low_a_role(serve):
    server = serve("--require-token", is_open=False)
    reader, writer = server.new_token("reader", "READ_ONLY"), server.new_token("writer")
    for_admins = {"FailAllInProgressJobs", "StopServer", "Backup", "SetResource", "DeleteResource"}
    for_admins |= {"DrainNode", "UndrainNode", "AssignOsUser", "SetLimit", "DeleteLimit"}

    with server.connect() as channel:
        for method in every_method(channel):
            needs_admin = method.name in for_admins or "Token" in method.name
            writes = not method.name.startswith(
                ("Get", "List", "Wait", "Watch", "Read", "Preview", "Tail", "UpdateStatus")
            )
            denied = [status_of(channel, method, token) == "PERMISSION_DENIED" for token in (reader, writer)]
            assert denied == [needs_admin or writes, needs_admin], method.name
            assert status_of(channel, method) == status_of(channel, method, "bctl_guess") == "UNAUTHENTICATED"


def test_on_a_wildcard_address_even_our_own_user_needs_a_token():
    # Nothing is started: tests listen on loopback only.
    assert Settings(listen=Address("0.0.0.0", 1)).needs_token
    assert not Settings().needs_token


def test_a_reader_is_shown_no_file_but_a_log(server, tmp_path):
    (tmp_path / "private").write_text("private")
    job_id = server.wait(server.queue("echo hi")).job_id
    log = server.home / f"logs/{job_id}/run.log"
    log.unlink()
    log.symlink_to(tmp_path / "private")

    assert (server.log(job_id), server.tail(job_id, tail=1)) == (b"", ("\n[batchctl: 3 bytes were not kept]\n", 0))


def test_only_an_established_socket_with_the_callers_very_address_counts():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_server(("127.0.0.1", 0)) as other:
        peers = Peers(Address(*listener.getsockname()))
        with socket.create_connection(listener.getsockname()) as caller, listener.accept()[0]:
            name = f"ipv4:127.0.0.1:{caller.getsockname()[1]}"
            assert peers.uid_of(name) == os.geteuid()
            caller.close()
            assert peers.uid_of(name) is None
        assert peers.uid_of(f"ipv4:127.0.0.1:{other.getsockname()[1]}") is None
        assert peers.uid_of("nonsense") is None
        peers.close()


def test_the_home_is_closed_to_others_even_if_it_was_open(serve, cli):
    cli.home.mkdir(mode=0o777)
    serve()
    assert stat.S_IMODE(cli.home.stat().st_mode) == 0o700


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_off_loopback_the_server_refuses_to_start_without_tls(cli, address):
    assert "--allow-plaintext" in cli("serve", "--listen", address, code=125).stderr
    assert not cli.home.exists()
