"""The disks, the peers and the server's options that each scenario needs."""

import os
import shutil
import subprocess
from contextlib import closing

import pytest

from faults.disks import Disk, small_disk
from faults.power import Power
from faults.rig import RayRig, Rig
from faults.scenarios import SCENARIOS
from harness import object_storage, outside, runtimes
from harness.clusters import ADDRESS, Network, RayCluster


def set_up(stack, directory, name, has_cuts):
    """Returns the rig, and gives `stack` all that has to be stopped."""
    disk, options = Disk(directory / "disk"), ["--resource", "seat=1"]
    if name == "ray":  # Its nodes start before the disk is mounted, as they are other machines.
        cluster = stack.enter_context(RayCluster(stack.enter_context(Network())))
        cluster.start_head()
        disk.path.mkdir()
        disk = Disk(disk.path, tuple(cluster.network.enter))
        options += ["--engine", "ray", "--ray-address", ADDRESS, "--set", "shared_paths=/"]
        power = Power(directory, [disk.path]) if has_cuts else None
        return stack.enter_context(closing(RayRig(cluster, directory, disk, options, power)))
    options += ["--cpus", 8, "--gpus", 0]
    if name == "full-disk":
        disk = stack.enter_context(small_disk(disk.path))
    elif name == "files":
        _make_image(directory / "image")
        options += ["--set", f"container_runtime={runtimes.apptainer()}"]
    elif name == "users":
        options += ["--run-as", "submitter", "--set", f"users_directory={disk.path}/users"]
    elif name == "buckets":
        _serve_a_bucket(stack)
    power = Power(directory, [disk.path, directory / "outputs"]) if has_cuts else None
    rig = stack.enter_context(closing(Rig(directory, disk, options, power)))
    for shared in (rig.runs, rig.outputs):
        shared.chmod(0o1777)
    rig.home.create()
    if kept_jobs := SCENARIOS[name].kept_jobs:
        rig.home.configuration.write_text(f'keep_jobs_count = {kept_jobs}\nkeep_logs_size = "100K"\n')
    if has_cuts:
        subprocess.run(["sync", "--file-system", disk.path, rig.outputs], check=True)
    return rig


def _make_image(image):
    for directory in ("bin", "dev", "etc", "proc", "tmp"):
        (image / directory).mkdir(parents=True)
    for program in ("sh", "sleep"):
        shutil.copy(outside.program("busybox"), image / "bin" / program)


def _serve_a_bucket(stack):
    """Gives this process the credentials. Even a request for a machine's role would go to the proxy."""
    pytest.importorskip("obstore")
    seaweed = stack.enter_context(closing(object_storage.SeaweedFs()))
    url = stack.enter_context(closing(object_storage.Proxy(seaweed.socket))).url
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=object_storage.KEY, AWS_SECRET_ACCESS_KEY=object_storage.SECRET)
    os.environ.update(AWS_ENDPOINT_URL=url, AWS_METADATA_ENDPOINT=url)
