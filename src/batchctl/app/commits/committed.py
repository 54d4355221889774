"""Committed jobs, submissions and lists, from memory where they are hot and from the store otherwise."""

from collections import OrderedDict
from collections.abc import Collection
from typing import Generic, TypeVar

from msgspec.structs import replace

from batchctl.core.decision import Decision
from batchctl.core.records import Job
from batchctl.errors import NotFound, unknown_job, unknown_task
from batchctl.spec.spec import Submission, summary_of
from batchctl.store.calls import Chunk
from batchctl.store.lists import CHUNK_LENGTH
from batchctl.store.reader import JobView, Reader
from batchctl.store.rows import Outcome

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class _Cache(OrderedDict[_Key, _Value], Generic[_Key, _Value]):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def keep(self, key: _Key, value: _Value) -> None:
        self[key] = value
        if len(self) > self._most:
            self.popitem(last=False)


class Committed:
    """While a commit is in progress, the jobs in it are read from the store and not from the cache.

    So a reply never shows an older state than an earlier reply did.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._jobs: _Cache[int, Job] = _Cache(most=20_000)
        self._outcomes: _Cache[int, Outcome] = _Cache(most=20_000)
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
            self._outcomes.pop(job_id, None)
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
        for job_id, submission in (decision.submissions | self._submissions_in_progress).items():
            self._submissions.keep(job_id, submission)
        for job_id in decision.deleted:
            self._jobs.pop(job_id, None)
            self._submissions.pop(job_id, None)

    def forget(self) -> None:
        """For a change that is too rare to follow in the cache."""
        self._jobs.clear()
        self._submissions.clear()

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

    def outcome_or_job(self, job_id: int) -> Outcome | Job | None:
        """For a caller to whom the outcome of a job that has ended is enough."""
        if known := self._jobs.get(job_id) or self._outcomes.get(job_id):
            return known
        if job_id in self._jobs_in_progress or not (outcome := self._reader.outcome(job_id)):
            return self.find([job_id]).get(job_id)
        self._outcomes.keep(job_id, outcome)
        return outcome

    def view(self, job_id: int) -> JobView:
        if (job := self._jobs.get(job_id)) and (submission := self._submissions.get(job_id)):
            spec, labels = submission.spec, dict(sorted(submission.spec.labels.items()))
            return JobView(job, spec.name, summary_of(spec), labels, submission.annotations, None)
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
