"""TLS and mutual TLS, with the command, the SDK and grpcurl."""

import asyncio
import subprocess

import pytest
import trustme

import batchctl
from batchctl.app.config.settings import Settings
from batchctl.app.config.values import Address
from harness import outside

SERVER = ("--tls-cert", "server.pem", "--tls-key", "server.key")
TRUSTING = {"BATCHCTL_TLS_CA": "ca.pem"}


@pytest.fixture(autouse=True)
def certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name, issued in (
        ("server", authority.issue_cert("127.0.0.1")),
        ("client", authority.issue_cert("ann@example.org")),
        ("elsewhere", authority.issue_cert("batch.example.org")),
    ):
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")


@pytest.mark.parametrize("is_mutual", [False, True], ids=["TLS", "mutual TLS"])
def test_the_command_the_sdk_and_grpcurl_work(serve, cli, tmp_path, is_mutual):
    server = serve(*SERVER, "--require-token", *(["--tls-client-ca", "ca.pem"] * is_mutual), is_open=False)
    token, cert, key = (
        server.new_token("ann"),
        *([tmp_path / "client.pem", tmp_path / "client.key"] if is_mutual else ["", ""]),
    )
    env = {
        "BATCHCTL_SERVER": server.address,
        "BATCHCTL_TLS_CA": "ca.pem",
        "BATCHCTL_TLS_CLIENT_CERT": str(cert),
        "BATCHCTL_TLS_CLIENT_KEY": str(key),
    }
    tls = batchctl.Tls(ca=tmp_path / "ca.pem", cert=cert, key=key)

    result = cli("run", "echo", "hi", env=env | {"BATCHCTL_TOKEN": token})
    assert (result.stdout, result.stderr) == ("hi\n", "")
    assert "needs a token" in cli("ls", env=env, code=125).stderr

    with batchctl.Client(server.address, token=token, tls=tls) as client:
        assert client.submit("exit 7").wait().exit_code == 7

    async def from_asyncio():
        async with batchctl.AsyncClient(server.address, token=token, tls=tls) as client:
            return await client.job(1).get()

    assert asyncio.run(from_asyncio()).user == "ann"

    grpcurl = [outside.program("grpcurl"), "-cacert", "ca.pem", *(["-cert", cert, "-key", key] * is_mutual)]
    call = [
        "-H",
        f"authorization: Bearer {token}",
        "-d",
        '{"job_id": 1}',
        server.address,
        "jobs.v1.JobsService/TailLogs",
    ]
    assert b"hi" in subprocess.check_output([*grpcurl, *call], cwd=tmp_path)


@pytest.mark.parametrize(
    ("options", "cases"),
    [
        (SERVER, [({}, "BATCHCTL_TLS_CA"), ({"BATCHCTL_TLS": "on"}, "not trusted")]),
        ((*SERVER, "--tls-client-ca", "ca.pem"), [(TRUSTING, "BATCHCTL_TLS_CLIENT_CERT")]),
        (("--tls-cert", "elsewhere.pem", "--tls-key", "elsewhere.key"), [(TRUSTING, "another name")]),
        ((), [(TRUSTING, "BATCHCTL_TLS=off")]),
    ],
    ids=["plain text or an unknown authority", "no client certificate", "wrong name", "no TLS there"],
)
def test_a_client_that_does_not_match_gets_an_error_that_says_what_to_set(serve, cli, options, cases):
    server = serve(*options, is_open=False)
    for env, advice in cases:
        [line] = cli("ls", env=env | {"BATCHCTL_SERVER": server.address}, code=125).stderr.splitlines()
        assert advice in line
    assert len(server.output.splitlines()) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--tls-cert", "server.pem"), "both"),
        (("--tls-cert", "server.pem", "--tls-key", "missing.key"), "tls_key: cannot read"),
        (("--tls-cert", "server.pem", "--tls-key", "client.key"), "is not the key"),
        (("--tls-cert", "server.key", "--tls-key", "server.key"), "holds no certificate"),
        ((*SERVER, "--tls-client-ca", "server.key"), "tls_client_ca"),
    ],
)
def test_files_that_will_not_do_stop_serve_with_one_line(cli, options, words):
    [line] = cli("serve", "--listen", "127.0.0.1:0", *options, code=125).stderr.splitlines()
    assert words in line
    assert not cli.home.exists()


def test_a_server_on_demand_speaks_tls_if_the_last_did(serve, cli):
    serve(*SERVER, is_open=False).stop()
    address = cli("address", cwd="/").stdout.strip()
    cli("ls", env={"BATCHCTL_SERVER": address, "BATCHCTL_TLS_CA": "ca.pem"})


@pytest.mark.parametrize("settings", [{"allow_plaintext": True}, {"tls_cert": "a", "tls_key": "b"}])
def test_with_tls_or_allow_plaintext_any_address_passes_the_check(settings):
    assert Settings(listen=Address("0.0.0.0", 1), **settings).check() is None
