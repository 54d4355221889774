"""Who gets into the dashboard, and from where."""

import http.client
import os
import re
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack

import pytest
import trustme

from batchctl.app.config.values import Address
from batchctl.v1.token_service_pb2 import DeleteTokenRequest
from batchctl.v1.token_service_pb2_grpc import TokenServiceStub
from batchctl.web.server import ROUTES
from harness.dashboard import Dashboard

_AS_NOBODY = """
import encodings.idna, http.client, os, sys
os.setuid(65534)
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("GET", "/", headers={"x-forwarded-for": sys.argv[2]})
print(connection.getresponse().status)
"""


def statuses(web, method, job_id, **headers):
    """Of every route that the server has, but for those that are open to all."""
    paths = [route.path for route in ROUTES if method in route.methods]
    paths = [path.replace("{job_id}", str(job_id)) for path in paths if not path.startswith(("/static", "/log"))]
    assert len(paths) >= 5
    return {(web.post if method == "POST" else web.get)(re.sub("{.*?}", "0", path), **headers).status for path in paths}


@pytest.fixture
def held(server, client):
    job_id = client.submit_pipeline({"only": {"run": "true", "hold": True}}).job_id("only")
    yield job_id
    assert server.job(job_id).held
    server.cancel(job_id)


def test_another_os_user_needs_a_token_whoever_it_says_it_forwards_for(web):
    if os.geteuid() != 0:
        pytest.skip("needs root, to call as another user")
    with socket.create_connection(Address.parse(web.address)) as own:
        forged = str(Address(*own.getsockname()))
        assert subprocess.check_output([sys.executable, "-c", _AS_NOBODY, web.address, forged]) == b"401\n"


def test_under_a_name_that_any_site_could_have_the_own_user_needs_a_token(web, held):
    rebound = {"host": "rebound.example", "origin": "http://rebound.example"}
    assert statuses(web, "GET", held, **rebound) | statuses(web, "POST", held, **rebound) == {401}
    assert web.get("/", host="localhost:1234").status == 200


@pytest.mark.parametrize(
    "headers",
    [{"origin": "http://127.0.0.1:1"}, {"origin": "null"}, {"sec_fetch_site": "same-site", "sec_fetch_dest": "iframe"}],
    ids=str,
)
def test_another_origin_is_refused_everywhere(web, held, headers):
    assert statuses(web, "GET", held, **headers) | statuses(web, "POST", held, **headers) == {403}


@pytest.mark.parametrize("missing", ["origin", "x_batchctl_action"])
def test_an_action_must_show_that_it_comes_from_our_pages(web, held, missing):
    assert statuses(web, "POST", held, **{missing: None}) == {403}
    assert web.get(f"/jobs/{held}/cancel").status == 405


def test_every_reply_forbids_inline_scripts_and_framing(web):
    for path in ("/", "/nowhere", "/jobs/x"):
        policy = web.get(path).headers["content-security-policy"]
        assert "script-src 'self';" in policy
        assert "frame-ancestors 'none'" in policy


def test_readers_and_other_users_get_no_buttons_and_cannot_act(server, web, held):
    assert "Release" in web.get(f"/jobs/{held}").text
    for name, role in (("web-reader", "READ_ONLY"), ("web-writer", "READ_WRITE")):
        cookie = web.log_in(server.new_token(name, role))
        assert "Release" not in web.page(f"/jobs/{held}", cookie=cookie).text
        assert "Cancel" not in web.page(f"/jobs/{held}/pipeline", cookie=cookie).text
        assert "Drain" not in web.page("/nodes", cookie=cookie).text
        assert statuses(web, "POST", held, cookie=cookie) - {404} == {403}  # There is no schedule to act on.


def test_a_session_is_no_token_and_ends_with_its_own(server, web):
    token, named = server.new_token("web-brief"), {"host": "batch.example"}
    cookie = web.log_in(token)
    assert token not in cookie
    assert web.get("/", authorization=f"Bearer {cookie.partition('=')[2]}").status == 401
    assert web.get("/", authorization=f"Bearer {token}", **named).status == 200
    assert web.get("/", cookie=cookie[:-1] + "é", **named).status == 401

    with web.stream("/changes", cookie=cookie, **named) as changes:
        assert changes.readline() == b"data: changed\n"
        TokenServiceStub(server.channel).DeleteToken(DeleteTokenRequest(name="web-brief"))
        with pytest.raises(http.client.IncompleteRead):
            changes.read()
    server.new_token("web-brief")
    assert web.get("/", cookie=cookie, **named).status == 401


def test_a_cookie_that_another_port_has_received_is_useless(server, web, held):
    reply = web.post("/login", f"token={server.new_token('web-overheard', 'ADMIN')}")
    cookie, key = reply.headers["set-cookie"].partition(";")[0], reply.headers["x-batchctl-session"]
    replay = {"cookie": cookie, "x_batchctl_session": None}

    assert statuses(web, "GET", held, **replay) | statuses(web, "POST", held, **replay) == {401}
    web.post("/logout", **replay)
    assert web.get(f"/?session={key}", **replay).status == 200
    assert web.get(f"/?session={key}", host="batch.example").status == 401


def test_a_forwarded_request_is_not_the_servers_own_user(web):
    assert [web.get("/", **headers).status for headers in ({}, {"x_forwarded_for": "192.0.2.1"})] == [200, 401]


def test_a_logout_ends_its_own_session_with_its_streams_and_no_other(server, web):
    token, named = server.new_token("web-twice"), {"host": "batch.example"}
    ended, other = web.log_in(token), web.log_in(token)
    with web.stream("/changes", cookie=ended, **named) as changes:
        assert changes.readline() == b"data: changed\n"
        assert web.post("/logout", cookie=ended).status == 204
        with pytest.raises(http.client.IncompleteRead):
            changes.read()
    assert [web.get("/", cookie=cookie, **named).status for cookie in (ended, other)] == [401, 200]


def test_one_caller_cannot_take_every_stream_or_connection(serve):
    server = serve("--set", "max_streams=6")
    web, job_id = Dashboard(server), server.wait(server.submit("echo hi")).job_id
    greedy, other = (f"Bearer {server.new_token(name, 'READ_ONLY')}" for name in ("greedy", "other"))
    with ExitStack() as stack:
        streams = [stack.enter_context(web.stream("/changes", authorization=greedy)) for _ in range(6)]
        assert [stream.status for stream in streams] == [200] * 3 + [429] * 3
        silent = [stack.enter_context(socket.create_connection(Address.parse(web.address))) for _ in range(300)]
        assert silent[0].recv(1) == b""
        log = f"/jobs/{job_id}/tasks/0/log"
        assert [web.get(log, authorization=who).status for who in (greedy, other, None)] == [429, 200, 200]
        assert web.get("/", authorization=greedy).status == 200
        server.submit("true")
        assert [streams[0].readline() for _ in range(3)][2] == b"data: changed\n"


def test_a_login_form_that_is_too_large_is_refused(web):
    reply = web.post("/login", "token=" + "x" * 5000)
    assert (reply.status, "too long" in reply.text) == (400, True)


def test_secrets_and_the_inherited_environment_are_on_no_page(server, web):
    env = {"KEY": "secret-value", "INHERITED": "inherited-value"}
    job_id = server.cli.submit("--secret", "KEY", "--env", "SHOWN=shown-value", "--array", 2, "false", env=env)
    server.wait(job_id)
    server.cli("pool", "create", "web-secret", "--size", 1, "--secret", "KEY", "-c", "sleep 600", env=env)
    pool = web.page("/pools/web-secret").html
    server.cli("pool", "rm", "web-secret")
    tabs = ("", "/tasks", "/tasks/0", "/timeline", "/spec", "/events")
    pages = pool + "".join(web.page(f"/jobs/{job_id}{tab}").html for tab in tabs)
    assert [word for word in ("shown-value", "KEY", "INHERITED", *env.values()) if word in pages] == [
        "shown-value",
        "KEY",
    ]


def test_mutual_tls_and_tokens_are_demanded_as_for_grpc_and_a_session_outlives_a_restart(serve, tmp_path):
    authority, client = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(client)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    tls = ("--tls-cert", "own.pem", "--tls-key", "own.pem", "--tls-client-ca", "ca.pem")
    server = serve(*tls, "--require-token", is_open=False)
    web = Dashboard(server, client)
    assert web.url.startswith("https://")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        web.get("/")

    authority.issue_cert("ann@example.org").configure_cert(client)
    assert statuses(web, "GET", 1) == {401}
    cookie = web.post("/login", f"token={server.new_token('ann')}").headers["set-cookie"]
    assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(cookie.split("; "))
    ended = web.log_in(server.new_token("bob"))
    assert web.post("/logout", cookie=ended).status == 204
    server.stop()
    server.start()
    assert Dashboard(server, client).get("/", cookie=ended).status == 401
    assert "No jobs yet" in Dashboard(server, client).get("/", cookie=cookie.partition(";")[0]).text
