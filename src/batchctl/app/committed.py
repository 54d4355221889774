"""Committed jobs and submissions, from memory where they are hot and from the store otherwise."""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import replace
from typing import Generic, TypeVar

from batchctl.core.decision import Decision
from batchctl.core.errors import unknown_job
from batchctl.core.records import Job
from batchctl.core.spec import Submission
from batchctl.store.reader import Reader

_Value = TypeVar("_Value")


class _Recent(OrderedDict[int, _Value], Generic[_Value]):
    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def keep(self, job_id: int, value: _Value) -> None:
        self[job_id] = value
        if len(self) > self._most:
            self.popitem(last=False)


class Committed:
    """While a commit is under way, what it touches is read from the store. So no reply is ever older than
    one that was given before it, from whichever source."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._jobs: _Recent[Job] = _Recent(most=20_000)
        self._submissions: _Recent[Submission] = _Recent(most=32)  # One can be megabytes.
        self._under_way = Decision()
        self._submissions_under_way: dict[int, Submission] = {}

    def before_commit(self, decision: Decision) -> None:
        self._under_way = decision
        for job_id in decision.jobs:
            self._jobs.pop(job_id, None)
        self._submissions_under_way = {
            job_id: replace(submission, spec=spec)
            for job_id, spec in decision.specs.items()
            if (submission := self._submissions.pop(job_id, None))
        }

    def after_commit(self, decision: Decision) -> None:
        self._under_way = Decision()
        for job in decision.jobs.values():
            self._jobs.keep(job.id, job)
        for job_id, submission in (decision.submissions | self._submissions_under_way).items():
            self._submissions.keep(job_id, submission)

    def find(self, job_ids: Collection[int]) -> dict[int, Job]:
        """Those of the jobs that exist."""
        found = {job_id: job for job_id in job_ids if (job := self._jobs.get(job_id))}
        if len(found) < len(job_ids):
            for job in self._reader.jobs([job_id for job_id in job_ids if job_id not in found]):
                found[job.id] = job
                if job.id not in self._under_way.jobs:
                    self._jobs.keep(job.id, job)
        return found

    def job(self, job_id: int) -> Job:
        if job := self.find([job_id]).get(job_id):
            return job
        raise unknown_job(job_id)

    def submission(self, job_id: int) -> Submission:
        if submission := self._submissions.get(job_id):
            return submission
        if submission := self._reader.submission(job_id):
            if job_id not in self._under_way.specs:
                self._submissions.keep(job_id, submission)
            return submission
        raise unknown_job(job_id)
