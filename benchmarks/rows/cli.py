"""How long `batchctl status ID` takes as a whole process, against the least that a Python client of gRPC can."""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.figures import Figure, Target
from benchmarks.plan import Plan, seconds, timed
from benchmarks.server import serving


def import_milliseconds() -> float:
    return 1000 * seconds(lambda: subprocess.check_output([sys.executable, "-c", "import grpc"]))


def measure(plan: Plan) -> Iterator[Figure]:
    with serving(plan.directory()) as server:
        job_id = server.run(command=["true"])

        def status_milliseconds() -> float:
            took, text = timed(lambda: server.command("status", str(job_id)))
            assert "succeeded" in text.lower(), text
            return 1000 * took

        status_milliseconds()
        ours, theirs = plan.take_turns({"ours": status_milliseconds, "import": import_milliseconds}, times=5).values()
    yield Figure("`batchctl status ID`", "ms", ours, '`python -c "import grpc"`', theirs, Target("at most", 2))
