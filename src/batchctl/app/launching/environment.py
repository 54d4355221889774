"""The variables that a task gets. Its environment is built from empty, never from the server's."""

from collections.abc import Iterable

from batchctl.core.model.principal import Account
from batchctl.core.model.records import AttemptId, Job
from batchctl.engines import gangs
from batchctl.home import JOB_VARIABLE, Home
from batchctl.runner.processes import environment
from batchctl.runner.protocol import (
    GPUS_VARIABLE,
    HOST_VARIABLE,
    HOSTS_VARIABLE,
    MARKER,
    PORT_VARIABLE,
    RESULT_VARIABLE,
    WORKER_FD,
)
from batchctl.spec.spec import (
    ENDED_JOB_VARIABLE,
    MILLI,
    SCHEDULED_TIME_VARIABLE,
    Inheritance,
    JobSpec,
    Shape,
    Submission,
    service_variable,
)

_TASK_IDENTITY = ("BATCH_JOB_ID", "BATCH_TASK_INDEX", "BATCH_TASK_COUNT", "BATCH_TASK_RETRY_ATTEMPT", RESULT_VARIABLE)
_WORKER_IDENTITY = ("BATCH_POOL", "BATCH_POOL_FD", "BATCH_POOL_WORKER", "BATCH_MODEL_ID", "BATCH_BUILD_ID")
_REPLICA_IDENTITY = ("BATCH_SERVICE", "BATCH_REPLICA", HOST_VARIABLE, PORT_VARIABLE)
_PLACEMENT = ("BATCH_NODE", "BATCH_NODES", "BATCH_CPUS", "BATCH_GPUS")
RESTARTS_VARIABLE = "BATCH_RESTART_COUNT"
# Holds what we set OMP_NUM_THREADS to, so that a job which this task submits can distinguish ours from its user's.
_OUR_THREADS = "BATCHCTL_THREADS"
# These describe the submitter, not the new job. Other BATCH_* names, such as BATCH_SIZE, are the user's.
_NOT_INHERITED = {
    *_TASK_IDENTITY,
    *_WORKER_IDENTITY,
    *_PLACEMENT,
    "BATCH_INPUT",
    "BATCH_OUTPUT",
    "BATCHCTL_TOKEN",
    ENDED_JOB_VARIABLE,
    GPUS_VARIABLE,
    JOB_VARIABLE,
    MARKER,
    RESTARTS_VARIABLE,
    SCHEDULED_TIME_VARIABLE,
    _OUR_THREADS,
}


def minimal_inheritance(account: Account, task_path: str, home: Home, address: str = "") -> Inheritance:
    """For a job whose submitter sent no environment, as a remote client does.

    With an `address` its tasks find the server there, and otherwise by its home, which only the server's user can read.
    """
    user = {"HOME": account.directory, "USER": account.name, "LOGNAME": account.name}
    server = {"BATCHCTL_SERVER": address} if address else {"BATCHCTL_HOME": str(home.path)}
    return Inheritance({"PATH": task_path, **user, "LANG": "C.UTF-8", **server})


def job_reference(job: Job) -> str:
    """Lets a task tell the server which job it belongs to. The time tells the jobs of two homes apart.

    It is no secret: the server accepts it only from a caller who is the job's OS user.
    """
    return f"{job.id}@{job.created_at}"


def defaults(shape: Shape) -> dict[str, str]:
    """What a task gets unless its user sets them, in a container as on the node."""
    return {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(max(shape.cpu_milli // MILLI, 1))}


def of_job(spec: JobSpec, inherited: dict[str, str], workdir: str) -> dict[str, str]:
    """The variables that all tasks of the job share."""
    if spec.policy.pool:  # Its worker has an environment already.
        return spec.env | spec.secrets
    env = {**_passed_on(inherited), "PWD": workdir, **spec.env, **spec.secrets}

    ours = defaults(spec.policy.shape)
    for name in spec.env_patterns:
        ours.pop(name, None)
    if "OMP_NUM_THREADS" in ours and "OMP_NUM_THREADS" not in env:
        env[_OUR_THREADS] = ours["OMP_NUM_THREADS"]
    return ours | env


def of_placement(shape: Shape, node: str, nodes: Iterable[str]) -> dict[str, str]:
    """Only a job with patterns gets these, since the engine must then keep to the scheduler's choice of nodes."""
    values = node, ",".join(nodes), f"{shape.cpu_milli / MILLI:g}", f"{shape.gpu_milli / MILLI:g}"
    return dict(zip(_PLACEMENT, values, strict=True))


def identity(submission: Submission, attempt_id: AttemptId) -> dict[str, str]:
    """The variables that say which attempt, or which worker, a process belongs to."""
    policy = submission.spec.policy
    if policy.pool:  # The worker gets these in the message that hands it the task.
        return {}
    if submission.spec.probe:  # The engine and the runner add where it listens.
        return {"BATCH_SERVICE": submission.spec.name, "BATCH_REPLICA": str(attempt_id.task_index)}
    if rules := submission.pool:
        values = rules.name, str(WORKER_FD), str(attempt_id.task_index), rules.model_id, rules.build_id
        return dict(zip(_WORKER_IDENTITY, values, strict=True))
    return {
        "BATCH_JOB_ID": str(attempt_id.job_id),
        "BATCH_TASK_INDEX": str(attempt_id.task_index),
        "BATCH_TASK_COUNT": str(policy.task_count),
        "BATCH_TASK_RETRY_ATTEMPT": str(attempt_id.number),
    }


def reserved(spec: JobSpec, *, is_worker: bool, has_gpus: bool) -> set[str]:
    """The variables that batchctl sets for the job's processes, whatever the spec says."""
    if spec.policy.pool:  # It starts no process. Its worker is handed the spec's variables as they are.
        return set()
    names = {MARKER, *map(service_variable, spec.policy.needs)}
    if is_worker:
        names.update(_WORKER_IDENTITY)
    elif spec.probe:
        names.update(_REPLICA_IDENTITY)
    else:
        names.update(_TASK_IDENTITY)
    if spec.inputs or spec.policy.awaits_inputs:
        names.add("BATCH_INPUT")
    if spec.output_dir:
        names.add("BATCH_OUTPUT")
    if has_gpus:
        names.update(environment.GPU_VARIABLES)
    if spec.has_patterns:
        names.update(_PLACEMENT)
    if spec.policy.is_gang:
        names.update(gangs.VARIABLES)
    return names


def _passed_on(env: dict[str, str]) -> dict[str, str]:
    """The submitter's variables, without those that describe the submitter."""
    kept = {key: value for key, value in env.items() if key not in _NOT_INHERITED}
    if MARKER in env and HOSTS_VARIABLE in env:  # A task of a gang is the submitter.
        kept = {key: value for key, value in kept.items() if key not in gangs.VARIABLES}
    if MARKER in env and "BATCH_REPLICA" in env:  # A service's replica is the submitter.
        kept = {key: value for key, value in kept.items() if key not in _REPLICA_IDENTITY}
    if env.get(_OUR_THREADS) == env.get("OMP_NUM_THREADS"):
        kept.pop("OMP_NUM_THREADS", None)
    return kept
