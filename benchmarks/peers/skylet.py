"""SkyPilot's own server of `jobs.v1`."""

import socket
import subprocess
import time
from pathlib import Path

from batchctl.jobs.v1.jobs_pb2 import AddJobResponse
from benchmarks import isolation, loads
from benchmarks.machine import TASK_ENVIRONMENT
from benchmarks.peers import starters
from benchmarks.peers.roster import SKYLET

_PORT = 46590
# Without its periodic duties, which report usage and look after a cloud's machine.
_SERVE = f"from sky.skylet import skylet; skylet.start_grpc_server({_PORT}).wait_for_termination()"
# A job there sets its own status and starts the next. SkyPilot's generated drivers do this, and go through Ray too.
_DRIVER = """\
import subprocess
from sky.skylet import job_lib
job_lib.set_job_started({job_id})
job_lib.scheduler.schedule_step()
subprocess.run({command}, check=True)
job_lib.set_status({job_id}, job_lib.JobStatus.SUCCEEDED)
job_lib.scheduler.schedule_step()
"""


def rate(home: Path, count: int) -> float:
    return isolation.call(_rate, home, count)


def _rate(home: Path, count: int) -> float:
    env = {
        "PATH": f"{SKYLET.python.parent}:{TASK_ENVIRONMENT['PATH']}",
        "HOME": str(home),
        "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    }
    with subprocess.Popen([SKYLET.python, "-c", _SERVE], env=env, cwd=home, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_listening():
                assert server.poll() is None, "SkyPilot's job server did not start"
                time.sleep(0.05)
            loads.run_jobs(f"127.0.0.1:{_PORT}", 1, _fields_of)
            took, _ = loads.run_jobs(f"127.0.0.1:{_PORT}", count, _fields_of)
        finally:
            server.terminate()
    starters.check_outputs(home.glob("sky_logs/*/run.log"), 1 + count)
    return count / took


def _is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", _PORT)) == 0


def _fields_of(added: AddJobResponse) -> dict[str, str]:
    codegen = _DRIVER.format(job_id=added.job_id, command=starters.COMMAND)
    return {"codegen": codegen, "script_path": f"~/scripts/{added.job_id}", "remote_log_dir": added.log_dir}
