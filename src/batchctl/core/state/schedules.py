"""The schedules in memory, in the order in which they are due, and the live jobs that each has made."""

from collections.abc import Mapping, Sequence

from batchctl.core.model.declared import Schedule
from batchctl.core.model.records import Job
from batchctl.core.state.ranked_set import RankedSet
from batchctl.errors import NotFound, quoted

# A run is the live jobs of one fire. Its key is the id of its pipeline, or of its only job. The oldest run is first.
Runs = Mapping[int, Sequence[int]]


class LiveSchedules:
    def __init__(self, by_name: Mapping[str, Schedule]) -> None:
        self.by_name = by_name  # `State` keeps it up to date.
        self.firing_since: float | None = None  # None while this server starts no tasks
        self.postponed: dict[str, Schedule] = {}  # due, but left out of `first` until they are `put` again
        self._due: RankedSet[str] = RankedSet()
        # By user and name, because another user may take the name of a removed schedule whose jobs still run.
        self._runs: dict[tuple[str, str], dict[int, list[int]]] = {}

    def named(self, name: str) -> Schedule:
        if name not in self.by_name:
            raise NotFound(f"there is no schedule {quoted(name)}. `batchctl schedule ls` lists them.", field="name")
        return self.by_name[name]

    def put(self, schedule: Schedule) -> None:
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
        self._due.discard(name)

    def first(self) -> Schedule | None:
        """The schedule that fires next. None while the server fires none."""
        name = self._due.first()
        if name is None or self.firing_since is None:
            return None
        return self.by_name[name]

    def runs_of(self, schedule: Schedule) -> Runs:
        return self._runs.get((schedule.user, schedule.name), {})

    def add_job(self, job: Job) -> None:
        runs = self._runs.setdefault(_key_of(job), {})
        runs.setdefault(_run_of(job), []).append(job.id)

    def run_ahead_of(self, job: Job) -> int | None:
        """The oldest live run of the job's schedule, if the job has to wait for it."""
        oldest = next(iter(self._runs[_key_of(job)]))
        return oldest if job.policy.takes_turns and oldest != _run_of(job) else None

    def remove_job(self, job: Job) -> Sequence[int]:
        """If the job was the last of its run, returns the jobs of the run that is now the oldest."""
        runs = self._runs[_key_of(job)]
        run = runs[_run_of(job)]
        run.remove(job.id)
        if run:
            return ()
        del runs[_run_of(job)]
        if not runs:
            del self._runs[_key_of(job)]
        return next(iter(runs.values()), ())


def _key_of(job: Job) -> tuple[str, str]:
    return job.user, job.policy.schedule


def _run_of(job: Job) -> int:
    return job.policy.membership.pipeline_id if job.policy.membership else job.id
