"""Prints the details of a job or a task."""

from collections.abc import Iterable

from batchctl import units
from batchctl.cli.display import formatting
from batchctl.cli.display.output import cut, local_time, print_table, seconds_of
from batchctl.client.calls import has_ended
from batchctl.v1 import job_pb2
from batchctl.v1.spec_pb2 import Parameter

_Facts = list[tuple[str, str]]
_LONGEST_RESULT = 300


def print_job(job: job_pb2.Job) -> None:
    _print_facts([*_state_facts(job), *_spec_facts(job), ("created", local_time(job.create_time)), *_span_facts(job)])


def print_task(job_id: int, task: job_pb2.Task, attempts: Iterable[job_pb2.Attempt]) -> None:
    facts = _task_facts(job_id, task)
    for attempt in attempts:
        facts += [("", " "), *_attempt_facts(attempt)]
    _print_facts(facts)


def print_unstarted_task(job: job_pb2.Job, task: job_pb2.Task) -> None:
    why = [("state", formatting.enum_name(task)), ("why", formatting.describe_job(job))]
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
        ("reason", formatting.failure_reason(job)),
        ("warning", job.warning),
        ("waiting", job.wait_reason.message or ("is held" if job.held and not has_ended(job) else "")),
        ("tasks", formatting.task_counts(job.tasks) + retried if is_many else ""),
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
        f"{units.duration(seconds_of(spec.timeout))} per attempt" if spec.timeout.ByteSize() else "",
        f"{units.duration(seconds_of(spec.job_timeout))} in total" if spec.job_timeout.ByteSize() else "",
        f"{units.duration(seconds_of(spec.stall_timeout))} without output" if spec.stall_timeout.ByteSize() else "",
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
        ("priority", "" if job.redacted else _joined([str(spec.priority), "preemptible" if spec.preemptible else ""])),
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
        ("run time", formatting.run_time(run)),
    ]


def _task_facts(job_id: int, task: job_pb2.Task) -> _Facts:
    return [("job", str(job_id)), ("task", str(task.task_index)), ("input", formatting.task_input(task))]


def _attempt_facts(attempt: job_pb2.Attempt) -> _Facts:
    is_due = attempt.state == job_pb2.TASK_STATE_PENDING and attempt.HasField("retry_time")
    return [
        ("attempt", str(attempt.attempt)),
        ("state", formatting.enum_name(attempt)),
        ("reason", attempt.failure.message),
        ("exit", formatting.exit_status(attempt)),
        ("result", cut(attempt.result, _LONGEST_RESULT)),
        ("not before", local_time(attempt.retry_time) if is_due else ""),
        ("node", attempt.node),
        ("pid", str(attempt.pid) if attempt.HasField("pid") else ""),
        ("GPUs", ",".join(attempt.gpu_ids)),
        *_span_facts(attempt),
        ("phases", _joined(map(_phase, attempt.phases))),
        ("peak memory", units.size(attempt.peak_memory) if attempt.HasField("peak_memory") else ""),
        ("CPU time", formatting.elapsed(seconds_of(attempt.cpu_time)) if attempt.HasField("cpu_time") else ""),
        ("peak GPU memory", units.size(attempt.peak_gpu_memory) if attempt.HasField("peak_gpu_memory") else ""),
        ("GPU utilization", f"{attempt.gpu_utilization:.0%}" if attempt.HasField("gpu_utilization") else ""),
    ]


def _phase(phase: job_pb2.Phase) -> str:
    return f"{formatting.enum_words(phase, 'kind')} {formatting.run_time(phase)}"


def _joined(parts: Iterable[str]) -> str:
    return ", ".join(filter(None, parts))
