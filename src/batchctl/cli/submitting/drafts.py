"""Reads the jobs of `-f`, applies the flags over them, and checks them as far as that needs no server."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import click

from batchctl import units
from batchctl.cli.arguments.job_flags import JobFlags
from batchctl.cli.display.output import say
from batchctl.cli.submitting import preflight, unread_input
from batchctl.client import values
from batchctl.client.errors import BatchctlError, InvalidRequest, LimitReached, NothingToDo
from batchctl.client.submitting import service_specs, specs, submission
from batchctl.compat import formats
from batchctl.errors import Invalid, quoted, with_field
from batchctl.jobfiles import loader, native
from batchctl.jobfiles.job import After, Given, Job, blamed, warnings_of
from batchctl.jobfiles.nodes import BadFile, Place
from batchctl.ostext import from_wire
from batchctl.spec.limits import LIST_BYTES, MOST_TASKS
from batchctl.spec.options import JobOptions
from batchctl.v1.service_service_pb2 import CreateServiceRequest, ServiceSpec
from batchctl.v1.spec_pb2 import JobSpec

_STDIN = 0
_MOST_PIPELINE_ENTRIES = 2 * MOST_TASKS
_WHAT_RUNS = ("command", "run", "steps")
_READ_EARLY = {"each_line", "each_file", "each_row"}
_ALSO_FOR_SERVICES = ("env", "secrets", "workdir", "labels", "priority", "require")  # of a pipeline's flags
_WHICH_TASKS = (
    "array",
    "each_line",
    "each_file",
    "inputs",
    "input_root",
    "task_count",
    "first_task_index",
    "task_indexes",
)
# The keys of the file that a flag replaces, in addition to the key of its own name.
_DISPLACES = {
    **dict.fromkeys(("command", "run"), (*_WHAT_RUNS, "arguments")),
    **dict.fromkeys(("array", "each_line"), (*_WHICH_TASKS, "skip_existing")),
    "each_file": _WHICH_TASKS,
    "each_row": ("task_env", "columns"),
    "gang": ("array", "task_count", "first_task_index", "task_indexes", "max_parallel", "in_order"),
    "upload": ("workdir",),
    "workdir": ("upload",),
    "retry_on": ("fail_on",),
    "fail_on": ("retry_on",),
    "memory": ("soft_memory",),
    "in_order": ("max_parallel",),
    "max_parallel": ("in_order",),
}


def jobs_of(flags: JobFlags, *, with_services: bool = False) -> list[Job]:
    """Returns one job, or those of a pipeline. `with_services`, some of them may be services."""
    options, after = flags.to_options(), flags.dependencies()
    jobs = [Job(Place())] if flags.file is None else _read(flags.file, flags.file_format, options)
    if (
        len(
            from_stdin := [job for job in jobs if (flags.given.get("each_line") or job.options.get("each_line")) == "-"]
        )
        > 1
    ):
        raise BadFile(from_stdin[1].place, "each_line: only one job can read stdin. Put the list in a file.")
    if len(jobs) > 1 and flags.given.get("name") is not None:
        raise click.BadParameter(
            "each job of a pipeline has its own name. Mark them with --label.", param_hint="--name"
        )
    for job in jobs:
        if job.service and not with_services:
            raise BadFile(job.place, "is a service, which this cannot make. Use `batchctl service create`.")
        if job.service and len(jobs) > 1:
            _apply_flags(job, {name: options.get(name) for name in _ALSO_FOR_SERVICES})
            continue
        _apply_flags(job, {**options, "command": flags.command})
        if job.service and (after or job.after):
            raise BadFile(job.place, "a service cannot wait for a job, except in a pipeline. Leave out `after`.")
        if after and not job.follows:
            job.after = [After(*one) for one in after]
            job.origins.pop("after", None)
        for name in job.options.keys() & _READ_EARLY if job.follows and not job.spec.expand_at_start else ():
            problem = "is read now, before the jobs that this one follows have run. expand_at_start waits."
            job.warnings.append(f"{job.origin_of(name) or name}: {problem}")
    for warning in warnings_of(jobs):
        say(f"warning: {warning}")
    return jobs


def prepare_all(flags: JobFlags, jobs: list[Job], *, is_local: bool) -> list[submission.Submission]:
    submissions = []
    entries = size = 0
    for job in jobs:
        with pointing_into(job):
            try:
                submissions.append(_prepare(job, is_local))
            except NothingToDo as outcome:
                if len(jobs) == 1:
                    raise
                say(f"{job.place}: {outcome} It runs `true`, so that the pipeline goes on.")
                spec = JobSpec(name=job.spec.name, labels=job.spec.labels, hold=job.spec.hold, command=["true"])
                spec.notify.extend(job.spec.notify)
                submissions.append(_prepare(Job(job.place, spec), is_local))
            entries += sum(len(part.inputs) + len(part.task_env) for part in submissions[-1].lists)
            size += sum(part.ByteSize() for part in submissions[-1].lists) if len(jobs) > 1 else 0
            if entries > _MOST_PIPELINE_ENTRIES or size > LIST_BYTES:
                limit = f"{_MOST_PIPELINE_ENTRIES:,} entries or {units.size(LIST_BYTES)}"
                raise BadFile(job.place, f"the lists of the pipeline's jobs pass {limit} together. Split the pipeline.")
    lists = (job.options.get(name) for job in jobs for name in ("each_line", "each_row"))
    unread_input.review(flags, submissions, lists)
    return submissions


def one_service(name: str, flags: JobFlags, options: Mapping[str, Any], *, is_local: bool) -> CreateServiceRequest:
    """The service of a file, which need not say that it is one. `options` has the flags that only a service has."""
    job, *others = jobs_of(flags, with_services=True)
    if others:
        raise BadFile(others[0].place, "is a second document, and this takes one service. Use `batchctl submit -f`.")
    _apply_flags(job, {"name": name})
    job.service = job.service or ServiceSpec()
    service_specs.apply(job.service, options)
    for option in options.keys() - JobOptions.__annotations__.keys():
        _forget(job, option)
    [prepared] = prepare_all(flags, [job], is_local=is_local)
    prepared.request.request_id = submission.request_id_of(options.get("request_id"))
    return service_specs.request_for(job.service, prepared)


def _prepare(job: Job, is_local: bool) -> submission.Submission:
    spec = JobSpec()
    spec.CopyFrom(job.spec)
    specs.apply(spec, {"secrets": job.secret_names})
    if job.place.file and not submission.runs_anything(spec):
        raise BadFile(job.place, "there is nothing to run. Give one of run, command and steps.")
    if job.options.get("each_line") == "-" and job.place.file == "stdin":
        raise InvalidRequest("stdin holds the job file. Put one of them in a file.", field="each_line")
    # As options, so that a file may not give both. The SDK lets that pass in a `spec`, which may be from GetJob.
    options = {"spec": spec, "pool": spec.pool or None, "workdir": from_wire(spec.workdir) or None, **job.options}
    prepared = submission.prepare(None, cast(JobOptions, options), is_local=is_local)
    preflight.check(prepared)
    if job.service:
        preflight.check_service(service_specs.request_for(job.service, prepared).spec)
    return prepared


@contextmanager
def pointing_into(*jobs: Job) -> Iterator[None]:
    """Gives an error about a field of the spec the file and line that the field came from."""
    try:
        yield
    except (BatchctlError, Invalid) as error:
        job, field = blamed(list(jobs), error.field)
        if place := job.origin_of(field):
            raise BadFile(place, error.problem) from None
        if job.place.file and field in ("", "spec") and isinstance(error, InvalidRequest | LimitReached | Invalid):
            raise BadFile(job.place, error.problem) from None
        if field != error.field:
            raise BadFile(job.place, str(with_field(error, field))) from None
        raise


def _read(path: str, format_name: str | None, options: JobOptions) -> list[Job]:
    if format_name is not None and format_name not in list(formats.Format):
        raise click.BadParameter(
            f"{quoted(format_name)} is not one of {', '.join(formats.Format)}.", param_hint="--format"
        )
    flags = JobSpec()
    specs.apply(flags, {"secrets": options.get("secrets")})
    env = {name: str(value) for name, value in (options.get("env") or {}).items()}
    given = Given(env, dict(flags.secrets), options.get("gpus"), options.get("gang"))
    name = "stdin" if path == "-" else path
    data = _content(path, name)
    if not data.startswith(b"#!"):  # Otherwise it is read as a batch script.
        unread_input.warn_of_directives(name, data.decode(errors="replace"))
    return formats.read(data, name, given, formats.Format(format_name) if format_name else None)


def _content(path: str, name: str) -> bytes:
    is_stdin = path == "-"
    try:
        with open(_STDIN if is_stdin else os.path.expanduser(path), "rb", closefd=not is_stdin) as file:
            return file.read(loader.MOST_BYTES + 1)
    except OSError as error:
        raise BadFile(Place(name), f"cannot be read: {error.strerror}. Name a job file.") from None


def _apply_flags(job: Job, flags: Mapping[str, Any]) -> None:
    """`flags` are options of the SDK. One that is None was not given."""
    given = {name: value for name, value in flags.items() if value is not None}
    for name in given:
        _drop(job, *_DISPLACES.get(name, ()))
        if name in ("cpus", "gpus", "memory"):
            _forget(job, "resources")
            _forget(job, f"resources.{name}")
        elif name not in ("env", "secrets", "labels", "named_resources"):  # These are merged.
            _forget(job, name)
    if given.get("retries") == 0:
        _drop(job, "retry_on", "fail_on", "lost_retries")
    if "setup" in given:
        rest = [step for step in job.spec.steps if not step.setup]
        if len(rest) < len(job.spec.steps):
            _drop(job, "steps")
            job.spec.steps.extend(rest)
    for variable in (*given.get("env", ()), *given.get("secrets", ())):
        _unset(job, values.text(variable))
    if "image" in given and (containers := [step.container for step in job.spec.steps if step.HasField("container")]):
        image = values.text(given["image"] if job.spec.image else given.pop("image"))
        for container in containers:
            container.image = image
    job.options |= {name: given.pop(name) for name in native.OPTIONS if name in given}
    specs.apply(job.spec, given)


def _drop(job: Job, *names: str) -> None:
    for name in names:
        _forget(job, name)
        job.options.pop(name, None)
        if name in job.spec.DESCRIPTOR.fields_by_name:
            job.spec.ClearField(name)  # type: ignore[arg-type]


def _forget(job: Job, name: str) -> None:
    """Forgets where in the file a field came from, so that no error points there."""
    job.origins = {field: place for field, place in job.origins.items() if name not in (field, field.split("[")[0])}


def _unset(job: Job, variable: str) -> None:
    """Removes a variable everywhere, since the variables of a step or of one task would override the flag."""
    spec = job.spec
    of_steps = (found for step in spec.steps for found in (step.env, step.secret_refs))
    for variables in (spec.env, spec.secrets, spec.secret_refs, *of_steps, *(one.env for one in spec.task_env)):
        variables.pop(variable, None)
    job.secret_names = [name for name in job.secret_names if name != variable]
