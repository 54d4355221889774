"""How the ranks, CPUs and GPUs that the options ask for are spread over nodes, for a job or a step."""

import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from batchctl.compat.slurm import values
from batchctl.compat.slurm.options import Options, number
from batchctl.compat.slurm.values import SlurmError
from batchctl.spec import limits

if TYPE_CHECKING:
    from batchctl.v1.node_service_pb2 import Node

Nodes: TypeAlias = "Callable[[], Sequence[Node]]"
Warn: TypeAlias = Callable[[str], None]


class Layout(NamedTuple):
    ranks: list[int]  # how many on each node
    cpus: int  # on each node
    gpus: int  # on each node
    gpu_type: str


def gpus_asked(options: Options, ranks: Sequence[int]) -> tuple[int, str]:
    """How many on each node, and of which type."""
    gres = [one.removeprefix("gres:").removeprefix("gres/") for one in values.split_list(options.get("gres", ""))]
    if other := next((one for one in gres if one.partition(":")[0].lower() not in ("gpu", "none")), None):
        problem = f"--gres={other} is not supported by batchctl. For a named resource, use --licenses."
        raise SlurmError(f"Invalid generic resource (gres) specification: {problem}", "gres")
    asked = [("gres", one.partition(":")[2] or "1") for one in gres if one.lower() != "none"]
    asked += ((option, options[option]) for option in ("gpus-per-task", "gpus", "gpus-per-node") if option in options)
    most, model = 0, ""
    for option, text in asked:
        if not (match := re.fullmatch(r"(?:([^:,]+):)?(\d{1,6})|([^:,]+)", text, re.ASCII)):
            raise SlurmError("Invalid generic resource (gres) specification", option)
        amount = int(match[2] or 1) * (max(ranks) if option == "gpus-per-task" else 1)
        most = max(most, math.ceil(amount / len(ranks)) if option == "gpus" else amount)
        model = match[1] or match[3] or model
    return most, model


def node_count(options: Options) -> int:
    """The least of a range, or 0 if none is given."""
    if not (match := re.fullmatch(r"(\d{1,9})(?:-\d{1,9})?", text := options.get("nodes", "0"), re.ASCII)):
        raise SlurmError(f'"{text}" is not a valid node count', "nodes", code=255)
    return int(match[1])


def spread(options: Options, nodes: int, warn: Warn) -> list[int]:
    """How many ranks go on each of that many nodes, or of fewer if there are fewer ranks."""
    ranks = number(options, "ntasks") or nodes * number(options, "ntasks-per-node", 1)
    if ranks < nodes:
        warn(f"can't run {ranks} processes on {nodes} nodes, setting nnodes to {ranks}")
        nodes = ranks
    if nodes > limits.GANG:
        raise values.submission_failed(f"Node count specification invalid: the limit is {limits.GANG:,}.", "nodes")
    return [ranks // nodes + (node < ranks % nodes) for node in range(nodes)]


def of_job(options: Options, nodes: Nodes, warn: Warn) -> Layout:
    node_total, rank_total = node_count(options), number(options, "ntasks", 1)
    cpus_per_rank = number(options, "cpus-per-task", 1)
    if not node_total and rank_total > 1 and "overcommit" not in options:
        per_node = number(options, "ntasks-per-node")
        per_node = per_node or max((int(node.total.cpus) for node in nodes()), default=0) // cpus_per_rank
        node_total = math.ceil(rank_total / per_node) if per_node else 1
    ranks = spread(options, node_total or len(values.hosts(options.get("nodelist", ""))) or 1, warn)
    gpus, model = gpus_asked(options, ranks)
    if gpus and "ntasks-per-gpu" in options and "ntasks" not in options:
        ranks = [gpus * number(options, "ntasks-per-gpu")] * len(ranks)
    cpus = cpus_per_rank if "overcommit" in options else cpus_per_rank * ranks[0]
    return Layout(ranks, max(cpus, number(options, "mincpus"), gpus * number(options, "cpus-per-gpu")), gpus, model)


def hosts_named(options: Options) -> tuple[set[str], set[str]]:
    """Those of `--nodelist`, and those of `--exclude`."""
    return set(values.hosts(options.get("nodelist", ""))), set(values.hosts(options.get("exclude", "")))
