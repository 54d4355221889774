"""The simulated nodes, and random jobs for them."""

from batchctl.core.model.cluster import Capacity, Cluster, Node
from batchctl.core.model.principal import Account, Principal, Role
from batchctl.spec.spec import Condition, Dependency, Placement, Policy, Requirement, Retries, Shape

ADMIN = Principal("root", Role.ADMIN, Account("root", "/"))
NODES = {"big": Capacity(4000, memory=16, gpus=("0", "1", "2")), "small": Capacity(1500, memory=8)}
CLUSTER = Cluster({name: Node(capacity, {"size": name}) for name, capacity in NODES.items()})


def any_policy(chance, now, any_job):
    pick = chance.choice
    shape = Shape(
        cpu_milli=pick([250, 1000, 1000, 1000, 1500, 4000]),
        memory=pick([0, 0, 0, 4, 16]),
        gpu_milli=pick([0, 0, 0, 0, 300, 700, 1000, 3000]),
        named=pick([(), (), (), (("licence", 1),), (("licence", 2),)]),
        require=pick([()] * 8 + [(Requirement("size", ("small",), pick([False, True])),)]),
    )
    laid_out = {"placement": pick([None, None, *Placement]), "max_per_node": pick([None] * 4 + [1, 2])}
    retries = Retries(pick([0, 2]), pick([0, 1]), delay=pick([0, 1]), never_on=pick([(), (2,)]))
    if chance.random() < 0.2:
        return Policy(shape, task_count=pick([1, 2, 4]), retries=retries, is_gang=True, **laid_out)
    others = [any_job() for _ in range(pick([0, 0, 0, 1, 2]))]
    return Policy(
        shape=shape,
        priority=pick([50, 50, 50, 60]),
        first_index=pick([0, 7]),
        task_count=pick([1, 1, 1, 3, 8, 60]),
        max_parallel=pick([None, None, 2]),
        in_order=pick([False] * 9 + [True]),
        max_failures=pick([None, None, None, 2]),
        retries=retries,
        job_timeout=pick([None, None, None, 10]),
        held=pick([False] * 9 + [True]),
        start_after=pick([None] * 9 + [now + 2]),
        after=tuple(
            Dependency(other.id, pick([Condition.SUCCEEDED, Condition.FAILED, Condition.FINISHED]))
            for other in others
            if other
        ),
        has_setup=pick([False, True]),
        **laid_out,
    )
