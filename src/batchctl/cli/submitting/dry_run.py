"""`--dry-run`: prints what would be submitted, and warns of what this machine lacks for it. It pulls no image."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace

from batchctl import buckets, units
from batchctl.cli.arguments.job_flags import JobFlags
from batchctl.cli.display.output import say
from batchctl.cli.submitting import files, local_checks
from batchctl.client.requests.inheritance import working_directory
from batchctl.client.requests.submission import PreparedJob
from batchctl.client.wire.endpoint import Endpoint
from batchctl.errors import Invalid, quoted
from batchctl.home import Home
from batchctl.jobfiles import writer
from batchctl.jobfiles.job import FileJob
from batchctl.spec import job_checks
from batchctl.v1 import spec_pb2
from batchctl.v1.spec_pb2 import JobSpec
from batchctl.wire_text import from_wire

_EXPANDED = ("each_line", "each_file")


def show(flags: JobFlags) -> None:
    is_local = not os.environ.get("BATCHCTL_SERVER") or bool(Endpoint.locate().verified_address())
    jobs = files.read_jobs(flags)
    submissions = files.prepare_all(flags, list(map(_without_unset_secrets, jobs)), is_local=is_local)
    shown = []
    warnings: list[str] = []
    for job, prepared in zip(jobs, submissions, strict=True):
        shown.append(_as_submitted(job, prepared))
        checked = local_checks.check(prepared)
        if checked.sweep and not checked.expand_at_start:
            say(f"the sweep has {units.count(checked.policy.task_count, 'task')}")
        warnings += _warnings(job, prepared.spec, is_local=is_local)
    for warning in dict.fromkeys(warnings):
        say(f"warning: {warning}")
    sys.stdout.buffer.write(writer.write(shown).encode())


def _warnings(job: FileJob, spec: JobSpec, *, is_local: bool) -> Iterator[str]:
    unset = filter(_is_unset, job.secret_names)
    problems = [Invalid("secrets", f"{name} is not set in this environment. Export it first.") for name in unset]
    problems += job_checks.warnings_of(local_checks.spec_without_templates(spec))
    if is_local:
        problems += _missing_here(spec)
    for problem in problems:
        yield f"{job.origin_of(problem.field) or problem.field}: {problem.problem}"
    if any(step.container.password for step in spec.steps):
        yield "the registry's password is left out of what is printed."


def _without_unset_secrets(job: FileJob) -> FileJob:
    """A submission would refuse a secret that is not set, and a dry run only warns."""
    return replace(job, secret_names=[name for name in job.secret_names if not _is_unset(name)])


def _is_unset(secret: str) -> bool:
    return secret.isidentifier() and secret not in os.environ


def _as_submitted(job: FileJob, prepared: PreparedJob) -> FileJob:
    """The job to print. A list is shown as the file or the glob that it came from, as it may be very long."""
    spec = JobSpec()
    spec.CopyFrom(prepared.spec)
    options = {name: job.options[name] for name in (*_EXPANDED, "skip_existing") if job.options.get(name)}
    if not prepared.lists:  # `skip_existing` has left this job of a pipeline nothing to do.
        options.clear()
    for name in options.keys() & _EXPANDED:
        noun = "input" if spec.grid or spec.columns or spec.sample else "task"
        say(f"{name} gives {units.count(sum(len(part.inputs) for part in prepared.lists), noun)}")
    if job.options.get("upload") is not None:
        options["upload"] = from_wire(spec.workdir)
        for field in ("workdir", "workdir_tree", "input_tree", "store_outputs"):
            spec.ClearField(field)
    if "each_file" in options:
        spec.ClearField("input_root")
    if options.get("each_line") == "-":
        del options["each_line"]
    for name in options.keys() & _EXPANDED:
        if not buckets.is_url(str(options[name])):
            options[name] = os.path.join(working_directory(), os.path.expanduser(options[name]))
    for part in prepared.lists:
        if options.keys().isdisjoint(_EXPANDED):
            spec.inputs.extend(part.inputs)
        spec.task_env.extend(part.task_env)
    return replace(job, spec=spec, options=options)


def _missing_here(spec: spec_pb2.JobSpec) -> Iterator[Invalid]:
    if not os.path.isdir(workdir := from_wire(spec.workdir)):
        yield Invalid("workdir", f"this machine has no directory {quoted(workdir)}.")
    if sys.platform == "linux":
        yield from _missing_for_sandboxes(spec)
        yield from _missing_capacity(spec.resources, spec.gang or 1)


def _missing_capacity(shape: spec_pb2.Resources, gang: int) -> Iterator[Invalid]:
    from batchctl.engines.local import machine  # Only for Linux.

    def shortage(part: str, need: str, has: str) -> Invalid:
        whose = f" for its gang of {gang:,}" if gang > 1 else ""
        field = f"resources.{part}" if getattr(shape, part) else "gang"
        return Invalid(field, f"needs {need}{whose}, and this machine has {has}.")

    cpus = (shape.cpus or 1) * gang
    if cpus > (own_cpus := machine.usable_cpus()):
        yield shortage("cpus", units.count(cpus, "CPU"), f"{own_cpus:g}")
    memory = shape.memory * gang
    if memory > (own_memory := machine.usable_memory()):
        yield shortage("memory", units.size(memory), units.size(own_memory))
    gpus = shape.gpus * gang
    own_gpus = len(machine.visible_gpus(os.environ.get("PATH", os.defpath))) if gpus else 0
    if gpus > own_gpus:
        yield shortage("gpus", units.count(gpus, "GPU"), str(own_gpus or "none"))


def _missing_for_sandboxes(message: spec_pb2.JobSpec) -> Iterator[Invalid]:
    """What this machine lacks for the job's containers, volumes and named secrets."""
    for index, step in enumerate(message.steps):
        if local_checks.is_a_template(step.container):
            yield Invalid(f"steps[{index}].container", "cannot run until its placeholders are filled in.")
    spec = local_checks.spec_without_templates(message)
    if spec.volumes or spec.secret_refs or any(step.container or step.secret_refs for step in spec.steps):
        from batchctl.app.launching import dry_run

        for problem in dry_run.unmet_requirements(spec, Home.locate()):
            field = problem.field
            if field == "image" or (message.image and field.endswith(".container")):
                field = "image" if message.image else f"steps[{_first_container(message)}].container"
            yield Invalid(field, problem.problem)


def _first_container(message: spec_pb2.JobSpec) -> int:
    return next(index for index, step in enumerate(message.steps) if step.HasField("container"))
