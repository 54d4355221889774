"""`status` and `why`."""

from collections.abc import Iterable

import typer
from google.protobuf.duration_pb2 import Duration

from batchctl import units
from batchctl.cli import tree, words
from batchctl.cli.connecting import CommandClient
from batchctl.cli.download import print_warnings
from batchctl.cli.failures import print_failures, print_retried
from batchctl.cli.output import Json, local_time, print_json, print_table, printable
from batchctl.cli.selecting import OneId, TaskIndex, WholePipeline, one_id
from batchctl.client.calls import has_ended
from batchctl.v1 import job_pb2, spec_pb2
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.pipeline_service_pb2 import GetPipelineResponse

_Facts = list[tuple[str, str]]


def status(job: OneId, task: TaskIndex = None, pipeline: WholePipeline = False, as_json: Json = False) -> None:
    """Show a job and its failures, one task's attempts, or a pipeline."""
    if pipeline and task is not None:
        raise typer.BadParameter("--task is one task, and --pipeline is every job. Give only one.")
    with CommandClient() as client:
        job_id = one_id(client, job)
        if pipeline:
            _show_pipeline(client, job_id, as_json)
        elif task is None:
            _show_job(client, client.job(job_id).get(), as_json)
        else:
            _show_task(client, job_id, task, as_json)


def why(job: OneId, as_json: Json = False) -> None:
    """Say what a job waits for, or what became of it."""
    with CommandClient() as client:
        found = client.job(one_id(client, job)).get()
    if as_json:
        print_json(pb.GetJobResponse(job=found))
    else:
        print(printable(words.situation_of(found)))


def _show_job(client: CommandClient, job: job_pb2.Job, as_json: bool) -> None:
    if as_json:
        print_json(pb.GetJobResponse(job=job))
        return
    _print_facts(_state_facts(job) + _spec_facts(job) + _time_facts(job))
    if job.tasks.failed:
        print_failures(client, job)
    elif job.tasks.retried and not has_ended(job):
        print_retried(client, job)
    if job.spec.artifacts:
        print_warnings(client, job)
    if job.pipeline_id:
        print()
        _show_pipeline(client, job.pipeline_id, as_json=False)


def _show_pipeline(client: CommandClient, job_id: int, as_json: bool) -> None:
    pipeline = client.pipeline(job_id).get()
    if as_json:
        print_json(GetPipelineResponse(pipeline=pipeline))
    else:
        print(tree.situation_of(pipeline))
        tree.print_tree(pipeline)


def _show_task(client: CommandClient, job_id: int, index: int, as_json: bool) -> None:
    attempts = list(client.job(job_id).attempts(index))
    if as_json:
        print_json(pb.ListAttemptsResponse(attempts=attempts))
        return
    task = client.task(job_id, index)
    facts = [("job", str(job_id)), ("task", str(index)), ("input", words.input_of(task))]
    if not attempts:
        job = client.job(job_id).get()
        facts += [("state", words.task_state(task.state)), ("why", words.situation_of(job))]
    for attempt in attempts:
        facts += [("", " "), *_attempt_facts(attempt)]
    _print_facts(facts)


def _print_facts(facts: _Facts) -> None:
    print_table([fact for fact in facts if fact[1]], state_column=1, fit=False)


def _state_facts(job: job_pb2.Job) -> _Facts:
    retried = f"; {units.count(job.tasks.retried, 'attempt')} retried" if job.tasks.retried else ""
    is_many = job.tasks.total > 1
    return [
        ("job", str(job.job_id)),
        ("name", job.name),
        ("state", words.state_of(job)),
        ("reason", words.reason_of(job)),
        ("waiting", job.wait_reason.message or ("is held" if job.held and not has_ended(job) else "")),
        ("tasks", words.counts(job.tasks) + retried if is_many else ""),
        ("attempts", str(job.tasks.retried + 1) if job.tasks.retried and not is_many else ""),
        ("exit code", str(job.exit_code) if job.HasField("exit_code") else ""),
        ("retry of", f"job {job.retry_of}" if job.HasField("retry_of") else ""),
    ]


def _spec_facts(job: job_pb2.Job) -> _Facts:
    spec = job.spec
    limits = (
        "in order" if spec.in_order else "",
        f"{spec.max_parallel:,} at once" if spec.max_parallel else "",
        f"{spec.retries:,} {'retry' if spec.retries == 1 else 'retries'}" if spec.retries else "",
        f"stops after {units.count(spec.max_failures, 'failure')}" if spec.max_failures else "",
        f"{units.duration(_seconds(spec.timeout))} an attempt" if spec.timeout.ByteSize() else "",
        f"{units.duration(_seconds(spec.job_timeout))} in all" if spec.job_timeout.ByteSize() else "",
    )
    return [
        ("pool", spec.pool) if spec.pool else ("command", job.summary),
        ("directory", "" if spec.pool else spec.workdir),
        ("outputs", spec.output_dir),
        ("artifacts", _joined(spec.artifacts)),
        ("shape", "" if spec.pool else words.shape(spec.resources)),
        ("limits", _joined(limits)),
        ("priority", str(spec.priority)),
        ("after", _joined(map(_dependency, spec.after))),
        ("not before", local_time(spec.start_after) if spec.HasField("start_after") else ""),
        ("secrets", _joined(sorted(spec.secrets))),
        ("labels", _joined(f"{key}={value}" for key, value in sorted(job.labels.items()))),
        ("user", job.user),
    ]


def _time_facts(job: job_pb2.Job) -> _Facts:
    return [("created", local_time(job.create_time)), *_span_facts(job)]


def _span_facts(run: job_pb2.Job | job_pb2.Attempt) -> _Facts:
    return [
        ("started", local_time(run.start_time) if run.HasField("start_time") else ""),
        ("ended", local_time(run.end_time) if run.HasField("end_time") else ""),
        ("run time", words.run_time_of(run)),
    ]


def _attempt_facts(attempt: job_pb2.Attempt) -> _Facts:
    is_due = attempt.state == job_pb2.TASK_STATE_PENDING and attempt.HasField("retry_time")
    return [
        ("attempt", str(attempt.attempt)),
        ("state", words.task_state(attempt.state)),
        ("reason", attempt.failure.message),
        ("exit", words.exit_of(attempt)),
        ("not before", local_time(attempt.retry_time) if is_due else ""),
        ("node", attempt.node),
        ("pid", str(attempt.pid) if attempt.HasField("pid") else ""),
        ("GPUs", ",".join(attempt.gpu_ids)),
        *_span_facts(attempt),
        ("phases", _joined(map(_phase, attempt.phases))),
        ("peak memory", units.size(attempt.peak_memory) if attempt.HasField("peak_memory") else ""),
        ("CPU time", words.duration(_seconds(attempt.cpu_time)) if attempt.HasField("cpu_time") else ""),
    ]


def _dependency(dependency: spec_pb2.Dependency) -> str:
    condition = words.enum_name(spec_pb2.Condition.DESCRIPTOR, dependency.condition or spec_pb2.CONDITION_SUCCEEDED)
    return f"{dependency.job_id}:{condition.lower()}"


def _phase(phase: job_pb2.Phase) -> str:
    return f"{words.enum_name(job_pb2.PhaseKind.DESCRIPTOR, phase.kind).lower()} {words.run_time_of(phase)}"


def _seconds(duration: Duration) -> float:
    return duration.ToMicroseconds() / 1e6


def _joined(parts: Iterable[str]) -> str:
    return ", ".join(filter(None, parts))
