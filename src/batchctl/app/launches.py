"""Works out what an attempt starts with. Its environment is built from empty, never from the server's."""

import json
import os
import time
from collections.abc import Mapping
from functools import partial

from batchctl.app import enclosures
from batchctl.app.account import Account
from batchctl.app.committed import Committed
from batchctl.app.settings import Settings
from batchctl.core.errors import echo
from batchctl.core.records import Attempt
from batchctl.core.room import Capacity
from batchctl.core.spec import MILLI, Inheritance, JobSpec
from batchctl.engines.engine import Assignment, Launch
from batchctl.home import Home
from batchctl.logs.layout import log_path
from batchctl.runner.protocol import MARKER

_GPUS = "CUDA_VISIBLE_DEVICES"
_OURS = {"BATCH_JOB_ID", "BATCH_TASK_INDEX", "BATCH_TASK_COUNT", "BATCH_TASK_RETRY_ATTEMPT", MARKER}
# Holds what we set OMP_NUM_THREADS to, so that a job which this task submits can tell ours from its user's.
_OUR_THREADS = "BATCHCTL_THREADS"
# These describe the submitter, not the new job. Other BATCH_* names, such as BATCH_SIZE, are the user's.
_NOT_INHERITED = {*_OURS, "BATCH_INPUT", "BATCH_OUTPUT", "BATCHCTL_TOKEN", _GPUS, _OUR_THREADS}


class Launches:
    def __init__(
        self, home: Home, account: Account, settings: Settings, nodes: Mapping[str, Capacity], committed: Committed
    ) -> None:
        self._logs = home.logs
        self._account = account
        self._settings = settings
        self._nodes = nodes
        self._committed = committed
        self._bare = Inheritance(
            env={
                "PATH": settings.task_path,
                "HOME": account.directory,
                "USER": account.name,
                "LOGNAME": account.name,
                "LANG": "C.UTF-8",
                "BATCHCTL_HOME": str(home.path),
            }
        )

    def of(self, job_id: int, attempts: list[Attempt]) -> tuple[Launch, list[Assignment]]:
        submission = self._committed.submission(job_id)
        spec = submission.spec
        launch_of = partial(self._launch, inheritance=submission.inheritance or self._bare)
        launch = enclosures.launch(spec, launch_of, self._account, self._settings)
        return launch, [self._assignment(spec, attempt) for attempt in attempts]

    def make_way(self, job_id: int) -> None:
        """After a restore from a backup, an id can come again. Its logs must not pass for the new job's."""
        if os.path.lexists(directory := f"{self._logs}/{job_id}"):
            os.rename(directory, f"{directory}.before-{time.time_ns()}")

    def warnings(self, spec: JobSpec) -> list[str]:
        """Of the variables that will not be what was probably meant."""
        has_gpus = any(node.gpus for node in self._nodes.values())
        applies = {_GPUS: has_gpus, "BATCH_INPUT": spec.inputs, "BATCH_OUTPUT": spec.output_dir}
        ours = _OURS | {name for name in applies if applies[name]}
        theirs = {*spec.env, *spec.secrets, *(name for step in spec.steps for name in step.env)}
        in_vain = [f"env: {name} has no effect, as batchctl sets it for each task" for name in sorted(ours & theirs)]
        empty = [name for name, value in spec.secrets.items() if not value]  # as in a spec from GetJob
        return in_vain + [f"secrets: {echo(name)} is empty" for name in empty[:1]] + list(enclosures.warnings(spec))

    def _launch(self, spec: JobSpec, inheritance: Inheritance) -> Launch:
        workdir, shape = self._account.resolve(spec.workdir), spec.policy.shape
        env = {"PYTHONUNBUFFERED": "1", **_inherited(inheritance.env), "PWD": workdir, **spec.env, **spec.secrets}
        if "OMP_NUM_THREADS" not in env:
            env["OMP_NUM_THREADS"] = env[_OUR_THREADS] = str(max(shape.cpu_milli // MILLI, 1))
        if shape.gpu_milli:
            env.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # Makes CUDA number them as nvidia-smi does.
        return Launch(
            steps=spec.steps,
            env=env,
            workdir=workdir,
            output_dir=spec.output_dir and self._account.resolve(spec.output_dir, start=workdir),
            umask=inheritance.umask,
            limits=inheritance.limits,
            grace=spec.grace,
            timeout=spec.timeout,
            memory=shape.memory,
        )

    def _assignment(self, spec: JobSpec, attempt: Attempt) -> Assignment:
        assert attempt.slot
        job_id, index, number = attempt.id
        position, output = index - spec.policy.first_index, str(index)
        ours = {
            "BATCH_JOB_ID": str(job_id),
            "BATCH_TASK_INDEX": str(index),
            "BATCH_TASK_COUNT": str(spec.policy.task_count),
            "BATCH_TASK_RETRY_ATTEMPT": str(number),
        }
        if self._nodes[attempt.slot.node].gpus:
            ours[_GPUS] = ",".join(attempt.slot.gpus)
        if spec.inputs:
            ours["BATCH_INPUT"] = self._committed.list_entry(spec.inputs, position)
            if spec.input_root:
                output = os.path.normpath(ours["BATCH_INPUT"].removeprefix(spec.input_root).lstrip("/"))
        own = json.loads(self._committed.list_entry(spec.task_env, position)) if spec.task_env else {}
        return Assignment(attempt.id, attempt.slot, own, ours, log_path(self._logs, *attempt.id), output)


def _inherited(env: dict[str, str]) -> dict[str, str]:
    kept = {key: value for key, value in env.items() if key not in _NOT_INHERITED}
    if env.get(_OUR_THREADS) == env.get("OMP_NUM_THREADS"):
        kept.pop("OMP_NUM_THREADS", None)
    return kept
