"""One module for each piece of work.

Its `measure(plan)` yields figures. If the work has a size, `cost(plan)` does our side alone, for `--growth`.
"""

DEFAULT = (
    *("array", "jobs", "pipeline", "latency", "status", "p99", "tail", "output", "exec", "upload", "objects", "slurm"),
    *("folder", "pool", "executor", "service", "cli", "restart", "memory", "large-array", "notifier", "schedules"),
)
WHEN_NAMED = ("ray", "batch", "inference", "cluster", "users", "os-user", "dashboard", "usage", "results", "soak")
