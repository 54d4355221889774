"""A caller who hangs up while its job is being committed keeps its locks, so its next try finds that job."""

import asyncio
import threading

import pytest

from batchctl.app.app import running_app
from batchctl.app.config.settings import Settings
from batchctl.app.principals import own_user
from batchctl.errors import AlreadyExists
from batchctl.home import Home
from batchctl.spec.spec import JobSpec, Policy, Shape, Step, Submission


@pytest.fixture
def submit_twice(tmp_path):
    """Cancels a call whose commit has to wait, and repeats it. Returns the repeat's result and the newest job's id."""

    async def run(request_id, **options):
        home = Home.locate(tmp_path / "home")
        home.create()
        spec = JobSpec(steps=(Step(command=("true",)),), name="nightly", policy=Policy(Shape(10)), **options)
        submission = Submission(spec, "ann", request_id=request_id)
        is_decided, may_commit = asyncio.Event(), threading.Event()
        async with running_app(home, Settings(), dispatch=False) as app, asyncio.timeout(60):
            other_write = asyncio.create_task(app.commits.write(may_commit.wait, 60))
            first = asyncio.create_task(app.submissions.submit(submission, {}, own_user(), lambda *_: is_decided.set()))
            await is_decided.wait()
            first.cancel()
            repeat = asyncio.create_task(app.submissions.submit(submission, {}, own_user()))
            for _ in range(10):  # Both calls go as far as they can.
                await asyncio.sleep(0)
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
