"""`setup` and `run`, and what they expect to find when they start."""

import math

from batchctl.jobfiles.job import Given, Job
from batchctl.jobfiles.nodes import Fields
from batchctl.jobfiles.skypilot.variables import NAME

# These are known only once the task starts.
_IDS = 'SKYPILOT_TASK_ID="sky-batchctl_$BATCH_JOB_ID" SKYPILOT_TASK_IDS="sky-batchctl_$BATCH_JOB_ID"'
_NODES = 'SKYPILOT_NODE_RANK="$BATCH_TASK_INDEX" SKYPILOT_NODE_IPS="$(cat "$BATCH_HOSTS_FILE")"'
_ONE_NODE = {"SKYPILOT_NODE_RANK": "0", "SKYPILOT_NODE_IPS": "127.0.0.1"}


def read(job: Job, fields: Fields, given: Given) -> None:
    spec = job.spec
    gpus = str(math.ceil(spec.resources.gpus if given.gpus is None else given.gpus))
    prelude = _prelude(job, given)
    spec.env.update({} if spec.gang else _ONE_NODE)
    spec.env.update(
        SKYPILOT_NUM_NODES=str(spec.gang or 1), SKYPILOT_NUM_GPUS_PER_NODE=gpus, SKYPILOT_SETUP_NUM_GPUS_PER_NODE=gpus
    )
    if "setup" in fields and (script := job.take("setup", fields["setup"]).script()).strip():
        ranks = 'SKYPILOT_SETUP_NODE_RANK="$SKYPILOT_NODE_RANK" SKYPILOT_SETUP_NODE_IPS="$SKYPILOT_NODE_IPS"'
        spec.setup = f"{prelude}; export {ranks}\n{script}"
    if "run" in fields and (script := job.take("run", fields["run"]).script()).strip():
        spec.run = f"{prelude}\n{script}"
    else:
        spec.command.append("true")


def _prelude(job: Job, given: Given) -> str:
    """One line. `setup` hands things to `run` through ~/.bashrc, which may not change the task's own variables."""
    names = {*job.spec.env, *job.spec.secrets, *job.spec.secret_refs, *given.env, *given.secrets}
    kept = " ".join(["PWD", *sorted(filter(NAME.fullmatch, names))])
    bashrc = (
        f'_sky=$(declare -p {kept} 2>/dev/null); [ -f ~/.bashrc ] && . ~/.bashrc; eval "$_sky"; unset _sky; cd "$PWD"'
    )
    return f"{bashrc}; export {_IDS}{f' {_NODES}' if job.spec.gang else ''}"
