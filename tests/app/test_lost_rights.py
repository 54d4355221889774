"""What a user set up, or is just setting up, stops when that user loses the right to it."""

import asyncio

import pytest

from batchctl.app.app import running_app
from batchctl.app.config.settings import Settings
from batchctl.app.principals import own_user
from batchctl.app.workloads.schedules import Work
from batchctl.core.model.principal import Account, Principal, Role
from batchctl.errors import Unauthenticated, WrongState
from batchctl.home import Home
from batchctl.spec.schedules import ScheduleRules, Timing
from batchctl.spec.spec import JobSpec, Policy, Shape, Step

_WORK = Work([JobSpec(steps=(Step(command=("true",)),), policy=Policy(Shape(10)))], None, {}, None)


def in_an_app(directory, story):
    async def run():
        home = Home.locate(directory / "home")
        home.create()
        async with running_app(home, Settings(), dispatch=False) as app, asyncio.timeout(60):
            await story(app)

    asyncio.run(run())


def test_a_call_that_a_revocation_overtakes_starts_no_schedule(tmp_path):
    async def story(app):
        token, _ = await app.tokens.create("ann", Role.READ_WRITE, None, True, own_user())
        ann = app.tokens.principal_of(token)
        await app.schedules.create(ScheduleRules("early", Timing(every=3600)), _WORK, None, ann)
        async with app.submissions.request_ids.lock("id", "ann"):
            late = asyncio.create_task(
                app.schedules.create(ScheduleRules("late", Timing(every=3600)), _WORK, "id", ann)
            )
            await asyncio.sleep(0)
            await app.tokens.revoke("ann", own_user())

        for call in (late, app.schedules.set_paused("early", ann, is_paused=False)):
            with pytest.raises(Unauthenticated):
                await call
        [view] = await app.schedules.page("", 10, own_user())
        assert (view.schedule.name, view.schedule.is_paused) == ("early", True)

    in_an_app(tmp_path, story)


def test_the_notifier_of_an_os_user_who_is_no_longer_an_administrator_sends_nothing(tmp_path):
    async def story(app):
        former = Principal("ann", Role.ADMIN, Account("ann", "/"), os_user="ann")
        await app.notifiers.create("hers", "http://127.0.0.1:1/", [], True, former)
        with pytest.raises(WrongState, match="no longer an administrator"):
            await app.notifiers.test("hers", own_user())

    in_an_app(tmp_path, story)
