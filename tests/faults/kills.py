"""The faults that end in SIGKILL. Each leaves a server that is serving or starting."""

import signal
import time
from functools import partial

from batchctl.runner.processes import proc
from faults import workloads
from faults.injected.points import POINTS
from faults.rig import kill, send
from harness.conditions import is_alive, until

# The workload that soon reaches a point which others seldom do.
_LEADS_TO = {
    "prefetch committed, not sent": workloads.array_of_short_tasks,
    "prefetched job committed, not sent": workloads.separate_jobs,
    "mark written, not synced": workloads.array_of_short_tasks,
    "prefetched attempt ended": workloads.array_of_short_tasks,
    "stop committed, not sent": workloads.cancel,
    "recall committed, not sent": workloads.hold,
    "journal compacted": workloads.array_of_short_tasks,
}


def kill_server(rig, chance):
    rig.kill_server()
    time.sleep(chance.choice([0, 0, 0, 0.1, 0.6]))  # The longest lets the runner finish and leave.
    rig.launch()


def kill_runner(rig, chance):
    until(lambda: kill(rig.own_runner))


def kill_both(rig, chance):
    _kill_both(rig, chance)
    rig.launch()


def kill_recovering_server(rig, chance):
    """The second kill comes once the next server has begun to take over."""
    rig.kill_server()
    known = set(rig.home.runners.iterdir())
    rig.launch()
    until(lambda: set(rig.home.runners.iterdir()) - known)
    time.sleep(chance.uniform(0, 0.03))
    kill_server(rig, chance)
    return 2


def kill_server_of_paused_runner(rig, chance):
    """The next server starts while work for the old runner lies unread in its socket."""
    runner = rig.own_runner
    send(signal.SIGSTOP, runner)
    time.sleep(chance.uniform(0, 0.2))
    kill_server(rig, chance)
    rig.wait_until_serving()
    send(signal.SIGCONT, runner)


def tear_journal(rig, chance):
    _kill_both(rig, chance)
    for journal in rig.home.runners.glob("*/journal"):
        before, newline, last = journal.read_bytes().rstrip().rpartition(b"\n")
        # A header is whole before the file gets its name, and a `began` before anything is done about it.
        kept = before + newline if newline and b'"began"' not in last else before + newline + last + b"\n"
        journal.write_bytes(kept + last[: chance.randrange(len(last) or 1)])
    rig.launch()


def reach(name, number, rig):
    """Has a process send itself the signal at that point, and returns its pid and what it found there."""
    runner = rig.own_runner
    rig.arm(name, number)
    if POINTS[name].needs_a_dead_runner:
        kill(runner)
    try:
        return rig.load.work_until(lambda: rig.found_at(name), _LEADS_TO.get(name))
    finally:
        rig.disarm(name)


def kill_at(name, rig, chance):
    pid, _ = reach(name, signal.SIGKILL, rig)
    if POINTS[name].process == "server":
        kill_server(rig, chance)
    else:
        until(lambda: not is_alive(pid))


def kill_driver(rig, chance):
    until(lambda: kill(*rig.driver_pids))


def kill_server_and_driver(rig, chance):
    drivers = until(lambda: rig.driver_pids)
    send(signal.SIGSTOP, *drivers)  # Or it would see its server go, and leave in good order.
    rig.kill_server()
    kill(*drivers)
    rig.launch()


def kill_any_runner(rig, chance, is_wanted=lambda pid: True):
    """Not one of their forks, which have the same arguments."""

    def runners():
        pids = rig.runner_pids
        return [one.pid for one in map(proc.inspect, pids) if one and one.parent not in pids and is_wanted(one.pid)]

    rig.load.work_until(lambda: (found := runners()) and kill(chance.choice(found)))


def replace_node(rig, chance):
    rig.cluster.kill_node(name=rig.spare_node)
    rig.spare_node = rig.cluster.add_node(cpus=4)


def _kill_both(rig, chance):
    if chance.random() < 0.5:
        kill(rig.own_runner)
    rig.kill_server()
    until(lambda: not kill(*rig.runner_pids))


AT_RANDOM = {
    "server": kill_server,
    "runner": kill_runner,
    "server and runners": kill_both,
    "server, and again as it recovers": kill_recovering_server,
    "server of a paused runner": kill_server_of_paused_runner,
    "server and runners, with torn journals": tear_journal,
}
ON_RAY = {
    "server": kill_server,
    "driver": kill_driver,
    "server and driver": kill_server_and_driver,
    "runner": kill_any_runner,
    "node": replace_node,
}
AT_POINTS = {f"{point.process}: {name}": partial(kill_at, name) for name, point in POINTS.items()}
