"""Some machine types come with GPUs, and a job on one of them names no accelerator."""

import re

from batchctl.jobfiles.job import FileJob
from batchctl.jobfiles.nodes import Node

_GPUS_IN_NAME = re.compile(r"a\d\w*-\w+gpu-(\d{1,2})g(-\w+)?")
_GPUS_BY_CPUS = {
    "g2": {4: 1, 8: 1, 12: 1, 16: 1, 24: 2, 32: 1, 48: 4, 96: 8},
    "g4": {48: 1, 96: 2, 192: 4, 384: 8},
}
_GPUS = {f"{series}-standard-{cpus}": gpus for series, sizes in _GPUS_BY_CPUS.items() for cpus, gpus in sizes.items()}
# Google's other sizes, AWS's P and G families, Azure's N series, and the clouds that say it.
_HAS_GPUS = re.compile(r"[pg]\d[\w-]*\..*|g[24]-.*|standard_n.*|.*gpu.*", re.IGNORECASE)


def gpus_of(job: FileJob, machine_type: Node) -> int:
    """Warns if the machine has GPUs whose number is not known here."""
    name = job.record_origin("resources.gpus", machine_type).text()
    if match := _GPUS_IN_NAME.fullmatch(name):
        return int(match[1])
    if name not in _GPUS and _HAS_GPUS.fullmatch(name[:80]):
        job.warn(machine_type, "has GPUs, but batchctl does not know how many, and gives none. Add --gpus N.")
    return _GPUS.get(name, 0)
