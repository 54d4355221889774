"""`sinfo`. All nodes are in one partition."""

import os
from collections.abc import Callable, Sequence
from typing import TypeAlias

from batchctl.compat.slurm import columns, values
from batchctl.compat.slurm.columns import Field
from batchctl.compat.slurm.jobs import Server
from batchctl.compat.slurm.options import Options, Syntax, from_variables
from batchctl.v1 import node_service_pb2 as pb

SYNTAX = Syntax(
    "sinfo",
    """d/dead o/format= O/Format= i/iterate= R/list-reasons l/long N/Node n/nodes= h/noheader p/partition= r/responding
    S/sort= t/states= s/summarize""",
    "a/all M/clusters= e/exact federation hide local noconvert v/verbose",
    "json T/reservation yaml",
)
_Group: TypeAlias = list[pb.Node]  # the nodes of one line
_SHORT = {"allocated": "alloc", "mixed": "mix", "draining": "drng", "drained": "drain"}
_DEFAULT = "%#P %.5a %.10l %.6D %.6t %N"
# The first of these formats whose options are all given replaces the default.
_FORMATS = {
    ("list-reasons",): "%20E %9u %19H %N",
    ("summarize",): "%#P %.5a %.10l %.16F %N",
    ("Node", "long"): "%#N %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    ("Node",): "%#N %.6D %.9P %6t",
    ("long",): "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
}
_SUMS = "ACDFN"  # These columns sum over nodes. Nodes that agree in all the others share a line.


def state_of(node: pb.Node) -> str:
    if node.state == pb.NODE_STATE_DEAD:
        return "down"
    if node.state == pb.NODE_STATE_DRAINING:
        return "draining" if node.used.cpus else "drained"
    if node.used.cpus >= node.total.cpus:
        return "allocated"
    return "mixed" if node.used.cpus else "idle"


def features_of(node: pb.Node) -> str:
    return ",".join(sorted(name for name, value in node.labels.items() if value == "true")) or values.NULL


def gres_of(amount: float) -> str:
    return f"gpu:{amount:g}" if amount else values.NULL


def _is_up(node: pb.Node) -> bool:
    return node.state not in (pb.NODE_STATE_DEAD, pb.NODE_STATE_DRAINING)


def _counts(group: _Group, used: Callable[[pb.Node], float], total: Callable[[pb.Node], float]) -> str:
    """Allocated, idle, other and total."""
    busy, everything = int(sum(map(used, group))), int(sum(map(total, group)))
    idle = int(sum(total(node) - used(node) for node in group if _is_up(node)))
    return f"{busy}/{idle}/{everything - busy - idle}/{everything}"


def _node_counts(group: _Group) -> str:
    return _counts(group, lambda node: node.used.cpus > 0, lambda _: 1)


def _fixed(letter: str, names: str, title: str, value: object) -> Field[_Group]:
    return Field(letter, names, title, lambda _: value)


def _each(letter: str, names: str, title: str, value: Callable[[pb.Node], object]) -> Field[_Group]:
    return Field(letter, names, title, lambda group: value(group[0]) if group else "n/a")


_FIELDS: list[Field[_Group]] = [
    _fixed("a", "available", "AVAIL", "up"),
    Field("A", "nodeai", "NODES(A/I)", lambda group: _node_counts(group).rsplit("/", 2)[0]),
    _each("b", "features_act", "ACTIVE_FEATURES", features_of),
    _each("c", "cpus", "CPUS", lambda node: int(node.total.cpus)),
    Field(
        "C", "cpusstate", "CPUS(A/I/O/T)", lambda group: _counts(group, lambda n: n.used.cpus, lambda n: n.total.cpus)
    ),
    _fixed("d", "disk", "TMP_DISK", 0),
    Field("D", "nodes", "NODES", len),
    _each("e", "freemem", "FREE_MEM", lambda node: (node.total.memory - node.used.memory) // values.MIB),
    _each("E", "reason", "REASON", lambda node: "none" if _is_up(node) else state_of(node)),
    _each("f", "features", "AVAIL_FEATURES", features_of),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", _node_counts),
    _fixed("g", "groups", "GROUPS", "all"),
    _each("G", "gres", "GRES", lambda node: gres_of(node.total.gpus)),
    _fixed("h", "oversubscribe", "OVERSUBSCRIBE", "NO"),
    _fixed("H", "timestamp", "TIMESTAMP", "Unknown"),
    _fixed("l", "time", "TIMELIMIT", "infinite"),
    _fixed("L", "defaulttime", "DEFAULTTIME", "n/a"),
    _each("m", "memory", "MEMORY", lambda node: node.total.memory // values.MIB),
    _each("n", "nodehost", "HOSTNAMES", lambda node: node.name),
    Field("N", "nodelist", "NODELIST", lambda group: values.show_hosts(node.name for node in group)),
    _each("o", "nodeaddr", "NODE_ADDR", lambda node: node.name),
    _fixed("O", "cpusload", "CPU_LOAD", "N/A"),
    _fixed("P", "partition", "PARTITION", f"{values.PARTITION}*"),
    _fixed("r", "root", "ROOT", "no"),
    _fixed("R", "partitionname", "PARTITION", values.PARTITION),
    _fixed("s", "size", "JOB_SIZE", "1-infinite"),
    _each("t", "statecompact", "STATE", lambda node: _SHORT.get(state_of(node), state_of(node))),
    _each("T", "statelong", "STATE", state_of),
    _fixed("u", "user", "USER", "Unknown"),
    _fixed("v", "version", "VERSION", values.VERSION),
    _fixed("V", "cluster", "CLUSTER", values.CLUSTER),
    _fixed("w", "weight", "WEIGHT", 1),
    _each("X", "sockets", "SOCKETS", lambda node: int(node.total.cpus)),
    _fixed("Y", "cores", "CORES", 1),
    _each("z", "socketcorethread", "S:C:T", lambda node: f"{int(node.total.cpus)}:1:1"),
    _fixed("Z", "threads", "THREADS", 1),
    _each("", "allocmem", "ALLOCMEM", lambda node: node.used.memory // values.MIB),
    _each("", "gresused", "GRES_USED", lambda node: gres_of(node.used.gpus)),
]


def sinfo(words: Sequence[str]) -> None:
    given, others = SYNTAX.parse(words)
    if others:
        raise values.SlurmError(f"Unrecognized option: {others[0]}")
    options = from_variables(os.environ, "SINFO_", "format partition sort") | given
    server = Server()
    columns.repeat(lambda: _show(server.nodes(), options), options)


def _show(nodes: Sequence[pb.Node], options: Options) -> None:
    default = next((text for given, text in _FORMATS.items() if options.keys() >= set(given)), _DEFAULT)
    shown = columns.columns_of(options, default, _FIELDS, "sinfo")
    grouped_by = [column for column in shown if not (column.field.letter and column.field.letter in _SUMS)]
    groups: dict[object, _Group] = {}
    for node in nodes:
        if _is_wanted(node, options):
            key = node.name if "Node" in options else tuple(columns.cells(grouped_by, [node]))
            groups.setdefault(key, []).append(node)
    lines = list(groups.values())
    columns.sort(lines, options.get("sort", ""), _FIELDS)
    columns.print_table(shown, lines, options)


def _is_wanted(node: pb.Node, options: Options) -> bool:
    state, states = state_of(node), values.split_list(options.get("states", "all").lower())
    names = ("all", state, _SHORT.get(state), "drain" if state == "draining" else state)
    return (
        values.PARTITION in values.split_list(options.get("partition", values.PARTITION))
        and ("nodes" not in options or node.name in values.hosts(options["nodes"]))
        and any(name in names for name in states)
        and not ("list-reasons" in options and _is_up(node))
        and ("responding" if state == "down" else "dead") not in options
    )
