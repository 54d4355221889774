import itertools
import re
import socket
import ssl
import threading
from contextlib import ExitStack, closing, suppress

import pytest
import trustme
from standardwebhooks import Webhook

import batchctl
from batchctl.app.notifications import senders
from batchctl.v1 import notifier_service_pb2 as pb
from batchctl.v1.service_service_pb2 import CreateServiceRequest, DeleteServiceRequest
from batchctl.v1.service_service_pb2_grpc import ServiceServiceStub
from harness.conditions import until
from harness.dashboard import Dashboard
from harness.receiver import SILENCE, Receiver

_NUMBERS = itertools.count()


@pytest.fixture
def client(server):
    with batchctl.Client(home=server.home, start_server=False) as client:
        yield client


@pytest.fixture
def receiver():
    with closing(Receiver()) as receiver:
        yield receiver


@pytest.fixture
def make(client, receiver):
    """Makes a notifier, and returns its name and its secret."""
    with ExitStack() as stack:

        def make(url=receiver.url, **options):
            name = f"hook-{next(_NUMBERS)}"
            secret = client.create_notifier(name, url, **options).secret
            stack.callback(client.delete_notifier, name)
            return name, secret

        yield make


def listed(client, name):
    return next(one for one in client.notifiers() if one.name == name)


def delivered(client, name, receiver):
    """All that the notifier has queued so far."""
    until(lambda: not listed(client, name).pending)
    return [post.json for post in receiver.posts]


def test_an_array_gives_one_signed_notice_with_its_commonest_failure(server, client, make, receiver):
    name, secret = make()
    line = "case $BATCH_TASK_INDEX in 0) ;; 1) exit 9;; *) echo start; echo ValueError: no model; exit 1;; esac"
    job = client.submit(run=line, array=5, name="nightly", labels={"team": "a"}, notify=name)
    job.wait()
    [notice] = delivered(client, name, receiver)
    assert Webhook(secret).verify(receiver.posts[0].body, receiver.posts[0].headers) == notice
    data = notice["data"]
    assert (notice["type"], data["job_id"], data["name"]) == ("job.failed", job.id, "nightly")
    assert data["labels"] == {"team": "a"}
    assert data["tasks"] == {"total": 5, "succeeded": 1, "failed": 4, "cancelled": 0}
    assert data["commonest_failure"]["task_count"] == 3
    assert data["last_lines"] == ["start", "ValueError: no model"]
    assert data["url"] == f"{Dashboard(server).url}/jobs/{job.id}"
    assert (listed(client, name).state, listed(client, name).delivered) == (pb.NOTIFIER_STATE_OK, 1)


def test_a_notifier_reports_what_it_is_on_and_for_the_jobs_that_it_is_for(client, make, receiver):
    name, _ = make(on=["failed", "started"])
    client.submit(run="exit 1").wait()
    client.submit(run="true", notify=[name, name]).wait()
    assert [notice["type"] for notice in delivered(client, name, receiver)] == ["job.started"]
    for_all, _ = make(all_jobs=True)
    job = client.submit(run="true", hold=True, name="gone")
    job.delete()
    ours = [notice for notice in delivered(client, for_all, receiver) if notice["data"]["job_id"] == job.id]
    assert [(notice["type"], notice["data"]["name"]) for notice in ours] == [("job.cancelled", "gone")]


def test_notify_on_takes_a_list_with_commas(server, client, make, receiver):
    name, _ = make(on=["failed"])
    server.cli("run", "--notify", name, "--notify-on", "started,succeeded", "--", "true")
    assert [notice["type"] for notice in delivered(client, name, receiver)] == ["job.started", "job.succeeded"]


def test_a_pipeline_gives_one_notice_each_time_it_ends(client, make, receiver, tmp_path):
    name, _ = make()
    jobs = {
        "fetch": {"run": "true"},
        "train": {"run": f"ls {tmp_path}/data", "after": "fetch"},
        "publish": {"run": "true", "after": "train"},
        "alarm": {"run": "true", "after": ("fetch", "failed")},
    }
    pipeline = client.submit_pipeline({key: {**job, "notify": name} for key, job in jobs.items()})
    pipeline.wait()
    [notice] = delivered(client, name, receiver)
    assert notice["type"] == "pipeline.failed"
    assert notice["data"]["jobs"] == {"total": 3, "succeeded": 1, "failed": 2, "cancelled": 0}
    assert "(train)" in notice["data"]["failure"]
    assert "No such file" in notice["data"]["last_lines"][0]
    (tmp_path / "data").touch()
    pipeline.retry()
    pipeline.wait()
    assert [notice["type"] for notice in delivered(client, name, receiver)][1:] == ["pipeline.succeeded"]


def test_a_schedule_reports_its_jobs_and_a_refused_fire(client, make, receiver):
    name, _ = make()
    schedule = client.create_schedule("reporting", run="exit 1", name="other", every="24h", notify=name)
    schedule.trigger()
    notice = receiver.wait_for(1).json
    assert (notice["type"], notice["data"]["schedule"]) == ("job.failed", "reporting")
    service = client.create_service("gone", run="sleep 600", replicas=0)
    schedule.update(needs="gone")
    service.delete()
    for_all, _ = make(all_jobs=True)
    schedule.trigger()
    schedule.delete()
    delivered(client, name, receiver)
    assert [notice["type"] for notice in delivered(client, for_all, receiver)].count("schedule.failed") == 2


def test_a_service_reports_a_crash_and_its_end(server, client, make, receiver):
    name, _ = make()
    spec = {"name": "crashing", "replica": {"run": "echo no port; exit 1", "notify": [name]}}
    services = ServiceServiceStub(server.channel)
    services.CreateService(CreateServiceRequest(spec=spec))
    notice = receiver.wait_for(1).json
    services.DeleteService(DeleteServiceRequest(name="crashing"))
    assert (notice["type"], notice["data"]["last_lines"]) == ("service.failed", ["no port"])
    assert delivered(client, name, receiver)[-1]["type"] == "service.cancelled"


def test_an_answer_that_trickles_is_cut_off(monkeypatch):
    def trickle():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.sendall(b"HTTP/1.1 200 OK\r\nx: ")
            while not is_over.wait(0.01):
                connection.sendall(b"x")

    monkeypatch.setattr(senders, "TIMEOUT", 0.1)
    is_over = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        with pytest.raises(senders.NotDelivered, match="no answer within"):
            senders._post(f"http://127.0.0.1:{listener.getsockname()[1]}/", b"{}", {})
    is_over.set()


def test_a_webhook_to_the_servers_own_port_is_a_stranger_there(server, client, make):
    name, _ = make(f"{Dashboard(server).url}/batchctl.v1.JobService/ListJobs")
    with pytest.raises(batchctl.InvalidRequest, match="HTTP 401"):
        client.test_notifier(name)


def test_a_refused_notice_comes_again_with_its_id_and_blocks_no_other(client, make, receiver):
    name, secret = make()
    receiver.answer = lambda headers: 500 if len(receiver.posts) == 0 else 200
    first = client.submit(run="true", notify=name)
    refused = receiver.wait_for(1)
    first.delete()
    client.submit(run="exit 1", notify=name).wait()
    assert len(delivered(client, name, receiver)) == 3
    [again] = [post for post in receiver.posts[1:] if post.id == refused.id]
    assert Webhook(secret).verify(again.body, again.headers) == refused.json


@pytest.mark.parametrize("scheme", ["http", "json"])
def test_a_redirect_is_a_failure_that_shows_without_the_url(server, client, make, receiver, scheme):
    receiver.answer = lambda headers: 307
    name, _ = make(receiver.url.replace("http", scheme))
    with pytest.raises(batchctl.InvalidRequest, match=r"could not deliver.*HTTP 307") as caught:
        client.test_notifier(name)
    assert [post.path for post in receiver.posts] == ["/hook/s3cret"]
    notifier, page = listed(client, name), Dashboard(server).get("/notifiers").text
    assert notifier.state == pb.NOTIFIER_STATE_FAILING
    assert name in page
    assert "s3cret" not in f"{caught.value}{notifier}{page}{server.output}"


def test_people_get_text_through_apprise_in_which_users_text_stays_text(client, make, receiver):
    name, secret = make(f"json://{receiver.host}/")
    job = client.submit(
        run="printf '\\e[31m@everyone <!here> [a](b) <b>\\n'; exit 3", name="a\r\nBcc: x", array=2, notify=name
    )
    job.wait()
    [notice] = delivered(client, name, receiver)
    assert not secret
    assert notice["title"] == f"batchctl: job {job.id} (a  Bcc: x) failed"
    assert "2 tasks: 2 failed" in notice["message"]
    assert "\n  @|everyone <|!here> [a]|(b) <b>\n" in notice["message"].replace("\N{ZERO WIDTH SPACE}", "|")
    assert notice["message"].endswith(f"/jobs/{job.id}")


@pytest.mark.parametrize(
    "url",
    ["", "s3cret", "http://", "no://s3cret", *(f"http://{host}/s3cret" for host in ("h:99999", "h:", "[::1", "h/ "))],
)
def test_a_bad_url_is_refused_and_not_repeated(client, url):
    with pytest.raises(batchctl.InvalidRequest) as caught:
        client.create_notifier("bad", url)
    assert caught.value.field == "url"
    assert "s3cret" not in str(caught.value)


def test_a_job_cannot_name_a_notifier_that_does_not_exist(client):
    with pytest.raises(batchctl.NotFound, match="no notifier 'nobody'"):
        client.submit(run="true", notify="nobody")


def test_a_silent_receiver_delays_nothing_and_gets_its_notice_again_after_a_kill(cli, serve, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    server = serve(env={"SSL_CERT_FILE": str(tmp_path / "authority.pem")})
    with closing(Receiver(lambda headers: SILENCE, tls)) as receiver:
        secret = cli("notifier", "create", "ops", "-", "--on", "failed,succeeded", input=receiver.url).stdout.strip()
        server.submit("true", notify=["ops"])
        unanswered = receiver.wait_for(1)
        assert server.outcome(server.submit("exit 1", notify=["ops"])) == "FAILED"
        assert re.search(rf"https://{receiver.host} .* named +2 ", cli("notifier", "ls").stdout)
        server.kill()
        receiver.answer = lambda headers: 200
        server.start()
        receiver.wait_for(3)
    assert receiver.posts[1].id == unanswered.id != receiver.posts[2].id
    assert Webhook(secret).verify(receiver.posts[2].body, receiver.posts[2].headers)["type"] == "job.failed"


def test_users_may_make_webhooks_only_for_allowed_hosts_and_their_own_jobs(serve, receiver):
    server = serve("--set", f"notify_hosts={receiver.host}", "--set", "public_url=https://batch.example/")
    with (
        batchctl.Client(server.address, token=server.new_token("ann")) as ann,
        batchctl.Client(server.address, token=server.new_token("bob")) as bob,
    ):
        for url in ("http://127.0.0.1/", f"json://{receiver.host}/", f"http://{receiver.host}@127.0.0.1/"):
            with pytest.raises(batchctl.Denied, match="notify_hosts"):
                ann.create_notifier("hers", url)
        ann.create_notifier("hers", receiver.url, all_jobs=True)
        for refused in (bob.test_notifier, bob.delete_notifier, lambda name: bob.submit(run="true", notify=name)):
            with pytest.raises(batchctl.Denied, match="belongs to 'ann'"):
                refused("hers")
        bob.submit(run="true").wait()
        job = ann.submit(run="true")
        job.wait()
        urls = [notice["data"]["url"] for notice in delivered(ann, "hers", receiver)]
        assert urls == [f"https://batch.example/jobs/{job.id}"]
