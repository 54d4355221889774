"""One trial: a server, a load, faults one after another, and the checks.

It runs as a program in namespaces of its own. So its mounts, loop devices and processes go with it, however it ends.
"""

import json
import logging
import os
import random
import shutil
import subprocess
import sys
import threading
import traceback
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from faults import checks, evidence
from faults.load import Load, UserFailed
from faults.scenarios import SCENARIOS
from faults.set_up import set_up
from harness.server import cause_of
from harness.users import Machine

CAN_CUT_POWER = os.geteuid() == 0 and os.path.exists("/dev/loop-control")
_EVENTS_BETWEEN_FAULTS = (1, 1, 2, 3, 5, 5, 10, 10, 20, 50)
# The shell is the first process, which has to reap orphans.
_ISOLATE = ("setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
_AS_INIT = ("sh", "-c", '"$@"; exit $?', "sh")


def isolated(directory, name, seed, faults, stop=None, env=None):
    """Returns the trial's result, or None once `stop` is set. What it has printed is in `directory`/trial.log."""
    is_root, stop = os.geteuid() == 0, stop or threading.Event()
    if SCENARIOS[name].cuts.keys() & faults and not CAN_CUT_POWER:
        pytest.skip("needs root and loop devices, to cut the power")
    isolate = [*_ISOLATE, *["--map-root-user"] * (not is_root)]
    if subprocess.run([*isolate, "true"], capture_output=True, check=False).returncode:
        pytest.skip("needs PID and mount namespaces")
    with ExitStack() as stack:
        log, place = stack.enter_context(open(directory / "trial.log", "w")), directory
        if name == "users":  # They must be able to reach its files.
            machine = stack.enter_context(closing(Machine()))
            isolate, place = [*machine.enter, *isolate], machine.directory / "trial"
            place.mkdir()
            stack.callback(shutil.copytree, place, directory, symlinks=True, ignore=_sockets, dirs_exist_ok=True)
        trial = [sys.executable, "-P", "-m", "faults.trial", json.dumps([str(place), name, seed, faults])]
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), **(env or {})}
        process = subprocess.Popen([*isolate, *_AS_INIT, *trial], env=env, stdout=log, stderr=log, process_group=0)
        stack.callback(process.wait)
        stack.callback(process.kill)
        while process.poll() is None:
            if stop.wait(0.1):
                return None
    assert process.returncode == 0, (directory / "trial.log").read_text()
    result = json.loads((directory / "result.json").read_text())
    return pytest.skip(result["skipped"]) if "skipped" in result else result


def _sockets(directory, names):
    return [name for name in names if Path(directory, name).is_socket()]


def describe(result):
    """Its first violations of each promise."""
    return "\n".join(f"{promise}: {one}" for promise, found in result["violations"].items() for one in found[:5])


def run(load, seed, faults, injected):
    """The seed fixes the faults and what users ask for. It cannot fix how the kernel interleaves them."""
    chance, rig, events = random.Random(seed), load.rig, load.observed.events
    rig.launch()
    rig.wait_until_serving()
    load.start_all()
    with suppress(UserFailed):  # The checks report it, with whatever else has gone wrong.
        for number, (kind, name, fault) in enumerate(faults, 1):
            wanted = len(events) + chance.choice(_EVENTS_BETWEEN_FAULTS)
            load.work_until(lambda wanted=wanted: len(events) >= wanted and load.is_busy)
            print(f"fault {number} of {len(faults)}, after event {len(events)}: {name}", flush=True)
            rig.output.append(f"fault {number}: {name}\n")
            newest = max(load.observed.names.keys() - load.observed.removed, default=None)
            injected[kind] += fault(rig, chance) or 1  # One that strikes twice returns 2.
            rig.wait_until_serving()
            if kind == "cuts":
                load.check_job(newest)
    return evidence.gather(rig, load)


def _keep_evidence(rig):
    (rig.directory / "servers.log").write_text("".join(rig.output) + rig.runner_output)
    (rig.directory / "events.txt").write_text("".join(f"{event}\n" for event in rig.load.observed.events))
    subprocess.run(["tar", "-cSf", rig.directory / "disks.tar", rig.disk.path, rig.outputs], capture_output=True)  # noqa: PLW1510


def _try(directory, name, seed, faults):
    scenario, figures = SCENARIOS[name], Counter()
    with ExitStack() as stack:
        rig = set_up(stack, directory, name, has_cuts=bool(scenario.cuts.keys() & faults))
        load = stack.enter_context(closing(Load(rig, scenario.workloads, seed, scenario.kept_jobs)))
        try:
            found = run(load, seed, list(map(scenario.fault, faults)), figures)
        except Exception:
            violations = {"the trial could not go on": [*load.observed.errors, traceback.format_exc()]}
        else:
            violations = checks.violations(found)
            lost = {key for key, attempt in found.attempts.items() if cause_of(attempt) == "LOST"}
            figures.update(lost=len(lost), unstarted=len(lost - found.runs.keys()))
        events = load.observed.events
        figures["jobs"] = len({event.job_id for event in events})
        figures["attempts"] = len(
            {(one.job_id, one.task.task_id, one.attempt) for one in events if one.HasField("task")}
        )
        if violations:
            _keep_evidence(rig)
    return {"figures": figures, "violations": violations}


def main():
    place, *arguments = json.loads(sys.argv[1])
    os.chdir(place)
    os.environ["HOME"] = place
    logging.getLogger("batchctl.client").setLevel(logging.ERROR)  # It warns of every outage.
    try:
        result = _try(Path(place), *arguments)
    except pytest.skip.Exception as skip:
        result = {"skipped": skip.msg}
    Path(place, "result.json").write_text(json.dumps(result))
    os._exit(0)  # After a violation, a user's thread may wait for ever.


if __name__ == "__main__":
    main()
