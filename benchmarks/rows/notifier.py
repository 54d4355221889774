"""What a notifier that never answers costs an array. Its receiver takes connections, and reads nothing."""

import socket
from collections.abc import Iterator

from benchmarks.figures import Figure, Target
from benchmarks.machine import SLOTS
from benchmarks.plan import Plan
from benchmarks.rows.array import TASKS, WARM_UP, our_rate
from benchmarks.server import serving


def measure(plan: Plan) -> Iterator[Figure]:
    count = plan.size(TASKS, least=WARM_UP)
    with (
        socket.create_server(("127.0.0.1", 0)) as receiver,
        serving(plan.directory(), "--cpus", str(SLOTS)) as plain,
        serving(plan.directory(), "--cpus", str(SLOTS)) as notifying,
    ):
        url = f"http://127.0.0.1:{receiver.getsockname()[1]}/"
        notifying.command("notifier", "create", "silent", url, "--all-jobs")
        for server in (plain, notifying):
            our_rate(server, WARM_UP)  # From its end on, a delivery is always under way.
        rates = plan.take_turns({"none": lambda: our_rate(plain, count), "ours": lambda: our_rate(notifying, count)})
    work = f"{count:,} tasks, with a notifier that never answers"
    yield Figure(work, "tasks/s", rates["ours"], "with no notifier", rates["none"], Target("at least", 0.95))
