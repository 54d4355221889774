"""The blob store, through its RPCs: who has what, the quota, resuming, and for how long a blob is kept."""

import hashlib
import io
import os
import queue
import tarfile
from contextlib import contextmanager, suppress

import grpc
import pytest

from batchctl import Client, InvalidRequest, LimitReached, trees
from batchctl.app.files.snapshots import _from_archive
from batchctl.client import blobs
from batchctl.client.wire.transports import iterate_blocking, run_blocking
from batchctl.v1 import blob_service_pb2 as pb
from batchctl.v1.blob_service_pb2_grpc import BlobServiceStub
from batchctl.v1.spec_pb2 import JobSpec
from harness.cli import Cli
from harness.conditions import WAIT_TIMEOUT, until
from harness.server import Server, refused

MIB = 1024**2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(cli := Cli(tmp_path_factory.mktemp("blobs")), "--set", "blob_quota=8MiB")
    yield server
    server.stop(kill=True)
    cli.clean_up()


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "code").mkdir()
    return tmp_path / "code"


@pytest.fixture
def new_user(server):
    users = []

    def make():
        users.append(User(server))
        return users[-1]

    yield make
    for user in users:
        user.client.close()


class User:
    def __init__(self, server):
        token = server.new_token(f"u{os.urandom(4).hex()}")
        self.client = Client(server.address, token=token)
        self.connection = self.client._inner._connection
        self._stub, self._how = BlobServiceStub(server.channel), {"metadata": [("authorization", f"Bearer {token}")]}

    def missing(self, **hashes):
        pages = self._stub.FindMissingBlobs(pb.FindMissingBlobsRequest(**hashes), **self._how)
        return {digest: length for page in pages for digest, length in page.received_bytes.items()}

    def write(self, content, **how):
        self.send([piece_of(content, **how)])

    def write_as(self, fingerprint, *contents):
        self.send(*([piece_of(one, fingerprint=fingerprint)] for one in contents))

    def send(self, *messages):
        self._stub.WriteBlobs((pb.WriteBlobsRequest(pieces=pieces) for pieces in messages), **self._how)

    @contextmanager
    def pausing_between(self, first, last):
        requests = queue.SimpleQueue()
        requests.put(pb.WriteBlobsRequest(pieces=[first]))
        call = self._stub.WriteBlobs.future(iter(requests.get, None), **self._how)
        try:
            yield
        finally:
            requests.put(pb.WriteBlobsRequest(pieces=[last]))
            requests.put(None)
        call.result()

    def read(self, sha256, **fields):
        pieces = self._stub.ReadBlob(pb.ReadBlobRequest(sha256=sha256, **fields), **self._how)
        return b"".join(piece.data for piece in pieces)

    @property
    def usage(self):
        return self._stub.GetBlobUsage(pb.GetBlobUsageRequest(), **self._how).used_bytes


def sha(content):
    return hashlib.sha256(content).hexdigest()


def piece_of(content, start=0, end=None, sha256=None, fingerprint=""):
    fields = {"size": len(content), "offset": start, "data": content[start:end], "fingerprint": fingerprint}
    return pb.BlobPiece(sha256=sha256 or sha(content), **fields)


def is_stored(home, content):
    return (home / "blobs" / sha(content)).exists()


@contextmanager
def slow_upload(server):
    """Yields a tree whose only file is still arriving."""
    stub, requests, tree = (
        BlobServiceStub(server.channel),
        queue.SimpleQueue(),
        b"100644 4 %b f\0" % sha(b"slow").encode(),
    )
    requests.put(pb.WriteBlobsRequest(pieces=[pb.BlobPiece(sha256=sha(b"slow"), size=4, data=b"sl")]))
    call = stub.WriteBlobs.future(iter(requests.get, None))
    until(lambda: list(server.home.glob("blobs/unfinished/*/*")))
    stub.WriteBlobs(iter([pb.WriteBlobsRequest(pieces=[pb.BlobPiece(sha256=sha(tree), size=len(tree), data=tree)])]))
    list(stub.FindMissingBlobs(pb.FindMissingBlobsRequest(trees=[sha(tree)])))
    try:
        yield tree
    finally:
        requests.put(None)
        call.result()


def test_a_blob_is_put_read_and_deleted(server, new_user):
    user = new_user()
    for content in (b"", os.urandom(3 * MIB + 1)):
        digest = run_blocking(blobs.put(user.connection, blobs.content_of(content)))
        assert b"".join(iterate_blocking(blobs.read(user.connection, pb.ReadBlobRequest(sha256=digest)))) == content
        assert user.usage == len(content)
        run_blocking(blobs.delete(user.connection, digest))
        assert (user.missing(blobs=[digest]), user.usage, is_stored(server.home, content)) == ({digest: 0}, 0, False)


def test_several_blobs_are_read_together_from_any_offset(new_user):
    user, other_user, contents = new_user(), new_user(), [os.urandom(size) for size in (5, 0, MIB, 7)]
    for content in contents:
        user.write(content)
    other_user.write(contents[0])
    first, *others = map(sha, contents)

    for offset in (0, 5, MIB + 6, MIB + 12):
        assert user.read(first, followed_by=others, offset=offset) == b"".join(contents)[offset:]
    with refused("NOT_FOUND"):
        other_user.read(first, followed_by=others)


def test_knowing_a_hash_gives_nothing_of_another_users(server, new_user, code):
    ann, bob, secret = new_user(), new_user(), os.urandom(10)
    (code / "secret").write_bytes(secret)
    job = ann.client.submit("true", upload=code, hold=True)
    theirs, forged = job.get().spec.workdir_tree, b"100644 10 %b loot\0" % sha(secret).encode()
    bob.write(forged)

    assert bob.missing(blobs=[sha(secret)], trees=[theirs]) == {sha(secret): 0, theirs: 0}
    for fields in ({}, {"job_id": job.id}):
        with refused("NOT_FOUND"):
            bob.read(sha(secret), **fields)
    for tree in (theirs, sha(forged)):
        with pytest.raises(Exception, match="not on the server"):
            bob.client.submit("cat *", spec=JobSpec(workdir_tree=tree))
    with refused("UNAVAILABLE", "lacks the first"):
        bob.write(secret, start=10)

    bob.write(secret)
    job.delete()
    assert (bob.read(sha(secret)), ann.usage) == (secret, 0)


def test_a_broken_upload_goes_on_where_it_ended_even_under_another_server(server, new_user, code):
    user, content, sent = new_user(), os.urandom(2 * MIB), []
    (code / "large").write_bytes(content)
    user.write(content, end=2 * MIB - 1000)
    address = server.address
    server.kill()
    server.start("--listen", address, "--set", "blob_quota=8MiB")
    user.connection.on_upload = sent.append

    job = user.client.submit("sha256sum large", upload=code)

    assert sent[-1].done_bytes < 2000
    job.wait(WAIT_TIMEOUT, check=True)
    assert b"".join(job.logs()).split()[0].decode() == sha(content)
    assert not list(server.home.glob("blobs/unfinished/*/*"))


def test_a_server_that_stops_keeps_the_whole_blobs_of_an_open_stream(server, new_user):
    user, content, address = new_user(), os.urandom(MIB), server.address

    with suppress(grpc.RpcError), user.pausing_between(piece_of(content), piece_of(b"")):
        until(lambda: [path.stat().st_size for path in server.home.glob(f"blobs/unfinished/*/{sha(content)}")] == [MIB])
        server.stop()
    server.start("--listen", address, "--set", "blob_quota=8MiB")

    sent, wanted = [], pb.FindMissingBlobsRequest(blobs=[sha(content)])
    run_blocking(blobs.Sender(user.connection, sent.append).send(wanted, lambda: [blobs.content_of(content)]))
    assert sum(progress.done_bytes for progress in sent) <= 1


def test_a_file_that_changes_after_it_was_hashed_is_named(new_user):
    changed = blobs.content_of(b"after")._replace(sha256=sha(b"before"), name="train.py")
    with pytest.raises(InvalidRequest, match=r"'train\.py' changed while it was being sent"):
        run_blocking(blobs.put(new_user().connection, changed))


def test_content_that_does_not_match_its_hash_is_not_kept(server, new_user):
    user = new_user()
    with refused("INVALID_ARGUMENT", "another hash"):
        user.write(b"other", sha256=sha(b"claimed"))
    with refused("INVALID_ARGUMENT", "no SHA-256"):
        user.write(b"other", sha256="../batchctl.db")
    user.write(escaping := b"100644 0 %b ../x\0" % sha(b"").encode())
    with refused("INVALID_ARGUMENT", "no valid tree"):
        user.missing(trees=[sha(escaping)])
    assert user.missing(blobs=[sha(b"claimed")]) == {sha(b"claimed"): 0}


def test_a_blob_that_fails_its_hash_does_not_break_another_stream_with_its_fingerprint(server, new_user):
    user, one, other, shared = new_user(), os.urandom(MIB), os.urandom(MIB), {"fingerprint": sha(b"shared")}

    with user.pausing_between(piece_of(one, end=MIB // 2, **shared), piece_of(one, start=MIB // 2, **shared)):
        until(lambda: any(path.stat().st_size for path in server.home.glob(f"blobs/unfinished/*/{sha(b'shared')}.*")))
        with refused("INVALID_ARGUMENT", "another hash"):
            user.write(other, start=1000, **shared)

    assert user.read(sha(one)) == one


def test_no_name_or_size_of_a_piece_is_a_way_past_the_quota(new_user):
    user, stored = new_user(), [os.urandom(MIB * 5 // 2) for _ in range(3)]
    for content in stored:
        user.write(content)
    with refused("RESOURCE_EXHAUSTED", "quota"):
        user.write_as(sha(stored[0]), os.urandom(MIB))
    for name in (sha(new := os.urandom(MIB)), sha(stored[0])):
        with refused("RESOURCE_EXHAUSTED", "quota"):
            user.send([piece_of(new), piece_of(b"", sha256=sha(b"wrong")), piece_of(b"", sha256=name)])
    with refused("INVALID_ARGUMENT", "different sizes"):
        user.write_as(sha(b""), b"small", os.urandom(MIB))
    with refused("INVALID_ARGUMENT", "no SHA-256"):
        user.write_as("../x", b"small")
    with refused("RESOURCE_EXHAUSTED", "quota"):
        user.missing(fingerprints={sha(b""): 16 * MIB})
    assert user.usage == sum(map(len, stored))


def test_a_damaged_blob_fails_its_task_and_is_sent_again(server, new_user, code):
    user, content = new_user(), os.urandom(10)
    (code / "file").write_bytes(content)
    job = user.client.submit("true", upload=code, hold=True)
    (server.home / "blobs" / sha(content)).write_bytes(bytes(10))
    job.release()

    assert "'file' does not match its checksum" in job.wait(WAIT_TIMEOUT).failure.message
    user.client.submit("true", upload=code).wait(WAIT_TIMEOUT, check=True)


def test_the_quota_refuses_an_upload_before_it_is_sent_and_fails_an_output(new_user, code):
    user = new_user()
    (code / "large").write_bytes(bytes(9 * MIB))
    with pytest.raises(LimitReached, match="blob_quota"):
        user.client.submit("true", upload=code)
    assert user.usage == 0

    (code / "large").unlink()
    job = user.client.submit('head -c 9M /dev/zero > "$BATCH_OUTPUT"', upload=code, output_dir=code / "out")
    assert "quota" in (message := job.wait(WAIT_TIMEOUT).failure.message)
    assert os.path.getsize(message.split("kept in ")[1].strip("'") + "/0") == 9 * MIB


def test_uploads_outputs_and_artifacts_share_one_blob_which_goes_with_the_last_job(server, new_user, code):
    user, content = new_user(), os.urandom(MIB)
    (code / "model").write_bytes(content)
    options = {"upload": code, "artifacts": "model", "output_dir": code.parent / "out"}
    jobs = [user.client.submit('cp model "$BATCH_OUTPUT"', **options) for _ in range(2)]
    for job in jobs:
        job.wait(WAIT_TIMEOUT, check=True)
    until(lambda: not list(server.home.glob("logs/*/*.artifacts/data")))

    assert user.usage < MIB + 1000
    jobs[0].delete()
    assert b"".join(jobs[1].read_artifact("model")) == jobs[1].download_outputs()[0].read_bytes() == content
    jobs[1].delete()
    assert (user.usage, is_stored(server.home, content)) == (0, False)


def test_retention_and_time_remove_blobs_and_a_backup_keeps_what_jobs_need(serve, cli, code):
    server = serve("--set", "keep_logs_for=1s", "--set", "unused_blob_timeout=2s")
    with Client(server.address) as client, slow_upload(server) as tree:
        (code / "file").write_bytes(b"waits")
        waiting = client.submit("cat file", upload=code, hold=True).id
        run_blocking(blobs.put(client._inner._connection, blobs.content_of(b"abandoned")))
        client.submit("head -c 1M /dev/zero > zeros", artifacts="zeros")
        until(lambda: is_stored(server.home, bytes(MIB)))
        cli("backup", "saved.tar")
        until(lambda: not is_stored(server.home, bytes(MIB)) and not is_stored(server.home, b"abandoned"))
        assert is_stored(server.home, tree)
    server.stop()
    (server.home / "blobs" / sha(b"waits")).unlink()

    cli("restore", "saved.tar")
    server.start()
    cli("release", waiting)

    assert (server.outcome(waiting), server.log(waiting)) == ("SUCCEEDED", b"waits")


def test_a_snapshot_of_format_1_becomes_a_tree(code):
    (code / "a").mkdir()
    (code / "a/run").write_text("text")
    (code / "a.link").symlink_to("a")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name in ("a", "a.link"):
            archive.add(code / name, name)

    tree, contents = _from_archive(packed.getvalue())

    assert [entry.name for entry in trees.read(io.BytesIO(tree))] == ["a.link", "a", "a/run"]
    assert contents == {sha(b"text"): b"text"}
