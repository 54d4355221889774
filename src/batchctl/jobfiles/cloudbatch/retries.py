"""`maxRetryCount` and the lifecycle policy."""

from batchctl.core.attempts import failure_codes
from batchctl.core.specs import limits
from batchctl.jobfiles.job import Job
from batchctl.jobfiles.nodes import Fields, Node, required

# Cloud Batch's own codes for a machine that was preempted, fell silent, rebooted or was replaced.
_LOST = {50001, 50002, 50003, 50004, 50006}
_LISTABLE = {*range(1, 256), *failure_codes.LISTABLE}
_RETRIES_THESE = {"RETRY_TASK": True, "FAIL_TASK": False, "1": True, "2": False}


def read(job: Job, task: Fields) -> None:
    spec = job.spec
    if node := task.get("max_retry_count"):
        spec.retries = job.take("retries", node).integer(most=limits.RETRIES)
    policies = task["lifecycle_policies"].items() if "lifecycle_policies" in task else []
    if len(policies) > 1:
        raise policies[1].refusal("a task has one lifecycle policy, as in Cloud Batch. Put all the codes in the first.")
    if not policies:
        return
    retries_these, codes = _policy(policies[0])
    if not spec.retries:
        job.caution(policies[0], "has no effect, as maxRetryCount allows no retry.")
        return
    if others := sorted(codes - _LISTABLE - _LOST):
        job.caution(policies[0], f"no failure has the code {others[0]}, so listing it has no effect.")
    own = sorted(codes & _LISTABLE)
    spec.lost_retries = spec.retries if bool(codes & _LOST) == retries_these else 0
    (spec.retry_on if retries_these else spec.fail_on).extend(own)
    if retries_these and not own:
        spec.retries = 0


def _policy(node: Node) -> tuple[bool, set[int]]:
    fields = node.fields(("action", "action_condition"))
    condition = required(node, fields, "action_condition")
    codes = required(condition, condition.fields(("exit_codes",)), "exit_codes")
    return required(node, fields, "action").choice(_RETRIES_THESE), {code.integer() for code in codes.items()}
