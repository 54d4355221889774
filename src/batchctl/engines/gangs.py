"""How the tasks of a gang find each other: by Lightning's variables, SkyPilot's, and Cloud Batch's hosts file."""

from collections.abc import Sequence

from msgspec.structs import replace

from batchctl.engines.engine import Assignment
from batchctl.runner.protocol import HOSTS_VARIABLE, Launch

VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "NODE_RANK", "NUM_NODES", "WORLD_SIZE", HOSTS_VARIABLE, "BATCH_NODE_INDEX"),
    "BATCH_HOSTS",
    *("SKYPILOT_NODE_RANK", "SKYPILOT_NODE_IPS", "SKYPILOT_NUM_NODES", "SKYPILOT_NUM_GPUS_PER_NODE"),
)
_RANKS = ("NODE_RANK", "SKYPILOT_NODE_RANK", "BATCH_NODE_INDEX")


def introduce(launch: Launch, assignments: Sequence[Assignment], hosts: Sequence[str], port: int) -> list[Assignment]:
    """`hosts` has an address for each assignment, and `port` is free at the first."""
    patterns = launch.get("env_patterns", {})

    def unless_replaced(variables: dict[str, str]) -> dict[str, str]:
        return {name: value for name, value in variables.items() if name not in patterns or name.startswith("BATCH_")}

    gpus = len(assignments[0].slot.gpus)
    shared = {
        "MASTER_ADDR": hosts[0],
        "MASTER_PORT": str(port),
        "BATCH_HOSTS": ",".join(hosts),
        "NUM_NODES": str(len(hosts)),
        "WORLD_SIZE": str(len(hosts) * max(gpus, 1)),
        "SKYPILOT_NODE_IPS": "\n".join(hosts),
        "SKYPILOT_NUM_NODES": str(len(hosts)),
        "SKYPILOT_NUM_GPUS_PER_NODE": str(gpus),
    }
    return [
        replace(
            one,
            identity=one.identity | unless_replaced(shared | dict.fromkeys(_RANKS, str(rank))),
            hosts=tuple(hosts),
        )
        for rank, one in enumerate(assignments)
    ]
