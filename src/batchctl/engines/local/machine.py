"""How much of this machine the server may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> float:
    """The CPUs that we may run on, cut to the quota of our cgroup or of any above it."""
    return min([len(os.sched_getaffinity(0)), *_cpu_quotas(root)])


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        with suppress(OSError, ValueError):  # No quota reads "max" in version 2, and -1 in version 1.
            if (group / "cpu.max").exists():
                quota, period = (group / "cpu.max").read_text().split()
            else:
                quota, period = ((group / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
            if int(quota) > 0:
                yield int(quota) / int(period)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The directories of our cgroup and its ancestors. In a container only the topmost may exist."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))
