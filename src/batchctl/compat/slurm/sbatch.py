"""`sbatch`."""

import os
from collections.abc import Sequence

from batchctl.client.errors import NotFound
from batchctl.client.wire.transports import run_blocking
from batchctl.compat.slurm import script, submitting, translation, values
from batchctl.compat.slurm.entries import ACTIVE
from batchctl.compat.slurm.jobs import Server
from batchctl.compat.slurm.options import HETEROGENEOUS, SBATCH, Options, from_variables
from batchctl.compat.slurm.values import JobId, SlurmError

_FROM_VARIABLES = """account array:ARRAY_INX clusters constraint cpus-per-gpu error export gpus gpus-per-node
    gpus-per-task gres job-name mem:MEM_PER_NODE mem-per-cpu mem-per-gpu no-requeue open-mode output partition qos
    reservation signal time:TIMELIMIT wait wckey"""


def sbatch(words: Sequence[str]) -> int:
    given, arguments = SBATCH.parse(words, permutes=False)
    if arguments[:1] == [":"]:
        raise SlurmError(HETEROGENEOUS)
    text, name, path = _read_script(given, arguments)
    options = _merge_options(given, text)
    server = Server()
    spec = submitting.spec_for(server, options, name, "sbatch")
    translation.set_script(spec, options, script.with_path(text, submitting.own_directory()), arguments[1:], path)
    if (job_id := submitting.submit(server, spec, options, "sbatch")) is None:
        return 0
    names_cluster = "clusters" in options
    if "parsable" in options:
        print(f"{job_id};{values.CLUSTER}" if names_cluster else job_id, flush=True)
    elif "quiet" not in options:
        place = f" on cluster {values.CLUSTER}" if names_cluster else ""
        print(f"Submitted batch job {job_id}{place}", flush=True)
    return _wait_for_exit_code(server, job_id) if "wait" in options else 0


def _merge_options(given: Options, text: str) -> Options:
    """The command line overrides the SBATCH_ variables, which override the script's directives."""
    layers = [] if "wrap" in given else [script.options_in(directive) for directive in script.directives(text)]
    layers += [from_variables(os.environ, "SBATCH_", _FROM_VARIABLES), given]
    options: Options = {}
    for layer in layers:
        if "requeue" in layer:
            options.pop("no-requeue", None)
        options |= layer
    return options


def _read_script(given: Options, arguments: Sequence[str]) -> tuple[str, str, str]:
    """Returns the script's text, the job's default name, and the script's path."""
    if "wrap" in given:
        if arguments:
            raise SlurmError("Script arguments not permitted with --wrap option")
        return f"#!/bin/sh\n{given['wrap']}\n", "wrap", ""
    try:
        with open(arguments[0] if arguments else 0, "rb") as file:
            text = script.text_of(file.read(script.MOST_BYTES + 1))
    except OSError:
        raise SlurmError(f"Unable to open file {arguments[0] if arguments else 'stdin'}") from None
    if not arguments:
        return text, "sbatch", ""
    return text, os.path.basename(arguments[0]), os.path.abspath(arguments[0])


def _wait_for_exit_code(server: Server, job_id: int) -> int:
    """Waits for the job. An array has the highest code of its elements."""
    from batchctl.client import calls  # Slow to load.

    try:
        run_blocking(calls.wait(server.connection, job_id, None))
    except NotFound:  # Somebody has deleted it.
        return 1
    entries = job.entries() if (job := server.find(JobId(job_id))) else []
    unsuccessful = (entry for entry in entries if entry.state not in ("COMPLETED", *ACTIVE))
    codes = (int(entry.exit_code.partition(":")[0]) or 1 for entry in unsuccessful)
    return max(codes, default=0 if entries else 1)
