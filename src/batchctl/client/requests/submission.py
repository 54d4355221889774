"""Builds the request that creates a job. It needs no server, so bad input does not start one."""

import os
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from batchctl import buckets, patterns
from batchctl.client import logger, values
from batchctl.client.errors import InvalidRequest, NothingToDo
from batchctl.client.requests import inheritance, lists, paths, specs, sweeps
from batchctl.spec.options import FIELDS, INPUT_SOURCES, WHAT_RUNS, JobOptions, RetryOptions, Text
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.spec_pb2 import Inheritance, JobSpec
from batchctl.wire_text import from_wire, to_wire

# A job takes at most one option of each group.
_EXCLUSIVE = (
    WHAT_RUNS,
    INPUT_SOURCES,
    ("each_file", "input_root"),
    ("each_row", "task_env"),
    ("array", "grid"),
    ("array", "each_row"),
    ("upload", "workdir"),
)


@dataclass(frozen=True)
class PreparedJob:
    """A job that is ready to be sent."""

    request: pb.CreateJobRequest
    lists: list[pb.CreateLargeJobRequest]  # its `inputs` and `task_env`, in messages that follow the request
    skipped: int = 0  # how many inputs, or points of a sweep, are left out because their output exists
    follows: Sequence[tuple[str, str]] = ()  # in a pipeline: the name of each job that it waits for, and the condition

    @property
    def spec(self) -> JobSpec:
        return self.request.spec

    @property
    def inheritance(self) -> Inheritance | None:
        return self.request.inheritance if self.request.HasField("inheritance") else None


def prepare(command: Sequence[Text] | None, options: JobOptions, *, is_local: bool) -> PreparedJob:
    """With `is_local`, the job runs on this machine as our OS user, and inherits our directory and environment."""
    check_names(options, JobOptions.__annotations__)
    _check_combination(command, options)
    request = pb.CreateJobRequest(spec=options.get("spec"), request_id=request_id_or_new(options.get("request_id")))
    spec = request.spec
    specs.apply(spec, {"command": command, **options})
    if not runs_anything(spec):
        raise InvalidRequest("there is nothing to run. Give a program with its arguments, or a shell line.")
    if buckets.is_url(spec.each_file) and "AWS_SECRET_ACCESS_KEY" in spec.secret_refs:
        spec.expand_at_start = True  # Only the server has the secret that is needed to list the bucket.
    is_listed_later = spec.expand_at_start and bool(spec.each_file or spec.each_line or spec.each_row)
    paths.set_paths(spec, options, is_local=is_local, is_listed_later=is_listed_later)
    if is_local:
        request.inheritance.CopyFrom(inheritance.from_this_process())
    if is_listed_later:
        _make_list_paths_absolute(spec, is_local=is_local)
    messages, skipped = _lists(spec, options, is_listed_later=is_listed_later)
    return PreparedJob(request, messages, skipped)


def prepare_changes(
    command: Sequence[Text] | None, options: JobOptions, *, is_local: bool
) -> tuple[JobSpec, list[str]]:
    """For an update of a schedule's job. Returns the new values, and their fields' names, as some may be empty."""
    spec = JobSpec()
    specs.apply(spec, {"command": command, **options})
    if options.get("upload") is not None:
        raise InvalidRequest("cannot change by itself. Give the whole job again, with its command.", field="upload")
    if not is_local or "workdir" in options:
        paths.set_paths(spec, options, is_local=is_local, is_listed_later=True)
    paths.set_output_dir(spec, options)
    _make_list_paths_absolute(spec, is_local=is_local)
    fields = {FIELDS[name].proto.partition(".")[0] for name in options}
    return spec, sorted(fields.intersection(spec.DESCRIPTOR.fields_by_name))


def prepare_retry(
    job_id: int, changes: RetryOptions, request_id: str | None, *, again: bool, ignore_dependencies: bool
) -> pb.RetryJobRequest:
    check_names(changes, RetryOptions.__annotations__)
    request = pb.RetryJobRequest(job_id=job_id, request_id=request_id_or_new(request_id))
    request.again, request.ignore_dependencies = bool(again), bool(ignore_dependencies)
    specs.apply(request, changes)
    return request


def request_id_or_new(given: str | None) -> str:
    """The given id, or a new one. Every request that creates something has one, so that it is safe to send again."""
    with values.converting("request_id"):
        return values.text(given or str(uuid.uuid4()))


def runs_anything(spec: JobSpec) -> bool:
    return bool(spec.command or spec.run or spec.steps or spec.image or spec.pool)


def job_options_in(options: Mapping[str, Any]) -> JobOptions:
    """Of the options of a pool, a service or a schedule, those that are given and that a job has too."""
    given = {name: value for name, value in options.items() if name in JobOptions.__annotations__ and value is not None}
    return cast(JobOptions, given)


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            import difflib

            advice = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, known, n=1))
            raise TypeError(f"there is no option {name!r}.{advice}")


def _check_combination(command: Sequence[Text] | None, options: JobOptions) -> None:
    arguments = {**options, "command": command}
    given = {name for name, value in arguments.items() if value is not None and value is not False}
    for names in _EXCLUSIVE:
        if len(both := [name for name in names if name in given]) > 1:
            raise InvalidRequest(f"give `{both[0]}` or `{both[1]}`, not both.", mentions=both[:2])
    if {"pool", "workdir"} <= given:
        problem = "means nothing in a job for a pool, whose workers have their own. Leave it out."
        raise InvalidRequest(problem, field="workdir")
    if "skip_existing" in given and not _outputs_have_names(given, options.get("spec")):
        problem = "needs `each_file` and `output_dir`, which name each output. A sweep needs only `output_dir`."
        raise InvalidRequest(problem, field="skip_existing", mentions=["each_file", "output_dir"])


def _outputs_have_names(given: set[str], spec: JobSpec | None) -> bool:
    """Whether each output is named after a file or a point of a sweep, and not just after its task's index."""
    if "output_dir" not in given:
        return False
    is_sweep = bool(given & {"grid", "each_row"}) or bool(spec and (spec.grid or spec.columns))
    return "each_file" in given or (is_sweep and not given & {"inputs", "each_line", "task_env"})


def _lists(spec: JobSpec, options: JobOptions, *, is_listed_later: bool) -> tuple[list[pb.CreateLargeJobRequest], int]:
    """Returns the messages with the inputs and the tasks' variables, and how many tasks `skip_existing` left out."""
    table = options.get("each_row")
    is_sweep = bool(spec.grid or spec.columns) or table is not None
    skip_existing = bool(options.get("skip_existing"))
    messages: list[pb.CreateLargeJobRequest] = []
    skipped = 0
    if not is_listed_later:
        messages, skipped = _inputs(spec, options, skip_existing=skip_existing and not is_sweep)
    output_dir = from_wire(spec.output_dir)
    if messages and os.path.isabs(output_dir):
        from batchctl.inputs import outputs  # Slow to load, and most jobs have no inputs.

        listed = (from_wire(one) for message in messages for one in message.inputs)
        with values.converting(""):
            outputs.check_inputs_are_safe(listed, from_wire(spec.input_root), output_dir, from_wire(spec.workdir))
    if table is not None and not (is_listed_later and spec.each_row):
        with values.converting("each_row"):
            messages += sweeps.pack_rows(spec, table)
    else:
        messages += _task_env(spec, options)
    if skip_existing and is_sweep and not spec.expand_at_start:
        with values.converting("skip_existing"):
            skipped = sweeps.skip_existing(spec, messages, _command_text(spec))
    return messages, skipped


def _inputs(spec: JobSpec, options: JobOptions, *, skip_existing: bool) -> tuple[list[pb.CreateLargeJobRequest], int]:
    """Takes the inputs out of the spec, or lists them. Returns their messages, and how many inputs were skipped."""
    inputs = options.get("inputs")
    if inputs is None and spec.inputs:
        inputs = list(map(from_wire, spec.inputs))
    spec.ClearField("inputs")
    if (glob := options.get("each_file")) is not None:
        from batchctl.inputs import selection  # Slow to load.

        spec.each_file = ""
        spec.skip_existing = False
        output_dir = "" if options.get("output_dir") is None else from_wire(spec.output_dir)
        with values.converting("each_file"):
            warn = partial(logger.warning, "%s")
            cwd, access = inheritance.working_directory(), paths.bucket_access(spec)
            found = selection.select(
                os.fspath(glob), cwd, output_dir, _command_text(spec), access, warn, skip_existing=skip_existing
            )
            spec.input_root = to_wire(found.root) or spec.input_root
            if not found.inputs:
                raise NothingToDo(f"nothing to do: every input has its output in {output_dir}.")
            return lists.pack_inputs(found.inputs), found.skipped
    if (path := options.get("each_line")) is not None:
        from batchctl.inputs import each_line  # Slow to load.

        spec.each_line = ""
        with values.converting("each_line"):
            return lists.pack_inputs(each_line.read_lines(path)), 0
    with values.converting("inputs"):
        return [] if inputs is None else lists.pack_inputs(inputs), 0


def _make_list_paths_absolute(spec: JobSpec, *, is_local: bool) -> None:
    """For lists that the server reads. It would start a relative path from `workdir`, and the user means from here."""
    here = inheritance.working_directory() if is_local else ""
    for name in ("each_line", "each_row"):
        if (path := getattr(spec, name)) == "-":
            raise InvalidRequest("stdin cannot be read when the job starts. Put the list in a file.", field=name)
        if here and path:
            setattr(spec, name, to_wire(inheritance.absolute(from_wire(path))))
    if here and spec.each_file and not buckets.is_url(spec.each_file):
        start = "" if here == from_wire(spec.workdir) else patterns.escape(here)
        spec.each_file = to_wire(os.path.join(start, os.path.expanduser(from_wire(spec.each_file))))


def _command_text(spec: JobSpec) -> str:
    """All that the job runs, in which `skip_existing` looks for the names of its outputs."""
    lines = [spec.run, *spec.command]
    for step in spec.steps:
        lines += [step.run, *step.command]
    return "\n".join(lines)


def _task_env(spec: JobSpec, options: JobOptions) -> list[pb.CreateLargeJobRequest]:
    task_env = options.get("task_env")
    if task_env is None and spec.task_env:
        task_env = [{from_wire(name): from_wire(value) for name, value in one.env.items()} for one in spec.task_env]
    spec.ClearField("task_env")
    with values.converting("task_env"):
        return [] if task_env is None else lists.pack_task_env(task_env)
