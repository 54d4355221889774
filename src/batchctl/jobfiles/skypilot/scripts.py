"""`setup` and `run`, and what they expect to find when they start."""

import math

from batchctl.jobfiles.job import Given, Job
from batchctl.jobfiles.nodes import Fields
from batchctl.jobfiles.skypilot.variables import NAME

# These are known only once the task starts.
_IDS = 'SKYPILOT_TASK_ID="sky-batchctl_$BATCH_JOB_ID" SKYPILOT_TASK_IDS="sky-batchctl_$BATCH_JOB_ID"'
_SETUP_NODES = 'SKYPILOT_SETUP_NODE_RANK="$SKYPILOT_NODE_RANK" SKYPILOT_SETUP_NODE_IPS="$SKYPILOT_NODE_IPS"'
_ONE_NODE = {"SKYPILOT_NODE_RANK": "0", "SKYPILOT_NODE_IPS": "127.0.0.1", "SKYPILOT_NUM_NODES": "1"}
# `conda activate` is a shell function, which a shell that is not interactive lacks.
_CONDA = 'set -a; { . "$(conda info --base)/etc/profile.d/conda.sh"; } 2>/dev/null; set +a'
# In a variable, so that `ls` shows the user's script.
_PRELUDE = "SKY_PRELUDE"


def read(job: Job, fields: Fields, given: Given) -> None:
    spec = job.spec
    gpus = str(math.ceil(spec.resources.gpus if given.gpus is None else given.gpus))
    spec.env["SKYPILOT_SETUP_NUM_GPUS_PER_NODE"] = gpus
    if not (spec.gang if given.gang is None else given.gang):  # The server tells the tasks of a gang.
        spec.env.update(_ONE_NODE, SKYPILOT_NUM_GPUS_PER_NODE=gpus)
    setup, run = (_script(job, fields, name) for name in ("setup", "run"))
    if setup or run:
        spec.env[_PRELUDE] = _prelude(job, given, uses_conda="conda" in setup + run)
    # On the script's first line, so that bash's errors have the line numbers of the file's script.
    if setup:
        spec.setup = f'eval "${_PRELUDE}"; {setup}'
    if run:
        spec.run = f'eval "${_PRELUDE}"; {run}'
    else:
        spec.command.append("true")


def _script(job: Job, fields: Fields, name: str) -> str:
    script = job.take(name, fields[name]).script() if name in fields else ""
    if "sky_workdir" in script:
        job.caution(fields[name], "uses ~/sky_workdir, which batchctl does not make. Scripts start in the workdir.")
    return script if script.strip() else ""


def _prelude(job: Job, given: Given, *, uses_conda: bool) -> str:
    """`setup` hands things to `run` through ~/.bashrc, which may not change the task's own variables."""
    names = {*job.spec.env, *job.spec.secrets, *job.spec.secret_refs, *given.env, *given.secrets}
    kept = " ".join(["PWD", *sorted(filter(NAME.fullmatch, names))])
    bashrc = (
        f'_sky=$(declare -p {kept} 2>/dev/null); [ -f ~/.bashrc ] && . ~/.bashrc; eval "$_sky"; unset _sky; cd "$PWD"'
    )
    return "; ".join([bashrc, *([_CONDA] if uses_conda else []), f"export {_IDS} {_SETUP_NODES}"])
