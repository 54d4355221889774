"""Every promise holds through every fault. BATCHCTL_FAULTS_KILLS makes the trials longer."""

import os
import shutil

import pytest

from faults import checks, kills, outages, sharing, trial, workloads
from faults.deliveries import deliveries
from faults.disks import Disk, small_disk
from faults.fires import fires, follow_up_of_late_inputs
from faults.rig import RayRig, Rig
from faults.users import OF_TWO_USERS, kill_runner_of_a_user
from harness import outside, runtimes
from harness.clusters import Network, RayCluster

SEED = int(os.environ.get("BATCHCTL_FAULTS_SEED", "0"))
KILLS = int(os.environ.get("BATCHCTL_FAULTS_KILLS", "0"))
KILLS_ON_A_SMALL_DISK = KILLS // 25
KILLS_ON_RAY = KILLS // 25
KILLS_BEYOND_PLAIN_JOBS = KILLS // 4

pytestmark = pytest.mark.timeout(600 + 20 * KILLS)


def keeps_every_promise(rig, faults, load):
    found = trial.run(rig, SEED, faults, load)
    for name, count in trial.figures(faults, found).items():
        print(f"{count:>9,} {name}")
    violations = checks.violations(found)
    assert not violations, "\n".join(f"{name}: {one}" for name in violations for one in violations[name][:10])


def test_no_fault_breaks_a_promise(tmp_path):
    all_kills = kills.AT_RANDOM | kills.AT_POINTS | outages.WITH_A_KILL
    faults = trial.plan(SEED, all_kills, outages.ENDURED, KILLS)
    keeps_every_promise(
        Rig(tmp_path, Disk(tmp_path)), faults, [*workloads.PLAIN, fires, follow_up_of_late_inputs, deliveries]
    )


def test_a_full_disk_breaks_no_promise(tmp_path):
    all_kills, endured = outages.WITH_A_KILL_ON_A_SMALL_DISK, outages.ENDURED_ON_A_SMALL_DISK
    with small_disk(tmp_path / "small") as disk:
        faults = trial.plan(SEED, all_kills, endured, KILLS_ON_A_SMALL_DISK)
        keeps_every_promise(Rig(tmp_path, disk), faults, [*workloads.PLAIN, fires, deliveries])


def test_no_kill_breaks_a_promise_of_outputs_gangs_pools_or_containers(tmp_path):
    for directory in ("bin", "dev", "etc", "proc", "tmp"):
        (tmp_path / "image" / directory).mkdir(parents=True)
    for program in ("sh", "sleep"):
        shutil.copy(outside.program("busybox"), tmp_path / "image/bin" / program)
    options = ("--cpus", 8, "--gpus", 0, "--set", f"container_runtime={runtimes.apptainer()}")
    faults = trial.plan(SEED, kills.AT_RANDOM, {}, max(KILLS_BEYOND_PLAIN_JOBS, 2 * len(kills.AT_RANDOM)))
    keeps_every_promise(Rig(tmp_path, Disk(tmp_path), options), faults, workloads.BEYOND_PLAIN_JOBS)


def test_no_kill_breaks_a_promise_to_other_os_users(machine):
    (directory := machine.directory / "faults").mkdir()
    options = ("--cpus", 8, "--gpus", 0, "--run-as", "submitter", "--set", f"users_directory={directory}/users")
    rig = Rig(directory, Disk(directory, machine.enter), options)
    rig.runs.chmod(0o1777)
    all_kills = {"server": kills.kill_server, "both": kills.kill_both, "a user's runner": kill_runner_of_a_user}
    keeps_every_promise(rig, trial.plan(SEED, all_kills, {}, max(KILLS_BEYOND_PLAIN_JOBS, 6)), OF_TWO_USERS)


def test_no_kill_breaks_a_promise_of_limits_or_preemption(tmp_path):
    faults = trial.plan(SEED, kills.AT_RANDOM, {}, KILLS_BEYOND_PLAIN_JOBS)
    keeps_every_promise(Rig(tmp_path, Disk(tmp_path)), faults, sharing.WORKLOADS)


def test_no_kill_breaks_a_promise_on_ray(tmp_path):
    with Network() as network, RayCluster(network) as cluster:
        keeps_every_promise(
            RayRig(tmp_path, cluster), trial.plan(SEED, kills.ON_RAY, {}, KILLS_ON_RAY), workloads.ON_RAY
        )
