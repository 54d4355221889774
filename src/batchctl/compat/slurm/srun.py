"""`srun`. In a job it runs a step. Outside, it first queues a job that only holds the slots."""

import math
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from batchctl.client import processes, stdio
from batchctl.client.errors import BatchctlError
from batchctl.client.wire.transports import run_blocking
from batchctl.compat.slurm import ranks, steps, submitting, translation, values
from batchctl.compat.slurm.entries import ACTIVE, Entry
from batchctl.compat.slurm.jobs import Server
from batchctl.compat.slurm.options import HETEROGENEOUS, SRUN, Options, from_variables
from batchctl.compat.slurm.values import JobId, SlurmError
from batchctl.v1.exec_group_service_pb2 import EndExecGroupRequest, StartExecGroupRequest
from batchctl.v1.exec_service_pb2 import ExecAttach, ExecExit, ExecRequest
from batchctl.v1.job_service_pb2 import CancelJobRequest
from batchctl.wire_text import to_wire

_FROM_VARIABLES = """account exact kill-on-bad-exit:KILL_BAD_EXIT label:LABELIO mpi:MPI_TYPE open-mode overlap partition
    qos time:TIMELIMIT unbuffered:UNBUFFEREDIO"""
# The job's command. `srun` sends it a line that makes it end as the step did. It fails if `srun` dies before that.
_HOLDER = ("/bin/sh", "-c", 'read -r ending; eval "$ending"', "srun")
_QUIET_WAIT = 1.0  # how many seconds `srun` waits before it says that the job is queued
_OF_THE_JOB = ("chdir", "exclusive", "immediate", "time")  # These options mean something else for a step.
_OUT_OF_MEMORY_CODE = 253


def srun(words: Sequence[str]) -> int:
    given, command = SRUN.parse(words, permutes=False)
    options = from_variables(os.environ, "SLURM_", _FROM_VARIABLES)
    options |= from_variables(os.environ, "SRUN_", "cpus-per-task export:EXPORT_ENV") | given
    if options.get("mpi") == "list":
        print("MPI plugin types are...\n\tnone")
        return 0
    if options.get("mpi", "none") != "none":
        fix = "Start ranks that find each other themselves, as torch.distributed's do, or use mpirun on one node."
        raise SlurmError(f"MPI (--mpi={options['mpi']}) is not supported by batchctl. {fix}")
    if ":" in command:
        raise SlurmError(HETEROGENEOUS)
    if not command:
        raise values.bare("srun: fatal: No command given to execute.")
    if "pty" in options and not os.isatty(0):
        print("srun: error: Not using a pseudo-terminal, disregarding --pty option", file=sys.stderr)
        del options["pty"]
    server = Server()
    if job_id := options.get("jobid") or os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID"):
        env = _environment(server, options, job_id)
        return _run_step(server, _running(server, job_id), options, command, env).exit_code
    return _run_job(server, options, command)


def _environment(server: Server, options: Options, job_id: str) -> dict[str, str]:
    """What the ranks of a step get on top of their job's."""
    if job_id in (os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOBID")):
        return dict(os.environ)
    if not submitting.may_send_environment(server, options):
        return {}
    return {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}


def _running(server: Server, job_id: str) -> Entry:
    job = server.find(JobId.parse(job_id, "srun: error: Invalid job id {}"))
    entries = job.entries(with_ended=False) if job else []
    if len(entries) == 1 and entries[0].hosts:
        return entries[0]
    unconfirmed = f"Unable to confirm allocation for job {job_id}"
    if not job:
        problem = f"{unconfirmed}: Invalid job id specified"
    elif not entries:
        problem = f"Slurm job {job_id} has expired"
    elif job.is_array:
        problem = f"{unconfirmed}: name one element"
    else:
        problem = f"{unconfirmed}: {'Access/permission denied' if job.native.redacted else 'Job is pending execution'}"
    raise values.bare(
        f"srun: error: {problem}\nsrun: Check SLURM_JOB_ID environment variable. Expired or invalid job {job_id}"
    )


def _run_job(server: Server, options: Options, command: Sequence[str]) -> int:
    """Submits a job that holds the slots, runs the command as its only step, and ends the job as the step ended."""
    spec = submitting.spec_for(server, options | {"no-requeue": ""}, os.path.basename(command[0]), "srun")
    spec.command.extend(map(to_wire, (*_HOLDER, *command)))
    spec.stdin = True
    translation.record(spec, "command", command[0])
    if (job_id := submitting.submit(server, spec, options, "srun")) is None:
        return 0
    last_line = SimpleQueue[bytes]()
    try:
        with stdio.handling(dict.fromkeys(stdio.RELAYED, partial(_revoke, job_id))):
            holder = _wait_for_slots(server, job_id, options, iter(last_line.get, b""))
            ended = stdio.in_background(lambda: run_blocking(holder.wait()))
            entry = _running(server, str(job_id))
            ranks_in_job = {"ntasks": entry.job.label("ntasks", "1"), "nodes": str(entry.job.node_count)}
            of_step = {name: value for name, value in options.items() if name not in _OF_THE_JOB}
            ending = _run_step(server, entry, of_step | ranks_in_job, command, {})
    except BaseException:
        with suppress(BatchctlError):
            server.call(lambda stubs: stubs.jobs.CancelJob, CancelJobRequest(job_id=job_id))
        raise
    line = f"kill -{ending.signal} $$\n" if ending.signal else f"exit {ending.exit_code}\n"
    last_line.put(line.encode())
    last_line.put(b"")
    holder_exit = ended.result()
    if holder_exit.exit_code and (job := server.find(JobId(job_id))):
        state = job.entries()[0].state
        if state not in ("FAILED", *ACTIVE):
            print(f"srun: error: *** JOB {job_id} {state}: {holder_exit.message} ***", file=sys.stderr)
        if state == "OUT_OF_MEMORY":
            return _OUT_OF_MEMORY_CODE
    return ending.exit_code


def _revoke(job_id: int, number: int) -> None:
    raise values.bare(f"srun: Job allocation {job_id} has been revoked")


def _wait_for_slots(server: Server, job_id: int, options: Options, stdin: Iterator[bytes]) -> processes.AsyncProcess:
    request = ExecRequest(attach=ExecAttach(job_id=job_id))
    attaching = stdio.in_background(lambda: run_blocking(processes.start(server.connection, request, stdin)))
    is_queued = False
    timeout = _start_timeout(options) if "immediate" in options else _QUIET_WAIT
    while not (is_queued or futures.wait([attaching], timeout).done):
        job = server.find(JobId(job_id))
        is_queued = job is not None and job.native.HasField("wait_reason")
    if is_queued and "immediate" in options:
        raise SlurmError("Unable to allocate resources: Requested nodes are busy")
    if is_queued and "quiet" not in options:
        print(f"srun: job {job_id} queued and waiting for resources", file=sys.stderr, flush=True)
    holder = attaching.result()
    job = server.find(JobId(job_id))
    if job is None or not job.entries(with_ended=False):
        cause = job.native.failure.message if job else ""
        raise values.bare(f"srun: Job allocation {job_id} has been revoked" + (f": {cause}" if cause else ""))
    if is_queued and "quiet" not in options:
        print(f"srun: job {job_id} has been allocated resources", file=sys.stderr, flush=True)
    return holder


def _start_timeout(options: Options) -> float:
    return values.count(options["immediate"] or "1", "immediate") if "immediate" in options else math.inf


def _run_step(server: Server, entry: Entry, options: Options, command: Sequence[str], env: dict[str, str]) -> ExecExit:
    step = steps.StepPlan(entry, options, command, env)
    rules = ranks.Rules(
        kills_on_bad_exit=options.get("kill-on-bad-exit", "0") != "0",
        is_unbuffered="unbuffered" in options,
        start_limit=_start_timeout(options),
        time_limit=values.time_limit(options.get("time", "0")) or math.inf,
        wait_limit=values.count(options.get("wait", "0"), "wait", least=0) or math.inf,
    )
    _choose_input(options.get("input", "all"))
    request = StartExecGroupRequest(
        job_id=entry.job.id,
        task_index=entry.attempt.task_index,
        name=to_wire(step.name)[:200],
        size=sum(step.counts),
        cpus=sum(map(step.cpus_for, step.counts)),
    )
    group = server.call(lambda stubs: stubs.exec_groups.StartExecGroup, request).group
    ending = ExecExit(signal=signal.SIGTERM)
    try:
        ending = ranks.Supervisor(server.connection, list(step.ranks(group.number)), rules).run()
    finally:
        group.gang_tasks.extend(step.chosen_nodes(group.number))
        group.exit_code = 0 if ending.signal else ending.exit_code
        group.signal = ending.signal
        with suppress(BatchctlError):  # A record that cannot be stored must not hide the ranks' result.
            server.call(lambda stubs: stubs.exec_groups.EndExecGroup, EndExecGroupRequest(group=group))
    return ending


def _choose_input(name: str) -> None:
    """Makes the file of `--input` our stdin."""
    if name.lower() != "all" and not name.isdecimal():
        os.dup2(os.open(os.devnull if name.lower() == "none" else name, os.O_RDONLY), 0)
