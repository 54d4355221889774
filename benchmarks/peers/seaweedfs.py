"""A real S3 server, for a process that `isolation` has given a network of its own."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.isolation import ROOT

PROGRAM = ROOT / ".tools/seaweedfs/bin/weed"
BUCKET = "benchmark"
_KEY, _SECRET, _ENDPOINT = "benchmark", "not-a-secret", "http://127.0.0.1:8333"
_OPTIONS = ("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-admin.ui=false", "-webdav=false")


@contextmanager
def serving(directory: Path) -> Iterator[None]:
    """Makes BUCKET, and sets this process's variables so that obstore and batchctl find it."""
    user = {"name": _KEY, "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (directory / "users.json").write_text(json.dumps({"identities": [user]}))
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=_KEY, AWS_SECRET_ACCESS_KEY=_SECRET, AWS_ENDPOINT_URL=_ENDPOINT)
    command = [PROGRAM, "mini", f"-dir={directory}", f"-s3.config={directory}/users.json", *_OPTIONS]
    signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{_KEY}:{_SECRET}"]
    environment = {"TMPDIR": str(directory)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while subprocess.call(["curl", "-sf", *signed, "-X", "PUT", f"{_ENDPOINT}/{BUCKET}"]):
                assert process.poll() is None, "SeaweedFS did not start"
                time.sleep(0.1)
            yield
        finally:
            process.kill()
