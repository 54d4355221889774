"""`sacct`, and the two commands with which clients look for accounts."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from batchctl.compat.slurm import values
from batchctl.compat.slurm.entries import (
    NOT_ELIGIBLE,
    Entry,
    Step,
    matching,
    printable,
    state_named,
    unknown_users,
    user_names,
)
from batchctl.compat.slurm.jobs import Server
from batchctl.compat.slurm.options import Options, Syntax
from batchctl.compat.slurm.values import JobId, SlurmError, show_duration, show_time
from batchctl.wire_text import from_wire

_TABLE = "n/noheader p/parsable P/parsable2"
SYNTAX = Syntax(
    "sacct",
    f"""A/accounts= X/allocations a/allusers array b/brief delimiter= E/endtime= o/format= fields= e/helpformat j/jobs=
    l/long name= noconvert N/nodelist= r/partition= q/qos= S/starttime= s/state= u/user= uid= units=
    W/wckeys= {_TABLE}""",
    "L/allclusters M/clusters= D/duplicates federation local T/truncate v/verbose",
    "B/batch-script c/completion C/constraints= env-vars f/file= g/group= json I/ncpus= i/nnodes= R/reason= yaml",
    lists=("jobs", "format", "name", "state", "user"),
)
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_FORMATS = {
    "brief": "JobID,State,ExitCode",
    "long": """
        JobID JobIDRaw JobName Partition MaxVMSize MaxVMSizeNode MaxVMSizeTask AveVMSize MaxRSS MaxRSSNode MaxRSSTask
        AveRSS MaxPages MaxPagesNode MaxPagesTask AvePages MinCPU MinCPUNode MinCPUTask AveCPU NTasks AllocCPUS
        Elapsed State ExitCode AveCPUFreq ReqCPUFreqMin ReqCPUFreqMax ReqCPUFreqGov ReqMem ConsumedEnergy
        MaxDiskRead MaxDiskReadNode MaxDiskReadTask AveDiskRead MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask
        AveDiskWrite ReqTRES AllocTRES TRESUsageInAve TRESUsageInMax TRESUsageInMaxNode TRESUsageInMaxTask
        TRESUsageInMin TRESUsageInMinNode TRESUsageInMinTask TRESUsageInTot TRESUsageOutMax TRESUsageOutMaxNode
        TRESUsageOutMaxTask TRESUsageOutAve TRESUsageOutTot""",
}


class _Row(NamedTuple):
    """One line of the output: an entry, or one of its steps."""

    entry: Entry
    step: Step | None
    options: Options

    @property
    def run(self) -> Entry | Step:
        return self.step or self.entry

    def of_job(self, value: object) -> object:
        """For a column that is blank in the lines of steps."""
        return "" if self.step else value

    def with_step(self, job_id: object) -> str:
        return f"{job_id}.{self.step.id}" if self.step else str(job_id)

    @property
    def raw_id(self) -> str:
        """In Slurm an array's last element has the array's id. Snakemake, which asks for no JobID, looks for that."""
        element, job = self.entry.element, self.entry.job
        has_no_other_id = not re.search(r"\b(jobid|all)\b", self.options["format"], re.IGNORECASE)
        is_last = has_no_other_id and element and not job.wanted.indexes and element.task_index == job.indexes.stop - 1
        return self.with_step(job.id if is_last else self.entry.raw_id)

    @property
    def state(self) -> str:
        is_cancelled = not self.step and self.entry.state in ("CANCELLED", "COMPLETING") and self.entry.reason == "None"
        return f"CANCELLED by {self.entry.owner.uid}" if is_cancelled else self.run.state

    @property
    def no_limit(self) -> str:
        return "UNLIMITED" if self.entry.start_time else "Partition_Limit"

    @property
    def is_measured(self) -> bool:
        """An attempt's processes are measured together, so its first step stands for all."""
        return bool(self.step and self.step.id == ("0" if self.entry.job.spec.stdin else "batch"))

    @property
    def cpu_time(self) -> str:
        millis = self.entry.attempt.cpu_time.ToMilliseconds() if self.is_measured or not self.step else 0
        text = show_duration(millis / 1000)
        return f"{text[3:]}.{millis % 1000:03}" if 0 < millis < 3_600_000 else text

    def size(self, kibibytes: int, otherwise: str) -> str:
        if not (unit := self.options.get("units", "")[:1].upper()):
            return otherwise
        amount = kibibytes / 1024 ** "KMGTP".index(unit)
        return f"{amount:.0f}{unit}" if amount == int(amount) else f"{amount:.2f}{unit}"

    @property
    def peak_memory(self) -> str:
        peak = self.entry.attempt.peak_memory // 1024
        return self.size(peak, f"{peak}K") if self.is_measured and self.run.end_time else ""

    @property
    def memory(self) -> str:
        total = self.entry.memory * self.entry.job.node_count
        return self.size(total * 1024, values.show_memory(total, converts="noconvert" not in self.options))

    @property
    def tres(self) -> str:
        amounts = self.entry.tres | ({"cpu": str(self.step.cpus), "billing": ""} if self.step else {})
        return ",".join(f"{name}={amount}" for name, amount in sorted(amounts.items()) if amount)


class _Field(NamedTuple):
    name: str
    width: int  # negative to align left
    value: Callable[[_Row], object] = lambda _: ""  # for what batchctl does not measure


def _label(name: str, width: int, label: str) -> _Field:
    return _Field(name, width, lambda r: r.of_job(r.entry.job.label(label)))


_UNMEASURED = """
    AdminComment:15 AssocID:7 AveCPU:10 AveCPUFreq:10 AveDiskRead:14 AveDiskWrite:14 AvePages:10 AveRSS:10
    AveVMSize:10 BlockID:16 ConsumedEnergy:14 ConsumedEnergyRaw:17 Container:19 DBIndex:10 Flags:19 Layout:9
    MaxDiskRead:12 MaxDiskReadNode:15 MaxDiskReadTask:15 MaxDiskWrite:12 MaxDiskWriteNode:16 MaxDiskWriteTask:16
    MaxPages:8 MaxPagesNode:12 MaxPagesTask:14 MaxRSSNode:10 MaxRSSTask:10 MaxVMSize:10 MaxVMSizeNode:14
    MaxVMSizeTask:14 McsLabel:12 MinCPU:10 MinCPUNode:10 MinCPUTask:10 QOSRAW:6 ReqCPUFreq:10 ReqCPUFreqGov:13
    ReqCPUFreqMax:13 ReqCPUFreqMin:13 ReservationId:8 ResvCPU:10 ResvCPURAW:10 SubmitLine:20 SystemComment:15
    SystemCPU:10 TRESUsageInAve:14 TRESUsageInMax:14 TRESUsageInMaxNode:18 TRESUsageInMaxTask:18
    TRESUsageInMin:14 TRESUsageInMinNode:18 TRESUsageInMinTask:18 TRESUsageInTot:14 TRESUsageOutAve:15
    TRESUsageOutMax:15 TRESUsageOutMaxNode:19 TRESUsageOutMaxTask:19 TRESUsageOutMin:15 TRESUsageOutMinNode:19
    TRESUsageOutMinTask:19 TRESUsageOutTot:15 UserCPU:10 WCKeyID:10"""
_FIELDS = [
    _Field("Account", 10, lambda r: r.entry.account),
    _Field("AllocCPUS", 10, lambda r: r.run.cpus),
    _Field("AllocNodes", 10, lambda r: len(r.run.hosts)),
    _Field("AllocTRES", 10, lambda r: r.tres if r.run.hosts else ""),
    _Field("Cluster", 10, lambda _: values.CLUSTER),
    _label("Comment", 14, "comment"),
    _label("Constraints", 19, "constraint"),
    _Field("CPUTime", 10, lambda r: show_duration(r.run.elapsed * r.run.cpus)),
    _Field("CPUTimeRAW", 10, lambda r: r.run.elapsed * r.run.cpus),
    _Field("DerivedExitCode", 15, lambda r: r.of_job(r.entry.derived_exit_code)),
    _Field("Elapsed", 10, lambda r: show_duration(r.run.elapsed)),
    _Field("ElapsedRaw", 10, lambda r: r.run.elapsed),
    _Field("Eligible", 19, lambda r: show_time(r.step.start_time if r.step else r.entry.eligible_time)),
    _Field("End", 19, lambda r: show_time(r.run.end_time)),
    _Field("ExitCode", 8, lambda r: r.run.exit_code),
    _Field("GID", 6, lambda r: r.of_job(r.entry.owner.gid)),
    _Field("Group", 9, lambda r: r.of_job(r.entry.owner.group)),
    _Field("JobID", -12, lambda r: r.with_step(r.entry.id)),
    _Field("JobIDRaw", -12, lambda r: r.raw_id),
    _Field("JobName", 10, lambda r: r.run.name),
    _Field("MaxRSS", 10, lambda r: r.peak_memory),
    _Field("NCPUS", 10, lambda r: r.run.cpus),
    _Field("NNodes", 8, lambda r: len(r.run.hosts) or r.entry.job.node_count),
    _Field("NodeList", 15, lambda r: values.show_hosts(r.run.hosts) or "None assigned"),
    _Field("NTasks", 8, lambda r: r.step.size if r.step else ""),
    _Field("Partition", 10, lambda r: r.of_job(r.entry.partition)),
    _Field("Priority", 10, lambda r: r.of_job(r.entry.priority)),
    _Field("QOS", 10, lambda r: r.of_job(r.entry.qos)),
    _Field("Reason", 22, lambda r: r.of_job(r.entry.reason if r.entry.state == "PENDING" else "None")),
    _Field("ReqCPUS", 8, lambda r: r.run.cpus),
    _Field("ReqMem", 10, lambda r: r.of_job(r.memory)),
    _Field("ReqNodes", 8, lambda r: len(r.run.hosts) or r.entry.job.node_count),
    _Field("ReqTRES", 10, lambda r: r.of_job(r.tres)),
    _label("Reservation", 20, "reservation"),
    _Field("Reserved", 10, lambda r: r.of_job(show_duration(_waited(r.entry)))),
    _Field("Planned", 10, lambda r: r.of_job(show_duration(_waited(r.entry)))),
    _Field("Restarts", 8, lambda r: r.of_job(r.entry.attempt.restart_count)),
    _Field("Start", 19, lambda r: show_time(r.run.start_time, "None" if r.run.end_time else "Unknown")),
    _Field("State", 10, lambda r: r.state),
    _Field("StdErr", 20, lambda r: r.of_job(r.entry.file(of_errors=True))),
    _Field("StdOut", 20, lambda r: r.of_job(r.entry.file())),
    _Field("Submit", 19, lambda r: show_time(r.step.start_time if r.step else r.entry.submit_time)),
    _Field("Suspended", 10, lambda _: show_duration(0)),
    _Field("Timelimit", 10, lambda r: r.of_job(show_duration(r.entry.limit) if r.entry.limit else r.no_limit)),
    _Field("TimelimitRaw", 10, lambda r: r.of_job(r.entry.limit // 60 or r.no_limit)),
    _Field("TotalCPU", 10, lambda r: r.cpu_time),
    _Field("UID", 6, lambda r: r.of_job(r.entry.owner.uid)),
    _Field("User", 9, lambda r: r.of_job(r.entry.user)),
    _label("WCKey", 10, "wckey"),
    _Field("WorkDir", 20, lambda r: r.of_job(from_wire(r.entry.job.spec.workdir))),
    *(_Field(name, int(width)) for name, width in re.findall(r"(\w+):(\d+)", _UNMEASURED)),
]
_FIELDS.sort(key=lambda field: field.name.lower())  # Of names that start alike, a prefix means the first.


def _waited(entry: Entry) -> float:
    if not entry.eligible_time:
        return 0
    return (entry.start_time or entry.end_time or time.time()) - entry.eligible_time


def sacct(words: Sequence[str]) -> None:
    options, others = SYNTAX.parse(words)
    if others:
        raise SlurmError("\n ".join(["Unknown arguments:", *others]))
    if "helpformat" in options:
        names = [field.name for field in _FIELDS]
        print(*(" ".join(name.ljust(19) for name in names[n : n + 4]) for n in range(0, len(names), 4)), sep="\n")
        return
    if options.get("units", "K")[:1].upper() not in tuple("KMGTP"):
        raise values.invalid("units")
    asked = [
        *(text for name, text in _FORMATS.items() if name in options),
        options.get("format"),
        options.get("fields"),
    ]
    options["format"] = ",".join(filter(None, asked)) or os.environ.get("SACCT_FORMAT") or _DEFAULT
    fields = [field for name in values.split_list(options["format"]) for field in _fields_named(name)]
    rows = list(_rows(Server(), options))
    _print_table(fields, ([str(field.value(row)) for field in fields] for row in rows), options)


def _fields_named(text: str) -> list[_Field]:
    name, _, width = text.partition("%")
    if name.upper() == "ALL":
        return _FIELDS
    found = [field for field in _FIELDS if name and field.name.lower().startswith(name.lower())]
    if not found or not re.fullmatch(r"(-?\d{1,4})?", width):
        raise SlurmError(f'Invalid field requested: "{name}"')
    return [found[0]._replace(width=int(width)) if width else found[0]]


def _rows(server: Server, options: Options) -> Iterator[_Row]:
    ids = [
        JobId.parse(one, "sacct: fatal: Bad job/step specified: {}")
        for one in dict.fromkeys(values.split_list(options.get("jobs", "")))
    ]
    since, until = _moment(options, "starttime", None if ids else "today"), _moment(options, "endtime", None)
    states = values.split_list(options.get("state", ""))
    if unknown := [name for name in states if not state_named(name)]:
        raise values.bare(f"sacct: fatal: unrecognized job state value '{unknown[0]}'")
    user = options.get("user") or options.get("uid")
    if "allusers" in options:
        user = None
    elif not (user or ids) and os.getuid() != 0:
        user = server.user
    if ids:
        found = sorted(filter(None, map(server.find, ids)), key=lambda job: job.id)
    else:
        found = server.jobs(since, user_names(user or ""), options.get("name", "").split(","))
    if not found and (unknown := unknown_users(user or "")) and user != server.user:
        raise SlurmError(f"Invalid user id: {unknown[0]}")
    entries = matching(
        (entry for job in found for entry in job.entries(unfolds="array" in options)),
        state=",".join(filter(None, map(state_named, states))),
        user=user,
        account=options.get("accounts"),
        hosts=options.get("nodelist"),
        wckey=options.get("wckeys"),
        **{name: options.get(name) for name in ("name", "partition", "qos")},
    )
    for entry in {(entry.id, entry.job.wanted.step): entry for entry in entries}.values():
        is_outside = (since and 0 < entry.end_time < since) or (until and entry.submit_time > until)
        if is_outside or (not (ids or states) and entry.state == "PENDING" and entry.reason in NOT_ELIGIBLE):
            continue
        if not entry.job.wanted.step:
            yield _Row(entry, None, options)
        if "allocations" not in options:
            yield from (_Row(entry, step, options) for step in entry.steps())


def _moment(options: Options, option: str, default: str | None) -> int | None:
    if (text := options.get(option, default)) is None:
        return None
    try:
        return int(values.moment(text, is_past=True))
    except (ValueError, OverflowError):
        raise values.bare(f"Invalid time specification (pos=0): {text}") from None


def _print_table(fields: Sequence[_Field], rows: Iterable[Sequence[str]], options: Options) -> None:
    delimiter, is_parsable = options.get("delimiter", "|"), bool(options.keys() & {"parsable", "parsable2"})

    def fitted(cell: str, width: int, mark: str) -> str:
        cell = cell[: abs(width) - len(mark)] + mark if len(cell) > abs(width) > 0 else cell
        return (cell.rjust(width) if width > 0 else cell.ljust(-width)) + " "

    def show(cells: Iterable[str], mark: str = "+") -> None:
        cells = map(printable, cells)
        if is_parsable:
            print(delimiter.join(cells) + ("" if "parsable2" in options else delimiter))
        else:
            print("".join(fitted(cell, field.width, mark) for cell, field in zip(cells, fields, strict=True)))

    if "noheader" not in options:
        show((field.name for field in fields), mark="")
        if not is_parsable:
            show("-" * abs(field.width) for field in fields)
    for row in rows:
        show(row)


def sacctmgr(words: Sequence[str]) -> None:
    """There are no accounts to list, as any name is accepted. Clients take an empty list for that."""
    syntax = Syntax("sacctmgr", _TABLE, "s/associations i/immediate Q/quiet r/readonly v/verbose")
    options, arguments = syntax.parse(words)
    verb, entity = (word.lower() for word in [*arguments, "", ""][:2])
    if verb not in ("show", "list"):
        raise SlurmError(
            f"`sacctmgr {verb}` is not supported by batchctl, which has only `show`. See `batchctl limit`."
        )
    asked = [word.partition("=")[2] for word in arguments if word.lower().startswith("format=")]
    names, row = "User,Account", ""
    if entity and "clusters".startswith(entity):
        names, row = "Cluster", values.CLUSTER
    elif entity == "qos":
        names, row = "Name", values.QOS
    parts = re.findall(r"([^,%]+)(?:%(-?\d{1,4}))?", ",".join(asked) or names)
    fields = [_Field(name.capitalize(), int(width or 10)) for name, width in parts]
    _print_table(fields, [[row if field.name == names else "" for field in fields]] if row else [], options)


def sshare(words: Sequence[str]) -> None:
    syntax = Syntax("sshare", f"{_TABLE} o/format=", "A/accounts= a/all l/long M/clusters= u/users= U/Users")
    options, _ = syntax.parse(words)
    names = re.findall(r"([^,%]+)(?:%-?\d+)?", options.get("format", "Account,User"))
    _print_table([_Field(name, -20) for name in names], [], options)
