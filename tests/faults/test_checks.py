"""The trials can fail: each check notices when its promise is broken."""

import copy
import re
import signal
from contextlib import closing

import pytest

from batchctl.v1 import job_pb2
from faults import checks, evidence, trial
from faults.disks import Disk
from faults.load import Load
from faults.rig import Rig, kill, send
from faults.workloads import dependency
from harness.conditions import until


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sound")
    with closing(Rig(directory, Disk(directory))) as rig, closing(Load(rig, [dependency], seed=0)) as load:
        found = trial.run(load, seed=0, faults=[], injected={})
    assert checks.violations(found) == {}
    return found


def forget_an_event(found):
    del found.events[-1], found.observed.events[-1]


BREACHES = [
    (checks.every_acknowledged_job_exists_once, lambda found: found.jobs.pop(1)),
    (checks.every_acknowledged_job_exists_once, lambda found: found.jobs.update({0: found.jobs[1]})),
    (checks.every_job_has_ended, lambda found: setattr(found.jobs[1], "state", job_pb2.JOB_STATE_RUNNING)),
    (checks.no_attempt_ran_twice, lambda found: found.runs.update([(1, 0, 0)])),
    (checks.every_result_is_true, lambda found: found.runs.update([(1, 0, 1)])),
    (checks.every_result_is_true, lambda found: found.attempts[1, 0, 0].ClearField("start_time")),
    (checks.no_final_state_changed, lambda found: setattr(found.jobs[1], "state", job_pb2.JOB_STATE_CANCELLED)),
    (checks.no_event_is_missing, lambda found: found.observed.events.pop(1)),
    (checks.no_event_is_missing, forget_an_event),
    (checks.no_process_is_left, lambda found: found.processes.append(1)),
    (checks.the_database_is_sound, lambda found: setattr(found, "integrity", "row 1 missing from index")),
    (checks.nothing_failed_unexpectedly, lambda found: setattr(found, "output", "Traceback:\n  File\nKeyError")),
]


@pytest.mark.parametrize(("check", "breach"), BREACHES, ids=[check.__name__ for check, _ in BREACHES])
def test_a_check_notices_a_breach(sound, check, breach):
    found = copy.deepcopy(sound)
    breach(found)
    assert check.__name__ in checks.violations(found)


def test_every_check_is_shown_to_fail():
    assert {check for check, _ in BREACHES} == set(checks.CHECKS)


UNSYNCED = {
    "commits": ("backups", "power", r"job \d+ is gone"),
    "marks": ("plain", "power: prefetched attempt ended", "ran 2 times"),
    "outputs": ("files", "power, after results", r"output \d+ of job \d+ is not whole|No such file.*outputs"),
}


@pytest.mark.parametrize("unsynced", UNSYNCED)
def test_power_cuts_find_what_was_not_synced(tmp_path, unsynced):
    name, fault, violation = UNSYNCED[unsynced]

    def finds_it(seed):
        (directory := tmp_path / str(seed)).mkdir()
        result = trial.isolated(directory, name, seed, [fault], env={"FAULTS_UNSYNCED": unsynced})
        print(found := trial.describe(result))
        return re.search(violation, found)

    assert any(map(finds_it, range(8)))  # A `sync` by any program on the machine saves what was unsynced.


def test_a_real_second_run_and_a_real_stray_process_are_found(tmp_path):
    with closing(Rig(tmp_path, Disk(tmp_path))) as rig, closing(Load(rig, workloads=[], seed=0)) as load:
        rig.launch()
        rig.wait_until_serving()
        runner = rig.own_runner
        send(signal.SIGSTOP, runner)
        job = load.submit(f"if mkdir {tmp_path}/first; then sleep 600; fi")
        load.retry(load.submit("true", hold=True).cancel)  # By these answers, the first job has been sent.
        rig.kill_server()
        send(signal.SIGCONT, runner)
        until((tmp_path / "first").exists)
        kill(runner)

        [journal] = rig.home.runners.glob("*/journal")
        journal.write_text(journal.read_text().splitlines()[0])  # It now proves that nothing started.
        rig.launch()
        load.wait(job)

        assert checks.violations(evidence.gather(rig, load)).keys() == {"no_attempt_ran_twice", "no_process_is_left"}
