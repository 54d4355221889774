"""Looks up committed jobs, with their submissions and lists: in memory if it has them, and otherwise in the store.

It never returns what is not committed yet. Only the event loop may use it.
"""

from array import array
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from batchctl.core.model.decision import Decision
from batchctl.core.model.records import Failure, Job
from batchctl.core.model.transitions import JobState
from batchctl.errors import NotFound, unknown_job, unknown_task
from batchctl.spec.spec import Submission, command_summary
from batchctl.store.calls import Chunk
from batchctl.store.lists import CHUNK_LENGTH
from batchctl.store.reader import JobView, Reader

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_BLOCK = 1024  # how many jobs' outcomes are read at once
_FEW_IDS = 16  # With more, a block for each could cost far more than one query for all.


class Outcome(NamedTuple):
    """How a job has ended."""

    state: JobState
    failure: Failure | None  # without its message


class JobCache:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._jobs: _Cache[int, Job] = _Cache(most=20_000)
        self._outcomes = _Outcomes(reader)
        self._submissions: _Cache[int, Submission] = _Cache(most=32)  # One can be megabytes.
        self._chunks: _Cache[tuple[str, int], list[str]] = _Cache(most=32)
        self._calls: _Cache[str, Chunk] = _Cache(most=32)  # the last chunk that was read of each executor's calls
        # What the commit that is under way changes. See `before_commit`.
        self._changing_jobs: set[int] = set()
        self._changing_specs: Collection[int] = ()
        self._changed_submissions: dict[int, Submission] = {}

    def job(self, job_id: int) -> Job:
        """Raises NotFound."""
        if job := self.find([job_id]).get(job_id):
            return job
        raise unknown_job(job_id)

    def find(self, job_ids: Collection[int]) -> dict[int, Job]:
        """Returns the jobs with these ids, leaving out any that do not exist."""
        found = {job_id: job for job_id in job_ids if (job := self._jobs.get(job_id))}
        if len(found) < len(job_ids):
            for job in self._reader.jobs([job_id for job_id in job_ids if job_id not in found]):
                found[job.id] = job
                if job.id not in self._changing_jobs:
                    self._jobs.keep(job.id, job)
        return found

    def submission(self, job_id: int) -> Submission:
        """Raises NotFound."""
        if submission := self._submissions.get(job_id):
            return submission
        if submission := self._reader.submission(job_id):
            if job_id not in self._changing_specs:
                self._submissions.keep(job_id, submission)
            return submission
        raise unknown_job(job_id)

    def view(self, job_id: int) -> JobView:
        """Raises NotFound."""
        if (job := self._jobs.get(job_id)) and (submission := self._submissions.get(job_id)):
            spec = submission.spec
            labels = dict(sorted(spec.labels.items()))
            return JobView(job, spec.name, command_summary(spec), labels, submission.annotations, pid=None)
        if view := self._reader.view(job_id):
            return view
        raise unknown_job(job_id)

    def outcomes_or_jobs(self, job_ids: Collection[int]) -> dict[int, Outcome | Job]:
        """Like `find`, but for a job that has ended it may return only the outcome, which is cheaper."""
        found: dict[int, Outcome | Job] = {}
        missing: list[int] = []
        for job_id in job_ids:
            known: Outcome | Job | None = self._jobs.get(job_id)
            if not known and job_id not in self._changing_jobs:
                if len(job_ids) <= _FEW_IDS:
                    self._outcomes.read_block_of(job_id)
                known = self._outcomes.get(job_id)
            if known:
                found[job_id] = known
            else:
                missing.append(job_id)
        if missing:
            found.update(self.find(missing))
        return found

    def task_index(self, job_id: int, index: int | None) -> int:
        """Returns `index`, or the job's first if it is None. Raises NotFound if the job has no such task."""
        job = self.job(job_id)
        indexes = self.submission(job_id).indexes if job.retry_of else job.policy.indexes
        if index is not None and index not in indexes:
            raise unknown_task(job_id, index)
        return indexes.start if index is None else index

    def list_entry(self, digest: str, position: int) -> str:
        """An entry of a job's list of inputs or of variables."""
        number, offset = divmod(position, CHUNK_LENGTH)
        if (chunk := self._chunks.get((digest, number))) is None:
            if (chunk := self._reader.list_chunk(digest, number)) is None:
                raise NotFound("the job has just been deleted.", field="job_id")
            self._chunks.keep((digest, number), chunk)
        return chunk[offset]

    def call(self, key: str, index: int) -> str:
        """An entry of an executor's list of calls."""
        chunk = self._calls.get(key)
        if chunk is None or not 0 <= index - chunk.start < len(chunk.calls):
            chunk = self._reader.calls_with(key, index)
            self._calls.keep(key, chunk)
        return chunk.calls[index - chunk.start]

    # Keeping up with commits.

    def before_commit(self, decision: Decision) -> None:
        """Until `after_commit`, what the decision changes is read from the store, and is not cached.

        The store shows the change a moment before `after_commit`. If the cache still had the old state then, a reply
        could show an older state than an earlier reply did.
        """
        self._changing_jobs = {*decision.jobs, *decision.deleted, *decision.retried}
        for job_id in self._changing_jobs:
            self._jobs.pop(job_id, None)
        self._changing_specs = decision.specs
        self._changed_submissions = {}
        for job_id, spec in decision.specs.items():
            if submission := self._submissions.pop(job_id, None):
                self._changed_submissions[job_id] = replace(submission, spec=spec)

    def after_commit(self, decision: Decision) -> None:
        self._changing_jobs = set()
        self._changing_specs = ()
        if submissions := decision.submissions | self._changed_submissions:
            self._submissions.keep_all(submissions)  # A pipeline's jobs are about to be launched.
        for job in decision.jobs.values():
            if not job.is_internal:
                self._jobs.keep(job.id, job)
            if job.state.is_final:
                self._outcomes.put(job.id, job)
            if (submission := self._submissions.get(job.id)) and submission.os_user != job.os_user:
                del self._submissions[job.id]  # An administrator has assigned the job an OS user.
        for job_id in decision.deleted:
            self._jobs.pop(job_id, None)
            self._submissions.pop(job_id, None)
            self._outcomes.put(job_id, None)

    def forget(self) -> None:
        """Empties the cache, after the jobs in the store have changed in some other way than by a decision."""
        self._jobs.clear()
        self._submissions.clear()
        self._outcomes = _Outcomes(self._reader)


class _Cache(OrderedDict[_Key, _Value], Generic[_Key, _Value]):
    """A dictionary that drops its oldest entries when it has more than `most`."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def keep(self, key: _Key, value: _Value) -> None:
        self[key] = value
        while len(self) > self._most:
            self.popitem(last=False)

    def keep_all(self, entries: Mapping[_Key, _Value]) -> None:
        """Keeps them even if they are more than `most`. The next `keep` brings the cache back to its size."""
        self.update(entries)
        while len(self) > max(self._most, len(entries)):
            self.popitem(last=False)


class _Outcomes:
    """Two bytes for each job that has ended, so that a status costs the same however many jobs are stored.

    The bytes are a code for one of the few distinct outcomes. They are read in blocks of consecutive ids.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._blocks: _Cache[int, array[int]] = _Cache(most=10_000)
        self._by_code: list[Outcome | None] = [None]

    def get(self, job_id: int) -> Outcome | None:
        block = self._blocks.get(job_id // _BLOCK)
        return self._by_code[block[job_id % _BLOCK]] if block else None

    def read_block_of(self, job_id: int) -> None:
        number = job_id // _BLOCK
        if number < 0 or number in self._blocks:  # Internal jobs have no status to show.
            return
        block = array("H", bytes(2 * _BLOCK))
        first = number * _BLOCK
        for state, failure, ended_ids in self._reader.ended_between(first, first + _BLOCK - 1):
            code = self._code_of(state, failure)
            for ended_id in ended_ids:
                block[ended_id - first] = code
        self._blocks.keep(number, block)

    def put(self, job_id: int, job: Job | None) -> None:
        """For a job that has ended, or with None for one that was deleted."""
        if block := self._blocks.get(job_id // _BLOCK):
            block[job_id % _BLOCK] = self._code_of(job.state, job.failure) if job else 0

    def _code_of(self, state: JobState, failure: Failure | None) -> int:
        outcome = Outcome(state, replace(failure, message="") if failure else None)
        if outcome not in self._by_code:
            self._by_code.append(outcome)
        return self._by_code.index(outcome)
