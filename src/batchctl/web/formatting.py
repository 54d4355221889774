"""Formats values for the templates."""

import re
from datetime import UTC, datetime

from batchctl import units
from batchctl.core.model.records import Job
from batchctl.core.model.transitions import JobState
from batchctl.spec.spec import MILLI, Shape
from batchctl.store.reader import JobView


def duration(seconds: float) -> str:
    """In two units at most. static/clock.js writes it the same way."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.3g}ms" if seconds > 0 else "0s"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    if whole >= 86_400:
        whole -= whole % 3600
    elif whole >= 3600:
        whole -= whole % 60
    return units.duration(whole)


def moment(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")


def spoken(name: str) -> str:
    """The name of an enum's member as words."""
    return name.lower().replace("_", " ")


def sentence(message: str) -> str:
    """Capitalizes a message, unless it starts with the name of a field."""
    return message if re.match(r"\S+:", message) else message[:1].upper() + message[1:]


def shape(needs: Shape) -> str:
    parts = ["a whole node"] if needs.whole_node else []
    parts.append(units.count(needs.cpu_milli / MILLI, "CPU"))
    if needs.memory:
        parts.append(f"{units.size(needs.memory)} of memory")
    if needs.gpu_milli:
        parts.append(needs.gpus_in_words)
    parts += (f"{amount} of {name}" for name, amount in needs.named)
    if needs.require:
        parts.append(f"on a node with {' and '.join(map(str, needs.require))}")
    return ", ".join(parts)


def title(view: JobView) -> str:
    """A job need have neither a name nor a command."""
    return view.name.strip() or view.summary or "no name"


def job_state(job: Job) -> str:
    """The state that pages show. store/summary_queries.py has the same in SQL."""
    if job.is_unneeded:
        return "not_needed"
    return "held" if job.policy.held and not (job.is_stopping or job.state.is_final) else job.state


def percent(share: float) -> str:
    return f"{share * 100:.3f}%"


def task_counts(job: Job) -> dict[str, int]:
    """In the order of a progress bar, and without those that are zero."""
    counts = {
        "succeeded": job.succeeded,
        "failed": job.failed,
        "cancelled": job.cancelled,
        "running": job.running,
        "waiting": job.unfinished - job.running,
    }
    return {state: count for state, count in counts.items() if count}


def task_progress(job: Job) -> str:
    """For a box of a pipeline's graph, where it follows the job's state: "failed 1 of 4 tasks"."""
    if job.failed:
        return f"{job.failed:,} of {job.total:,} {'tasks' if job.state is JobState.FAILED else 'failed'}"
    return f"{job.succeeded:,} of {job.total:,} done"
