"""A bug that one attempt, job or request runs into fails only that. Each test plants one in a real commit loop."""

import asyncio

import pytest

from batchctl.app.app import running_app
from batchctl.app.config.settings import Settings
from batchctl.app.launching.launches import Launches
from batchctl.app.principals import own_user
from batchctl.core.model.records import FailureKind
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.core.state.state import State
from batchctl.home import Home
from batchctl.spec.spec import JobSpec, Policy, Shape, Step, Submission


@pytest.fixture
def run_two_jobs(tmp_path):
    """Returns them when both have ended. They have three tasks each, and are submitted in one commit."""
    spec = JobSpec(steps=(Step(command=("true",)),), workdir=str(tmp_path), policy=Policy(Shape(10), task_count=3))

    async def run():
        home = Home.locate(tmp_path / "home")
        home.create()
        async with running_app(home, Settings(), dispatch=True) as app, asyncio.timeout(60):
            submitting = (app.submissions.submit(Submission(spec, user), {}, own_user()) for user in ("ann", "bob"))
            jobs = []
            for job_id in await asyncio.gather(*submitting, return_exceptions=True):
                if isinstance(job_id, int):
                    await app.jobs.wait(job_id)
                jobs.append(app.jobs.view(job_id).job if isinstance(job_id, int) else job_id)
            return jobs

    return lambda: asyncio.run(run())


def plant(monkeypatch, owner, method, fails):
    """The method does its work first, so that it leaves things half done."""
    sound = getattr(owner, method)

    def buggy(self, *args, **kwargs):
        result = sound(self, *args, **kwargs)
        if fails(*args):
            raise ZeroDivisionError
        return result

    monkeypatch.setattr(owner, method, buggy)


def test_a_task_that_cannot_be_launched_fails_alone(monkeypatch, run_two_jobs):
    plant(monkeypatch, Launches, "build", lambda _, attempts: any(one.id[:2] == (1, 1) for one in attempts))
    hit, other = run_two_jobs()
    assert (hit.succeeded, hit.failed, hit.failure.kind) == (2, 1, FailureKind.COULD_NOT_START)
    assert other.state is JobState.SUCCEEDED


@pytest.mark.parametrize("reaching", [TaskState.RUNNING, TaskState.SUCCEEDED])
def test_a_task_whose_report_cannot_be_handled_fails_alone(monkeypatch, run_two_jobs, reaching):
    plant(monkeypatch, State, "put_attempt", lambda attempt: attempt.id[:2] == (1, 1) and attempt.state is reaching)
    hit, other = run_two_jobs()
    assert (hit.succeeded, hit.failed) == (2, 1)
    assert "error in the server" in hit.failure.message
    assert other.state is JobState.SUCCEEDED


def test_a_job_that_cannot_be_scheduled_fails_alone(monkeypatch, run_two_jobs):
    plant(monkeypatch, State, "put_attempt", lambda attempt: attempt.id.job_id == 1)
    hit, other = run_two_jobs()
    assert (hit.state, hit.failure.kind) == (JobState.FAILED, FailureKind.COULD_NOT_START)
    assert other.state is JobState.SUCCEEDED


def test_a_request_that_runs_into_a_bug_costs_the_others_in_its_commit_nothing(monkeypatch, run_two_jobs):
    plant(monkeypatch, State, "put_job", lambda job: job.user == "bob")
    other, hit = run_two_jobs()
    assert isinstance(hit, ZeroDivisionError)
    assert other.state is JobState.SUCCEEDED
