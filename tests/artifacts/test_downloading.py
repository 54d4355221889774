"""`download`, from the command line and the SDK."""

import asyncio
import hashlib
import json
import os

import pytest

from batchctl import AsyncClient, BatchctlError, InvalidRequest
from batchctl.client.saving import PathConflict, Target
from harness.artifacts import tree


@pytest.fixture
def to(tmp_path):
    return tmp_path / "to"


def test_the_command_lists_and_saves_what_a_failed_job_left(server, work, to):
    b = server.cli
    patterns = ["--artifact", "out", "--artifact", "*.core"]
    job = b.submit(*patterns, "-c", "mkdir out; echo 1 > out/a; exit 1", cwd=work)
    b("wait", job, code=100)
    checksum, warning = hashlib.sha256(b"1\n").hexdigest(), "the pattern '*.core' matches no file"

    assert b("download", job, "--list").stdout.splitlines()[1].split() == ["0", "0", "2B", checksum, "out/a"]
    first = {"taskIndex": 0, "attempt": 0}
    assert json.loads(b("download", job, "--list", "--json").stdout) == {
        "artifacts": [{"jobId": str(job), **first, "path": "out/a", "size": "2", "sha256": checksum}],
        "warnings": [{**first, "message": warning}],
    }
    assert warning in b("status", job).stderr
    saved = b("download", job, to)
    assert (saved.stdout, tree(to)) == (f"{to}/out/a\n", {"out/a": "1\n"})
    assert warning in saved.stderr

    (to / "out/a").write_text("mine")
    assert "--overwrite" in b("download", job, cwd=to, code=125).stderr
    b("download", job, "--overwrite", cwd=to)
    assert tree(to) == {"out/a": "1\n"}


def test_the_command_says_why_there_is_nothing_to_save(server, run, client, to):
    held = client.submit("true", artifacts="a", hold=True)
    assert "no artifacts yet" in server.cli("download", held.id, to, code=125).stderr
    held.cancel()
    assert "declares no artifacts" in server.cli("download", run("true").id, to, code=125).stderr
    assert "matches no file" in server.cli("download", run("true", "a").id, to, code=125).stderr
    assert not to.exists()


def test_a_job_file_declares_them_and_the_flag_overrides_it(server, work):
    (work / "job.yaml").write_text("run: 'true'\nartifacts: [a, ../b]\n")
    assert "line 2: artifacts" in server.cli("submit", "-f", "job.yaml", "--dry-run", cwd=work, code=125).stderr
    printed = server.cli("submit", "-f", "job.yaml", "--artifact", "c", "--dry-run", cwd=work).stdout
    assert "artifacts:\n  - c\n" in printed


def test_each_task_of_an_array_gets_a_directory_also_alone_and_in_a_retry(server, run, work, to):
    line = "echo $BATCH_JOB_ID > r$BATCH_TASK_INDEX; [ $BATCH_TASK_INDEX = 3 ] || [ -e fixed ]"
    job = run(line, "r$BATCH_TASK_INDEX", array="3-4")
    server.cli("download", job.id, to, "--task", 3)
    assert tree(to) == {"3/r3": f"{job.id}\n"}

    (work / "fixed").touch()
    again = job.retry()
    again.wait(60, check=True)
    assert again.download(to) == [to / "4/r4"]
    assert tree(to) == {"3/r3": f"{job.id}\n", "4/r4": f"{again.id}\n"}


def test_odd_names_and_the_executable_bit_arrive(server, run, work, to):
    names = [os.fsdecode(b"caf\xe9"), "two\nlines", "\x1b[2J", "-rf", "back\\slash", "\U0010fe80", "n" * 255, "tool"]
    for name in names:
        (work / name).write_text(ascii(name))
    (work / "tool").chmod(0o4700)
    job = run("true", "*", os.fsdecode(b"caf\xe9"), os.fsdecode(b"\xff"))

    printed = server.cli("download", job.id, to).stdout

    assert tree(to) == tree(work)
    assert (len(printed.splitlines()), "\x1b" in printed) == (len(names), False)
    assert {name for name in names if (to / name).stat().st_mode & 0o7100 == 0o100} == {"tool"}
    assert sorted(b"".join(job.read_artifact(one)).decode() for one in job.artifacts()) == sorted(map(ascii, names))
    assert b"".join(job.read_artifact(b"caf\xe9")).decode() == ascii(names[0])


def test_a_different_file_is_kept_and_holds_up_no_other(run, to):
    job = run("echo 1 | tee a b c > d", "?")
    to.mkdir()
    (to / "a").write_text("2\n")
    (to / "b").write_text("1\n")
    same = (to / "b").stat().st_ino

    with pytest.raises(InvalidRequest, match=r"did not save 1 artifact.*/a' exists and differs"):
        job.download(to)

    assert tree(to) == {"a": "2\n", "b": "1\n", "c": "1\n", "d": "1\n"}
    assert len(job.download(to, overwrite=True)) == 4
    assert ((to / "a").read_text(), (to / "b").stat().st_ino) == ("1\n", same)


@pytest.mark.parametrize("overwrite", [False, True])
def test_nothing_is_written_through_a_link_in_the_destination(run, tmp_path, to, overwrite):
    job = run("mkdir out; echo 1 | tee out/a file dangling > hard", "*")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "precious").write_text("mine")
    to.mkdir()
    for name, target in {"out": elsewhere, "file": elsewhere / "precious", "dangling": elsewhere / "new"}.items():
        (to / name).symlink_to(target)
    (to / "hard").hardlink_to(elsewhere / "precious")

    with pytest.raises(InvalidRequest, match="1 artifact.*is a link" if overwrite else "4 artifacts"):
        job.download(to, overwrite=overwrite)

    assert tree(elsewhere) == {"precious": "mine"}
    assert (to / "file").is_symlink() is not overwrite


@pytest.mark.parametrize("path", ["../a", "/a", "a/../../b", "", "a//b", "a\0"])
def test_a_path_from_the_server_cannot_leave_the_destination(to, path):
    with pytest.raises(BatchctlError, match="would not lie in"):
        Target(to, path, overwrite=True)


def test_a_file_that_appears_during_its_download_is_kept(to):
    target = Target(to, "a", overwrite=False)
    assert target.begin(0, hashlib.sha256().hexdigest(), 0o666)
    (to / "a").write_text("mine")
    with pytest.raises(PathConflict):
        target.finish()
    target.close()
    assert tree(to) == {"a": "mine"}


def test_a_destination_that_is_a_file_is_an_error(run, to):
    to.touch()
    with pytest.raises(BatchctlError, match=r"cannot save .*Not a directory"):
        run("touch a", "a").download(to)


def test_the_asyncio_client_lists_reads_and_downloads(server, work, to):
    async def story():
        async with AsyncClient(home=server.home) as client:
            job = await client.submit("echo 1 > a", artifacts="a", workdir=work)
            await job.wait(60)
            [artifact] = [one async for one in job.artifacts()]
            return [piece async for piece in job.read_artifact(artifact)], await job.download(to)

    assert asyncio.run(story()) == ([b"1\n"], [to / "a"])
    assert tree(to) == {"a": "1\n"}
