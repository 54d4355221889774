"""Translates between the messages of SkyPilot's protocol and our specs, jobs and statuses."""

import json
import os
import re

from msgspec.structs import replace

from batchctl import os_users
from batchctl.api.spec_readers import read_spec
from batchctl.app.principals import account_of, own_user
from batchctl.core.model.principal import Principal
from batchctl.core.model.records import FailureKind, Job
from batchctl.core.model.transitions import JobState
from batchctl.errors import Invalid, quoted
from batchctl.jobs.v1 import jobs_pb2 as pb
from batchctl.spec import checks, gpu_types, limits
from batchctl.spec.limits import SpecLimits
from batchctl.spec.spec import MILLI, JobSpec, Lists, Policy, Shape, Step, Submission
from batchctl.spec.wire import DEFAULTS, cpu_milli_from, gpu_milli_from
from batchctl.store.job_cache import Outcome
from batchctl.store.reader import JobView
from batchctl.wire_text import from_wire

# As in 1x[CPU:4], 2x[CPU:1+][Spot], and 1x[A100:2, V100:4] for a choice of accelerators.
_AMOUNT = r"([\w.-]+):(\d+(?:\.\d+)?)\+?"
_RESOURCES = re.compile(rf"(?P<nodes>\d+)x ?\[(?P<amounts>{_AMOUNT}(?:, ?{_AMOUNT})*)\](?:\[[^\]]*\])?", re.ASCII)
UNKNOWN_JOB = 102
IN_PROGRESS = (pb.JOB_STATUS_PENDING, pb.JOB_STATUS_SETTING_UP, pb.JOB_STATUS_RUNNING)

_STATUSES = {
    JobState.CREATED: pb.JOB_STATUS_INIT,
    JobState.QUEUED: pb.JOB_STATUS_PENDING,
    JobState.RUNNING: pb.JOB_STATUS_RUNNING,
    JobState.CANCELLING: pb.JOB_STATUS_CANCELLED,
    JobState.SUCCEEDED: pb.JOB_STATUS_SUCCEEDED,
    JobState.FAILED: pb.JOB_STATUS_FAILED,
    JobState.CANCELLED: pb.JOB_STATUS_CANCELLED,
}
_DRIVER_FAILURES = {FailureKind.LOST, FailureKind.NEVER_QUEUED, FailureKind.ABORTED}
_EXIT_CODES = {
    pb.JOB_STATUS_FAILED: 100,
    pb.JOB_STATUS_FAILED_DRIVER: 100,
    pb.JOB_STATUS_FAILED_SETUP: 100,
    pb.JOB_STATUS_CANCELLED: 103,
}


def submission_from(request: pb.AddJobRequest, by: Principal) -> Submission:
    for field in ("job_name", "username", "run_timestamp", "resources_str"):
        checks.check_label(field, getattr(request, field))
    spec = replace(
        DEFAULTS,
        name=request.job_name if request.HasField("job_name") else "-",
        policy=_policy_from(request.resources_str),
    )
    annotations = {
        "job_name": request.job_name,
        "run_timestamp": request.run_timestamp,
        "resources": request.resources_str,
        "metadata": _metadata_from(request.metadata),
    }
    if by != own_user():
        return Submission(spec, by.user, annotations=annotations, claimed_user=request.username)
    return Submission(spec, request.username, annotations=annotations)


def _policy_from(resources: str) -> Policy:
    match = _RESOURCES.fullmatch(resources.strip())
    if match is None:
        return DEFAULTS.policy
    checks.check_range("resources_str", nodes := int(match["nodes"]), 1, limits.GANG)
    amounts = {name.upper(): float(amount) for name, amount in re.findall(_AMOUNT, match["amounts"])}
    cpus = amounts.pop("CPU", 1)
    gpus = min(amounts.values(), default=0.0)
    models = [name for name, amount in amounts.items() if gpus and amount == gpus and gpu_types.is_valid(name)]
    shape = Shape(cpu_milli_from("resources_str", cpus), gpu_milli=gpu_milli_from("resources_str", gpus))
    shape = replace(shape, gpu_type=gpu_types.preferring(models) if models else "")
    return replace(DEFAULTS.policy, shape=shape, task_count=nodes, is_gang=nodes > 1)


def _metadata_from(metadata: str) -> str:
    checks.check_text("metadata", metadata, limits.METADATA_BYTES)
    try:
        json.loads(metadata or "{}")
    except (ValueError, RecursionError):
        # SkyPilot's clients parse it in every listing, so one bad value would break them all.
        raise Invalid("metadata", f"{quoted(metadata)} is not JSON. Give JSON text, or leave it empty.") from None
    return metadata or "{}"


async def queued_spec_from(
    request: pb.QueueJobRequest, added: JobSpec, os_user: str | None, allowed: SpecLimits
) -> tuple[JobSpec, Lists]:
    """`added` is what AddJob said of the job."""
    if not request.HasField("spec"):
        return replace(added, steps=(await _step_from(request, os_user, is_repeat=bool(added.steps)),)), {}
    if request.HasField("codegen") or request.script_path:
        raise Invalid("spec", "says what to run, and so does codegen or script_path. Give only one.")
    return await read_spec(request.spec, allowed, defaults=added)


async def _step_from(request: pb.QueueJobRequest, os_user: str | None, is_repeat: bool) -> Step:
    path = path_from("script_path", request.script_path, os_user)
    interpreter = "python3" if path and not path.endswith(".sh") else ""
    if request.codegen:
        script = from_wire(request.codegen)
        checks.check_script("codegen", script)
        return Step(script=script, interpreter=interpreter)
    if path is None or request.HasField("codegen"):
        raise Invalid("codegen", "there is nothing to run. Give a script in codegen, or only its script_path.")
    # A job may well delete its own script, and a retry of the call that queued it must still succeed.
    if not is_repeat and not await os_users.call_as(os_user, os.path.isfile, path):
        raise Invalid(
            "script_path", f"there is no file {quoted(path)} on the server. Upload it first, or give codegen."
        )
    return Step(script_path=path, interpreter=interpreter)


def path_from(field: str, text: str, os_user: str | None) -> str | None:
    path = from_wire(text)
    checks.check_text(field, path, limits.PATH_BYTES)
    return account_of(os_user).resolve(path) if path else None


def status_of(job: Job | Outcome) -> pb.JobStatus.ValueType:
    """A job that is being stopped already shows how it will end, as it does in SkyPilot."""
    if job.failure and (isinstance(job, Outcome) or job.is_stopping or job.state.is_final):
        if job.failure.kind in _DRIVER_FAILURES:
            return pb.JOB_STATUS_FAILED_DRIVER
        return pb.JOB_STATUS_FAILED_SETUP if job.failure.in_setup else pb.JOB_STATUS_FAILED
    if isinstance(job, Job) and 0 < job.setting_up == job.running and job.state is JobState.RUNNING:
        return pb.JOB_STATUS_SETTING_UP
    return _STATUSES[job.state]


def end_time_of(job: Job) -> float | None:
    return job.stopped_at or job.ended_at


def exit_code_of(job: Job) -> int:
    """The code that ends TailLogs. It is 0 for a job that has not ended, which a call without `follow` can meet."""
    return _EXIT_CODES.get(status_of(job), 0)


def info_of(view: JobView, log_dir: str) -> pb.JobInfo:
    job = view.job
    shape = job.policy.shape
    amount = f"GPU:{shape.gpu_milli / MILLI:g}" if shape.gpu_milli else f"CPU:{shape.cpu_milli / MILLI:g}"
    annotations = view.annotations or {"run_timestamp": "", "resources": f"1x[{amount}]", "metadata": "{}"}
    return pb.JobInfo(
        job_id=job.id,
        job_name=view.name or "-",
        username=job.username,
        submitted_at=job.created_at,
        status=status_of(job),
        run_timestamp=annotations["run_timestamp"],
        start_at=job.started_at,
        end_at=end_time_of(job),
        resources=annotations["resources"],
        pid=view.pid,
        log_path=log_dir,
        metadata=annotations["metadata"],
    )
