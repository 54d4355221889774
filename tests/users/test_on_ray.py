"""On Ray, a job runs as its submitter where the node can do that, and otherwise fails by name."""

import pytest

from batchctl import Client
from harness.clusters import Network
from harness.users import UIDS, TeamServer


@pytest.mark.xdist_group("one Ray")
def test_a_node_runs_jobs_as_their_users_or_says_why_not(machine, tmp_path):
    own = machine.home_of("ann") / "on-ray"
    with Network() as network:
        options = ("--engine", "ray", "--set", f"shared_paths={machine.directory}")
        server = TeamServer(machine, tmp_path, *options, under=network.enter, is_open=False)
        before = machine.passwd.read_text()
        try:
            with Client(home=server.home, token=server.new_token("ann", os_user="ann")) as ann:
                line = "id -Gn; echo 1 > $BATCH_OUTPUT; echo 2 > ray.txt"
                job = ann.submit(line, workdir=own.parent, output_dir=own, artifacts=["ray.txt"])
                assert not job.wait().failure.message
                assert (b"".join(job.logs()), [one.path for one in job.artifacts()]) == (b"ann ml\n", ["ray.txt"])
                assert {path.stat().st_uid for path in (own, own / "0")} == {UIDS["ann"]}
                assert server.output_of("id -un") == "root\n"

                job = ann.submit("true", workdir=own.parent, hold=True)
                machine.passwd.write_text(before.replace("ann:x", "anne:x"))
                job.release()
                failure = job.wait().failure.message
                assert f"the node {server.nodes()[0].name} cannot run jobs as ann" in failure
        finally:
            machine.passwd.write_text(before)
            server.close()
