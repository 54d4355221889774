"""Whose credentials a job gets, and buckets with other OS users, on Ray and in containers."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from batchctl import Client, InvalidRequest
from batchctl.buckets import BucketError, credentials
from batchctl.v1.spec_pb2 import JobSpec, Volume
from harness import outside, runtimes
from harness.clusters import Network, RayCluster
from harness.conditions import WAIT_TIMEOUT
from harness.object_storage import KEY, SECRET, UPPER
from harness.registry import Registry
from harness.users import UIDS, TeamServer

pytestmark = pytest.mark.xdist_group("one S3")
KEYS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
PROFILE = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
PRINT_KEYS = json.dumps({"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET})
_RELAY = """
import sys
from harness.object_storage import Proxy
print(Proxy(sys.argv[1]).url, flush=True)
sys.stdin.read()
"""


def write_profile(home, text, name="credentials"):
    (home / ".aws").mkdir(exist_ok=True)
    (home / ".aws" / name).write_text(text)


@pytest.mark.slow
def test_a_ray_node_reaches_the_bucket_itself(serve, seaweed, s3):
    """It comes first, so that Ray starts while SeaweedFS warms up."""
    with Network() as network, RayCluster(network) as cluster:
        command = [*network.enter, sys.executable, "-c", _RELAY, seaweed.socket]
        with subprocess.Popen(
            command, cwd=outside.ROOT / "tests", stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as relay:
            endpoint = relay.stdout.readline().decode().strip()
            cluster.start_head()
            cluster.add_node(cpus=2)
            server = cluster.serve(serve)
            s3.put({"in/a": "a", "in/b": "b"})
            places = {"each_file": f"{s3.url}/in/*", "output_dir": f"{s3.url}/out", "expand_at_start": True}
            job_id = server.submit(UPPER, env={"AWS_ENDPOINT_URL": endpoint}, secrets=KEYS, **places)
            assert server.outcome(job_id) == "SUCCEEDED", server.job(job_id).failure
            server.stop(kill=True)
    assert s3.contents() == {"a": "A", "b": "B"}


@pytest.mark.parametrize("source", [PROFILE, f"credential_process = echo '{PRINT_KEYS}'\n"])
def test_a_profile_gives_the_keys_and_the_endpoint(client, s3, proxy, tmp_path, monkeypatch, source):
    write_profile(tmp_path, f"[profile work]\nendpoint_url = {proxy.url}\n{source}", "config")
    monkeypatch.setenv("AWS_PROFILE", "work")
    for name in KEYS:
        monkeypatch.delenv(name)
    s3.put({"in/a": "a"})
    s3.run(client)
    assert s3.contents() == {"a": "A"}
    assert credentials.location_variables(
        {"env": {"HOME": str(tmp_path), "AWS_PROFILE": "work"}, "scope": "files"}
    ) == {"AWS_ENDPOINT_URL": proxy.url}


def test_without_credentials_nothing_is_asked(client, s3, proxy, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for options in ({}, {"expand_at_start": True}):
        with pytest.raises(InvalidRequest, match="there are no credentials"):
            s3.submit(client, **options)
    with pytest.raises(InvalidRequest, match=r"no credentials.*Under \[volumes\]"):
        client.submit("true", spec=JobSpec(volumes=[Volume(source=s3.url, mount_path="/data", copy=True)]))
    assert proxy.requests == []


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_only_the_servers_own_user_can_ask_for_the_machines_role(scheme):
    env = {credentials.INSTANCE_ROLE_VARIABLE: "true"}
    assert credentials.options_for(scheme, {"env": env, "scope": "machine"}) == {}
    refused = [{"env": {}, "scope": "machine"}]
    refused += [
        {"env": env | {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "/a"}, "scope": one} for one in ("files", "variables")
    ]
    for access in refused:
        with pytest.raises(BucketError, match="no credentials"):
            credentials.options_for(scheme, access)


@pytest.fixture
def of_the_server(s3, tmp_path):
    """Variables for a server that has credentials in them and in a file."""
    s3.put({"in/a": "a"})
    write_profile(tmp_path, f"[default]\n{PROFILE}")
    variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    return variables | {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / ".aws/credentials")}


def asking_for(of_the_server):
    places = {name: of_the_server[name] for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_METADATA_ENDPOINT")}
    return places | {credentials.INSTANCE_ROLE_VARIABLE: "true"}


def test_a_token_gets_none_of_the_servers_credentials(serve, s3, proxy, of_the_server):
    server = serve(env=of_the_server | {"AWS_SESSION_TOKEN": "the-servers"})
    with Client(server.address, token=server.new_token("holder")) as holder:
        with pytest.raises(InvalidRequest, match="no credentials"):
            s3.submit(holder, env=asking_for(of_the_server), expand_at_start=True)
        assert proxy.requests == []
        s3.run(holder, secrets=KEYS, expand_at_start=True)
    assert "the-servers" not in proxy.header_values


def test_an_os_user_has_their_own_credentials_and_never_the_servers(machine, s3, proxy, of_the_server, tmp_path):
    server = TeamServer(machine, tmp_path, env=of_the_server)
    try:
        with Client(server.address, token=server.new_token("ann", os_user="ann")) as ann:
            for is_listed_later in (True, False):
                job = s3.submit(ann, env=asking_for(of_the_server), expand_at_start=is_listed_later)
                assert "no credentials" in job.wait(WAIT_TIMEOUT).failure.message
            assert len(proxy.requests) == 1  # our own listing
            write_profile(machine.home_of("ann"), f"[default]\n{PROFILE}")
            s3.run(ann, f'[ "$(stat -c %u "$BATCH_INPUT")" = {UIDS["ann"]} ] && {UPPER}', expand_at_start=True)
        assert s3.contents() == {"a": "A"}
    finally:
        (machine.home_of("ann") / ".aws/credentials").unlink(missing_ok=True)
        server.close()


def test_a_secret_that_the_server_holds_lists_and_moves_objects(serve, s3, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    server = serve()
    (server.home / "config.toml").write_text(f'[secrets]\nbucket = "{SECRET}"\n')
    s3.put({"in/a": "a"})
    with Client(home=server.home) as client:
        s3.run(client, spec=JobSpec(secret_refs={"AWS_SECRET_ACCESS_KEY": "bucket"}))
    assert s3.contents() == {"a": "A"}


def test_a_container_sees_local_paths(s3, tmp_path):
    s3.put({"in/sub/a.txt": "a"})
    serving = runtimes.server_with(runtimes.apptainer(), tmp_path, {})
    with closing(Registry()) as registry, serving as server, Client(home=server.home) as client:
        s3.run(client, image=registry.image())
    assert s3.contents() == {"sub/a.txt": "A"}
