"""Inputs and outputs in a bucket."""

import os
import sys
import threading
from collections import Counter

import pytest

from batchctl import Client, InvalidRequest, NothingToDo
from batchctl.v1.spec_pb2 import JobSpec, Volume
from harness.conditions import WAIT_TIMEOUT, until
from harness.object_storage import BUCKET, KEY, SECRET, UPPER, Proxy, error

pytestmark = pytest.mark.xdist_group("one S3")
WORKER = """
import pathlib, batchctl.worker
for task in batchctl.worker.tasks():
    pathlib.Path(task.output).write_text(pathlib.Path(task.input).read_text().upper())
"""


def failure_of(job):
    return job.wait(WAIT_TIMEOUT).failure.message


def listing(*keys):
    found = (
        f"<Contents><Key>{key}</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        for key in keys
    )
    return f"<ListBucketResult>{''.join(found)}</ListBucketResult>"


def test_the_command_takes_a_bucket_to_a_bucket_whatever_the_keys(local_server, seaweed, s3, cli):
    names = ["a b.txt", "100%.txt", "a%20b.txt", "a+b.txt", "x..y/é #?[1].txt", "-rf/$(id).txt"]
    s3.put({f"in/{name}": name for name in names} | {"in/empty.txt": "", "in/no.jpg": "x", "in/.hidden/a.txt": "x"})
    for marker in ("", "x..y/", "folder.txt/"):
        seaweed.request("PUT", f"/{s3.prefix}/in/{marker}")
    env = {name: os.environ[name] for name in os.environ if name.startswith("AWS_")}
    command = f'test -f "$BATCH_INPUT" && {UPPER} && echo . >> "$BATCH_OUTPUT"'
    places = "--each-file", f"{s3.url}/in/**/*.txt", "--output-dir", f"{s3.url}/out/"

    done = cli("run", *places, "--", "sh", "-c", command, env=env | {"BATCHCTL_HOME": str(local_server.home)})

    expected = {name: f"{name.encode().upper().decode()}.\n" for name in names}
    assert s3.contents() == expected | {"empty.txt": ".\n"}
    assert "folder.txt' is left out: it only marks a folder" in done.stderr


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("in/*", "a.txt b.csv"),
        ("in/a.txt", "a.txt"),
        ("in/*/*.txt", "x/c.txt"),
        ("in/**/y/**", "x/y/d.txt"),
        ("in/{x/c,a}.txt", "a.txt x/c.txt"),
    ],
)
def test_a_pattern_matches_keys_as_it_would_files(client, s3, pattern, expected):
    s3.put(dict.fromkeys(("in/a.txt", "in/b.csv", "in/x/c.txt", "in/x/y/d.txt", "inner/e.txt"), "x"))
    s3.run(client, each_file=f"{s3.url}/{pattern}")
    assert sorted(s3.contents()) == expected.split()


@pytest.mark.parametrize("key", ["in/../../up.txt", "in//twice.txt", "in/./dot.txt", "in/tab\tstop.txt"])
def test_a_key_that_is_no_path_is_refused_by_name(client, s3, proxy, key):
    proxy.fault = lambda *_: (200, listing(f"{s3.prefix}/in/fine.txt", f"{s3.prefix}/{key}"))
    with pytest.raises(InvalidRequest, match=r"no file can have that name\. Rename it, or name a prefix") as refusal:
        s3.submit(client)
    assert repr(key)[1:] in str(refusal.value)


def test_a_key_with_a_leading_slash_is_not_taken_for_another(client, s3, proxy):
    proxy.fault = lambda *_: (200, listing("/a.txt", "a.txt"))
    with pytest.raises(InvalidRequest, match="is there twice"):
        s3.submit(client, each_file=f"s3://{BUCKET}/**")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"each_file": "s3://"}, "names no"),
        ({"each_file": "{url}/in/"}, "matches every object below it"),
        ({"each_file": "{url}/in/*.png"}, "no object matches"),
        ({"each_file": "s3://absent/*"}, "NoSuchBucket"),
        ({"output_dir": "{url}/in/"}, "would overwrite its input"),
        ({"output_dir": "{url}/../out"}, "`..`"),
        ({"secrets": {"AWS_SECRET_ACCESS_KEY": "wrong"}}, "SignatureDoesNotMatch"),
        ({"secrets": {"AWS_SESSION_TOKEN": "two\nlines"}}, "stray characters"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(client, s3, options, words):
    s3.put({"in/a.txt": "a"})
    with pytest.raises(InvalidRequest, match=words):
        s3.submit(
            client,
            **{name: one.format(url=s3.url) if isinstance(one, str) else one for name, one in options.items()},
        )


def test_without_the_extra_the_error_names_it(client, s3, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(InvalidRequest, match=r"pip install .*\[s3\]"):
        s3.submit(client)


def test_either_side_may_be_a_directory(client, s3, tmp_path):
    s3.put({"in/sub/a.txt": "a"})
    s3.run(client, output_dir="local")
    s3.run(client, 'ln -s "$BATCH_INPUT" "$BATCH_OUTPUT"', each_file="local/**")
    assert (tmp_path / "local/sub/a.txt").read_text() == s3.contents()["sub/a.txt"] == "A"
    for sides in ({"output_dir": "local"}, {"each_file": "local/**"}):
        with pytest.raises(NothingToDo):
            s3.submit(client, skip_existing=True, **sides)


def test_an_input_needs_no_output_and_a_line_that_is_a_url_stays_text(client, s3):
    s3.put({"in/a.txt": "text"})
    fetched = client.submit('cat "$BATCH_INPUT"', each_file=f"{s3.url}/in/*")
    named = client.submit('echo "$BATCH_INPUT"', inputs=[f"{s3.url}/in/a.txt"])
    assert [b"".join(job.logs(follow=True)).decode() for job in (fetched, named)] == ["text", f"{s3.url}/in/a.txt\n"]


@pytest.mark.parametrize("name", ['"$BATCH_OUTPUT"', '"$BATCH_OUTPUT.gz"', '"${BATCH_OUTPUT%.*}.png"'])
def test_skip_existing_runs_only_what_is_new(client, s3, name):
    command, inside = f'cp "$BATCH_INPUT" {name}', {"output_dir": f"{s3.url}/in/out", "skip_existing": True}
    s3.put({"in/a.txt": "a", "in/sub/b.txt": "b"})
    s3.run(client, command, **inside)
    s3.put({"in/sub/c.txt": "c"})
    assert s3.run(client, command, **inside).tasks.succeeded == 1


def test_a_listing_is_read_to_its_last_page(client, s3, proxy):
    def page(method, path):
        if "list-type" in path:
            number = int(path.partition("continuation-token=")[2].partition("&")[0] or 0)
            more = f"<NextContinuationToken>{number + 1}</NextContinuationToken>" * (number < 2)
            return 200, listing(f"{s3.prefix}/in/{number}").replace("<Contents>", f"{more}<Contents>")
        return None

    s3.put({f"in/{number}": "x" for number in range(3)})
    proxy.fault = page
    assert s3.run(client).tasks.succeeded == 3


def test_throttled_and_dropped_requests_are_repeated(client, s3, proxy):
    s3.put({"in/a.txt": "a"})
    tries, faults = Counter(), {1: error(503, "SlowDown"), 2: error(429, "TooManyRequests")}
    proxy.fault = lambda *request: tries.update([request]) or faults.get(tries[request])
    s3.run(client)
    assert s3.contents() == {"a.txt": "A"}
    assert list(tries.values()) == [3, 3, 3]

    tries.clear()
    faults = {1: Proxy.HANG_UP}
    s3.run(client, output_dir=f"{s3.url}/again")
    assert s3.contents("again") == {"a.txt": "A"}


def test_a_failed_fetch_or_task_stores_nothing_and_is_retried(client, s3, proxy):
    s3.put({"in/a.txt": "a"})
    faults = [error(403, "AccessDenied")]
    proxy.fault = lambda method, path: faults.pop() if faults and path.endswith("in/a.txt") else None
    s3.run(client, f'{UPPER}; [ "$BATCH_TASK_RETRY_ATTEMPT" = 2 ]', retries=2, retry_delay=0)
    assert [method for method, _ in proxy.requests].count("PUT") == 1


def test_a_large_output_whose_upload_breaks_does_not_appear(client, seaweed, s3, proxy):
    s3.put({"in/a.txt": "a"})
    command, size = 'head -c 9000000 /dev/zero > "$BATCH_OUTPUT"', 9_000_000
    proxy.fault = lambda method, path: Proxy.HANG_UP if "partNumber=2" in path else None
    job = s3.submit(client, command, env={"AWS_MAX_ATTEMPTS": "2"})
    assert f"cannot store its output: there is no answer from '{proxy.url}'" in (message := failure_of(job))
    assert os.path.getsize(f"{message.split()[-1][1:-1]}/a.txt") == size
    assert s3.contents() == {}
    assert s3.prefix not in seaweed.request("GET", "?uploads=")

    proxy.fault = lambda *_: None
    job.retry().wait(WAIT_TIMEOUT, check=True)
    s3.run(client, f'[ "$(wc -c < "$BATCH_INPUT")" = {size} ]', each_file=f"{s3.url}/out/*", output_dir=None)


@pytest.mark.parametrize("can_delete", [True, False])
def test_an_output_of_several_files_counts_only_when_all_are_stored(client, s3, proxy, can_delete):
    s3.put({"in/a.txt": "a"})
    command = 'mkdir "$BATCH_OUTPUT"; for n in 1 2 3; do echo $n > "$BATCH_OUTPUT/$n"; done'

    def deny(method, path):
        is_deletion = method == "DELETE" or "?delete" in path
        return error(403, "AccessDenied") if path.endswith("a.txt/2") or (is_deletion and not can_delete) else None

    proxy.fault = deny
    assert "AccessDenied" in failure_of(s3.submit(client, command))
    assert not (can_delete and s3.contents())

    proxy.fault = lambda *_: None
    s3.run(client, command, skip_existing=True)
    assert sorted(s3.contents()) == ["a.txt/1", "a.txt/2", "a.txt/3"]
    with pytest.raises(NothingToDo):
        s3.submit(client, command, skip_existing=True)


def test_an_output_replaces_an_earlier_runs_but_not_another_tasks_or_an_input(client, s3):
    s3.put({"in/cat.jpg": "one", "in/cat.png": "two", "out/cat.jpg": "old"})
    s3.run(client, f'{UPPER}; echo same > "$(dirname "$BATCH_OUTPUT")/shared"')
    assert s3.contents() == {"cat.jpg": "ONE", "cat.png": "TWO", "shared": "same\n"}
    assert "has published" in failure_of(s3.submit(client, 'cp "$BATCH_INPUT" "${BATCH_OUTPUT%.*}.webp"'))
    s3.put({"in/in/cat.jpg": "three"})
    assert "among the inputs" in failure_of(s3.submit(client, output_dir=s3.url))
    assert s3.contents("in")["cat.jpg"] == "one"


def test_the_next_input_is_fetched_while_a_task_runs(client, s3, proxy, gate):
    s3.put({"in/a.txt": "a", "in/b.txt": "b"})
    job = s3.submit(client, f'case "$BATCH_INPUT" in */a.txt) {gate} ;; esac; {UPPER}', max_parallel=1)
    fetch = "GET", f"/{BUCKET}/{s3.prefix}/in/b.txt"
    until(lambda: fetch in proxy.requests)
    gate.open()
    job.wait(WAIT_TIMEOUT, check=True)
    assert proxy.requests.count(fetch) == 1


def test_a_job_whose_upload_hangs_can_be_cancelled(client, s3, proxy):
    s3.put({"in/a.txt": "a"})
    released = threading.Event()
    proxy.fault = lambda method, _: released.wait() and Proxy.HANG_UP if method == "PUT" else None
    job = s3.submit(client)
    try:
        until(lambda: any(method == "PUT" for method, _ in proxy.requests))
        job.cancel()
        assert job.wait(WAIT_TIMEOUT).tasks.cancelled == 1
    finally:
        released.set()


def test_a_pool_takes_objects_with_the_credentials_of_each_job(client, s3, monkeypatch):
    s3.put({f"in/{number}.txt": f"n{number}" for number in range(20)})
    with monkeypatch.context() as without:
        without.delenv("AWS_SECRET_ACCESS_KEY")
        pool = client.create_pool("of-objects", [sys.executable, "-c", WORKER], size=1)
    try:
        s3.run(client, None, pool="of-objects")
    finally:
        pool.delete()
    assert s3.contents() == {f"{number}.txt": f"N{number}" for number in range(20)}


def test_a_schedule_lists_the_bucket_each_time(client, s3):
    places = {"each_file": f"{s3.url}/in/*", "output_dir": f"{s3.url}/out", "skip_existing": True}
    schedule = client.create_schedule("of-objects", UPPER, cron="0 0 1 1 *", **places)
    try:
        for name in "ab":
            s3.put({f"in/{name}": name})
            assert client.job(schedule.trigger().job_ids[0]).wait(WAIT_TIMEOUT, check=True).tasks.succeeded == 1
    finally:
        schedule.delete()
    assert s3.contents() == {"a": "A", "b": "B"}


def test_a_remote_client_uploads_its_code_and_one_side(local_server, s3, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/job").write_text(UPPER)
    s3.put({"in/a.txt": "a"})
    how = {"upload": "code", "secrets": {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}}
    with Client(local_server.address, token=local_server.new_token("with-objects")) as laptop:
        s3.run(laptop, "sh job", expand_at_start=True, **how)
        back = s3.submit(laptop, "sh job", output_dir="back", **how)
        back.download_outputs(follow=True)
        s3.run(laptop, "sh job", each_file="back/*", output_dir=f"{s3.url}/sent", **how)
    assert s3.contents() == s3.contents("sent") == {"a.txt": "A"}


def test_a_copied_volume_comes_from_its_bucket(client, seaweed, s3, tmp_path):
    s3.put({"data/a b.txt": "a", "data/sub/b.txt": "b", "database": "not below"})
    seaweed.request("PUT", f"/{s3.prefix}/data/none/")
    sources = {"all": f"{s3.url}/data", "one": f"{s3.url}/data/sub/b.txt"}
    volumes = [Volume(source=url, mount_path=str(tmp_path / name), copy=True) for name, url in sources.items()]
    job = client.submit("cat one all/*.txt all/sub/*; ls all", spec=JobSpec(volumes=volumes))
    assert b"".join(job.logs(follow=True)) == b"baba b.txt\nnone\nsub\n"


def test_skip_existing_finds_the_objects_of_each_point(client, s3):
    s3.put({"in/a.txt": "a", "out/lr=0p1/a.txt": "earlier"})
    s3.run(client, grid={"lr": "0.1,0.2"}, skip_existing=True)
    assert s3.contents() == {"lr=0p1/a.txt": "earlier", "lr=0p2/a.txt": "A"}


def test_a_users_object_in_an_output_directory_below_the_inputs_is_not_replaced(client, s3):
    s3.put({"in/a.txt": "x", "in/edited/a.txt": "mine"})
    with pytest.raises(InvalidRequest, match=r"could replace .*edited/a\.txt"):
        s3.submit(client, output_dir=f"{s3.url}/in/edited")
