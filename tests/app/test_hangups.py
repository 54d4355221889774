"""Calls whose callers hang up halfway: they keep their locks until the commit, and what must follow it still does."""

import asyncio
import dataclasses
import hashlib
import threading

import pytest

from batchctl.app.app import App, running_app
from batchctl.app.config.settings import Settings
from batchctl.app.files import snapshots
from batchctl.app.files.blobs import pieces_of
from batchctl.app.principals import own_user
from batchctl.errors import AlreadyExists, Unavailable
from batchctl.home import Home
from batchctl.spec.spec import JobSpec, Policy, Shape, Step, Submission
from batchctl.store.blobs import BlobTables


@pytest.fixture
def home(tmp_path):
    home = Home.locate(tmp_path / "home")
    home.create()
    return home


def submission_of(request_id=None, **options):
    spec = JobSpec(steps=(Step(command=("true",)),), name="nightly", policy=Policy(Shape(10)), **options)
    return Submission(spec, "ann", request_id=request_id)


async def let_others_run():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
def submit_twice(home):
    """Cancels a call whose commit has to wait, and repeats it. Returns the repeat's result and the newest job's id."""

    async def run(request_id, **options):
        submission = submission_of(request_id, **options)
        is_decided, may_commit = asyncio.Event(), threading.Event()
        async with running_app(home, Settings(), dispatch=False) as app, asyncio.timeout(60):
            other_write = asyncio.create_task(app.commits.write(may_commit.wait, 60))
            first = asyncio.create_task(app.submissions.submit(submission, {}, own_user(), lambda *_: is_decided.set()))
            await is_decided.wait()
            first.cancel()
            repeat = asyncio.create_task(app.submissions.submit(submission, {}, own_user()))
            await let_others_run()
            first.cancel()
            await let_others_run()
            has_left_early = first.done()
            may_commit.set()
            result, *_ = await asyncio.gather(repeat, first, other_write, return_exceptions=True)
            assert first.cancelled()
            assert not has_left_early
            return result, app.jobs.newest_job_id()

    return lambda request_id=None, **options: asyncio.run(run(request_id, **options))


def test_a_repeated_request_id_gets_the_job_of_the_caller_who_hung_up(submit_twice):
    assert submit_twice("once") == (1, 1)


def test_unless_running_sees_the_job_of_the_caller_who_hung_up(submit_twice):
    refusal, newest_id = submit_twice(unless_running=True)
    assert isinstance(refusal, AlreadyExists)
    assert newest_id == 1


def test_a_snapshot_that_outlasts_its_call_still_makes_the_job(home, tmp_path, monkeypatch):
    (workdir := tmp_path / "work").mkdir()
    (workdir / "train.py").write_text("pass")
    is_scanning, may_scan, scan = threading.Event(), threading.Event(), snapshots._scan

    def slow_scan(*arguments):
        is_scanning.set()
        may_scan.wait(60)
        return scan(*arguments)

    def as_on_ray(home, settings, *parts):  # Only the snapshots see this address, and they do not connect to it.
        return snapshots.Snapshots(home, dataclasses.replace(settings, engine="ray", ray_address="127.0.0.1:1"), *parts)

    monkeypatch.setattr(snapshots, "_scan", slow_scan)
    monkeypatch.setattr("batchctl.app.app.Snapshots", as_on_ray)

    async def run():
        async with running_app(home, Settings(), dispatch=False) as app, asyncio.timeout(60):
            call = asyncio.create_task(app.submissions.submit(submission_of(workdir=str(workdir)), {}, own_user()))
            assert await asyncio.to_thread(is_scanning.wait, 60)
            for _ in range(2):
                call.cancel()
                await let_others_run()
            may_scan.set()
            await asyncio.wait([call])
            assert call.cancelled()
            return app.store.reader.submission(1)

    assert asyncio.run(run()).spec.snapshot


def test_a_deleted_job_is_swept_although_its_caller_hung_up(home):
    async def run():
        async with running_app(home, Settings(), dispatch=False) as app, asyncio.timeout(60):
            for _ in range(2):
                await app.jobs.cancel([await app.submissions.submit(submission_of(), {}, own_user())], own_user())
            await app.jobs.delete(1, own_user())  # This waits out the sweep with which a server starts.
            (logs := app.log_store.job_directory(2)).mkdir(parents=True)
            call = asyncio.create_task(app.jobs.delete(2, own_user()))
            await asyncio.sleep(0)
            call.cancel()
            await asyncio.wait([call])
            assert call.cancelled()
            while logs.exists():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    asyncio.run(run())


def test_a_cancelled_write_waits_for_its_transaction(home):
    async def run():
        may_end = threading.Event()
        async with running_app(home, Settings(), dispatch=False) as app, asyncio.timeout(60):
            call = asyncio.create_task(app.commits.write(may_end.wait, 60))
            await let_others_run()
            call.cancel()
            await let_others_run()
            has_left_early = call.done()
            may_end.set()
            await asyncio.wait([call])
            assert (has_left_early, call.cancelled()) == (False, True)

    asyncio.run(run())


def test_a_deleted_blob_gives_back_its_quota_and_file_although_its_caller_hung_up(home, monkeypatch):
    digest = hashlib.sha256(b"data").hexdigest()
    is_removing, may_remove, remove = threading.Event(), threading.Event(), BlobTables.remove

    def slow_remove(*arguments):
        is_removing.set()
        may_remove.wait(60)
        remove(*arguments)

    async def run():
        async with running_app(home, Settings(), dispatch=False) as app, asyncio.timeout(60):
            await app.blobs.write_from("ann", pieces_of(digest, 4, [b"data"]))
            monkeypatch.setattr(BlobTables, "remove", slow_remove)
            call = asyncio.create_task(app.blobs.delete("ann", digest))
            assert await asyncio.to_thread(is_removing.wait, 60)
            call.cancel()
            may_remove.set()
            await asyncio.wait([call])
            while app.blobs.files.path(digest).exists():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            assert app.blobs._space.stored == {"ann": 0}

    monkeypatch.setattr(App, "duties", lambda _: [])  # The collector's duty could remove the blob before the call does.
    asyncio.run(run())


def test_no_caller_is_left_waiting_when_a_second_interrupt_cancels_the_commit_loop(home):
    async def run():
        is_decided, may_commit = asyncio.Event(), threading.Event()
        async with running_app(home, Settings(), dispatch=False) as app, asyncio.timeout(60):
            other_write = asyncio.create_task(app.commits.write(may_commit.wait, 60))
            submit = app.submissions.submit(submission_of(), {}, own_user(), lambda *_: is_decided.set())
            in_this_commit = asyncio.create_task(submit)
            await is_decided.wait()
            while app.commits._machine.requests:  # noqa: ASYNC110
                await asyncio.sleep(0)
            in_the_next = asyncio.create_task(app.commits.apply(lambda state, now: None))
            await let_others_run()
            app.commits._task.cancel()
            may_commit.set()
            await other_write
            await asyncio.wait([in_this_commit, in_the_next])
            errors.extend(type(call.exception()) for call in (in_this_commit, in_the_next))

    errors = []
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(run())
    assert errors == [Unavailable, Unavailable]
