"""Committed jobs, submissions and lists, from memory where they are hot and from the store otherwise."""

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
_BLOCK = 1024
_FEW_IDS = 16  # With more, a block for each could cost far more than one query for all.


class _Cache(OrderedDict[_Key, _Value], Generic[_Key, _Value]):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def keep(self, key: _Key, value: _Value) -> None:
        self[key] = value
        while len(self) > self._most:
            self.popitem(last=False)

    def keep_all(self, entries: Mapping[_Key, _Value]) -> None:
        """However many they are. The next entry that is kept brings the cache back to its size."""
        self.update(entries)
        while len(self) > max(self._most, len(entries)):
            self.popitem(last=False)


class Outcome(NamedTuple):
    """How a job has ended."""

    state: JobState
    failure: Failure | None  # without its message


class _Outcomes:
    """Two bytes for each job that has ended, so that a status costs the same however many jobs are stored.

    They are read when first asked for, in blocks of consecutive ids.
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
        block, first = array("H", bytes(2 * _BLOCK)), number * _BLOCK
        for state, failure, ids in self._reader.ended_between(first, first + _BLOCK - 1):
            code = self._code_of(state, failure)
            for one in ids:
                block[one - first] = code
        self._blocks.keep(number, block)

    def put(self, job_id: int, job: Job | None) -> None:
        """For a job that has ended, or with None for one that was deleted."""
        if block := self._blocks.get(job_id // _BLOCK):
            block[job_id % _BLOCK] = self._code_of(job.state, job.failure) if job else 0

    def _code_of(self, state: JobState, failure: Failure | None) -> int:
        if (outcome := Outcome(state, failure and replace(failure, message=""))) not in self._by_code:
            self._by_code.append(outcome)
        return self._by_code.index(outcome)


class JobCache:
    """While a commit is in progress, the jobs in it are read from the store and not from the cache.

    So a reply never shows an older state than an earlier reply did.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._jobs: _Cache[int, Job] = _Cache(most=20_000)
        self._outcomes = _Outcomes(reader)
        self._submissions: _Cache[int, Submission] = _Cache(most=32)  # One can be megabytes.
        self._chunks: _Cache[tuple[str, int], list[str]] = _Cache(most=32)
        self._calls: _Cache[str, Chunk] = _Cache(most=32)  # the last that was read of each list
        self._in_progress = Decision()
        self._jobs_in_progress: set[int] = set()
        self._submissions_in_progress: dict[int, Submission] = {}

    def before_commit(self, decision: Decision) -> None:
        self._in_progress = decision
        self._jobs_in_progress = {*decision.jobs, *decision.deleted, *decision.retried}
        for job_id in self._jobs_in_progress:
            self._jobs.pop(job_id, None)
        self._submissions_in_progress = {
            job_id: replace(submission, spec=spec)
            for job_id, spec in decision.specs.items()
            if (submission := self._submissions.pop(job_id, None))
        }

    def after_commit(self, decision: Decision) -> None:
        self._in_progress, self._jobs_in_progress = Decision(), set()
        for job in decision.jobs.values():
            if not job.is_internal:
                self._jobs.keep(job.id, job)
            if job.state.is_final:
                self._outcomes.put(job.id, job)
            if (submission := self._submissions.get(job.id)) and submission.os_user != job.os_user:
                del self._submissions[job.id]  # An administrator has assigned the job an OS user.
        if submissions := decision.submissions | self._submissions_in_progress:
            self._submissions.keep_all(submissions)  # A pipeline's jobs are about to be launched.
        for job_id in decision.deleted:
            self._jobs.pop(job_id, None)
            self._submissions.pop(job_id, None)
            self._outcomes.put(job_id, None)

    def forget(self) -> None:
        """For a change that is too rare to follow in the cache."""
        self._jobs.clear()
        self._submissions.clear()
        self._outcomes = _Outcomes(self._reader)

    def find(self, job_ids: Collection[int]) -> dict[int, Job]:
        """Returns the jobs with these ids, leaving out any that do not exist."""
        found = {job_id: job for job_id in job_ids if (job := self._jobs.get(job_id))}
        if len(found) < len(job_ids):
            for job in self._reader.jobs([job_id for job_id in job_ids if job_id not in found]):
                found[job.id] = job
                if job.id not in self._jobs_in_progress:
                    self._jobs.keep(job.id, job)
        return found

    def job(self, job_id: int) -> Job:
        if job := self.find([job_id]).get(job_id):
            return job
        raise unknown_job(job_id)

    def outcomes_or_jobs(self, job_ids: Collection[int]) -> dict[int, Outcome | Job]:
        """As `find`, for a caller to whom the outcome of a job that has ended is enough."""
        found: dict[int, Outcome | Job] = {}
        missing: list[int] = []
        for job_id in job_ids:
            known: Outcome | Job | None = self._jobs.get(job_id)
            if not known and job_id not in self._jobs_in_progress:
                if len(job_ids) <= _FEW_IDS:
                    self._outcomes.read_block_of(job_id)
                known = self._outcomes.get(job_id)
            if known:
                found[job_id] = known
            else:
                missing.append(job_id)
        return found | self.find(missing) if missing else found

    def view(self, job_id: int) -> JobView:
        if (job := self._jobs.get(job_id)) and (submission := self._submissions.get(job_id)):
            spec, labels = submission.spec, dict(sorted(submission.spec.labels.items()))
            return JobView(job, spec.name, command_summary(spec), labels, submission.annotations, None)
        if view := self._reader.view(job_id):
            return view
        raise unknown_job(job_id)

    def submission(self, job_id: int) -> Submission:
        if submission := self._submissions.get(job_id):
            return submission
        if submission := self._reader.submission(job_id):
            if job_id not in self._in_progress.specs:
                self._submissions.keep(job_id, submission)
            return submission
        raise unknown_job(job_id)

    def task_index(self, job_id: int, index: int | None) -> int:
        """Checks that the job has such a task. None stands for its first."""
        job = self.job(job_id)
        indexes = self.submission(job_id).indexes if job.retry_of else job.policy.indexes
        if index is not None and index not in indexes:
            raise unknown_task(job_id, index)
        return indexes.start if index is None else index

    def call(self, key: str, index: int) -> str:
        if not ((chunk := self._calls.get(key)) and 0 <= index - chunk.start < len(chunk.calls)):
            self._calls.keep(key, chunk := self._reader.calls_with(key, index))
        return chunk.calls[index - chunk.start]

    def list_entry(self, digest: str, position: int) -> str:
        number, offset = divmod(position, CHUNK_LENGTH)
        if (chunk := self._chunks.get((digest, number))) is None:
            if (chunk := self._reader.list_chunk(digest, number)) is None:
                raise NotFound("the job has just been deleted.", field="job_id")
            self._chunks.keep((digest, number), chunk)
        return chunk[offset]
