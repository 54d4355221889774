"""`squeue`."""

import os
import time
from collections.abc import Sequence

from batchctl.compat.slurm import columns, values
from batchctl.compat.slurm.columns import Field
from batchctl.compat.slurm.entries import ACTIVE, STATES, Entry, Step, matching, state_named, user_names
from batchctl.compat.slurm.jobs import MIN_JOB_AGE, Job, Server
from batchctl.compat.slurm.options import Options, Syntax, from_variables
from batchctl.compat.slurm.values import NULL, JobId, SlurmError, show_hosts, show_time
from batchctl.wire_text import from_wire

SYNTAX = Syntax(
    "squeue",
    """A/account= r/array o/format= O/Format= i/iterate= j/jobs? l/long me n/name= w/nodelist= h/noheader p/partition=
    q/qos= R/reservation= S/sort= start t/states= s/steps? u/user= users=""",
    "a/all array-unique M/clusters= federation hide local noconvert sibling v/verbose",
    "json L/licenses= yaml",
)
UNKNOWN_JOB = values.bare("slurm_load_jobs error: Invalid job id specified")
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_FORMATS = {
    "steps": "%.15i %.8j %.9P %.8u %.9M %N",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
}


def _short(seconds: int) -> str:
    return values.show_duration(seconds, is_short=True)


def _label(letter: str, names: str, title: str, label: str, default: str = NULL) -> Field[Entry]:
    return Field(letter, names, title, lambda e: e.job.label(label, default))


def _reason_or_hosts(entry: Entry) -> str:
    has_reason = entry.state in ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY")
    return f"({entry.reason})" if has_reason else show_hosts(entry.hosts)


_FIELDS: list[Field[Entry]] = [
    Field("a", "account", "ACCOUNT", lambda e: e.account),
    Field("A", "jobid", "JOBID", lambda e: e.raw_id),
    Field("b", "tres-per-node gres", "TRES_PER_NODE", lambda e: e.gres or "N/A"),
    Field("B", "batchhost", "EXEC_HOST", lambda e: [*e.hosts, "n/a"][0]),
    _label("c", "mincpus", "MIN_CPUS", "cpus-per-task", "1"),
    Field("C", "numcpus", "CPUS", lambda e: e.cpus),
    _label("d", "mintmpdisk", "MIN_TMP_DISK", "tmp", "0"),
    Field("D", "numnodes", "NODES", lambda e: e.job.node_count),
    Field("e", "endtime", "END_TIME", lambda e: show_time(e.expected_end, "NONE" if e.start_time else "N/A")),
    Field("E", "dependency", "DEPENDENCY", lambda e: e.dependency or NULL),
    _label("f", "feature", "FEATURES", "constraint"),
    Field("F", "arrayjobid", "ARRAY_JOB_ID", lambda e: e.job.id),
    Field("g", "groupname", "GROUP", lambda e: e.owner.group),
    Field("G", "groupid", "GROUP", lambda e: e.owner.gid),
    Field("h", "oversubscribe", "OVER_SUBSCRIBE", lambda e: "NO" if e.job.spec.resources.whole_node else "OK"),
    Field("i", "jobarrayid", "JOBID", lambda e: e.id),
    Field("j", "name", "NAME", lambda e: e.name),
    _label("k", "comment", "COMMENT", "comment"),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda e: e.index or "N/A"),
    Field("l", "timelimit", "TIME_LIMIT", lambda e: _short(e.limit) if e.limit else "UNLIMITED", is_cut=False),
    Field(
        "L", "timeleft", "TIME_LEFT", lambda e: _short(e.limit - e.elapsed) if e.limit else "UNLIMITED", is_cut=False
    ),
    Field("m", "minmemory", "MIN_MEMORY", lambda e: e.min_memory),
    Field("M", "timeused", "TIME", lambda e: _short(e.elapsed), is_cut=False),
    _label("n", "reqnodes", "REQ_NODES", "nodelist", ""),
    Field("N", "nodelist", "NODELIST", lambda e: show_hosts(e.hosts)),
    _label("o", "command", "COMMAND", "command"),
    Field("p", "priority", "PRIORITY", lambda e: f"{e.priority / (2**32 - 1):.14f}"),
    Field("P", "partition", "PARTITION", lambda e: e.partition),
    Field("q", "qos", "QOS", lambda e: e.qos),
    Field("Q", "prioritylong", "PRIORITY", lambda e: e.priority),
    Field("r", "reason", "REASON", lambda e: e.reason),
    Field("R", "reasonlist", "NODELIST(REASON)", _reason_or_hosts),
    Field("S", "starttime", "START_TIME", lambda e: show_time(e.expected_start, "N/A")),
    Field("t", "statecompact", "ST", lambda e: STATES[e.state]),
    Field("T", "state", "STATE", lambda e: e.state),
    Field("u", "username", "USER", lambda e: e.user),
    Field("U", "userid", "UID", lambda e: e.owner.uid),
    _label("v", "reservation", "RESERVATION", "reservation"),
    Field("V", "submittime", "SUBMIT_TIME", lambda e: show_time(e.submit_time)),
    _label("w", "wckey", "WCKEY", "wckey"),
    Field("W", "licenses", "LICENSES", lambda e: e.licenses or NULL),
    _label("x", "excnodes", "EXC_NODES", "exclude", ""),
    _label("y", "nice", "NICE", "nice", "0"),
    Field("Y", "schednodes", "SCHEDNODES", lambda _: NULL),
    Field("z", "sct", "S:C:T", lambda _: "*:*:*"),
    Field("Z", "workdir", "WORK_DIR", lambda e: from_wire(e.job.spec.workdir)),
    _label("H", "sockets", "SOCKETS_PER_NODE", "sockets-per-node", "*"),
    _label("I", "cores", "CORES_PER_SOCKET", "cores-per-socket", "*"),
    _label("J", "threads", "THREADS_PER_CORE", "threads-per-core", "*"),
    _label("X", "corespec", "CORE_SPEC", "core-spec", "N/A"),
    Field("O", "contiguous", "CONTIGUOUS", lambda _: 0),
    Field("", "accruetime", "ACCRUE_TIME", lambda e: show_time(e.eligible_time, "N/A")),
    Field("", "batchflag", "BATCH_FLAG", lambda e: int(not e.job.spec.stdin)),
    Field("", "deadline", "DEADLINE", lambda _: "N/A"),
    Field("", "derivedec", "DERIVED_EC", lambda e: e.derived_exit_code),
    Field("", "eligibletime", "ELIGIBLE_TIME", lambda e: show_time(e.eligible_time, "N/A")),
    Field("", "maxcpus", "MAX_CPUS", lambda e: e.cpus),
    Field("", "maxnodes", "MAX_NODES", lambda e: e.job.node_count),
    Field("", "requeue", "REQUEUE", lambda e: int(e.may_requeue)),
    # GPUs are shown for each node, however they were given.
    Field("", "tres-per-job", "TRES_PER_JOB", lambda _: "N/A"),
    Field("", "tres-per-task", "TRES_PER_TASK", lambda _: "N/A"),
    Field("", "cluster", "CLUSTER", lambda _: values.CLUSTER),
    _label("", "cpus-per-task cpuspertask", "CPUS_PER_TASK", "cpus-per-task", "1"),
    Field("", "exit_code", "EXIT_CODE", lambda e: e.attempt.exit_code * 256 + e.attempt.signal),
    _label("", "numtasks", "TASKS", "ntasks", "1"),
    Field("", "pendingtime", "PENDING_TIME", lambda e: (e.start_time or int(time.time())) - e.submit_time),
    Field("", "restartcnt", "RESTART_COUNT", lambda e: e.attempt.restart_count),
    Field("", "stderr", "STDERR", lambda e: e.file(of_errors=True) or NULL),
    Field("", "stdout", "STDOUT", lambda e: e.file() or NULL),
    Field("", "tres-alloc tres", "TRES_ALLOC", lambda e: ",".join(map("=".join, e.tres.items()))),
]
_OF_STEPS: list[Field[Step]] = [
    Field("i", "stepid", "STEPID", lambda s: f"{s.entry.id}.{s.id}"),
    Field("j", "stepname name", "NAME", lambda s: s.name),
    Field("A", "numtasks", "TASKS", lambda s: s.size),
    Field("M", "timeused", "TIME", lambda s: _short(s.elapsed)),
    Field("N", "nodes", "NODELIST", lambda s: show_hosts(s.hosts)),
    Field("P", "partition", "PARTITION", lambda s: s.entry.partition),
    Field("S", "starttime", "START_TIME", lambda s: show_time(s.start_time)),
    Field("u", "username", "USER", lambda s: s.entry.user),
]


def squeue(words: Sequence[str]) -> None:
    given, others = SYNTAX.parse(words)
    # The list of `-j` is optional, so after a space it is an argument.
    takes_list = [option for option in ("jobs", "steps") if option in given]
    if others[len(takes_list) :]:
        raise SlurmError(f"Unrecognized option: {others[len(takes_list)]}")
    given |= dict(zip(takes_list, others, strict=False))
    variables = "account name:NAMES partition qos sort states user:USERS"
    formats = "" if given.keys() & {"format", "Format", *_FORMATS} else " format Format:FORMAT2"
    options = from_variables(os.environ, "SQUEUE_", variables + formats) | given
    states, server = _states(options), Server()
    if "me" in options or "users" in options:
        options["user"] = options.get("users") or server.user
    columns.repeat(lambda: _show(server, options, states), options)


def _states(options: Options) -> Sequence[str]:
    names = values.split_list(options.get("states", "PD" if "start" in options else ""))
    if "all" in map(str.lower, names):
        return list(STATES)
    if unknown := [name for name in names if not state_named(name)]:
        raise SlurmError(f"Invalid job state specified: {unknown[0]}\nValid job states include: {','.join(STATES)}")
    return [state_named(name) or "" for name in names] or ACTIVE


def _show(server: Server, options: Options, states: Sequence[str]) -> None:
    with_ended = not set(states) <= set(ACTIVE)
    found = _jobs(server, options, with_ended)
    entries = matching(
        (entry for job in found for entry in job.entries(with_ended=with_ended, unfolds="array" in options)),
        state=",".join(states),
        hosts=options.get("nodelist"),
        **{name: options.get(name) for name in ("account", "name", "partition", "qos", "reservation", "user")},
    )
    # Held jobs all have the priority 0, and Slurm lists the newest of equals first.
    entries.sort(key=lambda e: (e.partition, STATES[e.state], -e.priority, -e.job.id))
    columns.sort(entries, options.get("sort", "S" if "start" in options else ""), _FIELDS)
    default = next((_FORMATS[option] for option in _FORMATS if option in options), _DEFAULT)
    if "steps" in options:
        steps = [step for entry in entries for step in entry.steps() if step.state == "RUNNING"]
        steps.sort(key=lambda step: (step.entry.job.id, step.id == "batch"))
        columns.print_table(columns.columns_of(options, default, _OF_STEPS, "squeue"), steps, options)
    else:
        columns.print_table(columns.columns_of(options, default, _FIELDS, "squeue"), entries, options)


def _jobs(server: Server, options: Options, with_ended: bool) -> list[Job]:
    if not (ids := values.split_list(options.get("jobs") or options.get("steps", ""))):
        since = time.time() - MIN_JOB_AGE if with_ended else None
        return server.jobs(since, user_names(options.get("user", "")), options.get("name", "").split(","))
    found = [server.find(JobId.parse(one, "squeue: error: Invalid job id: {}")) for one in dict.fromkeys(ids)]
    if found == [None] and "_" not in ids[0]:
        raise UNKNOWN_JOB
    return list(filter(None, found))
