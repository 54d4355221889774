"""Turns a job's stored submission into what an engine needs to start its attempts.

That is one `Launch`, which holds all that the attempts share, and an `Assignment` for each attempt.
"""

import hashlib
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, cast

from msgspec import to_builtins
from msgspec.structs import replace

from batchctl.app.config.settings import Settings
from batchctl.app.launching import artifact_patterns, environment, sandboxes, scratch, task_values, transfers
from batchctl.app.principals import account_of, own_user
from batchctl.core.model.principal import Account
from batchctl.core.model.records import Attempt, Job
from batchctl.data.log_store import LogStore
from batchctl.engines.engine import Assignment, Engine
from batchctl.errors import Invalid
from batchctl.home import JOB_VARIABLE, Home
from batchctl.runner import files
from batchctl.runner.launch_options import ArtifactPattern, FileNames, TimeoutWarning
from batchctl.runner.protocol import GPUS_VARIABLE, Launch, PlainOptions
from batchctl.spec import checks
from batchctl.spec.spec import Inheritance, JobSpec, SignalTarget, Submission, service_variable
from batchctl.store.job_cache import JobCache

_START_LAG = 0.05  # A start is recorded after the spawn, and by then a quick task has written its files.


class _FileAttribution(NamedTuple):
    """The fields of a launch by which a runner tells which task wrote an output or an artifact."""

    run: str = ""
    shared_since: float | None = None
    artifacts: tuple[ArtifactPattern, ...] = ()


class Launches:
    def __init__(self, home: Home, address: str, settings: Settings, engine: Engine, job_cache: JobCache) -> None:
        """`address` is where the server listens."""
        self._home = home
        self._address = address
        self._own_account = scratch.account_of_jobs(own_user().account, home)
        self._settings = settings
        self._engine = engine
        self._job_cache = job_cache
        self._logs = LogStore(home.logs)
        self._cached_attribution = lru_cache(maxsize=256)(self._attribution)  # Compiling patterns is slow.

    def build(self, job: Job, attempts: list[Attempt], *, is_pinned: bool) -> tuple[Launch, list[Assignment]]:
        """With `is_pinned`, the engine must use the nodes that the scheduler chose."""
        submission = self._job_cache.submission(job.id)
        account = account_of(job.os_user) if job.os_user else self._own_account
        spec = self._spec_to_run(job, submission, account)

        if sandboxes.needs_settings(spec):
            launch = self._launch_with_sandbox(job, submission, spec, account)
        else:
            launch = self._launch(job, submission, spec, account)
        launch["is_pinned"] |= is_pinned
        assignments = [self._assignment(submission, attempt) for attempt in attempts]

        if spec.has_patterns:
            _add_patterns(launch, assignments, spec, job)
        self._add_transfers(launch, job, submission)
        if launch["transfer"] and launch["transfer"]["source"] not in ("", "server"):
            assignments = [self._with_upcoming_input(assignment, job, submission) for assignment in assignments]
        return launch, assignments

    def _spec_to_run(self, job: Job, submission: Submission, account: Account) -> JobSpec:
        """The submitted spec, with what the server has decided since. It is never stored."""
        spec = scratch.with_workdir(submission, job.id, self._home, account, self._settings)
        if job.policy.shape.whole_node:  # Its size was settled when it was admitted.
            spec = replace(spec, policy=replace(spec.policy, shape=job.policy.shape))
        if spec.trace:
            spec = replace(spec, env=spec.trace | spec.env)
        return spec

    def _launch(self, job: Job, submission: Submission, spec: JobSpec, account: Account) -> Launch:
        """`spec` is the one to run, and `submission.spec` the one that was submitted."""
        shape = spec.policy.shape
        workdir = account.resolve(spec.workdir)
        inheritance = submission.inheritance or self._minimal_inheritance(account)
        env = environment.of_job(spec, inheritance.env, workdir)
        if not spec.policy.pool and (job.os_user or job.user != account.name):
            env[JOB_VARIABLE] = environment.job_reference(job)
        attribution = _FileAttribution()
        if spec.output_dir or spec.artifacts:
            attribution = self._cached_attribution(job.id, spec.artifacts)
        options = cast(PlainOptions, {name: getattr(spec, name) for name in PlainOptions.__annotations__})
        options["timeout"] = job.policy.imposed_timeout or spec.timeout

        return Launch(
            **options,
            steps=list(to_builtins(spec.steps)),
            os_user=job.os_user,
            env=env,
            workdir=workdir,
            is_scratch=spec.workdir != submission.spec.workdir,
            output_dir=account.resolve(spec.output_dir, start=workdir) if spec.output_dir else "",
            run=attribution.run,
            shared_since=attribution.shared_since,
            artifacts=list(attribution.artifacts),
            max_artifacts_size=self._settings.max_artifacts_size,
            umask=inheritance.umask,
            limits=inheritance.limits,
            memory=job.policy.imposed_memory or (0 if spec.soft_memory else shape.memory),
            warning=_timeout_warning(spec),
            home=str(self._home.path),
            is_gang=spec.policy.is_gang,
            leader_only=spec.policy.leader_only,
            needs_run_log=submission.annotations is not None,  # SkyPilot's AddJob has promised that file.
            worker=to_builtins(submission.pool),
            probe=to_builtins(spec.probe),
            shape=to_builtins(shape),
            # Only the scheduler knows which nodes are wholly free, and which have a model of GPU.
            is_pinned=bool(job.policy.shape.whole_node or shape.gpu_type),
            # The functions below set these for the jobs that need them.
            sandbox=None,
            files=None,
            env_patterns={},
            bucket_access={"env": {}, "scope": "variables"},
            transfer=None,
            has_own_output_dir=False,
        )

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

        env: dict[str, str] = {}
        output = str(index)
        if spec.sweep or spec.inputs or spec.task_env or spec.calls:
            values = task_values.of_task(spec, index, self._job_cache.list_entry)
            env = values.env
            output = task_values.output_of(spec, index, values)
            if values.input is not None:
                identity["BATCH_INPUT"] = values.input
            elif spec.calls:
                identity["BATCH_INPUT"] = self._job_cache.call(spec.calls, index)
        log = self._logs.path_for_writing(attempt.id)
        return Assignment(attempt.id, attempt.slot, env, identity, log, output, is_prefetched=attempt.is_prefetched)

    # What only some jobs need.

    def _minimal_inheritance(self, account: Account) -> Inheritance:
        address = "" if account.name == self._own_account.name else self._address
        return environment.minimal_inheritance(account, self._settings.task_path, self._home, address)

    def _launch_with_sandbox(self, job: Job, submission: Submission, spec: JobSpec, account: Account) -> Launch:
        """For a job with containers, volumes or named secrets."""
        try:
            self._settings.volumes_and_secrets.check_grants(spec, job.os_user)
            self._settings.check_provides(spec)
            spec_with_secrets = sandboxes.with_secrets(spec, self._settings.volumes_and_secrets)
            launch = self._launch(job, submission, spec_with_secrets, account)
            return sandboxes.with_sandbox(launch, spec_with_secrets, account, self._settings)
        except Invalid as error:  # The settings may have changed since the job was accepted.
            launch = self._launch(job, submission, spec, account)
            launch["sandbox"] = sandboxes.failing_plan(spec, error)
            return launch

    def _add_transfers(self, launch: Launch, job: Job, submission: Submission) -> None:
        """Tells the runner what it has to fetch and store, and gives it the job's credentials for buckets."""
        if transfers.bucket_urls(submission.spec, self._settings):
            with suppress(Invalid):  # A secret has gone, which the attempt will report.
                launch["bucket_access"] = transfers.bucket_access(submission, job, self._settings)
        if transfer := transfers.plan(submission.spec, launch, self._settings):
            if self._settings.engine != "ray":  # There each node has a directory of its own.
                transfer["directory"] = scratch.directory_of(job.id, self._home, job.os_user, self._settings)
            launch["transfer"] = transfer

    def _with_upcoming_input(self, assignment: Assignment, job: Job, submission: Submission) -> Assignment:
        """Names the input of the task that will probably follow in this slot, so that the runner can fetch it early."""
        index = assignment.attempt_id.task_index + max(job.running, 1)
        if not submission.spec.inputs or index < job.next_task or index not in submission.indexes:
            return assignment
        upcoming = task_values.of_task(submission.spec, index, self._job_cache.list_entry)
        return replace(assignment, upcoming_input=upcoming.input)

    def _attribution(self, job_id: int, artifacts: tuple[str, ...]) -> _FileAttribution:
        job = original = self._job_cache.job(job_id)
        while original.retry_of and (earlier := self._job_cache.find([original.retry_of])):
            original = earlier[original.retry_of]
        run = hashlib.blake2b(f"{original.id} {original.created_at}".encode(), digest_size=6).hexdigest()
        shared_since = None
        if max(job.total, original.total) > 1:  # A retry of one task finds the other tasks' files there.
            shared_since = files.now() if job.started_at is None else job.started_at - _START_LAG
        return _FileAttribution(run, shared_since, tuple(map(artifact_patterns.compiled, artifacts)))


def _timeout_warning(spec: JobSpec) -> TimeoutWarning | None:
    if not spec.warning_signal:
        return None
    target = spec.warning_target or SignalTarget.ALL
    return TimeoutWarning(
        signal=checks.signal_from("", spec.warning_signal), target=target.value, time=spec.warning_time
    )


def _add_patterns(launch: Launch, assignments: list[Assignment], spec: JobSpec, job: Job) -> None:
    """Adds the variables and file names that the runner fills in for each attempt. They may name its node."""
    launch["is_pinned"] = True
    launch["env_patterns"] = {name: checks.pattern_to_format(name, text) for name, text in spec.env_patterns.items()}
    if spec.stdout_file or spec.stderr_file:
        names = file_names(spec.stdout_file, spec.stderr_file, spec.append_files)
        names["stop_messages"] = {
            cause: checks.pattern_to_format(cause, text) for cause, text in spec.stop_messages.items()
        }
        launch["files"] = names
    all_nodes = [assignment.slot.node for assignment in assignments]
    for assignment in assignments:
        node = assignment.slot.node
        gang_nodes = all_nodes if job.policy.is_gang else [node]
        assignment.identity.update(environment.of_placement(job.policy.shape, node, gang_nodes))


def file_names(stdout_file: str, stderr_file: str, append: bool) -> FileNames:
    """If both name one file, it is opened once, which keeps the two streams in the order in which they were written."""
    stdout = checks.pattern_to_format("stdout_file", stdout_file)
    stderr = checks.pattern_to_format("stderr_file", stderr_file)
    return FileNames(stdout=stdout, stderr="" if stderr == stdout else stderr, append=append)
