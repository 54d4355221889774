"""`scontrol`."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence

from batchctl.client.errors import Denied
from batchctl.compat.slurm import sinfo, translation, values
from batchctl.compat.slurm.entries import Entry, printable
from batchctl.compat.slurm.jobs import MAX_ARRAY_SIZE, MIN_JOB_AGE, Job, Server
from batchctl.compat.slurm.options import Syntax
from batchctl.compat.slurm.squeue import UNKNOWN_JOB
from batchctl.compat.slurm.values import NULL, JobId, SlurmError, bare, show_duration, show_hosts, show_time
from batchctl.v1 import job_service_pb2 as pb
from batchctl.v1.node_service_pb2 import DrainNodeRequest, Node, UndrainNodeRequest
from batchctl.wire_text import from_wire, to_wire

SYNTAX = Syntax("scontrol", "o/oneliner", "a/all M/clusters= d/details hide Q/quiet v/verbose", "json yaml")
_ENTITIES = (
    *("jobs", "jobid", "nodes", "nodename", "partitions", "partitionname"),
    *("config", "hostnames", "hostlist", "hostlistsorted"),
)
_CONFIG = {
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "ClusterName": values.CLUSTER,
    "JobRequeue": 1,
    "KillWait": f"{translation.KILL_WAIT} sec",
    "MaxArraySize": MAX_ARRAY_SIZE,
    "MinJobAge": f"{MIN_JOB_AGE} sec",
    "MpiDefault": "none",
    "SelectType": "select/cons_tres",
    "SLURM_VERSION": values.VERSION,
}


def scontrol(words: Sequence[str]) -> int:
    options, arguments = SYNTAX.parse(words)
    verb, *rest = arguments or [""]
    verb = verb.lower()
    if verb == "show":
        return _show(rest, is_one_line="oneliner" in options)
    if verb in ("hold", "uhold", "release", "requeue", "requeuehold"):
        return _change_each(verb, rest)
    if verb == "update":
        _update({name.lower(): value for name, _, value in (word.partition("=") for word in rest)})
    elif verb == "write" and len(rest) > 1 and rest[0] == "batch_script":
        _write_script(*rest[1:3])
    elif verb == "ping":
        Server().nodes()
        print(f"Slurmctld(primary) at {os.uname().nodename} is UP")
    elif verb == "version":
        print(f"slurm {values.VERSION}")
    else:
        known = "show, hold, release, requeue, requeuehold, update, write batch_script, ping and version"
        raise bare(f"invalid keyword: {verb}\nbatchctl's scontrol has {known}.")
    return 0


def _show(words: Sequence[str], *, is_one_line: bool) -> int:
    entity, _, name = "=".join(words[:2]).partition("=")  # Slurm takes both `job 12` and `job=12`.
    records: list[list[str]] = []
    match next((one for one in _ENTITIES if entity and one.startswith(entity.lower())), ""):
        case "hostnames":
            hosts = values.hosts(name or os.environ.get("SLURM_JOB_NODELIST", ""))
            print("\n".join(hosts) or "scontrol: error: host list is empty", file=sys.stdout if hosts else sys.stderr)
        case "hostlist":
            print(show_hosts(values.hosts(name)))
        case "hostlistsorted":
            print(show_hosts(sorted(values.hosts(name), key=lambda host: (host.rstrip("0123456789"), len(host), host))))
        case "config":
            print(f"Configuration data as of {show_time(time.time())}")
            print(*(f"{key:23} = {value}" for key, value in _CONFIG.items()), sep="\n")
        case "jobs" | "jobid":
            if not (records := [list(_job_lines(entry)) for entry in _entries(name)]):
                print("No jobs in the system")
        case "nodes" | "nodename":
            nodes = {node.name: node for node in Server().nodes()}
            if unknown := [host for host in values.hosts(name) if host not in nodes]:
                print(f"Node {unknown[0]} not found")
                return 1
            records = [_node_lines(nodes[host]) for host in values.hosts(name) or nodes]
        case "partitions" | "partitionname":
            records = [_partition_lines(name or values.PARTITION, Server().nodes())]
        case _:
            raise bare(f"invalid entity:{entity} for keyword:show ")
    for record in records:
        lines = map(printable, record)
        print(" ".join(lines) if is_one_line else "\n   ".join(lines) + "\n")
    return 0


def _entries(text: str) -> list[Entry]:
    if not text:
        return [entry for job in Server().jobs(time.time() - MIN_JOB_AGE) for entry in job.entries()]
    job = Server().find(JobId.parse(text, "scontrol_print_job error: Invalid job id specified"))
    if not (job and (entries := job.entries())):
        raise UNKNOWN_JOB
    return entries[::-1]  # The elements that wait come first.


def _write_script(job_id: str, path: str = "") -> None:
    job = _entries(job_id)[0].job
    if not (text := from_wire(job.spec.run)):
        raise bare(f"job script retrieval failed: job {job_id} has no script, or is another user's")
    if path == "-":
        sys.stdout.write(text)
        return
    with open(path := path or f"slurm-{job.id}.sh", "w", errors="surrogateescape") as file:
        file.write(text)
    print(f"batch script for job {job.id} written to {path}")


def _job_lines(entry: Entry) -> Iterator[str]:
    job, spec, (uid, gid, group) = entry.job, entry.job.spec, entry.owner
    array = f"ArrayJobId={job.id} ArrayTaskId={entry.index} " if entry.element else ""
    throttle = f"ArrayTaskThrottle={spec.max_parallel} " if entry.element and spec.max_parallel else ""
    code = f"0:{entry.attempt.signal}" if entry.attempt.signal and entry.end_time else entry.exit_code
    cpus_per_task = job.label("cpus-per-task", "1")
    yield f"JobId={entry.raw_id} {array}{throttle}JobName={entry.name}"
    yield f"UserId={entry.user}({uid}) GroupId={group}({gid}) MCS_label={job.label('mcs-label', 'N/A')}"
    wckey = f" WCKey={job.label('wckey')}" if job.label("wckey") else ""
    yield f"Priority={entry.priority} Nice={job.label('nice', '0')} Account={entry.account} QOS={entry.qos}{wckey}"
    yield f"JobState={entry.state} Reason={entry.reason} Dependency={entry.dependency or NULL}"
    restarts = f"Requeue={int(entry.may_requeue)} Restarts={entry.attempt.restart_count}"
    yield f"{restarts} BatchFlag={int(not spec.stdin)} Reboot=0 ExitCode={code}"
    limit = show_duration(entry.limit) if entry.limit else "UNLIMITED"
    yield f"RunTime={show_duration(entry.elapsed)} TimeLimit={limit} TimeMin=N/A"
    yield f"SubmitTime={show_time(entry.submit_time)} EligibleTime={show_time(entry.eligible_time)}"
    yield f"AccrueTime={show_time(entry.eligible_time)}"
    yield f"StartTime={show_time(entry.expected_start)} EndTime={show_time(entry.expected_end)} Deadline=N/A"
    yield "SuspendTime=None SecsPreSuspend=0"
    yield f"Partition={entry.partition} AllocNode:Sid={spec.env.get('SLURM_SUBMIT_HOST', NULL)}:0"
    yield f"ReqNodeList={job.label('nodelist', NULL)} ExcNodeList={job.label('exclude', NULL)}"
    yield f"NodeList={show_hosts(entry.hosts)}"
    yield from (f"BatchHost={host}" for host in entry.hosts[:1])
    counts = f"NumNodes={job.node_count} NumCPUs={entry.cpus} NumTasks={job.label('ntasks', '1')}"
    yield f"{counts} CPUs/Task={cpus_per_task} ReqB:S:C:T=0:0:*:*"
    yield f"TRES={','.join(map('='.join, entry.tres.items()))}"
    memory = f"MinMemory{'CPU' if job.label('mem-per-cpu') else 'Node'}={entry.min_memory}"
    yield f"MinCPUsNode={cpus_per_task} {memory} MinTmpDiskNode={job.label('tmp', '0')}"
    yield f"Features={job.label('constraint', NULL)} DelayBoot=00:00:00"
    shares, network = "NO" if spec.resources.whole_node else "OK", job.label("network", NULL)
    yield f"OverSubscribe={shares} Contiguous=0 Licenses={entry.licenses or NULL} Network={network}"
    yield f"Command={job.label('command', NULL)}"
    yield f"WorkDir={from_wire(spec.workdir)}"
    if job.label("comment"):
        yield f"Comment={job.label('comment')} "
    if entry.file():
        yield from (f"StdErr={entry.file(of_errors=True)}", "StdIn=/dev/null", f"StdOut={entry.file()}")
    if entry.gres:
        yield f"TresPerNode={entry.gres}"


def _node_lines(node: Node) -> list[str]:
    def tres(cpus: float, memory: int, gpus: float) -> str:
        amounts = (f"cpu={cpus:g}", f"mem={values.show_memory(memory // values.MIB)}", f"gres/gpu={gpus:g}")
        return ",".join(one for one in amounts if not one.endswith("=0"))

    total, used, state = node.total, node.used, sinfo.state_of(node)
    state = {"draining": "mixed+drain", "drained": "idle+drain"}.get(state, state).upper()
    memory, taken = total.memory // values.MIB, used.memory // values.MIB
    return [
        f"NodeName={node.name} CoresPerSocket=1 ",
        f"CPUAlloc={used.cpus:g} CPUEfctv={total.cpus:g} CPUTot={total.cpus:g} CPULoad=N/A",
        f"AvailableFeatures={sinfo.features_of(node)}",
        f"ActiveFeatures={sinfo.features_of(node)}",
        f"Gres={sinfo.gres_of(total.gpus)}",
        f"NodeAddr={node.name} NodeHostName={node.name} Version={values.VERSION}",
        f"RealMemory={memory} AllocMem={taken} FreeMem={memory - taken} Sockets={total.cpus:g} Boards=1",
        f"State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A",
        f"Partitions={values.PARTITION} ",
        f"CfgTRES={tres(total.cpus, total.memory, total.gpus)}",
        f"AllocTRES={tres(used.cpus, used.memory, used.gpus)}",
    ]


def _partition_lines(name: str, nodes: Sequence[Node]) -> list[str]:
    """A job may name any partition, and each has all the nodes."""
    return [
        f"PartitionName={name}",
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if name == values.PARTITION else 'NO'} QoS=N/A",
        "DefaultTime=NONE DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO",
        "MaxNodes=UNLIMITED MaxTime=UNLIMITED MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED",
        f"Nodes={show_hosts(node.name for node in nodes)}",
        f"State=UP TotalCPUs={sum(node.total.cpus for node in nodes):g} TotalNodes={len(nodes)}",
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED",
    ]


def _change_each(verb: str, words: Sequence[str]) -> int:
    # A job that requeues itself gets SIGTERM, and so would this child of it, before it has the answer.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if not (ids := [one.rpartition("=")[2] for word in words for one in values.split_list(word)]):
        raise bare(f"too few arguments for keyword:{verb}")
    server, code = Server(), 0
    for text in ids:
        try:
            _change(server, verb, text)
        except (SlurmError, Denied) as error:
            problem = "Access/permission denied" if isinstance(error, Denied) else error.problem
            cause, _, advice = problem.partition(". ")
            print(f"{cause} for job {text}" + (f". {advice}" if advice else ""), file=sys.stderr)
            code = 1
    return code


def _unfinished(server: Server, text: str, advice: str = "") -> tuple[Job, list[Entry]]:
    if not (job := server.find(JobId.parse(text, "Invalid job id specified"))):
        raise SlurmError("Invalid job id specified")
    if not (entries := job.entries(with_ended=False)):
        raise SlurmError("Job has already finished" + advice.format(job.id))
    return job, entries


def _change(server: Server, verb: str, text: str) -> None:
    if verb.startswith("requeue"):
        _requeue(server, text, holds=verb == "requeuehold")
        return
    job, _ = _unfinished(server, text)
    _check_is_whole(job)
    if verb == "release":
        server.call(lambda stubs: stubs.jobs.ReleaseJob, pb.ReleaseJobRequest(job_id=job.id))
    else:
        server.call(lambda stubs: stubs.jobs.HoldJob, pb.HoldJobRequest(job_id=job.id))


def _requeue(server: Server, text: str, *, holds: bool) -> None:
    job, entries = _unfinished(server, text, ". Run it again with `batchctl retry {}`.")
    if holds:
        _check_is_whole(job)
    if not entries[0].may_requeue:
        raise SlurmError("Requested operation is presently disabled")
    running = [entry for entry in entries if entry.state != "PENDING"]
    if not running:
        raise SlurmError("Job is pending execution")
    if holds:
        server.call(lambda stubs: stubs.jobs.HoldJob, pb.HoldJobRequest(job_id=job.id))
    indexes = [entry.attempt.task_index for entry in running] if job.wanted.indexes else [None]
    for index in indexes:
        server.call_once(lambda stubs: stubs.jobs.RequeueJob, pb.RequeueJobRequest(job_id=job.id, task_index=index))


def _check_is_whole(job: Job) -> None:
    if job.wanted.indexes:
        raise SlurmError("Requested operation not supported. batchctl holds and releases only whole arrays.")


def _update(changes: dict[str, str]) -> None:
    nodes = changes.pop("nodename", changes.pop("node", ""))
    job_id = changes.pop("jobid", changes.pop("job", ""))
    allowed = ("state", "reason") if nodes else ("arraytaskthrottle", "nice")
    if refused := next((f"{name}={value}" for name, value in changes.items() if name not in allowed), None):
        known = "batchctl changes a job's Nice and ArrayTaskThrottle, and a node's State."
        raise bare(f"Update of this parameter is not supported: {refused}\n{known}\nRequest aborted")
    if not (changes and (nodes or job_id)):
        raise bare("No changes specified")
    if nodes:
        _update_nodes(Server(), nodes, changes.get("state", "").upper())
    else:
        _update_job(Server(), job_id, changes)


def _update_nodes(server: Server, nodes: str, state: str) -> None:
    if state not in ("DRAIN", "RESUME", "UNDRAIN", "IDLE"):
        raise bare(f"Invalid input: State={state}\nbatchctl has DRAIN and RESUME.\nRequest aborted")
    for name in values.hosts(to_wire(nodes)):
        if state == "DRAIN":
            server.call(lambda stubs: stubs.nodes.DrainNode, DrainNodeRequest(name=name))
        else:
            server.call(lambda stubs: stubs.nodes.UndrainNode, UndrainNodeRequest(name=name))


def _update_job(server: Server, job_id: str, changes: dict[str, str]) -> None:
    job, _ = _unfinished(server, job_id)
    request = pb.UpdateJobRequest(job_id=job.id)
    if "nice" in changes:
        request.priority = translation.priority_for(changes["nice"])
    if "arraytaskthrottle" in changes:
        request.max_parallel = values.count(changes["arraytaskthrottle"], "ArrayTaskThrottle", least=0)
    server.call(lambda stubs: stubs.jobs.UpdateJob, request)
