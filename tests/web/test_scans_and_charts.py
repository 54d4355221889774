"""The parts behind the pages whose results a real server's timing would blur."""

import asyncio
import itertools
import time

from hypothesis import given
from hypothesis import strategies as st

from batchctl.app.dashboard.scans import ScanCache, ScanResult
from batchctl.app.dashboard.summaries import Usage
from batchctl.core.controllers.pipelines import Member
from batchctl.core.model.records import Job
from batchctl.core.model.transitions import JobState
from batchctl.spec.spec import Condition, Dependency, Policy, Shape
from batchctl.store.summary_queries import Runs
from batchctl.web.charts import Axis, Histogram, stacked
from batchctl.web.pages.pipeline import Graph


def test_many_viewers_share_one_scan_which_then_cools_down():
    scans = []

    def scan():
        start = time.thread_time()
        while time.thread_time() < start + 0.5:
            pass
        scans.append(len(scans))
        return "found"

    async def story():
        scans = ScanCache()
        assert await asyncio.gather(*(scans.get("key", 1, scan) for _ in range(9))) == [ScanResult(None, False)] * 9
        while not (await scans.get("key", 1, scan)).is_current:
            pass
        assert await scans.get("key", 2, scan) == ScanResult("found", False)

    asyncio.run(story())
    assert scans == [0]


def test_a_scan_on_the_event_loop_lets_other_work_in_and_then_cools_down():
    seen = []

    def look(item):
        start = time.thread_time()
        while time.thread_time() < start + 0.1:
            pass
        seen.append(item)
        asyncio.get_running_loop().call_soon(seen.append, "other work")
        return item.upper()

    async def story():
        scans = ScanCache()
        while not (await scans.get_each("key", 1, look, "abc")).is_current:
            pass
        return await scans.get_each("key", 2, look, "abc")

    assert asyncio.run(story()) == ScanResult({"a": "A", "b": "B", "c": "C"}, False)
    assert seen == ["a", "other work", "b", "other work", "c", "other work"]


@given(st.lists(st.sets(st.integers(-1, 12), max_size=3), min_size=1, max_size=14))
def test_in_a_graph_no_job_lies_on_another_or_on_an_edge(followed):
    members = [
        Member(
            Job(job_id, "ann", JobState.QUEUED, Policy(), 0, 1, 0),
            tuple(Dependency(other, Condition.SUCCEEDED) for other in others if other < job_id),
            after_deleted=(),
            is_spared=False,
        )
        for job_id, others in enumerate(followed)
    ]
    boxes = Graph.of(members).boxes
    assert len({(box.x, box.y) for box in boxes}) == len(members)
    for source, target in itertools.product(boxes, boxes):
        if any(other.job_id == source.member.job.id for other in target.member.after):
            assert source.x < target.x
            assert not any(source.x < box.x < target.x and box.y == source.y for box in boxes)


def test_use_over_time_counts_the_part_of_each_step_that_was_run():
    two_long = Runs(Shape(cpu_milli=1000), 0, 2, attempt_count=2, sum_of_starts=0.5 + 0.75, sum_of_ends=2.0 + 2.5)
    one_short = Runs(Shape(cpu_milli=4000, gpu_milli=1000), 3, 3, attempt_count=1, sum_of_starts=3.25, sum_of_ends=3.5)
    means = Usage.from_runs([two_long, one_short], 0, 5).held
    assert [(mean.cpu_milli, mean.gpu_milli) for mean in means] == [(750, 0), (2000, 0), (500, 0), (1000, 250), (0, 0)]


def test_one_slow_task_does_not_press_the_others_into_one_bar():
    durations = [0.01, 0.05, 0.3, 1, 7200]
    assert len(Histogram.of(durations, Axis.of_durations(durations, 7200), []).bars) == 5


def test_one_failure_in_a_million_shows_in_a_progress_bar():
    succeeded, failed = stacked({"succeeded": 999_999, "failed": 1})
    assert failed.width > 0.005
    assert failed.left == succeeded.width
