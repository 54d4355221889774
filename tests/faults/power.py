"""Power cuts. They need root, and a process that `trial.isolated` has given mounts and a /proc of its own."""

import os
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

from faults import kills
from faults.rig import kill, send
from harness.conditions import proc_file, until
from harness.server import cause_of

# Nothing is written before somebody syncs it, and a rename syncs nothing. `discard` keeps the image small.
_MOUNT_OPTIONS = "loop,commit=600,noauto_da_alloc,noatime,noinit_itable,discard"
# Every load reaches these.
_COMMON_POINTS = [
    "inside a transaction",
    "job committed, not answered",
    "attempt committed, not sent",
    "result received, not committed",
    "result committed, not acknowledged",
    "process spawned, not journalled",
    "result journalled, not sent",
]


class Image:
    """An ext4 file system on a loop device, which the kernel detaches when its last mount has gone."""

    def __init__(self, file, mount_point):
        self.mount_point = mount_point
        self._file, self._copy = file, file.with_suffix(".copy")
        _run("mkfs.ext4", "-q", "-b4096", "-Jsize=4", "-Elazy_itable_init=1,nodiscard", file, "1G")
        mount_point.mkdir(exist_ok=True)
        self._mount()

    def copy(self):
        """Copies what has reached the disk, again if it was written to meanwhile."""
        device = self.mount_point.stat().st_dev
        counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")

        def copy_at_rest():
            before = counters.read_text().split()
            if int(before[8]):  # the requests in flight
                return False
            _run("cp", "--sparse=auto", self._file, self._copy)
            return counters.read_text().split()[4:] == before[4:]  # The first four count reads.

        until(copy_at_rest)

    def mount_copy(self):
        _run("umount", "--lazy", self.mount_point)  # Clients hold the old home open until they notice.
        self._copy.replace(self._file)
        self._mount()

    def _mount(self):
        _run("mount", "-t", "ext4", "-o", _MOUNT_OPTIONS, self._file, self.mount_point)


class Power:
    """Puts each directory on a disk of its own. On a shared one, each commit would sync the names of outputs too."""

    def __init__(self, directory, mount_points):
        (images := directory / "images").mkdir()
        _run("mount", "-t", "tmpfs", "images", images)
        self.disks = [Image(images / point.name, point) for point in mount_points]
        self._boot_id = directory / "boot-id"
        self.new_boot_id()
        _run("mount", "--bind", self._boot_id, "/proc/sys/kernel/random/boot_id")
        (directory / "proc").mkdir()  # Linux gives a container a /proc only while one has nothing mounted on it.
        _run("mount", "-t", "proc", "proc", directory / "proc")

    def new_boot_id(self):
        self._boot_id.write_text(f"{uuid.uuid4()}\n")


def cut(rig, chance):
    """Every process is stopped before any is killed, or a runner would see its server go and sync its journal."""
    with rig.harming_logs(), rig.disk_lock:
        pids = _stop_all(rig)
        rig.output.append(rig.runner_output)
        for disk in rig.power.disks:
            disk.copy()
        send(signal.SIGKILL, *pids)
        until(lambda: rig.has_ended and not kill(*rig.pids))
        for disk in rig.power.disks:
            disk.mount_copy()
        rig.power.new_boot_id()
    rig.launch()


def cut_after_writeback(rig, chance):
    """The kernel also writes unasked, in any order. So some files are on the disk as they were a moment ago."""
    with rig.disk_lock:
        walks = (walk for disk in rig.power.disks for walk in os.walk(disk.mount_point))
        paths = [f"{directory}/{name}" for directory, _, names in walks for name in names]
        for path in chance.sample(paths, len(paths) // 2):
            with suppress(OSError):
                if time.time() - os.stat(path).st_mtime < 1:
                    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                    os.fdatasync(fd)
                    os.close(fd)
    time.sleep(chance.uniform(0, 0.05))
    cut(rig, chance)


def cut_after_results(rig, chance):
    """Every user has just been told that their jobs have ended, and the next has begun."""
    rig.load.finish()
    rig.load.work_until(lambda: rig.load.is_busy)
    cut(rig, chance)


def cut_without_a_server(rig, chance):
    """The runner has had time to record results that no server has got."""
    rig.kill_server()
    time.sleep(chance.uniform(0, 0.2))
    cut(rig, chance)


def cut_recovering_server(rig, chance):
    cut(rig, chance)
    time.sleep(chance.uniform(0, 0.15))
    cut(rig, chance)
    return 2


def cut_at(name, rig, chance):
    kills.reach(name, signal.SIGSTOP, rig)
    cut(rig, chance)


def cut_at_any_point(rig, chance):
    cut_at(chance.choice(_COMMON_POINTS), rig, chance)


def cut_before_sending(name, rig, chance):
    """The attempts that were being prefetched have only waited. They must run, and not be lost."""
    _, waiting = kills.reach(name, signal.SIGSTOP, rig)
    cut(rig, chance)
    for job_id in {job_id for job_id, _, _ in waiting}:
        rig.load.wait(job := rig.load.client.job(job_id))
        attempts = [one for one in job.attempts() if [job_id, one.task_index, one.attempt] in waiting]
        assert "LOST" not in map(cause_of, attempts), f"job {job_id} has lost an attempt that only waited"


def _stop_all(rig):
    stopped = set()
    while running := set(rig.pids) - stopped:
        send(signal.SIGSTOP, *running)
        until(lambda: not any(map(_may_run, running)))
        stopped |= running
    return stopped


def _may_run(pid):
    """One in uninterruptible sleep stops as it wakes. It may wait in vfork for a child that has stopped."""
    return proc_file(pid, "stat").rpartition(b")")[2].split()[:1] in ([b"R"], [b"S"])


def _run(*command):
    path = f"{os.defpath}:/sbin:/usr/sbin"
    subprocess.run(command, env={"PATH": path}, stdout=subprocess.DEVNULL, check=True)


CUTS = {
    "power": cut,
    "power, after some writeback": cut_after_writeback,
    "power, after results": cut_after_results,
    "power, with no server": cut_without_a_server,
    "power, and again as the server recovers": cut_recovering_server,
    "power, at a named point": cut_at_any_point,
}
# These need workloads that are prefetched.
CUTS_IN_PREFETCH = {
    "power: prefetched tasks not sent": partial(cut_before_sending, "prefetch committed, not sent"),
    "power: prefetched job not sent": partial(cut_before_sending, "prefetched job committed, not sent"),
    "power: prefetched attempt ended": partial(cut_at, "prefetched attempt ended"),
}
