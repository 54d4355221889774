"""The schedules in memory, in the order in which they are due, and the live jobs that each has made."""

from collections.abc import Iterable, Mapping, Sequence

from batchctl.core.model.declared import Schedule
from batchctl.core.model.records import Job
from batchctl.core.state.ranked_set import RankedSet
from batchctl.errors import NotFound, quoted

# The ids of a schedule's live jobs, oldest first, by the id of their pipeline or else by their own.
Runs = Mapping[int, Sequence[int]]


class LiveSchedules:
    def __init__(self, schedules: Iterable[Schedule]) -> None:
        self.by_name: dict[str, Schedule] = {}
        self.firing_since: float | None = None  # None while this server starts no tasks
        self.postponed: dict[str, Schedule] = {}  # due, but left out of `first` until they are `put` again
        self._due: RankedSet[str] = RankedSet()
        # By user too: another may take the name of a removed schedule whose jobs still run.
        self._runs: dict[tuple[str, str], dict[int, list[int]]] = {}
        for schedule in schedules:
            self.put(schedule)

    def named(self, name: str) -> Schedule:
        if name not in self.by_name:
            raise NotFound(f"there is no schedule {quoted(name)}. `batchctl schedule ls` lists them.", field="name")
        return self.by_name[name]

    def put(self, schedule: Schedule) -> None:
        self.by_name[schedule.name] = schedule
        self.postponed.pop(schedule.name, None)
        if schedule.next_time is None:
            self._due.discard(schedule.name)
        else:
            self._due.put(schedule.name, (schedule.next_time,))

    def postpone(self, schedule: Schedule) -> None:
        self.postponed[schedule.name] = schedule
        self._due.discard(schedule.name)

    def remove(self, name: str) -> None:
        self.postponed.pop(name, None)
        del self.by_name[name]
        self._due.discard(name)

    def first(self) -> Schedule | None:
        """The one that fires next."""
        first = self._due.first() if self.firing_since is not None else None
        return self.by_name[first[1]] if first else None

    def runs_of(self, schedule: Schedule) -> Runs:
        return self._runs.get((schedule.user, schedule.name), {})

    def add_job(self, job: Job) -> int | None:
        """Returns the oldest of the schedule's live runs, if the job has to wait for it."""
        runs = self._runs.setdefault(_key_of(job), {})
        runs.setdefault(_run_of(job), []).append(job.id)
        return self.run_ahead_of(job)

    def run_ahead_of(self, job: Job) -> int | None:
        oldest = next(iter(self._runs[_key_of(job)]))
        return oldest if job.policy.takes_turns and oldest != _run_of(job) else None

    def remove_job(self, job: Job) -> Sequence[int]:
        """Returns the jobs whose turn it is now."""
        runs = self._runs[_key_of(job)]
        runs[_run_of(job)].remove(job.id)
        if not runs[_run_of(job)]:
            del runs[_run_of(job)]
        if not runs:
            del self._runs[_key_of(job)]
        return () if _run_of(job) in runs else next(iter(runs.values()), ())


def _key_of(job: Job) -> tuple[str, str]:
    return job.user, job.policy.schedule


def _run_of(job: Job) -> int:
    return job.policy.membership.pipeline_id if job.policy.membership else job.id
