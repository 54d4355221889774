"""A client that shares no files with its server: `upload`, its inputs, and the outputs that come back."""

import asyncio
import hashlib
import os
import shutil
import stat

import pytest

import batchctl
from batchctl import AsyncClient, Client, InvalidRequest, provenance, trees
from batchctl.client import outputs
from batchctl.client.wire.transports import iterate_blocking
from harness.conditions import WAIT_TIMEOUT, until
from harness.server import state_of

UPPER = 'tr a-z A-Z < "$BATCH_INPUT" > "$BATCH_OUTPUT"'


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(tmp_path, {"code/job": UPPER, "in/a.txt": "a", "in/sub dir/b\n\udcff.txt": "b"})
    return tmp_path


@pytest.fixture(scope="module")
def token(local_server):
    return local_server.new_token("laptop")


@pytest.fixture
def laptop(local_server, token):
    with Client(local_server.address, token=token) as client:
        yield client


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def contents(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def output_of(job):
    job.wait(WAIT_TIMEOUT, check=True)
    return b"".join(job.logs()).decode()


def each_file(client, command="sh job", **options):
    return client.submit(command, **{"upload": "code", "each_file": "in/**/*.txt", "output_dir": "out", **options})


def test_run_sends_code_and_inputs_and_brings_each_output_back_as_it_is_finished(local_server, token, cli, here, gate):
    write(here, {"code/job": f'case "$BATCH_INPUT" in */a.txt) ;; *) {gate} ;; esac\n{UPPER}'})
    remote = {"BATCHCTL_SERVER": local_server.address, "BATCHCTL_TOKEN": token}

    run = cli.start(
        "run", "--upload", "code", "--each-file", "in/**/*.txt", "--output-dir", "out", "bash", "job", env=remote
    )
    until((here / "out/a.txt").exists)
    gate.open()

    assert run.wait(WAIT_TIMEOUT) == 0
    assert contents(here / "out") == {"a.txt": "A", "sub dir/b\n\udcff.txt": "B"}
    said = run.stderr.read()
    assert "uploaded" in said
    assert "downloaded 2 files" in said

    (here / "out/a.txt").unlink()
    assert cli("download", "last", "--outputs", env=remote).stdout == f"{here}/out/a.txt\n"


def test_the_task_starts_in_a_copy_as_it_was_submitted(local_server, here):
    ignored = {".gitignore": "*.log\ndata/\n", ".batchignore": "secret\n!keep.log", ".git/x": "", "data/x": ""}
    write(here / "code", ignored | dict.fromkeys(("a.log", "keep.log", "secret"), "") | {"run": "#!/bin/sh\necho old"})
    (here / "code/run").chmod(0o750)
    (here / "code/empty").mkdir()
    (here / "code/link").symlink_to("/nowhere")
    os.mkfifo(here / "code/fifo")

    with Client(home=local_server.home) as client:
        job = client.submit("./run; stat -c %a run; readlink link; LC_ALL=C ls -A; touch new", upload="code", hold=True)
        write(here, {"code/run": "#!/bin/sh\necho new"})
        job.release()
        said = " ".join(output_of(job).split())
        assert said == "old 750 /nowhere .batchignore .gitignore empty job keep.log link run"
        assert not (here / "code/new").exists()
        assert output_of(client.submit("./run", upload="code")) == "new\n"


def test_a_local_server_freezes_the_inputs_too_and_writes_the_outputs_in_place(local_server, here):
    with Client(home=local_server.home) as client:
        job = each_file(client, hold=True)
        write(here, {"in/a.txt": "edited", "in/a.md": "mine"})
        job.release()

        assert len(job.download_outputs("out/copy", follow=True)) == 2
        assert (here / "out/a.txt").read_text() == (here / "out/copy/a.txt").read_text() == "A"

        line = 'cd "$(dirname "$BATCH_OUTPUT")"; mkdir in; echo > in/a.md'
        beside = each_file(client, line, each_file="in/a.txt", output_dir=".")
        assert "among the inputs" in beside.wait(WAIT_TIMEOUT).failure.message


def test_after_its_end_a_jobs_copy_holds_only_what_it_wrote(laptop, here):
    write(here / "code", {"old/file": "", "edited": ""})
    copy = here / output_of(laptop.submit("echo 1 > edited; mkdir new; echo 2 > new/file; pwd", upload="code")).strip()

    until(lambda: sorted(os.listdir(copy)) == ["edited", "new"])
    assert contents(copy) == {"edited": "1\n", "new/file": "2\n"}


def test_a_second_submission_sends_only_what_changed(laptop, here):
    write(here / "code", {f"file{number}": os.urandom(8).hex() for number in range(50)})
    sent = []

    def files_sent():
        sent.clear()
        laptop.submit("true", upload="code")
        return None if sent[-1].is_reading else sent[-1].files

    laptop._inner._connection.on_upload = sent.append
    assert files_sent() >= 50
    assert files_sent() is None
    write(here / "code", {"file7": os.urandom(8).hex()})
    (here / "code/file8").rename(here / "code/moved")
    assert files_sent() == 1


def test_a_retry_needs_nothing_of_the_client(laptop, here):
    job = each_file(
        laptop, f'[ -e {here}/repaired ] && sh job || (echo part > "$BATCH_OUTPUT"; rm "$BATCH_INPUT"; false)'
    )
    assert state_of(job.wait(WAIT_TIMEOUT)) == "FAILED"
    assert job.download_outputs() == []
    shutil.rmtree(here / "code")
    shutil.rmtree(here / "in")
    (here / "repaired").touch()

    retry = job.retry()
    job.delete()

    assert len(retry.download_outputs("elsewhere", follow=True)) == 2
    assert contents(here / "elsewhere")["a.txt"] == "A"


def test_outputs_of_several_parts_come_back_and_count_for_skip_existing(laptop, here):
    line = 'mkdir -p "$BATCH_OUTPUT.d/empty"; cd "$BATCH_OUTPUT.d"; head -c 9000000 /dev/zero > big; ln -s big l'
    each_file(laptop, line, each_file="in/a.txt").download_outputs(follow=True)

    assert sorted(os.listdir(here / "out/a.txt.d")) == ["big", "empty", "l"]
    assert (os.readlink(here / "out/a.txt.d/l"), (here / "out/a.txt.d/big").stat().st_size) == ("big", 9_000_000)
    with pytest.raises(batchctl.NothingToDo):
        each_file(laptop, line, each_file="in/a.txt", skip_existing=True)


def test_a_read_only_output_is_marked_while_its_owner_may_still_write_to_it(laptop, here, monkeypatch):
    write_mark = provenance.write

    def as_any_user_but_root(path, origin):
        if not os.stat(path).st_mode & stat.S_IWUSR:
            raise PermissionError
        write_mark(path, origin)

    monkeypatch.setattr(provenance, "write", as_any_user_but_root)
    job = each_file(laptop, f'{UPPER}; chmod 444 "$BATCH_OUTPUT"', each_file="in/a.txt")
    [saved] = job.download_outputs(follow=True)

    assert not saved.stat().st_mode & stat.S_IWUSR
    assert provenance.read(str(saved))


def test_the_outputs_of_many_short_tasks_all_come_back(laptop, here):
    write(here / "many", {f"{number % 3}/{number}": str(number) for number in range(60)})
    job = each_file(laptop, 'cp "$BATCH_INPUT" "$BATCH_OUTPUT"', each_file="many/**", max_parallel=8)

    job.download_outputs(follow=True)

    assert contents(here / "out") == contents(here / "many")


def test_a_cancel_ends_attempts_whose_files_are_on_their_way(local_server, laptop, here):
    write(here / "many", {str(number): str(number) for number in range(100)})
    job = each_file(laptop, 'cp "$BATCH_INPUT" "$BATCH_OUTPUT"', each_file="many/*", max_parallel=2)
    until(lambda: job.get().tasks.succeeded > 10)

    job.cancel()

    ended = job.wait(WAIT_TIMEOUT)
    assert (ended.tasks.failed, len(job.download_outputs())) == (0, ended.tasks.succeeded)
    until(lambda: not list(local_server.home.glob(f"scratch/{job.id}/inputs/*")))


def test_two_tasks_cannot_store_different_files_under_one_name(laptop):
    job = laptop.submit(
        'echo $BATCH_TASK_INDEX > "$(dirname "$BATCH_OUTPUT")/sum"', upload="code", array=2, output_dir="out"
    )
    ended = job.wait(WAIT_TIMEOUT)

    assert (ended.tasks.succeeded, "has written 'sum' too" in ended.failure.message) == (1, True)


def test_a_download_follows_no_link_and_replaces_nothing_unasked(laptop, here):
    job = each_file(laptop)
    job.wait(WAIT_TIMEOUT, check=True)
    write(here, {"out/a.txt": "mine", "outside/keep": ""})
    (here / "out/sub dir").symlink_to("../outside")

    with pytest.raises(InvalidRequest, match=r"exists and differs|is a link"):
        job.download_outputs()
    assert (here / "out/a.txt").read_text() == "mine"
    with pytest.raises(InvalidRequest, match="is a link"):
        job.download_outputs(overwrite=True)
    assert ((here / "out/a.txt").read_text(), os.listdir(here / "outside")) == ("A", ["keep"])


def test_a_download_that_was_interrupted_goes_on_where_it_ended(laptop, here):
    job = laptop.submit('head -c 3M /dev/urandom > "$BATCH_OUTPUT"', upload="code", output_dir="out")
    job.wait(WAIT_TIMEOUT, check=True)
    seen = []

    def download(on_progress):
        how = {"follow": False, "overwrite": False, "on_progress": on_progress}
        return list(iterate_blocking(outputs.download(laptop._inner._connection, job.get(), here / "out", **how)))

    def interrupt(_):
        shutil.copytree(here / "out", here / "as a kill leaves it")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        download(interrupt)
    assert os.listdir(here / "as a kill leaves it") == os.listdir(here / "out") != ["0"]
    download(seen.append)

    assert (seen[-1].done_bytes, os.listdir(here / "out")) == (2 * 1024**2, ["0"])


def test_a_pool_gets_its_code_and_its_tasks_their_inputs(laptop, here):
    loop = "for task in batchctl.worker.tasks(): open(task.output, 'w').write(open(task.input).read() * 2)"
    write(here, {"code/serve.py": f"import batchctl.worker\n{loop}"})
    pool = laptop.create_pool("uploaded", ["python", "serve.py"], size=1, upload="code")
    try:
        each_file(laptop, None, pool="uploaded").download_outputs(follow=True)
    finally:
        pool.delete()

    assert sorted(contents(here / "out").values()) == ["aa", "bb"]


def test_the_next_input_is_fetched_while_a_task_runs_and_each_is_removed_after_its_task(laptop, here, gate):
    job = each_file(laptop, f"pwd; {gate}", max_parallel=1)
    gate.wait_until_reached()
    inputs = here / until(lambda: b"".join(job.logs()).decode().strip()) / "../inputs"

    until(lambda: sorted(contents(inputs).values()) == ["a", "b"])
    gate.open()
    job.wait(WAIT_TIMEOUT, check=True)
    assert contents(inputs) == {}


def test_the_asyncio_client_uploads_and_downloads(local_server, token, here):
    async def story():
        write(here, {"code/new": os.urandom(8).hex()})
        async with AsyncClient(local_server.address, token=token) as client:
            return await (await each_file(client)).download_outputs(follow=True)

    assert len(asyncio.run(story())) == 2


@pytest.mark.parametrize(
    ("options", "field"),
    [({"workdir": "."}, "workdir"), ({"each_file": "in/*.txt"}, "each_file"), ({"output_dir": "out"}, "output_dir")],
)
def test_without_upload_a_path_of_the_clients_is_refused_with_the_fix(laptop, options, field):
    with pytest.raises(InvalidRequest, match="upload") as refusal:
        laptop.submit("true", **options)
    assert refusal.value.field == field


def test_an_absolute_path_that_only_the_client_has_is_refused(laptop, here):
    private = f"/proc/self/task/{os.getpid()}"  # No other process has it.
    for options in ({"workdir": private}, {"output_dir": f"{private}/new/out"}, {"each_file": f"{private}/com*"}):
        with pytest.raises(InvalidRequest, match=r"no such path.*upload"):
            laptop.submit("true", **options)
    with pytest.raises(InvalidRequest, match="no such path"):
        laptop.create_pool("nowhere", ["cat"], size=1, workdir=private)
    assert output_of(laptop.submit("pwd", workdir=here)) == f"{here}\n"


def test_a_directory_that_is_another_on_the_server_is_refused_if_it_is_the_clients_own(laptop, monkeypatch, caplog):
    laptop.submit("true", workdir="/proc/self/fd", hold=True)
    assert "The job uses the server's" in caplog.text

    monkeypatch.chdir("/proc/self")
    for options in ({"workdir": "/proc/self/fd"}, {"output_dir": "/proc/self/out", "after": 1}):
        with pytest.raises(InvalidRequest, match=r"one place here and another on the server.*upload"):
            laptop.submit("true", **options)


def test_uploaded_code_can_list_the_servers_files_when_it_starts(laptop, here):
    with pytest.raises(InvalidRequest, match="absolute path on the server"):
        each_file(laptop, expand_at_start=True)
    each_file(laptop, each_file=f"{here}/in/*.txt", expand_at_start=True).download_outputs(follow=True)

    assert contents(here / "out") == {"a.txt": "A"}


def test_an_output_waits_for_a_server_that_was_killed(serve, here, gate):
    server = serve()
    token = server.new_token("laptop")
    with Client(server.address, token=token) as client:
        job_id = each_file(client, f"{gate}; sh job", each_file="in/a.txt").id
    gate.wait_until_reached()
    server.kill()
    gate.open()
    until(lambda: list(server.home.glob("scratch/*/outputs/*/a.txt")))
    server.start()

    with Client(server.address, token=token) as client:
        client.job(job_id).download_outputs(follow=True)
    assert (contents(here / "out"), len(server.attempts(job_id))) == ({"a.txt": "A"}, 1)


def test_on_a_shared_server_the_copy_is_the_submitters_alone(team):
    setting = "mkdir -p frozen; echo old > frozen/file"
    said = team.shell(
        "ann", f"{setting}; batchctl run --upload frozen -c 'cat file; stat -c %U file; pwd'"
    ).stdout.split()

    assert said[:2] == ["old", "ann"]
    team.shell("bob", f"! ls {said[2]}")


def test_on_a_shared_server_a_token_of_an_os_user_sends_inputs_and_gets_outputs(team, here):
    token = team.cli("token", "create", "anns-laptop", "--os-user", "ann").stdout.strip()
    with Client(team.address, token=token) as client:
        each_file(client, 'stat -c %U "$BATCH_INPUT" > "$BATCH_OUTPUT"').download_outputs(follow=True)

    assert list(contents(here / "out").values()) == ["ann\n", "ann\n"]


def test_a_large_file_is_sent_once_and_resumed_though_its_hash_is_not_known_first(local_server, laptop, here):
    large, seen = here / "code/large", []
    large.write_bytes(os.urandom(17 * 1024**2))

    def megabytes_sent(on_upload=lambda _: None):
        seen.clear()
        laptop._inner._connection.on_upload = lambda progress: seen.append(progress) or on_upload(progress)
        job = laptop.submit("sha256sum large", upload="code")
        assert output_of(job).split()[0] == hashlib.sha256(large.read_bytes()).hexdigest()
        return 0 if seen[-1].is_reading else seen[-1].done_bytes // 1024**2

    def edit(offset):
        with large.open("r+b") as file:
            file.seek(offset)
            file.write(os.urandom(8))

    def send_half():
        edit(0)
        with pytest.raises(ZeroDivisionError):
            megabytes_sent(lambda progress: progress.is_reading or 1 / (progress.done_bytes < 9 * 1024**2))

    send_half()
    assert megabytes_sent() == 8
    assert not list(local_server.home.glob("blobs/unfinished/*/*.fingerprint"))
    large.touch()
    assert megabytes_sent() == 0
    edit(1_000_000)  # Its fingerprint stays.
    assert megabytes_sent() == 17
    send_half()
    edit(1_000_000)  # The server's beginning is now of another version.
    assert megabytes_sent() >= 17
    edit(0)
    edits = [0]
    assert megabytes_sent(lambda progress: progress.is_reading or (edits and edit(edits.pop()))) == 2 * 17


def test_large_files_with_one_fingerprint_stay_apart_and_a_whole_one_is_not_sent_again(local_server, laptop, here):
    size, seen = 16 * 1024**2, []
    contents = {name: (os.urandom(8) + bytes(size // 2)).rjust(size, b"\0") for name in ("a", "b")}
    for name, content in contents.items():
        (here / "code" / name).write_bytes(content)
    laptop._inner._connection.on_upload = seen.append

    hashes = output_of(laptop.submit("sha256sum a b", upload="code")).split()[::2]
    assert hashes == [hashlib.sha256(content).hexdigest() for content in contents.values()]

    # The server keeps what a stream has sent without storing it, as it does when it is killed.
    (large := here / "code/a").write_bytes(content := os.urandom(size))
    laptop._inner._connection.on_upload = lambda progress: progress.is_reading or 1 / 0
    with pytest.raises(ZeroDivisionError):
        laptop.submit("true", upload="code")
    (beginning,) = local_server.home.glob(f"blobs/unfinished/*/{trees.fingerprint(str(large), size)}.*")
    beginning.write_bytes(content)
    laptop._inner._connection.on_upload = seen.append
    assert output_of(laptop.submit("sha256sum a", upload="code")).split()[0] == hashlib.sha256(content).hexdigest()
    assert seen[-1].done_bytes < 1000
