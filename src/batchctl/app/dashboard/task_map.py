"""Counts a job's tasks by state, in so few cells that a person can take them in."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, count

from batchctl.core.records import Job
from batchctl.core.specs.indexes import IndexSet
from batchctl.core.transitions import TaskState
from batchctl.store.summary_queries import SummaryQueries

_MOST_CELLS = 1000
_TASKS_PER_READ = 50_000


@dataclass(frozen=True, slots=True)
class Cell:
    """Tasks that follow each other in their job. Their indexes need not, if it retries another."""

    first: int
    last: int
    counts: Counter[TaskState]


def cells_of(job: Job, indexes: IndexSet, first: int, last: int, queries: SummaryQueries) -> list[Cell]:
    """Of the tasks from `first` to `last`.

    Most tasks succeed, so only the others are read. Any task before `job.next_task` that is not among them has
    succeeded, and any after it has no attempt.
    """
    ranges = [range(max(start, first), min(stop, last + 1)) for start, stop in indexes.ranges]
    ranges = list(filter(None, ranges))
    *positions, total = accumulate(map(len, ranges), initial=0)
    handed_out = sum(len(range(part.start, min(part.stop, job.next_task))) for part in ranges)

    def index_at(position: int) -> int:
        number = bisect_right(positions, position) - 1
        return ranges[number][position - positions[number]]

    width = next(n * 10**power for power in count() for n in (1, 2, 5) if n * 10**power * _MOST_CELLS >= total)
    cells = []
    for batch in _cut(range(total), max(_TASKS_PER_READ, width)):
        found = queries.unsuccessful_tasks(job.id, index_at(batch[0]), index_at(batch[-1]))
        for part in _cut(batch, width):
            low, high = index_at(part[0]), index_at(part[-1])
            counts = Counter({state: _between(tasks, low, high) for state, tasks in found.items()})
            others = sum(_between(tasks, low, min(high, job.next_task - 1)) for tasks in found.values())
            counts[TaskState.SUCCEEDED] = len(range(part.start, min(part.stop, handed_out))) - others
            counts[TaskState.CANCELLED if job.is_stopping else TaskState.PENDING] += len(part) - counts.total()
            cells.append(Cell(low, high, +counts))
    return cells


def _cut(whole: range, length: int) -> list[range]:
    return [whole[start : start + length] for start in range(0, len(whole), length)]


def _between(ordered: list[int], low: int, high: int) -> int:
    return max(bisect_right(ordered, high) - bisect_left(ordered, low), 0)
