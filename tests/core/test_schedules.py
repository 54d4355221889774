"""When schedules fire, by the calendar and through outages and steps of the clock."""

import os
from datetime import datetime
from itertools import islice

import pytest
from msgspec.structs import replace

from batchctl import cron
from batchctl.core import cycle
from batchctl.core.controllers import schedules
from batchctl.core.inputs import attempts
from batchctl.core.model import reports
from batchctl.core.model.decision import Lookups
from batchctl.core.model.declared import FireOutcome
from batchctl.core.state.state import State
from batchctl.errors import Exhausted
from batchctl.spec.schedules import CatchUp, Overlap, ScheduleRules, Timing
from batchctl.spec.spec import JobSpec, Submission
from harness.simulated.cluster import ADMIN, CLUSTER
from harness.simulated.schedules import ScheduleSimulation, ScheduleStore

HOUR, YEAR = 3600, 365 * 86_400
START = 500_000 * HOUR


@pytest.mark.parametrize(
    ("expression", "zone", "after", "expected"),
    [
        ("30 2 * * *", "America/New_York", "2030-03-09T12:00Z", "03-10T07:00 03-11T06:30"),
        ("30 1 * * *", "America/New_York", "2030-11-02T12:00Z", "11-03T05:30 11-04T06:30"),
        ("30 1 * * *", "America/New_York", "2030-11-03T06:10Z", "11-04T06:30"),
        ("*/20 2 * * *", "Europe/Berlin", "2030-03-30T12:00Z", "03-31T01:00 04-01T00:00"),
        ("30 * * * *", "Europe/Berlin", "2030-10-27T00:00Z", "10-27T00:30 10-27T02:30"),
        ("0,15 2,3 * * *", "Europe/Berlin", "2030-03-30T12:00Z", "03-31T01:00 03-31T01:15"),
        ("15 2 * * *", "Australia/Lord_Howe", "2030-10-05T00:00Z", "10-05T15:30 10-06T15:15"),
        ("0 0 * * sat-Sun", "UTC", "2030-01-01T00:00Z", "01-05T00:00 01-06T00:00 01-12T00:00"),
        ("0 0 * * SUN-SUN", "UTC", "2030-01-01T00:00Z", "01-06T00:00 01-13T00:00"),
        ("@daily", "America/Santiago", "2030-09-07T12:00Z", "09-08T04:00 09-09T03:00"),
    ],
)
def test_a_skipped_time_fires_after_the_gap_and_a_repeated_one_once(expression, zone, after, expected):
    times = cron.times_after(expression, zone, datetime.fromisoformat(after).timestamp())
    assert list(map(cron.rfc3339, islice(times, len(expected.split())))) == [
        f"2030-{one}:00Z" for one in expected.split()
    ]


class Server:
    def __init__(self, timing, catch_up=CatchUp.LAST, overlap=Overlap.ALLOW, count=1):
        self.store = ScheduleStore()
        self.restart()
        for number in range(count):
            rules = ScheduleRules(f"s{number}", timing, overlap, catch_up)
            schedules.on_create(self.state, rules, schedules.Templates([Submission(JobSpec(), "a")]), START)
        self.run_at(START)

    def restart(self):
        self.state = State(CLUSTER, self.store.live_records())
        self.state.lookups = Lookups(self.store.submission)

    def run_at(self, now):
        decisions = []
        while not decisions or (cycle.next_deadline(self.state, now) or now + 1) <= now:
            self.store.commit(decision := cycle.decide(self.state, now))
            decisions.append(decision)
        return decisions

    @property
    def fires(self):
        """In hours since the start."""
        fires = self.store.fires[-1].values()
        return [(str(one.outcome), (one.time - START) / HOUR, (one.last_time - START) / HOUR) for one in fires]


@pytest.mark.parametrize("timing", [Timing(every=HOUR), Timing(cron="0 * * * *")], ids=["every", "cron"])
@pytest.mark.parametrize(
    ("catch_up", "expected"),
    [
        (CatchUp.NONE, [("missed", 1, 3)]),
        (CatchUp.LAST, [("missed", 1, 2), ("submitted", 3, 3)]),
        (CatchUp.ALL, [("submitted", hour, hour) for hour in (1, 2, 3)]),
    ],
)
def test_fires_during_an_outage_are_caught_up_or_recorded(timing, catch_up, expected):
    server = Server(timing, catch_up, Overlap.SKIP)
    server.restart()
    [decision] = server.run_at(START + 3 * HOUR + 10)
    assert server.fires == expected
    assert len(decision.starts) == (catch_up is not CatchUp.NONE)
    assert cycle.next_deadline(server.state, 0) == START + 4 * HOUR


def test_a_fire_that_is_a_little_late_is_not_missed():
    server = Server(Timing(every=HOUR), CatchUp.NONE)
    server.run_at(START + HOUR + 60)
    assert server.fires == [("submitted", 1, 1)]


@pytest.mark.parametrize(("has_ended", "outcome"), [(True, "submitted"), (False, "skipped")])
def test_after_a_restart_skip_waits_to_learn_whether_the_last_job_has_ended(has_ended, outcome):
    server, now = Server(Timing(every=HOUR), overlap=Overlap.SKIP), START + 2 * HOUR + 10
    server.run_at(START + HOUR)
    server.restart()
    server.run_at(now)
    assert server.fires == [("submitted", 1, 1)]

    [attempt] = server.state.live[1].on_nodes.values()
    report = reports.Ended(attempt.id, now, exit_code=0) if has_ended else reports.Adopted(attempt.id)
    attempts.on_report(server.state, report, now)
    server.run_at(now)
    assert server.fires[1:] == [(outcome, 2, 2)]


@pytest.mark.parametrize("timing", [Timing(every=60), Timing(cron="* * * * *")], ids=["every", "cron"])
def test_a_clock_that_jumps_by_decades_makes_one_job_and_none_when_it_comes_back(timing):
    server = Server(timing)
    server.run_at(START + 50 * YEAR)
    assert [outcome for outcome, *_ in server.fires] == ["missed", "submitted"]
    for is_paused in (True, False):
        schedules.on_set_paused(server.state, "s0", is_paused, ADMIN, START + 50 * YEAR - HOUR)
    server.run_at(START + 50 * YEAR)
    assert len(server.store.jobs) == 1


def test_a_refused_job_is_recorded_and_reported_once():
    def refuse(live, new):
        raise Exhausted("the disk is full")

    server = Server(Timing(every=HOUR))
    server.state.lookups.check_submission_limits = refuse
    alerts = [alert.message for hour in (1, 2) for alert in server.run_at(START + hour * HOUR)[0].alerts]
    assert (server.fires, alerts) == ([("refused", 1, 2)], ["its job was refused: the disk is full"])


def test_a_schedule_whose_zone_is_gone_is_paused_and_stops_nothing_else():
    server = Server(Timing(cron="0 * * * *"))
    schedule = server.state.schedules.named("s0")
    server.state.put_declared(replace(schedule, rules=replace(schedule.rules, timing=Timing("0 * * * *", "Gone"))))
    [alert] = server.run_at(START + HOUR)[0].alerts
    assert "'Gone' is not a time zone" in alert.message
    assert (server.fires, server.store.schedules[-1].is_paused) == ([("refused", 1, 1)], True)


def test_a_commit_looks_only_at_the_schedules_that_are_due(monkeypatch):
    server = Server(Timing(every=HOUR), count=500)
    monkeypatch.setattr("batchctl.core.inputs.submit.check", None)
    assert not server.run_at(START + HOUR - 1)[0].has_writes
    monkeypatch.undo()
    assert [len(decision.fires) for decision in server.run_at(START + HOUR)] == [200, 200, 100]


def simulate(seeds):
    for seed in seeds:
        print("seed", seed)
        simulation = ScheduleSimulation(seed)
        simulation.run(1500)
        yield from +simulation.seen


SEEDS = range(int(os.environ.get("BATCHCTL_SIMULATION_SEEDS", "12")) // 3)


@pytest.mark.timeout(45 * max(len(SEEDS), 4))
def test_every_promise_holds_with_schedules():
    seen = set(simulate(SEEDS))
    assert seen >= {FireOutcome.SUBMITTED, FireOutcome.SKIPPED, FireOutcome.MISSED, "followed up", "inputs"}


def test_a_planted_fault_of_schedules_is_caught(monkeypatch):
    monkeypatch.setattr(schedules, "_with_next_time", lambda one, now: replace(one, next_time=int(now) - 100))
    with pytest.raises(AssertionError, match=r"fired twice|has no record"):
        set(simulate(range(4)))
