"""Turns a CreateJobRequest into a submission, and names the request's own fields in errors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from google.protobuf import json_format

from batchctl.api.spec_readers import SpecReader, entries_in
from batchctl.compat.cloudbatch import names
from batchctl.compat.cloudbatch.job_file import translate
from batchctl.compat.cloudbatch.messages import Job, Message
from batchctl.compat.cloudbatch.store import NewJob
from batchctl.errors import Invalid
from batchctl.jobfiles.job import warnings_of
from batchctl.jobfiles.nodes import BadFile
from batchctl.spec import checks, limits
from batchctl.spec.limits import SpecLimits
from batchctl.spec.spec import JobSpec, Lists, Submission
from batchctl.spec.wire import DEFAULTS, seconds_from
from batchctl.wire_text import to_wire

_OUTPUT_ONLY = ("name", "uid", "status", "create_time", "update_time")
_MOST_RETRIES = 10
_MOST_WARNINGS = 5  # They go into the trailers too, whose size is limited.
_NANOS = 10**9


class Creation:
    """Translating a job with many environments is slow, so this runs off the event loop."""

    def __init__(self, request: Message) -> None:
        self._parent = names.parent_from("parent", request.parent)
        self._job_id = names.new_job_id(request.job_id)
        self._request_id = names.request_id_from(request.request_id)
        self._given = _without_outputs(request.job)
        most = limits.CLOUD_JOB_ENTRIES
        if entries_in(self._given, most) > most:
            raise Invalid("job", f"has more than {most:,} variables, arguments and other entries, the limit. Split it.")
        size = self._given.ByteSize()
        self._given.DiscardUnknownFields()
        _check_numbers(self._given)
        try:
            self._read = translate(json_format.MessageToDict(self._given, preserving_proto_field_name=True))
        except BadFile as error:
            raise Invalid(f"job.{error.place.path}".rstrip("."), error.problem) from None
        self._read.spec.name = self._job_id
        self.warnings = warnings_of([self._read])
        if self._given.ByteSize() < size:
            self.warnings.insert(0, "ignored the fields that are newer than the server's google-cloud-batch package")

    def submission(
        self, user: str, allowed: SpecLimits, warnings_for: Callable[[JobSpec], list[str]]
    ) -> tuple[NewJob, Submission, Lists]:
        spec, lists = SpecReader(self._read.spec, DEFAULTS, allowed).finish()
        self.warnings = [*self.warnings, *warnings_for(spec)][:_MOST_WARNINGS]
        new = NewJob(self._parent, self._job_id, self._request_id, self.as_stored().SerializeToString())
        return new, Submission(spec, user), lists

    def as_stored(self) -> Message:
        """The job without literal passwords. It carries the warnings, because Google's client shows no trailer."""
        stored = Job()
        stored.CopyFrom(self._given)
        passwords = {step.container.password for step in self._read.spec.steps} - {""}
        for runnable in stored.task_groups[0].task_spec.runnables:
            if to_wire(runnable.container.password) in passwords:
                runnable.container.ClearField("password")
        for warning in self.warnings:
            stored.status.status_events.add(type_="OPERATIONAL_INFO", description=warning)
        return stored

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except Invalid as error:
            if error.field == "job_id":
                raise
            place = self._read.origin_of(error.field)
            raise Invalid(f"job.{place.path}" if place else "job", error.problem) from None


def _without_outputs(job: Message) -> Message:
    """Clears the fields that only replies have, so that a job from GetJob can be sent again as it is."""
    for field in _OUTPUT_ONLY:
        job.ClearField(field)
    for group in job.task_groups:
        group.ClearField("name")
    return job


def _check_numbers(job: Message) -> None:
    """Checks Google's limit on retries, which files may exceed, and durations that JSON cannot hold."""
    for number, group in enumerate(job.task_groups):
        task, path = group.task_spec, f"job.task_groups[{number}].task_spec"
        checks.check_range(f"{path}.max_retry_count", task.max_retry_count, 0, _MOST_RETRIES)
        durations = {f"{path}.runnables[{n}].timeout": runnable.timeout for n, runnable in enumerate(task.runnables)}
        for field, duration in {f"{path}.max_run_duration": task.max_run_duration, **durations}.items():
            seconds_from(field, duration)
            checks.check_range(f"{field}.nanos", duration.nanos, 0, _NANOS - 1)
