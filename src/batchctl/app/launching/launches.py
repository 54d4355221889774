"""Builds the launch that an engine hands to the runner, from a job's stored submission."""

import hashlib
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, cast

from msgspec import to_builtins
from msgspec.structs import replace

from batchctl.app.access.principals import account_of, own_user
from batchctl.app.commits.committed import Committed
from batchctl.app.config.settings import Settings
from batchctl.app.launching import artifact_patterns, environment, sandboxes, scratch, task_values, transfers, warnings
from batchctl.core.principal import Account
from batchctl.core.records import Attempt, Job
from batchctl.data.log_store import LogStore
from batchctl.engines.engine import Assignment, Engine
from batchctl.errors import Invalid
from batchctl.home import JOB_VARIABLE, Home
from batchctl.runner import files
from batchctl.runner.protocol import GPUS_VARIABLE, ArtifactPattern, FileNames, Launch, PlainOptions
from batchctl.spec import checks
from batchctl.spec.spec import JobSpec, SignalTarget, Submission, service_variable

_START_LAG = 0.05  # A start is recorded after the spawn, and by then a quick task has written its files.


class _Outputs(NamedTuple):
    """The part of a launch that lets a runner attribute files to tasks. It is slow to compute, and so is cached."""

    run: str = ""
    shared_since: float | None = None
    artifacts: tuple[ArtifactPattern, ...] = ()


class Launches:
    def __init__(self, home: Home, address: str, settings: Settings, engine: Engine, committed: Committed) -> None:
        """`address` is where the server listens."""
        self._home = home
        self._address = address
        self._own_account = scratch.account_of_jobs(own_user().account, home)
        self._settings = settings
        self._engine = engine
        self._committed = committed
        self._logs = LogStore(home.logs)
        self._cached_outputs = lru_cache(maxsize=256)(self._outputs)

    def build(self, job: Job, attempts: list[Attempt], *, is_pinned: bool) -> tuple[Launch, list[Assignment]]:
        launch, assignments = self._as_submitted(job, attempts, is_pinned)
        launch["timeout"] = job.policy.imposed_timeout or launch["timeout"]
        launch["memory"] = job.policy.imposed_memory or launch["memory"]
        submission = self._committed.submission(job.id)
        if (spec := submission.spec).has_patterns:
            _add_patterns(launch, assignments, spec, job)
        if spec.warning_signal:
            number, target = checks.signal_from("", spec.warning_signal), spec.warning_target or SignalTarget.ALL
            launch["warning"] = {"signal": number, "target": target.value, "time": spec.warning_time}
        if transfers.bucket_urls(submission.spec, self._settings):
            with suppress(Invalid):  # A secret has gone, which the attempt will report.
                launch["bucket_access"] = transfers.bucket_access(submission, job, self._settings)
        if transfer := transfers.plan(submission.spec, launch, self._settings):
            launch["transfer"] = transfer
            if self._settings.engine != "ray":  # There each node has a directory of its own.
                transfer["directory"] = scratch.directory_of(job.id, self._home, job.os_user, self._settings)
            if transfer["source"] not in ("", "server"):
                assignments = [self._with_upcoming_input(job, submission, one) for one in assignments]
        return launch, assignments

    def _with_upcoming_input(self, job: Job, submission: Submission, assignment: Assignment) -> Assignment:
        spec, index = submission.spec, assignment.attempt_id.task_index + max(job.running, 1)
        if not spec.inputs or index < job.next_task or index not in submission.indexes:
            return assignment
        return replace(assignment, upcoming_input=task_values.of_task(spec, index, self._committed.list_entry).input)

    def _as_submitted(self, job: Job, attempts: list[Attempt], is_pinned: bool) -> tuple[Launch, list[Assignment]]:
        submission = self._committed.submission(job.id)
        account = account_of(job.os_user) if job.os_user else self._own_account
        assignments = [self._assignment(submission, attempt) for attempt in attempts]
        spec = scratch.with_workdir(submission, job.id, self._home, account, self._settings)
        if job.policy.shape.whole_node:  # Its size was settled when it was admitted.
            spec, is_pinned = replace(spec, policy=replace(spec.policy, shape=job.policy.shape)), True
        if spec.trace:
            spec = replace(spec, env=spec.trace | spec.env)
        if not sandboxes.needs_settings(spec):
            return self._launch(job, account, submission, spec, is_pinned), assignments
        try:
            self._settings.named_tables.check_grants(spec, job.os_user)
            self._settings.check_provides(spec)
            spec = sandboxes.with_secrets(spec, self._settings.named_tables)
            launch = self._launch(job, account, submission, spec, is_pinned)
            return sandboxes.with_sandbox(launch, spec, account, self._settings), assignments
        except Invalid as error:  # The settings may have changed since the job was accepted.
            launch = self._launch(job, account, submission, spec, is_pinned)
            return launch | {"sandbox": sandboxes.failing_plan(spec, error)}, assignments

    def warnings(self, spec: JobSpec, is_worker: bool = False) -> list[str]:
        return warnings.about_job(spec, self._engine.cluster, is_worker)

    def _launch(self, job: Job, account: Account, submission: Submission, spec: JobSpec, is_pinned: bool) -> Launch:
        """`spec` is the submission's, with its scratch directory and its secrets filled in."""
        address = "" if account.name == self._own_account.name else self._address
        inheritance = submission.inheritance or environment.minimal_inheritance(
            account, self._settings.task_path, self._home, address
        )
        outputs = self._cached_outputs(job.id, spec.artifacts) if spec.output_dir or spec.artifacts else _Outputs()
        workdir, shape = account.resolve(spec.workdir), spec.policy.shape
        env = environment.of_job(spec, inheritance.env, workdir)
        if not spec.policy.pool and (job.os_user or job.user != account.name):
            env[JOB_VARIABLE] = environment.job_reference(job)
        plain = cast(PlainOptions, {name: getattr(spec, name) for name in PlainOptions.__annotations__})
        return Launch(
            **plain,
            steps=list(to_builtins(spec.steps)),
            os_user=job.os_user,
            env=env,
            workdir=workdir,
            is_scratch=spec.workdir != submission.spec.workdir,
            output_dir=spec.output_dir and account.resolve(spec.output_dir, start=workdir),
            run=outputs.run,
            shared_since=outputs.shared_since,
            umask=inheritance.umask,
            limits=inheritance.limits,
            memory=0 if spec.soft_memory else shape.memory,
            artifacts=list(outputs.artifacts),
            max_artifacts_size=self._settings.max_artifacts_size,
            home=str(self._home.path),
            is_gang=spec.policy.is_gang,
            leader_only=spec.policy.leader_only,
            needs_run_log=submission.annotations is not None,  # SkyPilot's AddJob has promised that file.
            worker=to_builtins(submission.pool),
            probe=to_builtins(spec.probe),
            sandbox=None,
            files=None,
            bucket_access={"env": {}, "scope": "variables"},
            env_patterns={},
            warning=None,
            transfer=None,
            has_own_output_dir=False,
            shape=to_builtins(shape),
            is_pinned=is_pinned or bool(shape.gpu_type),  # Only the scheduler knows which nodes have that model.
        )

    def _outputs(self, job_id: int, artifacts: tuple[str, ...]) -> _Outputs:
        job = first = self._committed.job(job_id)
        while first.retry_of and (earlier := self._committed.find([first.retry_of])):
            first = earlier[first.retry_of]
        run = hashlib.blake2b(f"{first.id} {first.created_at}".encode(), digest_size=6).hexdigest()
        since = files.now() if job.started_at is None else job.started_at - _START_LAG
        is_shared = max(job.total, first.total) > 1  # A retry of one task finds the other tasks' files there.
        return _Outputs(run, since if is_shared else None, tuple(map(artifact_patterns.compiled, artifacts)))

    def _assignment(self, submission: Submission, attempt: Attempt) -> Assignment:
        assert attempt.slot
        spec, index = submission.spec, attempt.id.task_index
        identity = environment.identity(submission, attempt.id)
        if attempt.restarts and identity:
            identity[environment.RESTARTS_VARIABLE] = str(attempt.restarts)
        if (node := self._engine.cluster.nodes.get(attempt.slot.node)) and node.capacity.gpus:
            identity[GPUS_VARIABLE] = ",".join(attempt.slot.gpus)
        if attempt.endpoints:
            identity.update(zip(map(service_variable, spec.policy.needs), attempt.endpoints.split(), strict=True))
        log = self._logs.path_for_writing(attempt.id)
        if not (spec.sweep or spec.inputs or spec.task_env or spec.calls):
            return Assignment(
                attempt.id, attempt.slot, {}, identity, log, str(index), is_prefetched=attempt.is_prefetched
            )
        values = task_values.of_task(spec, index, self._committed.list_entry)
        if values.input is not None:
            identity["BATCH_INPUT"] = values.input
        elif spec.calls:
            identity["BATCH_INPUT"] = self._committed.call(spec.calls, index)
        output = task_values.output_of(spec, index, values)
        return Assignment(
            attempt.id, attempt.slot, values.env, identity, log, output, is_prefetched=attempt.is_prefetched
        )


def file_names(stdout_file: str, stderr_file: str, append: bool) -> FileNames:
    """One file for both keeps them in the order in which they were written."""
    stdout, stderr = checks.format_from("stdout_file", stdout_file), checks.format_from("stderr_file", stderr_file)
    return FileNames(stdout=stdout, stderr="" if stderr == stdout else stderr, append=append)


def _add_patterns(launch: Launch, assignments: list[Assignment], spec: JobSpec, job: Job) -> None:
    launch["is_pinned"] = True
    launch["env_patterns"] = {name: checks.format_from(name, text) for name, text in spec.env_patterns.items()}
    if spec.stdout_file or spec.stderr_file:
        launch["files"] = names = file_names(spec.stdout_file, spec.stderr_file, spec.append_files)
        names["stop_messages"] = {cause: checks.format_from(cause, text) for cause, text in spec.stop_messages.items()}
    gang = [one.slot.node for one in assignments] if job.policy.is_gang else None
    for one in assignments:
        one.identity.update(environment.of_place(job.policy.shape, one.slot.node, gang or [one.slot.node]))
