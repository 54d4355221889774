"""Events share rows, and no reader can tell."""

import sqlite3
from contextlib import closing

import pytest

from batchctl.api.responses import event_to
from batchctl.core.model.decision import Decision
from batchctl.core.model.events import JobEvent, JobEventType, PoolEvent, PoolEventType, TaskEvent, TaskEventType
from batchctl.core.model.records import AttemptId, Failure, FailureKind
from batchctl.core.model.transitions import JobState, TaskState
from batchctl.spec.spec import PoolRules, Shape
from batchctl.store.retention import Ending
from batchctl.store.store import Store

KINDS = ("job", "task", "pool")
# As the first release wrote it. Fields are told apart by their places alone, so never change this text.
FIRST_FORMAT = """[
    ["job","check_finished",1.5,7,"failed","why",2,{"kind":"exit_code","message":"how","in_setup":true}],
    ["task","failed",2.5,[7,3,1],"pending","why",2,null,4],
    ["pool","committed",3.5,-1,"why",2,null,"ann",5,
        {"cpu_milli":500,"memory":6,"gpu_milli":0,"named":[["disk",1]],"require":[]},
        {"name":"small","idle_timeout":null,"start_timeout":9.0,"recycle_after":0,"model_id":"m","build_id":"b"}]
]"""


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "db")) as store:
        yield store


def store_run(path, events, length):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("INSERT INTO event_runs VALUES (?, 7, ?, ?)", [length, length, events])


def events_of(job_id, count, message=""):
    return [
        TaskEvent(TaskEventType.ASSIGNED, 1.0, AttemptId(job_id, index, 0), TaskState.ASSIGNED, message, 0, None, 0)
        for index in range(count)
    ]


def test_a_reader_can_start_at_any_event(store):
    interleaved = [event for _ in range(40) for job_id in (1, 2) for event in events_of(job_id, 1)]
    commits = [events_of(1, 201), interleaved, events_of(2, 100) + events_of(1, 2)]
    for events in commits:
        store.writer.commit(Decision(events=events))
    everything = list(enumerate((event for events in commits for event in events), start=1))
    of_one = [(number, event) for number, event in everything if event.job_id == 1]

    for place in (0, 1, 2, 99, 100, 101, 102, 200, 201, 202, 250, 281, 282, 381, 382, 383, 384, 2**63 - 1):
        for limit in (1, 150):
            assert store.events.after(place, None, limit) == everything[place:][:limit]
            assert store.events.after(place, 1, limit) == [one for one in of_one if one[0] > place][:limit]
            assert store.events.before(place, 1, limit) == [one for one in of_one[::-1] if one[0] < place][:limit]


@pytest.mark.parametrize("message", ["a\0b", "caf\udce9", '\u2028"\\\n\U0001f600'])
def test_any_text_comes_back(store, message):
    events = events_of(1, 2, message)
    store.writer.commit(Decision(events=events))
    assert store.events.after(0, 1, 10) == list(enumerate(events, start=1))


def test_the_events_of_a_large_job_go_in_short_steps_and_their_numbers_never_return(store):
    store.writer.commit(Decision(events=events_of(2, 1) + events_of(1, 12_000)))
    ended = [Ending(position=1, job_id=1, ended_at=1.0, is_deleted=False, log_bytes=None)]

    assert store.pruner.prune_events(ended)
    assert 1 < store.events.count() == len(store.events.after(0, None, 12_001)) < 12_001
    while store.pruner.prune_events(ended):
        pass

    store.writer.commit(Decision(events=events_of(3, 1)))
    assert [number for number, _ in store.events.after(0, None, 10)] == [1, 12_002]
    assert (store.events.count(), store.retention.events_pruned_to()) == (2, 1)


def test_a_pool_has_all_its_events_while_its_first_is_kept(store):
    def event(kind, job_id):
        return PoolEvent(kind, 1.0, job_id, "", 0, None, "ann", 1, Shape(), PoolRules("p"))

    store.writer.commit(Decision(events=[event(PoolEventType.CREATED, -1), event(PoolEventType.RESIZED, -2)]))
    assert (store.events.has_lost_some(-1), store.events.has_lost_some(-2)) == (False, True)


def test_events_of_the_first_format_keep_their_meaning(store, tmp_path):
    store_run(tmp_path / "db", FIRST_FORMAT, length=3)
    failure = Failure(FailureKind.EXIT_CODE, "how", in_setup=True)
    shape = Shape(cpu_milli=500, memory=6, named=(("disk", 1),))
    rules = PoolRules(name="small", start_timeout=9.0, model_id="m", build_id="b")
    both = {"message": "why", "failures": 2}

    assert [event for _, event in store.events.after(0, None, 10)] == [
        JobEvent(type=JobEventType.UPDATED, time=1.5, job_id=7, state=JobState.FAILED, failure=failure, **both),
        TaskEvent(
            type=TaskEventType.FAILED,
            time=2.5,
            attempt_id=AttemptId(job_id=7, task_index=3, number=1),
            state=TaskState.PENDING,
            failure=None,
            delay=4,
            **both,
        ),
        PoolEvent(
            type=PoolEventType.CREATED,
            time=3.5,
            job_id=-1,
            failure=None,
            user="ann",
            size=5,
            shape=shape,
            rules=rules,
            **both,
        ),
    ]


@pytest.mark.parametrize(
    ("stored", "name", "on_the_wire"),
    [
        ('"job","committed",1,7,"created","",0,null', "submitted", "COMMITTED"),
        ('"job","prepared",1,7,"created","",0,null', "admitted", "PREPARED"),
        ('"job","tasks_created",1,7,"queued","",0,null', "queued", "TASKS_CREATED"),
        ('"job","check_finished",1,7,"running","",0,null', "started", "CHECK_FINISHED"),
        ('"job","check_finished",1,7,"running","held",0,null', "held", "CHECK_FINISHED"),
        ('"job","check_finished",1,7,"queued","released",0,null', "released", "CHECK_FINISHED"),
        ('"job","check_finished",1,7,"queued","priority is now 3",0,null', "updated", "CHECK_FINISHED"),
        ('"job","check_finished",1,7,"succeeded","",0,null', "ended", "CHECK_FINISHED"),
        ('"job","cancelled",1,7,"cancelling","",0,null', "stopping", "CANCELLED"),
        ('"job","check_timeout",1,7,"running","",0,null', "timed_out", "CHECK_TIMEOUT"),
        ('"job","cleanup",1,7,"failed","",0,null', "cleaned_up", "CLEANUP"),
        ('"job","cleanup",1,7,"failed","deleted",0,null', "deleted", "CLEANUP"),
        ('"task","start",1,[7,0,0],"assigned","",0,null,0', "assigned", "START"),
        ('"task","running",1,[7,0,0],"running","",0,null,0', "started", "RUNNING"),
        ('"task","check_status",1,[7,0,0],"running","found again on its node",0,null,0', "adopted", "CHECK_STATUS"),
        ('"task","check_status",1,[7,0,0],"pending","never started",0,null,0', "requeued", "CHECK_STATUS"),
        ('"task","finished",1,[7,0,0],"succeeded","",0,null,0', "succeeded", "FINISHED"),
        ('"task","cleanup",1,[7,0,0],"cancelled","",0,null,0', "cancelled", "CLEANUP"),
        ('"pool","committed",1,-1,"resized to 2",0,null,"a",2,{},{"name":"p"}', "resized", "COMMITTED"),
        ('"pool","committed",1,-1,"woken by a task",0,null,"a",2,{},{"name":"p"}', "woken", "COMMITTED"),
        ('"pool","cancel",1,-1,"the server was stopped",0,null,"a",2,{},{"name":"p"}', "slept", "CANCEL"),
        ('"pool","cancel",1,-1,"stopped, as it crashed",0,null,"a",2,{},{"name":"p"}', "stopped", "CANCEL"),
        ('"pool","cancel",1,-1,"removed",0,null,"a",2,{},{"name":"p"}', "removed", "CANCEL"),
    ],
)
def test_a_first_format_event_has_a_plain_name_and_its_old_type_on_the_wire(store, tmp_path, stored, name, on_the_wire):
    store_run(tmp_path / "db", f"[[{stored}]]", length=1)
    [(number, event)] = store.events.after(0, None, 10)

    detail = next(value for field, value in event_to(number, event).ListFields() if field.name in KINDS)
    types = detail.DESCRIPTOR.fields_by_name["type"].enum_type.values_by_number
    assert (event.type, types[detail.type].name.partition("_TYPE_")[2]) == (name, on_the_wire)
