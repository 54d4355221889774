"""Prints the details of a job or a task, and a job's failures by cause, each with the end of one log."""

import itertools
from collections.abc import Iterable
from contextlib import suppress

from google.protobuf.duration_pb2 import Duration

from batchctl import units
from batchctl.cli.command_client import CommandClient
from batchctl.cli.display import formatting
from batchctl.cli.display.output import cut, local_time, print_table, printable, terminal_width
from batchctl.client.calls import has_ended
from batchctl.client.errors import BatchctlError, NotFound
from batchctl.data import terminal
from batchctl.v1 import job_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.spec_pb2 import Parameter

_Facts = list[tuple[str, str]]
_ATTEMPTS_SEARCHED = 1000
_LINES = 5
_BYTES = 8192
_WIDEST_LINE = 300
_MARGIN = "  | "
_REMEDIES = {
    job_pb2.FAILURE_KIND_MEMORY_LIMIT: " --memory SIZE",
    job_pb2.FAILURE_KIND_TIMEOUT: " --timeout D",
    job_pb2.FAILURE_KIND_STALLED: " --stall-timeout D",
}


def print_job(job: job_pb2.Job) -> None:
    _print_facts([*_state_facts(job), *_spec_facts(job), ("created", local_time(job.create_time)), *_span_facts(job)])


def print_task(job_id: int, task: job_pb2.Task, attempts: Iterable[job_pb2.Attempt]) -> None:
    facts = _task_facts(job_id, task)
    for attempt in attempts:
        facts += [("", " "), *_attempt_facts(attempt)]
    _print_facts(facts)


def print_unstarted_task(job: job_pb2.Job, task: job_pb2.Task) -> None:
    why = [("state", formatting.task_state(task.state)), ("why", formatting.situation_of(job))]
    _print_facts(_task_facts(job.job_id, task) + why)


def _print_facts(facts: _Facts) -> None:
    print_table([fact for fact in facts if fact[1]], state_column=1, fit=False)


def _state_facts(job: job_pb2.Job) -> _Facts:
    retried = f"; {units.count(job.tasks.retried, 'attempt')} retried" if job.tasks.retried else ""
    is_many = job.tasks.total > 1
    return [
        ("job", str(job.job_id)),
        ("name", job.name),
        ("state", formatting.state_label(job)),
        ("reason", formatting.reason_of(job)),
        ("warning", job.warning),
        ("waiting", job.wait_reason.message or ("is held" if job.held and not has_ended(job) else "")),
        ("tasks", formatting.counts(job.tasks) + retried if is_many else ""),
        ("attempts", str(job.tasks.retried + 1) if job.tasks.retried and not is_many else ""),
        ("exit code", str(job.exit_code) if job.HasField("exit_code") else ""),
        ("schedule", job.schedule),
        ("retry of", f"job {job.retry_of}" if job.HasField("retry_of") else ""),
        ("retried by", f"job {job.retried_by}" if job.retried_by else ""),
    ]


def _spec_facts(job: job_pb2.Job) -> _Facts:
    spec = job.spec
    limits = (
        "in order" if spec.in_order else "",
        f"{spec.max_parallel:,} at once" if spec.max_parallel else "",
        f"{spec.retries:,} {'retry' if spec.retries == 1 else 'retries'}" if spec.retries else "",
        f"stops after {units.count(spec.max_failures, 'failure')}" if spec.max_failures else "",
        f"{units.duration(_seconds(spec.timeout))} per attempt" if spec.timeout.ByteSize() else "",
        f"{units.duration(_seconds(spec.job_timeout))} in total" if spec.job_timeout.ByteSize() else "",
        f"{units.duration(_seconds(spec.stall_timeout))} without output" if spec.stall_timeout.ByteSize() else "",
    )
    return [
        ("pool", spec.pool) if spec.pool else ("command", job.summary),
        ("needs", ", ".join(spec.needs)),
        ("uploaded from" if spec.workdir_tree else "directory", "" if spec.pool else spec.workdir),
        ("inputs", spec.each_file or spec.each_line),
        ("parameters", " ".join([*spec.columns, *map(_parameter, spec.grid)]) or spec.each_row),
        ("sample", f"{spec.sample:,} with the seed {spec.seed}" if spec.sample else ""),
        ("outputs to download" if spec.store_outputs else "outputs", spec.output_dir),
        ("indexes", _joined(spec.task_indexes.split(","))),
        ("output file", spec.stdout_file),
        ("error file", spec.stderr_file),
        ("warning signal", spec.warning_signal),
        ("on failure", spec.on_failure),
        ("on success", spec.on_success),
        ("artifacts", _joined(spec.artifacts)),
        ("shape", "" if spec.pool else formatting.shape(spec.resources)),
        ("limits", _joined(limits)),
        ("priority", "" if job.redacted else f"{spec.priority}{', preemptible' * spec.preemptible}"),
        ("after any of" if spec.after_any else "after", _joined(map(formatting.dependency, spec.after))),
        ("order", "after earlier jobs of this name" if spec.after_same_name else ""),
        ("not before", local_time(spec.start_after) if spec.HasField("start_after") else ""),
        ("secrets", _joined(sorted(spec.secrets))),
        ("labels", _joined(f"{key}={value}" for key, value in sorted(job.labels.items()))),
        ("user", job.user),
    ]


def _parameter(parameter: Parameter) -> str:
    return cut(f"{parameter.name}={parameter.range or ','.join(parameter.values)}", 60)


def _span_facts(run: job_pb2.Job | job_pb2.Attempt) -> _Facts:
    return [
        ("started", local_time(run.start_time) if run.HasField("start_time") else ""),
        ("ended", local_time(run.end_time) if run.HasField("end_time") else ""),
        ("run time", formatting.run_time_of(run)),
    ]


def _task_facts(job_id: int, task: job_pb2.Task) -> _Facts:
    return [("job", str(job_id)), ("task", str(task.task_index)), ("input", formatting.input_of(task))]


def _attempt_facts(attempt: job_pb2.Attempt) -> _Facts:
    is_due = attempt.state == job_pb2.TASK_STATE_PENDING and attempt.HasField("retry_time")
    return [
        ("attempt", str(attempt.attempt)),
        ("state", formatting.task_state(attempt.state)),
        ("reason", attempt.failure.message),
        ("exit", formatting.exit_of(attempt)),
        ("result", cut(attempt.result, _WIDEST_LINE)),
        ("not before", local_time(attempt.retry_time) if is_due else ""),
        ("node", attempt.node),
        ("pid", str(attempt.pid) if attempt.HasField("pid") else ""),
        ("GPUs", ",".join(attempt.gpu_ids)),
        *_span_facts(attempt),
        ("phases", _joined(map(_phase, attempt.phases))),
        ("peak memory", units.size(attempt.peak_memory) if attempt.HasField("peak_memory") else ""),
        ("CPU time", formatting.duration(_seconds(attempt.cpu_time)) if attempt.HasField("cpu_time") else ""),
        ("peak GPU memory", units.size(attempt.peak_gpu_memory) if attempt.HasField("peak_gpu_memory") else ""),
        ("GPU utilisation", f"{attempt.gpu_utilization:.0%}" if attempt.HasField("gpu_utilization") else ""),
    ]


def _phase(phase: job_pb2.Phase) -> str:
    return f"{formatting.enum_name(job_pb2.PhaseKind.DESCRIPTOR, phase.kind).lower()} {formatting.run_time_of(phase)}"


def _seconds(duration: Duration) -> float:
    return duration.ToMicroseconds() / 1e6


def _joined(parts: Iterable[str]) -> str:
    return ", ".join(filter(None, parts))


def print_overrequests(client: CommandClient, job: job_pb2.Job) -> None:
    with suppress(BatchctlError):  # The job may be another user's, or the server an older one.
        if found := client.job(job.job_id).usage().overrequests:
            print("", *(f"job {job.job_id} {printable(one)}" for one in found), sep="\n")


def print_failures(client: CommandClient, job: job_pb2.Job) -> None:
    groups = client.job(job.job_id).failures()
    for group in groups:
        index = group.task_indexes[0]
        lines = _last_lines(client, job.job_id, index)
        if job.tasks.total > 1:
            print(f"\n{printable(_heading(group))}")
            if given := formatting.input_of(client.task(job.job_id, index)):
                print(f"  the input of task {index}: {cut(printable(given), _WIDEST_LINE)}")
            if lines:
                print(f"  the end of `batchctl logs {job.job_id} --task {index}`:")
        elif lines:
            print(f"\nthe end of `batchctl logs {job.job_id}`:")
        for line in lines:
            print(cut(_MARGIN + line, terminal_width() or _WIDEST_LINE))
    if (others := job.tasks.failed - sum(group.task_count for group in groups)) > 0:
        print(f"\n{units.count(others, 'task')} failed for other reasons: `batchctl tasks {job.job_id} --state failed`")
    if job.retried_by:
        print(f"\njob {job.retried_by} retries it: `batchctl status {job.retried_by}`")
    elif has_ended(job):
        remedies = "".join(sorted({_REMEDIES.get(group.failure.kind, "") for group in groups}))
        print(f"\n`batchctl retry {job.job_id}{remedies}` reruns the tasks that did not succeed.")


def print_retried(client: CommandClient, job: job_pb2.Job) -> None:
    """Prints the latest failed attempt of a job whose failures have all been retried so far."""
    attempts = itertools.islice(client.job(job.job_id).attempts(), _ATTEMPTS_SEARCHED)
    if failed := [attempt for attempt in attempts if attempt.HasField("failure")]:
        last = failed[-1]
        print(f"\nattempt {last.attempt} of task {last.task_index} failed: {printable(last.failure.message)}")


def _heading(group: job_pb2.FailureGroup) -> str:
    indexes = ", ".join(map(str, group.task_indexes)) + (", ..." if group.task_count > len(group.task_indexes) else "")
    subject = f"task {indexes}" if group.task_count == 1 else f"{group.task_count:,} tasks ({indexes})"
    return f"{subject} failed: {group.failure.message}{', with various errors' if group.mixed_errors else ''}"


def _last_lines(client: CommandClient, job_id: int, index: int) -> list[str]:
    """By bytes and not by `tail_lines`, since one line of a progress bar can be gigabytes."""
    request = pb.ReadLogRequest(job_id=job_id, task_index=index, tail_lines=0)
    try:
        size = max((piece.offset for piece in client.read_log(request)), default=0)
    except NotFound as error:  # Retention has removed it, or it is missing.
        return [f"[{error.problem}]"]
    request.offset = max(size - _BYTES, 0)
    text = terminal.text_of(b"".join(piece.data for piece in client.read_log(request)))
    lines = map(str.rstrip, text.split("\n"))
    return [printable(line.expandtabs()) for line in lines if line][-_LINES:]
