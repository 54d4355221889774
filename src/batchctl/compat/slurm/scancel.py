"""`scancel`."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from batchctl.client.errors import Denied, InvalidRequest
from batchctl.compat.slurm import values
from batchctl.compat.slurm.entries import matching, state_named, user_names
from batchctl.compat.slurm.jobs import Job, Server
from batchctl.compat.slurm.options import Options, Syntax, from_variables
from batchctl.compat.slurm.values import JobId, SlurmError
from batchctl.spec import limits
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1 import spec_pb2

_FILTERS = ("account", "name", "partition", "qos", "reservation", "user", "wckey")
SYNTAX = Syntax(
    "scancel",
    """A/account= b/batch f/full jobname= me n/name= w/nodelist= p/partition= q/qos= Q/quiet R/reservation= s/signal=
    t/state= u/user= v/verbose wckey=""",
    "M/clusters= ctld H/hurry",
    "i/interactive sibling=",
)


def scancel(words: Sequence[str]) -> int:
    given, arguments = SYNTAX.parse(words)
    options = from_variables(os.environ, "SCANCEL_", "account name partition qos state user") | given
    ids = [
        JobId.parse(one, "scancel: error: Invalid job id {}") for text in arguments for one in values.split_list(text)
    ]
    if step := next((one for one in ids if one.step), None):
        fix = "End that step's `srun`, or signal all steps with `scancel --signal`."
        raise SlurmError(f"a single step ({step.number}.{step.step}) cannot be cancelled in batchctl. {fix}")
    signal, server = _signal(options), Server()
    filters = _filters(server, options)
    if not (ids or filters):
        raise SlurmError("No job identification provided")
    if ids:
        found = {wanted: server.find(wanted) for wanted in ids}
    else:
        found = {job.wanted: job for job in server.jobs(None, user_names(filters.get("user", "")))}
    targets = {wanted: _targets(job, filters) if job else [] for wanted, job in found.items()}
    if not signal:
        whole = {wanted: job.id for wanted, job in found.items() if job and targets[wanted] == [None]}
        with suppress(Denied):  # Then each is cancelled by itself below, so that the errors name the jobs of others.
            _cancel_together(server, list(reversed(whole.values())))
            targets |= {wanted: [] for wanted in whole}
    code = 0
    for wanted, job in reversed(found.items()):
        if "verbose" in options:
            print("scancel:", f"Signal {signal} to" if signal else "Terminating", "job", wanted.number, file=sys.stderr)
        problem = _send_all(job, targets[wanted], signal, options, has_filters=bool(filters))
        is_failure = bool(problem and (job or signal))  # Cancelling an unknown job is no failure.
        if problem and (is_failure or "verbose" in options) and "quiet" not in options:
            print(f"scancel: error: Kill job error on job id {wanted.number}: {problem}", file=sys.stderr)
        code |= is_failure
    return code


def _cancel_together(server: Server, job_ids: Sequence[int]) -> None:
    """In one commit, so that none of them starts in a slot that another has just freed."""
    for start in range(0, len(job_ids), limits.IDS_PER_REQUEST):
        request = pb.BatchCancelJobsRequest(job_ids=job_ids[start : start + limits.IDS_PER_REQUEST])
        server.call(lambda stubs: stubs.jobs.BatchCancelJobs, request)


def _signal(options: Options) -> str:
    """Empty for a cancel, which is also what KILL means for a whole job."""
    try:
        name = values.signal_name(options.get("signal", "KILL"))
    except ValueError:
        raise values.bare(f"Unknown job signal: {options['signal']}") from None
    return "" if name == "KILL" and "batch" not in options else name


def _filters(server: Server, options: Options) -> dict[str, str]:
    filters = {name: options.get(name) for name in _FILTERS} | {"hosts": options.get("nodelist")}
    filters["name"] = options.get("jobname", filters["name"])
    if "me" in options:
        filters["user"] = server.user
    if "state" in options:
        filters["state"] = state_named(options["state"])
        if filters["state"] is None:
            valid = "Valid job states are PENDING, RUNNING, and SUSPENDED"
            raise values.bare(f"Invalid job state specified: {options['state']}\n{valid}")
    return {name: text for name, text in filters.items() if text}


def _targets(job: Job, filters: dict[str, str]) -> Sequence[int | None]:
    """The indexes of the elements that match and have not ended. None stands for the whole job."""
    entries = job.entries(with_ended=False)
    chosen = matching(entries, **filters)
    if chosen and len(chosen) == len(entries) and not job.wanted.indexes:
        return [None]
    indexes = (entry.folded or [entry.element.task_index] for entry in chosen if entry.element)
    return sorted((index for some in indexes for index in some), reverse=True)


def _send_all(
    job: Job | None, indexes: Sequence[int | None], signal: str, options: Options, *, has_filters: bool
) -> str:
    """Returns Slurm's words for what went wrong, if anything did."""
    if not job or (signal and not indexes and not has_filters):
        return "Invalid job id specified"
    try:
        for index in indexes:
            _send(job.server, job.id, index, signal, options)
    except Denied:
        return "Access/permission denied"
    except InvalidRequest:  # Nothing of it runs that could get the signal.
        return "" if has_filters else "Job is pending execution"
    return ""


def _send(server: Server, job_id: int, index: int | None, signal: str, options: Options) -> None:
    if not signal:
        server.call(lambda stubs: stubs.jobs.CancelJob, pb.CancelJobRequest(job_id=job_id, task_index=index))
        return
    if "full" in options:
        target = spec_pb2.SIGNAL_TARGET_ALL
    elif "batch" in options:
        target = spec_pb2.SIGNAL_TARGET_COMMAND
    else:
        target = spec_pb2.SIGNAL_TARGET_EXECS
    request = pb.SignalJobRequest(job_id=job_id, task_index=index, signal=signal, target=target)
    server.call_once(lambda stubs: stubs.jobs.SignalJob, request)
