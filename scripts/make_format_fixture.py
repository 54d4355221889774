"""Writes the home of the present format, which tests/store/test_formats.py opens. Run it when a format changes.

    unshare --user --map-root-user --uts scripts/dev.sh python scripts/make_format_fixture.py

The namespace lets it name the node, so that the fixture holds nothing of the machine that made it.
"""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import grpc
from google.cloud import batch_v1
from google.cloud.batch_v1.services.batch_service.transports import BatchServiceGrpcTransport

from batchctl import Client
from batchctl.home import Home
from batchctl.store import connections, tables
from batchctl.v1.pool_service_pb2 import POOL_STATE_ASLEEP

FIXTURE = Path(__file__).parents[1] / f"tests/store/formats/{tables.REVISION}"
WORKER = "while echo next >&3 && read -r task <&3; do echo pooled; echo done >&3; done"


def command(*words: str) -> str:
    return subprocess.check_output(["batchctl", *words], text=True).strip()


def submit_as_google() -> None:
    job = batch_v1.Job(task_groups=[{"task_spec": {"runnables": [{"script": {"text": "true"}}]}}])
    with grpc.insecure_channel(command("address")) as channel:
        client = batch_v1.BatchServiceClient(transport=BatchServiceGrpcTransport(channel=channel))
        client.create_job(parent="projects/demo/locations/here", job_id="cloud", job=job)


def fill(client: Client, workdir: str) -> None:
    client.submit("echo hello", name="succeeded", labels={"team": "vision"}).wait()
    line = 'echo "$BATCH_INPUT $RATE $KEY"; [ $BATCH_INPUT = a ]'
    options = {"task_env": [{"RATE": 1}, {"RATE": 2}], "secrets": {"KEY": "k"}, "retries": 1, "retry_delay": 0}
    client.submit(line, inputs=["a", "b"], setup="true", **options).wait()
    held = client.submit("echo $BATCH_TASK_INDEX", array=3, hold=True, named_resources={"downloads": 1})
    held.cancel(task=1)
    client.submit("echo after", after=(held, "finished"))
    client.submit("echo kept > result.txt", workdir=workdir, artifacts=["result.txt"]).wait()
    client.submit_pipeline({"first": {"run": "true"}, "second": {"run": "false", "after": "first"}}).wait()
    pool = client.create_pool("warm", ["sh", "-c", WORKER], size=1, idle_timeout=0.2)
    client.submit(pool="warm").wait()
    while (now := pool.get()).state != POOL_STATE_ASLEEP or now.workers:
        time.sleep(0.1)
    submit_as_google()
    command("wait", "last")
    unreported = client.submit("echo started; sleep 1; exit 7", hold=True)
    fill_with_what_format_2_adds(client, Path(workdir, "code"))
    unreported.release()  # Its result will be in the runner's journal only.
    next(unreported.logs(follow=True))


def fill_with_what_format_2_adds(client: Client, code: Path) -> None:
    code.mkdir()
    (code / "score.sh").write_text("""echo '{"score": '$n'}' > "$BATCH_RESULT"\n""")
    client.submit(["sh", "score.sh"], upload=code, grid={"n": "1..2"}).wait(check=True)
    client.submit(["cat", "score.sh"], upload=code, hold=True)
    client.create_schedule("yearly", "echo fired", cron="0 0 1 1 *").pause()
    client.create_service("idle", "sleep 600", ready_exec="true", replicas=0)
    command("limit", "set", "ann", "--queued", "100")
    command("notifier", "create", "ops", "http://127.0.0.1:9/")


def main() -> None:
    socket.sethostname("node")
    with tempfile.TemporaryDirectory() as directory:
        home = Home(Path(directory, "home"))
        os.environ["BATCHCTL_HOME"] = str(home.path)
        home.create()
        (home.path / "config.toml").write_text('listen = "127.0.0.1:0"\nweb = "off"\n')
        command("resource", "set", "downloads", "2")
        token = command("token", "create", "ann", "--trusted")
        with Client(command("address"), token=token) as client:  # Over TCP, it sends no environment.
            fill(client, directory)
        os.kill(int(home.server_pid()), signal.SIGKILL)
        while not any('"exit_code":7' in journal.read_text() for journal in home.runners.glob("*/journal")):
            time.sleep(0.1)
        shutil.rmtree(FIXTURE, ignore_errors=True)
        sockets = "socket", "transfers"
        leave_out = shutil.ignore_patterns("batchctl.db*", "config.toml", "*.lock", "server.*", "scripts", *sockets)
        shutil.copytree(home.path, FIXTURE / "home", ignore=leave_out)
        connections.copy(home.database, FIXTURE / "home" / home.database.name)
        (FIXTURE / "token").write_text(f"{token}\n")


if __name__ == "__main__":
    main()
