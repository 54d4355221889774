"""The variables by which the tasks of a gang find each other."""

from collections.abc import Sequence

from msgspec.structs import replace

from batchctl.engines.engine import Assignment
from batchctl.runner.protocol import HOSTS_VARIABLE, Launch

# Every gang gets every name, also those of SkyPilot and Cloud Batch, so that a script runs however it was submitted.
_NAMES = {
    "rank": ("NODE_RANK", "SKYPILOT_NODE_RANK", "BATCH_NODE_INDEX"),
    "size": ("NUM_NODES", "SKYPILOT_NUM_NODES"),
    "processes": ("WORLD_SIZE",),
    "gpus": ("SKYPILOT_NUM_GPUS_PER_NODE",),
    "first_host": ("MASTER_ADDR",),
    "port": ("MASTER_PORT",),
    "host_list": ("BATCH_HOSTS",),
    "host_lines": ("SKYPILOT_NODE_IPS",),
}
VARIABLES = (HOSTS_VARIABLE, *(name for names in _NAMES.values() for name in names))


def introduce(launch: Launch, assignments: Sequence[Assignment], hosts: Sequence[str], port: int) -> list[Assignment]:
    """Adds the variables to the assignments. `hosts` has an address for each, and `port` is free at the first."""
    patterns = launch.get("env_patterns", {})  # A job may define a name itself, unless it is one of batchctl's.
    gpus = len(assignments[0].slot.gpus)

    def variables(**values: object) -> dict[str, str]:
        named = ((name, str(value)) for fact, value in values.items() for name in _NAMES[fact])
        return {name: value for name, value in named if name not in patterns or name.startswith("BATCH_")}

    shared = variables(
        size=len(hosts),
        processes=len(hosts) * max(gpus, 1),
        gpus=gpus,
        first_host=hosts[0],
        port=port,
        host_list=",".join(hosts),
        host_lines="\n".join(hosts),
    )
    return [
        replace(assignment, identity=assignment.identity | shared | variables(rank=rank), hosts=tuple(hosts))
        for rank, assignment in enumerate(assignments)
    ]
