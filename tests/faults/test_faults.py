"""Every promise holds through every fault. BATCHCTL_FAULTS_KILLS makes the trials longer."""

import os

import pytest

from faults import checks, hardships, kills, trial
from faults.disks import Disk, small_disk

SEED = int(os.environ.get("BATCHCTL_FAULTS_SEED", "0"))
KILLS = int(os.environ.get("BATCHCTL_FAULTS_KILLS", "0"))
KILLS_ON_A_SMALL_DISK = KILLS // 25

pytestmark = pytest.mark.timeout(600 + 20 * KILLS)


def keeps_every_promise(directory, disk, faults):
    found = trial.run(directory, disk, SEED, faults)
    for name, count in trial.figures(faults, found).items():
        print(f"{count:>9,} {name}")
    violations = checks.violations(found)
    assert not violations, "\n".join(f"{name}: {one}" for name in violations for one in violations[name][:10])


def test_no_fault_breaks_a_promise(tmp_path):
    all_kills = kills.AT_RANDOM | kills.AT_POINTS | hardships.WITH_A_KILL
    faults = trial.plan(SEED, all_kills, hardships.ENDURED, KILLS - KILLS_ON_A_SMALL_DISK)
    keeps_every_promise(tmp_path, Disk(tmp_path), faults)


def test_a_full_disk_breaks_no_promise(tmp_path):
    all_kills, endured = hardships.WITH_A_KILL_ON_A_SMALL_DISK, hardships.ENDURED_ON_A_SMALL_DISK
    with small_disk(tmp_path / "small") as disk:
        keeps_every_promise(tmp_path, disk, trial.plan(SEED, all_kills, endured, KILLS_ON_A_SMALL_DISK))
