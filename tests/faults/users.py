"""Workloads and a fault for a server that runs jobs as their submitters."""

import copy

from batchctl import Client
from batchctl.v1.token_service_pb2 import CreateTokenRequest
from batchctl.v1.token_service_pb2_grpc import TokenServiceStub
from faults import files, kills, logs, workloads
from harness.conditions import proc_file
from harness.users import UIDS


def _by(user, workload):
    """The workload, with a token of that OS user. Every run must have left its file as that user."""

    def run(load, chance):
        def create_token(stub):  # Under a new name each time, as the last secret may have been lost.
            return stub.CreateToken(CreateTokenRequest(name=load.new_name(), os_user=user)).secret

        theirs, job_ids = copy.copy(load), []
        theirs.retry = load.retry
        theirs.acknowledged = lambda job_id, name: (job_ids.append(job_id), load.acknowledged(job_id, name))
        token = load.over_tcp(TokenServiceStub, create_token)
        with Client(home=load.rig.home.path, start_server=False, token=token) as theirs.client:
            workload(theirs, chance)
        owners = {path.stat().st_uid for job_id in job_ids for path in load.rig.runs.glob(f"{job_id}.*")}
        assert owners <= {UIDS[user]}, f"one of the jobs {job_ids} ran as another user than {user}"

    run.__name__ = f"{workload.__name__} by {user}"
    return run


def kill_runner_of_a_user(rig, chance):
    kills.kill_any_runner(rig, chance, lambda pid: b"\nUid:\t0\t" not in proc_file(pid, "status"))


KILLS = {"server": kills.kill_server, "server and runners": kills.kill_both, "a user's runner": kill_runner_of_a_user}
WORKLOADS = [
    workloads.single_job,
    *(_by("ann", one) for one in (workloads.array_of_short_tasks, logs.logs, logs.log_follower, workloads.cancel)),
    *(
        _by("bob", one)
        for one in (workloads.retries, workloads.dependency, workloads.hold, files.outputs, files.artifacts)
    ),
]
