"""The parts behind the pages whose results a real server's timing would blur."""

import asyncio
import time

from batchctl.app.dashboard import usage
from batchctl.app.dashboard.rations import Finding, Rations
from batchctl.core.spec import Shape
from batchctl.store.surveyor import Runs
from batchctl.web.charts import Axis, Histogram, stacked


def test_many_viewers_share_one_scan_which_then_rests():
    scans = []

    def scan():
        start = time.thread_time()
        while time.thread_time() < start + 0.5:
            pass
        scans.append(len(scans))
        return "found"

    async def story():
        rations = Rations()
        assert await asyncio.gather(*(rations.get("key", 1, scan) for _ in range(9))) == [Finding(None, False)] * 9
        while not (await rations.get("key", 1, scan)).is_current:
            pass
        assert await rations.get("key", 2, scan) == Finding("found", False)

    asyncio.run(story())
    assert scans == [0]


def test_use_over_time_counts_the_part_of_each_step_that_was_run():
    two_long = Runs(Shape(cpu_milli=1000), 0, 2, attempt_count=2, sum_of_starts=0.5 + 0.75, sum_of_ends=2.0 + 2.5)
    one_short = Runs(Shape(cpu_milli=4000, gpu_milli=1000), 3, 3, attempt_count=1, sum_of_starts=3.25, sum_of_ends=3.5)
    means = usage.means_of([two_long, one_short], 5)
    assert [(mean.cpu_milli, mean.gpu_milli) for mean in means] == [(750, 0), (2000, 0), (500, 0), (1000, 250), (0, 0)]


def test_one_slow_task_does_not_press_the_others_into_one_bar():
    durations = [0.01, 0.05, 0.3, 1, 7200]
    assert len(Histogram.of(durations, Axis.of_durations(durations, 7200), []).bars) == 5


def test_one_failure_in_a_million_shows_in_a_progress_bar():
    succeeded, failed = stacked({"succeeded": 999_999, "failed": 1})
    assert failed.width > 0.005
    assert failed.left == succeeded.width
