"""Whether a task is tried again, and when."""

import zlib

from batchctl.core.records import Attempt, AttemptId, FailureKind
from batchctl.core.spec import Retries

_JITTER = 0.25
_MOST_DOUBLINGS = 64


def successor(rules: Retries, failed: Attempt, now: float) -> Attempt | None:
    was_lost = failed.failure is not None and failed.failure.kind is FailureKind.LOST
    if not (failed.losses < rules.after_loss if was_lost else _may_follow_failure(rules, failed)):
        return None
    job_id, task_index, number = failed.id
    return Attempt(
        AttemptId(job_id, task_index, number + 1),
        losses=failed.losses + was_lost,
        not_before=now + _delay(rules, failed.id),
    )


def _may_follow_failure(rules: Retries, failed: Attempt) -> bool:
    code = failed.shell_exit_code
    is_ruled_out = code in rules.never_on or (bool(rules.only_on) and code not in rules.only_on)
    return failed.id.number - failed.losses < rules.after_failure and not is_ruled_out


def _delay(rules: Retries, failed: AttemptId) -> float:
    # The jitter only has to differ between tasks that fail together, so a hash will do, and keeps `core` pure.
    chance = zlib.crc32(str(failed).encode()) / 2**32
    return min(rules.delay * 2.0 ** min(failed.number, _MOST_DOUBLINGS), rules.max_delay) * (1 + _JITTER * chance)
