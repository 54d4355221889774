"""Turns the options of `sbatch` or `srun` into a native job. It needs no server, but uses its nodes if it has them."""

import math
import os
import pwd
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from batchctl.compat.slurm import layouts, values
from batchctl.compat.slurm.layouts import Layout, Nodes, Warn
from batchctl.compat.slurm.options import SBATCH, SRUN, Options
from batchctl.compat.slurm.values import JobId, SlurmError, count, escaped, invalid
from batchctl.spec import limits
from batchctl.spec.indexes import IndexSet
from batchctl.v1 import spec_pb2
from batchctl.v1.spec_pb2 import Dependency, JobSpec
from batchctl.wire_text import from_wire, to_wire

KILL_WAIT = 30
_REQUEUES = 5  # after a node is lost, as Slurm's MaxBatchRequeue
_NICE_PER_PRIORITY = 100
# Less memory than this is counted and not enforced. Snakemake asks for 1 MiB where it has no figure, and each `srun` in
# a script takes tens of MiB that Slurm's does not.
_LEAST_LIMIT, _LEAST_LIMIT_WITH_SRUN = 16 * values.MIB, 256 * values.MIB
_NODE_ID = "ray.io/node-id"  # the only label that identifies one node
# Listings show these as they were given, so they are stored as labels, like the options that are only recorded.
_SHOWN = ("array", "constraint", "cpus-per-task", "dependency", "exclude", "mem-per-cpu", "nice", "nodelist")
_CONDITIONS = {
    "after": spec_pb2.CONDITION_STARTED,
    "afterany": spec_pb2.CONDITION_FINISHED,
    "aftercorr": spec_pb2.CONDITION_SAME_INDEX,
    "afternotok": spec_pb2.CONDITION_UNSUCCESSFUL,
    "afterok": spec_pb2.CONDITION_SUCCEEDED,
}
_PASSED_ON = {
    "account": "JOB_ACCOUNT",
    "cpus-per-gpu": "CPUS_PER_GPU",
    "cpus-per-task": "CPUS_PER_TASK",
    "dependency": "JOB_DEPENDENCY",
    "gpus": "GPUS",
    "gpus-per-node": "GPUS_PER_NODE",
    "gpus-per-task": "GPUS_PER_TASK",
    "ntasks-per-gpu": "NTASKS_PER_GPU",
    "ntasks-per-node": "NTASKS_PER_NODE",
    "partition": "JOB_PARTITION",
    "qos": "JOB_QOS",
    "reservation": "JOB_RESERVATION",
}
_OF_A_GANG = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "NUM_NODES", "WORLD_SIZE")
_CANCELLED = "slurmstepd: error: *** JOB $SLURM_JOB_ID ON $BATCH_NODE CANCELLED AT $BATCH_STOP_TIME"
_STOP_MESSAGES = {
    "stop": f"{_CANCELLED} ***",
    "timeout": f"{_CANCELLED} DUE TO TIME LIMIT ***",
    "memory_limit": "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=$SLURM_JOB_ID.batch. "
    "Some of your processes may have been killed by the cgroup out-of-memory handler.",
}
_MEMORY = {"mem": "MEM_PER_NODE", "mem-per-cpu": "MEM_PER_CPU", "mem-per-gpu": "MEM_PER_GPU"}


def warn(program: str, text: str) -> None:
    print(f"{program}: Warning: {text}", file=sys.stderr, flush=True)


def own_name() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())


def spec_of(options: Options, name: str, here: str, nodes: Nodes, warn: Warn) -> JobSpec:
    """The job without its command and output files. `name` is its default name, and `here` the current directory."""
    spec = JobSpec(name=to_wire(options.get("job-name") or name), hold="hold" in options)
    spec.workdir = to_wire(os.path.normpath(os.path.join(here, options.get("chdir", ""))))
    spec.grace.seconds = KILL_WAIT
    if "no-requeue" not in options:
        spec.lost_retries = _REQUEUES
    layout = layouts.of_job(options, nodes, warn)
    _set_resources(spec, options, layout)
    _set_nodes(spec, options, nodes)
    _set_times(spec, options)
    _set_dependencies(spec, options)
    if "nice" in options:
        spec.priority = priority_for(options["nice"] or str(_NICE_PER_PRIORITY))
    _set_variables(spec, options, layout, here)
    if options.get("array"):
        _set_array(spec, options["array"])
    for option in options.keys() & {*SBATCH.ignored, *SRUN.ignored, *_SHOWN} - {"verbose"}:
        record(spec, option, options[option])
    if len(layout.ranks) > 1:
        record(spec, "nodes", str(len(layout.ranks)))
    if sum(layout.ranks) > 1:
        record(spec, "ntasks", str(sum(layout.ranks)))
    return spec


def priority_for(nice: str) -> int:
    steps = count(nice, "nice", least=-(2**31)) / _NICE_PER_PRIORITY
    lower = math.ceil(steps) if steps > 0 else math.floor(steps)
    return min(max(limits.DEFAULT_PRIORITY - lower, 0), limits.HIGHEST_PRIORITY)


def record(spec: JobSpec, name: str, value: str) -> None:
    """Stores a value in a `slurm.` label, from which listings read it."""
    spec.labels[values.LABEL + name] = to_wire(value).encode()[: limits.LABEL_BYTES].decode(errors="ignore")


def appends(options: Options) -> bool:
    if (mode := options.get("open-mode", "t")[:1].lower()) not in ("a", "t"):
        raise invalid("open-mode")
    return mode == "a"


def exported(options: Options) -> tuple[bool, dict[str, str]]:
    """Whether `--export` passes the whole environment, and the variables that it names."""
    entries = re.findall(r"""(?:[^,'"]|'[^']*'|"[^"]*"|['"])+""", options.get("export", "ALL"))
    named = {}
    for name, has_value, value in (entry.partition("=") for entry in entries):
        if has_value or (name in os.environ and name.upper() not in ("ALL", "NONE", "NIL")):
            named[name] = value if has_value else os.environ[name]
    return "ALL" in map(str.upper, entries), named


def _set_resources(spec: JobSpec, options: Options, layout: Layout) -> None:
    spec.resources.cpus = layout.cpus
    if layout.gpus:
        spec.resources.gpus = layout.gpus
    if layout.gpus and layout.gpu_type:
        spec.resources.gpu_type = to_wire(layout.gpu_type)
    if options.get("exclusive") == "":  # `=user` and `=mcs` share the node with some jobs.
        spec.resources.whole_node = True
    given = sorted(options.keys() & _MEMORY)
    if len(given) > 1:
        raise SlurmError("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.", given[1])
    for option in given:
        times = {"mem": 1, "mem-per-cpu": layout.cpus, "mem-per-gpu": layout.gpus}[option]
        if size := values.mebibytes(options[option], option) * times * values.MIB:
            spec.resources.memory = min(size, 2**63 - 1)
    for name, _, amount in (one.partition(":") for one in values.split_list(options.get("licenses", ""))):
        spec.resources.named[to_wire(name)] = count(amount or "1", "licenses")
    if len(layout.ranks) > 1:
        spec.gang = len(layout.ranks)
        spec.max_per_node = 1
        spec.leader_only = True  # The script runs on the first node, and `srun` starts ranks on the others.


def _set_nodes(spec: JobSpec, options: Options, nodes: Nodes) -> None:
    for feature in filter(None, re.split("[&,]", options.get("constraint", ""))):
        if re.search(r"[|\[(*]", feature):
            raise SlurmError("batchctl supports --constraint only as names joined by `&`.", "constraint")
        spec.require.append(to_wire(feature if "=" in feature else f"{feature}=true"))
    wanted, unwanted = layouts.hosts_named(options)
    if not (wanted or unwanted):
        return
    option = "nodelist" if wanted else "exclude"
    known = {node.name: node for node in nodes()}
    if not known:
        raise SlurmError(f"--{option} needs the names of the server's nodes. Use `sbatch`, or --constraint.", option)
    if wanted - known.keys() or not (allowed := (wanted or known.keys()) - unwanted):
        problem = f"Invalid node name specified. `sinfo -N` lists the nodes for --{option}."
        raise values.submission_failed(problem, option)
    if allowed != known.keys():
        ids = (known[name].labels.get(_NODE_ID, "") for name in sorted(allowed if wanted else known.keys() - allowed))
        spec.require.append(f"{_NODE_ID}{'=' if wanted else '!='}{','.join(ids)}")


def _set_times(spec: JobSpec, options: Options) -> None:
    if limit := values.time_limit(options.get("time", "0")):
        spec.timeout.seconds = limit
    try:
        if "begin" in options:
            spec.start_after.seconds = int(values.moment(options["begin"]))
    except (ValueError, OverflowError):
        raise invalid("begin") from None
    if "signal" in options:
        _set_warning_signal(spec, options["signal"], limit)


def _set_warning_signal(spec: JobSpec, text: str, limit: int) -> None:
    match = re.fullmatch(r"(?:([RB]{1,2}):)?(\w+)(?:@(\d{1,5}))?", text.upper(), re.ASCII)
    try:
        name = values.signal_name(match[2] if match else "")
    except ValueError:
        raise invalid("signal") from None
    if match and limit:
        # Slurm checks twice a minute. So even a signal that is due from the start leaves 30 s to install a handler.
        early = int(match[3] or 60)
        spec.warning_signal = name
        spec.warning_time.seconds = max(early, 1) if early < limit else limit - 30
        is_for_shell = "B" in (match[1] or "")
        spec.warning_target = spec_pb2.SIGNAL_TARGET_COMMAND if is_for_shell else spec_pb2.SIGNAL_TARGET_EXECS


def _set_dependencies(spec: JobSpec, options: Options) -> None:
    if not (text := options.get("dependency")):
        return
    spec.after_any = "?" in text
    try:
        parts = re.split(r"[,?](?![\d,:-]*\])", text)
        spec.after_same_name = "singleton" in parts
        spec.after.extend(one for part in parts if part != "singleton" for one in _dependencies(part))
        spec.wait_if_unmet = bool(spec.after) and options.get("kill-on-invalid-dep", "no").lower() == "no"
        if spec.after_any and spec.after_same_name:
            raise ValueError(text)
    except (ValueError, KeyError, SlurmError):
        problem = f"--dependency={text} is not singleton, or one of {', '.join(_CONDITIONS)} with :ID."
        raise values.submission_failed(f"Job dependency problem: {problem}", "dependency") from None


def _dependencies(text: str) -> Iterator[Dependency]:
    kind, first, *others = ("afterany", text) if text[:1].isdigit() else text.split(":")
    for given, _, minutes in (one.partition("+") for one in (first, *others)):
        job = JobId.parse(given, "{}")
        if len(job.indexes or ()) > limits.DEPENDENCIES:
            raise ValueError(text)
        for index in job.indexes.all_from(0) if job.indexes else [None]:
            dependency = Dependency(job_id=job.number, task_index=index, condition=_CONDITIONS[kind.lower()])
            if minutes:
                dependency.delay.seconds = 60 * int(minutes)
            yield dependency


def _set_array(spec: JobSpec, text: str) -> None:
    ranges, has_limit, limit = text.partition("%")
    try:
        indexes = IndexSet.parse(ranges.removeprefix("[").removesuffix("]"))
        spec.max_parallel = int(limit) if has_limit else 0
    except ValueError:
        raise values.submission_failed("Invalid job array specification", "array") from None
    if spec.gang:
        raise SlurmError(
            "--array with more than one node is not supported by batchctl. Submit a job for each.", "array"
        )
    spec.task_indexes = str(indexes)
    [only, *others] = indexes.parts
    facts = {"COUNT": len(indexes), "MIN": indexes.start, "MAX": indexes.stop - 1, "STEP": 1 if others else only.step}
    spec.env.update({f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in facts.items()})
    spec.env_patterns.update(SLURM_ARRAY_JOB_ID="${BATCH_JOB_ID}", SLURM_ARRAY_TASK_ID="${BATCH_TASK_INDEX}")
    spec.env_patterns.update(dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), values.element_id_pattern(indexes)))


def _set_variables(spec: JobSpec, options: Options, layout: Layout, here: str) -> None:
    nodes, user = len(layout.ranks), own_name()
    fixed: dict[str, object] = {
        "CLUSTER_NAME": values.CLUSTER,
        "JOB_PARTITION": values.PARTITION,
        "JOB_QOS": values.QOS,
        "JOB_NAME": from_wire(spec.name),
        "JOB_USER": user,
        "JOB_ACCOUNT": user,
        "JOB_UID": os.getuid(),
        "JOB_GID": os.getgid(),
        "SUBMIT_DIR": here,
        "SUBMIT_HOST": os.uname().nodename,
        "TASKS_PER_NODE": values.show_counts(layout.ranks),
        **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), nodes),
        **dict.fromkeys(("PROCID", "LOCALID", "NODEID", "GTIDS", "PRIO_PROCESS"), 0),
        **{name: options[option] for option, name in _PASSED_ON.items() if options.get(option)},
        **{_MEMORY[option]: values.mebibytes(options[option], option) or "" for option in options.keys() & _MEMORY},
        "OPEN_MODE": "a" if appends(options) else "",
        "EXPORT_ENV": options.get("export", "") if "=" not in options.get("export", "") else "",
    }
    if options.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        fixed |= dict.fromkeys(("NTASKS", "NPROCS"), sum(layout.ranks))
    filled = {
        **dict.fromkeys(("JOB_ID", "JOBID"), "${BATCH_JOB_ID}"),
        **dict.fromkeys(("JOB_NODELIST", "NODELIST"), "${BATCH_NODES}"),
        "CPUS_ON_NODE": "${BATCH_CPUS}",
        "JOB_CPUS_PER_NODE": "${BATCH_CPUS}" + (f"(x{nodes})" if nodes > 1 else ""),
        "RESTART_COUNT": "${BATCH_RESTART_COUNT}",
    }
    if spec.resources.whole_node and not options.keys() & {"ntasks", "ntasks-per-node", "cpus-per-task"}:
        fixed["TASKS_PER_NODE"], filled["TASKS_PER_NODE"] = "", filled["JOB_CPUS_PER_NODE"]
    if layout.gpus:
        filled |= {"GPUS_ON_NODE": "${BATCH_GPUS}", "JOB_GPUS": "${CUDA_VISIBLE_DEVICES}"}
    spec.env.update({to_wire(name): to_wire(value) for name, value in exported(options)[1].items()})
    spec.env.update({f"SLURM_{name}": to_wire(str(value)) for name, value in fixed.items() if value != ""})
    spec.env_patterns.update({f"SLURM_{name}": pattern for name, pattern in filled.items()})
    spec.env_patterns.update(dict.fromkeys(("SLURMD_NODENAME", "HOSTNAME"), "${BATCH_NODE}"))
    for name in {"OMP_NUM_THREADS", *(_OF_A_GANG if nodes > 1 else ())}.difference(spec.env):
        spec.env_patterns[name] = f"${{{name}}}"  # Slurm does not set it, so the job has it only if its submitter does.


def set_script(spec: JobSpec, options: Options, script: str, arguments: Sequence[str], path: str) -> None:
    """Makes it a job of `sbatch`, with its output files."""
    if options.get("input", "none") not in ("none", os.devnull):
        raise SlurmError("--input is not supported by batchctl's sbatch. Use `exec < FILE` in the script.", "input")
    spec.run, spec.append_files = to_wire(script), appends(options)
    spec.arguments.extend(map(to_wire, arguments))
    spec.soft_memory = 0 < spec.resources.memory < (_LEAST_LIMIT_WITH_SRUN if "srun" in script else _LEAST_LIMIT)
    spec.env["ENVIRONMENT"] = "BATCH"
    spec.stop_messages.update(_STOP_MESSAGES)
    record(spec, "command", path)
    letters = {
        **dict.fromkeys("jJ", spec.env_patterns["SLURM_JOB_ID"]),
        "A": "${BATCH_JOB_ID}",
        "a": "${BATCH_TASK_INDEX}" if spec.task_indexes else str(values.NO_INDEX),
        "x": escaped(spec.name),
        "u": escaped(own_name()),
        "N": "${BATCH_NODE}",
        "n": "0",
        "t": "0",
        "s": "batch",
    }
    output = options.get("output") or ("slurm-%A_%a.out" if spec.task_indexes else "slurm-%j.out")
    spec.stdout_file = values.file_pattern(to_wire(output), letters)
    if (errors := options.get("error", "")) != output:
        spec.stderr_file = values.file_pattern(to_wire(errors), letters)
