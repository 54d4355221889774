"""Converts between the protos' messages and our specs. `x_from` reads and checks a message, and `x_to` writes one.

Start reading at `jobs.spec_from`. The conversions of `services` and `schedules` are imported from those modules.
"""

from batchctl.spec.wire.changes import with_retry_changes
from batchctl.spec.wire.jobs import (
    DEFAULTS,
    inheritance_from,
    inputs_from,
    spec_from,
    spec_to,
    task_env_from,
    with_task_count,
)
from batchctl.spec.wire.pools import pool_from, worker_to
from batchctl.spec.wire.shapes import cpu_milli_from, gpu_milli_from, shape_from, shape_to
from batchctl.spec.wire.values import (
    condition_from,
    dependency_to,
    duration_to,
    env_from,
    env_to,
    seconds_from,
    signal_target_from,
    time_from,
    time_to,
    timeout_from,
)

__all__ = [
    "DEFAULTS",
    "condition_from",
    "cpu_milli_from",
    "dependency_to",
    "duration_to",
    "env_from",
    "env_to",
    "gpu_milli_from",
    "inheritance_from",
    "inputs_from",
    "pool_from",
    "seconds_from",
    "shape_from",
    "shape_to",
    "signal_target_from",
    "spec_from",
    "spec_to",
    "task_env_from",
    "time_from",
    "time_to",
    "timeout_from",
    "with_retry_changes",
    "with_task_count",
    "worker_to",
]
