"""Shows the progress of jobs on stderr: as a live bar on a terminal, and as an occasional line elsewhere."""

import sys
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from batchctl.cli.display import formatting
from batchctl.cli.display.output import is_terminal, printable, say, seconds_of
from batchctl.client.calls import has_ended
from batchctl.v1.job_pb2 import WAIT_KIND_ENGINE, Job

_QUIET_SECONDS = 1.0
_FIRST_PAUSE = 2.0
_LONGEST_PAUSE = 60.0
_SAMPLES = 120
_WIDEST_BAR, _NARROWEST_BAR = 40, 6


@dataclass(frozen=True)
class Reading:
    """How far some jobs are at one moment."""

    subject: str
    done: int
    total: int
    running: int
    failed: int
    rate: float  # tasks a second

    def figures(self) -> list[str]:
        """How many are done, running and failed, then the rate and the time left once they are known."""
        figures = [f"{self.done:,}/{self.total:,} done", f"{self.running:,} running", f"{self.failed:,} failed"]
        if self.rate:
            left = (self.total - self.done) / self.rate
            time_left = f"{max(left, 1):.0f}s" if left < 59 else formatting.elapsed(left)
            figures += [_per_time(self.rate), f"{time_left} left"]
        return figures


class Progress:
    """Prints nothing for jobs that end within a second. For a single task it prints only why that waits."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._next_line_at = self._began + _FIRST_PAUSE
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)
        self._reported_wait: tuple[int, int] | None = None
        self._bar: _Bar | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.close()

    @property
    def poll_interval(self) -> float:
        return 0.25 if self._bar or time.monotonic() < self._began + 2 * _FIRST_PAUSE else 1.0

    def show(self, jobs: Collection[Job]) -> None:
        now = time.monotonic()
        if now < self._began + _QUIET_SECONDS or all(map(has_ended, jobs)):
            return
        reading = self._read(jobs)
        stalled = _stalled_job(jobs, reading)
        if reading.total > 1 and is_terminal(sys.stderr):
            self._draw(reading, stalled)
        elif stalled:
            if self._reported_wait != (stalled.job_id, stalled.wait_reason.kind):
                self._reported_wait = stalled.job_id, stalled.wait_reason.kind
                say(_why(stalled))
        elif reading.total > 1 and now >= self._next_line_at:
            self._next_line_at = now + min(now - self._began, _LONGEST_PAUSE)
            say(f"{reading.subject}: {', '.join(reading.figures())}")

    def _draw(self, reading: Reading, stalled: Job | None) -> None:
        self._bar = self._bar or _Bar()
        self._bar.draw(reading, printable(_why(stalled)) if stalled else "")

    def _read(self, jobs: Collection[Job]) -> Reading:
        done = sum(job.tasks.total - job.tasks.waiting - job.tasks.running for job in jobs)
        return Reading(
            subject=formatting.some_jobs([job.job_id for job in jobs]),
            done=done,
            total=sum(job.tasks.total for job in jobs),
            running=sum(job.tasks.running for job in jobs),
            failed=sum(job.tasks.failed for job in jobs),
            rate=self._rate(jobs, done),
        )

    def _rate(self, jobs: Collection[Job], done: int) -> float:
        """Tasks a second, averaged over the latest changes and not over a fixed time, to suit tasks of any length."""
        now = time.time()
        if not self._samples:
            starts = [seconds_of(job.start_time) for job in jobs if job.HasField("start_time")]
            if not starts:
                return 0
            self._samples.append((min(starts), 0) if len(jobs) == 1 else (now, done))
        if done != self._samples[-1][1]:
            self._samples.append((now, done))
        then, done_then = self._samples[0]
        return (done - done_then) / (now - then) if now > then else 0


class _Bar:
    """Disappears when it is closed. Rich is imported only here, as it is slow to load."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live

        # A notice that is printed meanwhile goes above the bar, as the plain text that it is.
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._live.start()
        self._console.show_cursor()  # Hidden, it would stay so after Ctrl-Z or a kill.

    def draw(self, reading: Reading, note: str) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        styles = ("bold", "cyan", "red" if reading.failed else "", "", "")
        figures = Text("  ").join(Text(*part) for part in zip(reading.figures(), styles, strict=False))
        figures.no_wrap, figures.overflow = True, "ellipsis"
        width = min(self._console.width - len(reading.subject) - len(figures) - 3, _WIDEST_BAR)
        row = Table.grid(padding=(0, 1))
        if width < _NARROWEST_BAR:
            row.add_row(figures)
        else:
            bar = ProgressBar(reading.total, reading.done, width, complete_style="green", finished_style="green")
            row.add_row(Text(reading.subject), bar, figures)
        self._live.update(Group(row, Text(note, "dim")) if note else row, refresh=True)

    def close(self) -> None:
        self._live.stop()


def _stalled_job(jobs: Collection[Job], reading: Reading) -> Job | None:
    """A job whose reason to wait is worth showing: no task runs, or the engine cannot be reached."""
    for job in jobs:
        if job.HasField("wait_reason") and (not reading.running or job.wait_reason.kind == WAIT_KIND_ENGINE):
            return job
    return None


def _why(job: Job) -> str:
    return f"job {job.job_id} {job.wait_reason.message}"


def _per_time(rate: float) -> str:
    if rate >= 1:
        amount, unit = rate, "s"
    elif rate * 60 >= 1:
        amount, unit = rate * 60, "min"
    else:
        amount, unit = rate * 3600, "h"
    return f"{amount:,.0f}/{unit}" if amount >= 10 else f"{amount:.1f}/{unit}"
