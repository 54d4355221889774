"""A service whose replicas run in containers."""

import batchctl
from harness import runtimes
from harness.conditions import WAIT_TIMEOUT


def test_a_replica_is_probed_inside_its_container_and_called_from_another(registry, tmp_path):
    serve = "touch /tmp/$BATCH_SERVICE-up; while true; do nc -l -p $BATCH_PORT -e echo hello; done"
    call = "until nc ${BATCH_SERVICE_BOXED%:*} ${BATCH_SERVICE_BOXED#*:} </dev/null 2>/dev/null; do sleep 0.05; done"
    with (
        runtimes.server_with(runtimes.apptainer(), tmp_path, {}) as server,
        batchctl.Client(home=server.home, start_server=False) as client,
    ):
        options = {"image": registry.image(), "workdir": tmp_path}
        service = client.create_service(
            "boxed", serve, ready_exec="test -e /tmp/boxed-up -a ! -e /usr/share", **options
        )
        service.wait(WAIT_TIMEOUT)
        assert server.output_of(call, needs=["boxed"], image=registry.image()) == "hello\n"
        service.delete()
