"""Says why a job could not start even if every node were idle."""

from msgspec.structs import replace

from batchctl import units
from batchctl.core.errors import Invalid
from batchctl.core.scheduling.ledger import Ledger
from batchctl.core.scheduling.placement import gang_places
from batchctl.core.scheduling.room import Part
from batchctl.core.specs.spec import MILLI, Policy, Shape


class Misfit(Invalid):
    def __init__(self, field: str, need: str, remedy: str) -> None:
        """`need` reads on from "job "."""
        super().__init__(field, f"job {need}. {remedy}")
        self.need = need
        self.remedy = remedy


def to_refuse(ledger: Ledger, policy: Policy, *, are_nodes_fixed: bool) -> Misfit | None:
    """Where nodes may join, a job waits for one that fits."""
    return (of_nodes(ledger, policy) if are_nodes_fixed else None) or of_named(ledger, policy)


def of_nodes(ledger: Ledger, policy: Policy) -> Misfit | None:
    if not ledger.able_nodes(policy.shape):
        return _of_shape(ledger, policy.shape)
    if policy.is_gang:
        on_nodes = replace(policy, shape=replace(policy.shape, named=()))
        if (most := len(gang_places(ledger.idle, on_nodes))) < policy.task_count:
            noun = "workers" if policy.of_pool else "tasks"
            need = f"needs room for {policy.task_count:,} {noun} at once, but there is room for {most:,} at most"
            return Misfit("gang", need, "Make the gang smaller, or ask for less for each task, as with --cpus.")
    return None


def of_named(ledger: Ledger, policy: Policy) -> Misfit | None:
    for name, each in policy.shape.named:
        if (amount := each * policy.least_slots) > ledger.totals.get(name, 0):
            there_is = f"its total is {ledger.totals[name]}" if name in ledger.totals else "there is no such resource"
            remedy = f"See to it with `batchctl resource set {name} N`."
            return Misfit("resources.named", f"needs {amount} of {name}, but {there_is}", remedy)
    return None


def _of_shape(ledger: Ledger, shape: Shape) -> Misfit:
    labelled = [name for name, node in ledger.nodes.items() if shape.accepts(node.labels)]
    if not labelled:
        wanted = " and ".join(map(str, shape.require))
        need = f"needs a node with {wanted}, but there is none" if wanted else "needs a node, but there is none"
        return Misfit("require", need, "`batchctl nodes` shows the nodes and their labels.")
    on_node = replace(shape, named=())
    node = min(labelled, key=lambda node: (len(ledger.idle.lacking(node, on_node)), -ledger.idle.nodes[node].cpu_milli))
    most, lacking = ledger.nodes[node].capacity.shape, ledger.idle.lacking(node, on_node)[0]
    if lacking is Part.GPUS:
        need, has = units.count(shape.gpu_milli / MILLI, "GPU"), f"{most.gpu_milli // MILLI}"
    elif lacking is Part.MEMORY:
        need, has = f"{units.size(shape.memory)} of memory", units.size(most.memory)
    else:
        need, has = units.count(shape.cpu_milli / MILLI, "CPU"), f"{most.cpu_milli / MILLI:g}"
    part = Part(lacking).name.lower()
    remedy = f"Lower --{part}, or start the server with more."
    return Misfit(f"resources.{part}", f"needs {need}, but the largest node has {has}", remedy)
