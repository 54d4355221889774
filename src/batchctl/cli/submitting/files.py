"""Reads the jobs of `-f`, applies the flags over them, and checks them as far as that needs no server."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import click

from batchctl import units
from batchctl.cli.arguments.job_flags import JobFlags
from batchctl.cli.display.output import say
from batchctl.cli.submitting import local_checks, script_warnings, stdin
from batchctl.client import values
from batchctl.client.errors import BatchctlError, InvalidRequest, LimitReached, NothingToDo
from batchctl.client.pipelines import Members
from batchctl.client.requests import service_specs, specs, submission
from batchctl.client.requests.submission import PreparedJob
from batchctl.compat import formats
from batchctl.errors import Invalid, quoted, with_field
from batchctl.jobfiles import loader, native, overrides
from batchctl.jobfiles.job import After, FileJob, GivenFlags, job_and_field, warnings_of
from batchctl.jobfiles.nodes import BadFile, Place
from batchctl.spec.limits import LIST_BYTES, MOST_TASKS
from batchctl.spec.options import LISTED_FROM_FILES, JobOptions
from batchctl.v1.service_service_pb2 import CreateServiceRequest, ServiceSpec
from batchctl.v1.spec_pb2 import JobSpec
from batchctl.wire_text import from_wire

_STDIN = 0
_MOST_PIPELINE_ENTRIES = 2 * MOST_TASKS
_ALSO_FOR_SERVICES = ("env", "secrets", "workdir", "labels", "priority", "require")  # of a pipeline's flags


def read_jobs(flags: JobFlags) -> list[FileJob]:
    """Reads the file and applies the flags. Returns one job or service, or the members of a pipeline."""
    options = flags.to_options()
    after = flags.dependencies()
    jobs = [FileJob(Place())] if flags.file is None else _read(flags.file, flags.file_format, options)
    if len(jobs) > 1 and "name" in options:
        problem = "each job of a pipeline has its own name. Mark them with --label."
        raise click.BadParameter(problem, param_hint="--name")
    for job in jobs:
        if job.service and len(jobs) > 1:
            _apply_flags(job, {name: options.get(name) for name in _ALSO_FOR_SERVICES})
            continue
        _apply_flags(job, {**options, "command": flags.command})
        if job.service and (after or job.after):
            raise BadFile(job.place, "a service cannot wait for a job, except in a pipeline. Leave out `after`.")
        if after and not job.follows:
            job.after = [After(*one) for one in after]
            job.forget_origin("after")
        if job.follows and not job.spec.expand_at_start:
            _warn_of_lists_read_early(job)
    _check_stdin_is_read_once(jobs)
    for warning in warnings_of(jobs):
        say(f"warning: {warning}")
    return jobs


def prepare_all(flags: JobFlags, jobs: list[FileJob], *, is_local: bool) -> list[PreparedJob]:
    """Builds and checks the request of each job, and lists its inputs."""
    submissions = []
    entries = size = 0
    for job in jobs:
        with locating_errors(job):
            try:
                prepared = _prepare(job, is_local=is_local)
            except NothingToDo as outcome:
                if len(jobs) == 1:
                    raise
                say(f"{job.place}: {outcome} It runs `true`, so that the pipeline goes on.")
                prepared = _prepare(_doing_nothing(job), is_local=is_local)
        submissions.append(prepared)
        if len(jobs) > 1:
            entries += sum(len(part.inputs) + len(part.task_env) for part in prepared.lists)
            size += sum(part.ByteSize() for part in prepared.lists)
        if entries > _MOST_PIPELINE_ENTRIES or size > LIST_BYTES:
            limit = f"{_MOST_PIPELINE_ENTRIES:,} entries or {units.size(LIST_BYTES)}"
            raise BadFile(job.place, f"the lists of the pipeline's jobs pass {limit} together. Split the pipeline.")
    script_warnings.warn(submissions)
    stdin.check(submissions, [flags.file, *list_files(jobs)])
    return submissions


def service_request(name: str, flags: JobFlags, options: Mapping[str, Any], *, is_local: bool) -> CreateServiceRequest:
    """The service of a file, which need not say that it is one. `options` has the flags that only a service has."""
    job, *others = read_jobs(flags)
    if others:
        raise BadFile(others[0].place, "is a second document, and this takes one service. Use `batchctl submit -f`.")
    _apply_flags(job, {"name": name})
    job.service = job.service or ServiceSpec()
    service_specs.apply(job.service, options)
    for option in options.keys() - JobOptions.__annotations__.keys():
        job.forget_origin(option)
    [prepared] = prepare_all(flags, [job], is_local=is_local)
    prepared.request.request_id = submission.request_id_or_new(options.get("request_id"))
    return service_specs.request_for(job.service, prepared)


def pipeline_members(jobs: list[FileJob], submissions: list[PreparedJob]) -> Members:
    """Sorts the results of `prepare_all` into a pipeline's jobs and services."""
    members = Members([], [])
    for job, prepared in zip(jobs, submissions, strict=True):
        if job.service:
            members.services.append(service_specs.request_for(job.service, prepared).spec)
        else:
            members.jobs.append(dataclasses.replace(prepared, follows=job.follows))
    return members


def list_files(jobs: list[FileJob]) -> list[str | None]:
    """The paths of the jobs' `each_line` and `each_row`."""
    return [job.options.get(name) for job in jobs for name in stdin.LIST_OPTIONS]


def _warn_of_lists_read_early(job: FileJob) -> None:
    problem = "is read now, before the jobs that this one follows have run. Set expand_at_start to read it after them."
    for name in LISTED_FROM_FILES:
        if name in job.options:
            job.warnings.append(f"{job.origin_of(name) or name}: {problem}")


def _doing_nothing(job: FileJob) -> FileJob:
    """A job that only takes this one's place in its pipeline."""
    old = job.spec
    spec = JobSpec(name=old.name, labels=old.labels, hold=old.hold, notify=old.notify, command=["true"])
    return FileJob(job.place, spec)


def _check_stdin_is_read_once(jobs: list[FileJob]) -> None:
    readers = [(job, name) for job in jobs for name in stdin.LIST_OPTIONS if job.options.get(name) == "-"]
    for job, name in readers:
        if job.place.file == "stdin":
            with locating_errors(job):
                raise InvalidRequest("stdin holds the job file. Put one of them in a file.", field=name)
    if len(readers) > 1:
        job, name = readers[1]
        raise BadFile(job.place, f"{name}: only one job can read stdin. Put the list in a file.")


def _prepare(job: FileJob, *, is_local: bool) -> PreparedJob:
    spec = JobSpec()
    spec.CopyFrom(job.spec)
    specs.apply(spec, {"secrets": job.secret_names})
    if job.place.file and not submission.runs_anything(spec):
        raise BadFile(job.place, "there is nothing to run. Give one of run, command and steps.")
    # `pool` and `workdir` are repeated as options, since the SDK refuses the two together only there.
    options = {"spec": spec, "pool": spec.pool or None, "workdir": from_wire(spec.workdir) or None, **job.options}
    prepared = submission.prepare(None, cast(JobOptions, options), is_local=is_local)
    local_checks.check(prepared)
    if job.service:
        local_checks.check_service(service_specs.request_for(job.service, prepared).spec)
    return prepared


@contextmanager
def locating_errors(*jobs: FileJob) -> Iterator[None]:
    """Gives an error about a field of the spec the file and line that the field came from."""
    try:
        yield
    except (BatchctlError, Invalid) as error:
        job, field = job_and_field(list(jobs), error.field)
        if place := job.origin_of(field):
            raise BadFile(place, error.problem) from None
        if job.place.file and field in ("", "spec") and isinstance(error, InvalidRequest | LimitReached | Invalid):
            raise BadFile(job.place, error.problem) from None
        if field != error.field:
            raise BadFile(job.place, str(with_field(error, field))) from None
        raise


def _read(path: str, format_name: str | None, options: JobOptions) -> list[FileJob]:
    if format_name is not None and format_name not in list(formats.Format):
        problem = f"{quoted(format_name)} is not one of {', '.join(formats.Format)}."
        raise click.BadParameter(problem, param_hint="--format")
    flags = JobSpec()
    specs.apply(flags, {"secrets": options.get("secrets")})
    env = {name: str(value) for name, value in (options.get("env") or {}).items()}
    given = GivenFlags(env, dict(flags.secrets), options.get("gpus"), options.get("gang"))
    name = "stdin" if path == "-" else path
    data = _content(path, name)
    if not data.startswith(b"#!"):  # Otherwise it is read as a batch script.
        script_warnings.warn_of_directives(name, data.decode(errors="replace"))
    return formats.read(data, name, given, formats.Format(format_name) if format_name else None)


def _content(path: str, name: str) -> bytes:
    is_stdin = path == "-"
    try:
        with open(_STDIN if is_stdin else os.path.expanduser(path), "rb", closefd=not is_stdin) as file:
            return file.read(loader.MOST_BYTES + 1)
    except OSError as error:
        raise BadFile(Place(name), f"cannot be read: {error.strerror}. Name a job file.") from None


def _apply_flags(job: FileJob, flags: Mapping[str, Any]) -> None:
    """Overrides what the file says. `flags` are options of the SDK, and one that is None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    overrides.remove_overridden(job, given)
    if "image" in given and (containers := [step.container for step in job.spec.steps if step.HasField("container")]):
        image = values.text(given["image"] if job.spec.image else given.pop("image"))
        for container in containers:
            container.image = image
    job.options |= {name: given.pop(name) for name in native.OPTIONS if name in given}
    specs.apply(job.spec, given)
