"""Submits the job of `sbatch` or `srun`, with the caller's environment, dependencies and mail options."""

import os
import sys
from functools import cache, partial

from batchctl.client.errors import BatchctlError
from batchctl.client.requests import inheritance
from batchctl.client.wire.endpoint import is_loopback
from batchctl.client.wire.transports import run_blocking
from batchctl.compat.slurm import programs, translation, values
from batchctl.compat.slurm.jobs import Server
from batchctl.compat.slurm.options import Options
from batchctl.compat.slurm.translation import warn
from batchctl.compat.slurm.values import JobId, SlurmError
from batchctl.v1.job_service_pb2 import CreateJobRequest
from batchctl.v1.spec_pb2 import Inheritance, JobSpec
from batchctl.wire_text import from_wire, to_wire

_LOGIN = ("HOME", "USER", "LOGNAME", "SHELL", "LANG")
_SETTINGS = ("SLURM_CONF", "SLURM_TIME_FORMAT", "SLURM_MPI_TYPE")  # Other SLURM_ variables in a job describe that job.
_DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
# Slurm's words for a refusal, by the start of the field that the server names.
_REFUSALS = {
    "after": "Job dependency problem",
    "gang": "Node count specification invalid",
    "require": "Invalid feature specification",
    "resources.named": "Invalid license specification",
    "resources": "Requested node configuration is not available",
    "task_": "Invalid job array specification",
}
_ENDS = ("succeeded", "failed", "cancelled")
_NOTICES = {"BEGIN": ("started",), "END": _ENDS, "FAIL": ("failed",), "ALL": ("started", *_ENDS), "NONE": ()}
_OTHER_MAIL = ("REQUEUE", "INVALID_DEPEND", "STAGE_OUT", "ARRAY_TASKS", "TIME_LIMIT")


def spec_for(server: Server, options: Options, name: str, program: str) -> JobSpec:
    return translation.spec_of(options, name, os.getcwd(), cache(server.nodes), partial(warn, program))


def submit(server: Server, spec: JobSpec, options: Options, program: str) -> int | None:
    """Returns the job's id, or None for `--test-only`."""
    _set_notifier(server, spec, options, program)
    _resolve_dependencies(server, spec, program)
    if "test-only" in options:
        print(f"{program}: {_forecast(server, spec, options)}", file=sys.stderr)
        return None
    inherited = _inheritance(options) if may_send_environment(server, options) else None
    if inherited is None:
        _do_without_environment(server, spec, options, program)
    _pass_on_connection(server, spec, is_inherited=inherited is not None)
    request = CreateJobRequest(spec=spec, request_id=os.urandom(16).hex(), inheritance=inherited)
    try:
        run_blocking(inheritance.ensure_rlimits(server.connection, request.inheritance))
        reply = server.call(lambda stubs: stubs.jobs.CreateJob, request)
    except BatchctlError as error:
        raise _in_slurms_words(error, program) from None
    for warning in reply.warnings:
        warn(program, warning)
    return reply.job.job_id


def _do_without_environment(server: Server, spec: JobSpec, options: Options, program: str) -> None:
    """A job that does not inherit our PATH must still find `srun`."""
    if "PATH" not in spec.env:
        spec.env_patterns["PATH"] = values.escaped(to_wire(own_directory())) + ":${PATH}"
    if "export" not in options:
        problem = f"{server.connection.endpoint} may not be yours, so the job does not get your environment"
        warn(program, f"{problem}. To send it, add --export=ALL or set SBATCH_EXPORT=ALL.")


def _in_slurms_words(error: BatchctlError, program: str) -> SlurmError:
    lead = values.FAILED if program == "sbatch" else "Unable to allocate resources: "
    for field, words in _REFUSALS.items():
        if error.field.startswith(field):
            return SlurmError(f"{lead}{words}: {error.problem}")
    return SlurmError(f"{lead}{error}")


def _resolve_dependencies(server: Server, spec: JobSpec, program: str) -> None:
    """Finds the element that an id stands for. As in Slurm, a job that is unknown counts as one that is long done."""
    find = cache(server.find)
    known = []
    for dependency in spec.after:
        if not (job := find(JobId(dependency.job_id))):
            warn(program, f"there is no job {dependency.job_id}, so the dependency on it counts as met")
            continue
        if job.wanted.indexes:
            dependency.job_id, dependency.task_index = job.id, job.wanted.indexes.start
        known.append(dependency)
    if len(known) < len(spec.after):
        del spec.after[:]
        if not spec.after_any:  # With `?`, the one that counts as met is enough.
            spec.after.extend(known)
        spec.after_any = False
        if not spec.after:
            spec.wait_if_unmet = False


def may_send_environment(server: Server, options: Options) -> bool:
    """Only to a server that is verified to run jobs as us on this machine, unless the user asks for it by name."""
    return ("export" in options and translation.exported(options)[0]) or server.runs_jobs_as_us()


def _pass_on_connection(server: Server, spec: JobSpec, *, is_inherited: bool) -> None:
    """Lets the job's own `srun` and `sbatch` reach the server. A job on the server's machine needs no help."""
    endpoint = server.connection.endpoint
    if not endpoint.address or (is_loopback(endpoint.address.rpartition(":")[0]) and not is_inherited):
        return
    names = (name for name in os.environ if name == "BATCHCTL_SERVER" or name.startswith("BATCHCTL_TLS"))
    spec.env.update({name: to_wire(os.environ[name]) for name in names})
    if endpoint.has_token:
        spec.secrets["BATCHCTL_TOKEN"] = os.environ["BATCHCTL_TOKEN"]


def _forecast(server: Server, spec: JobSpec, options: Options) -> str:
    """What `--test-only` prints."""
    needs, count = spec.resources, spec.gang or 1
    fitting = [
        node.name
        for node in server.nodes()
        if node.total.cpus >= needs.cpus and node.total.memory >= needs.memory and node.total.gpus >= needs.gpus
    ]
    if len(fitting) < count:
        raise values.bare(f"allocation failure: {_REFUSALS['resources']}")
    start = values.show_time(spec.start_after.seconds or values.moment("now"))
    place = f"on nodes {values.show_hosts(fitting[:count])} in partition {options.get('partition', values.PARTITION)}"
    return f"Job 0 to start at {start} using {needs.cpus * count:g} processors {place}"


def own_directory() -> str:
    """Where the commands are installed."""
    return os.path.dirname(os.path.realpath(sys.argv[0]))


def _inheritance(options: Options) -> Inheritance:
    inherited = inheritance.from_this_process()
    env, exports_all = inherited.env, translation.exported(options)[0]
    is_in_a_job = "SLURM_JOB_ID" in env
    for name in list(env):
        if name.startswith("SLURM_"):
            is_kept = not is_in_a_job or name in _SETTINGS
        else:
            is_kept = exports_all or name in _LOGIN or name.startswith(("BATCHCTL_", "XDG_"))
        if not is_kept:
            del env[name]
    path = env.get("PATH", _DEFAULT_PATH)
    if not programs.is_on_path("srun", from_wire(path)):  # The script must find our `srun`, and not a real Slurm's.
        path = f"{to_wire(own_directory())}:{path}"
    env["PATH"], env["TMPDIR"] = path, env.get("TMPDIR", "/tmp")
    return inherited


def _set_notifier(server: Server, spec: JobSpec, options: Options, program: str) -> None:
    """Honours `--mail-type` with a notifier.

    It takes the first that exists of: the one named like `--mail-user`, the one named like the user, the one named
    `mail`, and any e-mail notifier of the user.
    """
    types = values.split_list(options.get("mail-type", "").upper())
    if not all(one in _NOTICES or one.startswith(_OTHER_MAIL) for one in types):
        raise values.invalid("mail-type")
    if unsupported := [one for one in types if one not in _NOTICES]:
        warn(program, f"--mail-type={','.join(unsupported)} sends nothing. batchctl has BEGIN, END, FAIL and ALL.")
    if not (events := sorted({event for one in types for event in _NOTICES.get(one, ())})):
        return
    from batchctl.v1.notifier_service_pb2 import ListNotifiersRequest

    known = server.call(lambda stubs: stubs.notifiers.ListNotifiers, ListNotifiersRequest()).notifiers
    names = [*filter(None, [options.get("mail-user")]), server.user, "mail"]
    usable = [one for name in names for one in known if one.name == name]
    usable += (one for one in known if one.user == server.user and one.target.startswith("mailto"))
    if usable:
        spec.notify.append(usable[0].name)
        spec.notify_on.extend(events)
    else:
        fix = f"Make one with `batchctl notifier create {names[0]} URL`."
        warn(program, f"--mail-type sends nothing, as the server has no notifier for it. {fix}")
