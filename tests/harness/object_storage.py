"""A real S3 server, SeaweedFS, and a proxy through which tests reach it and make it misbehave."""

import http.client
import json
import os
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import outside
from harness.conditions import until

KEY, SECRET, BUCKET = "tester", "hush-hush", "bucket"
UPPER = 'tr a-z A-Z < "$BATCH_INPUT" > "$BATCH_OUTPUT"'
_PROGRAM = outside.ROOT / ".tools/seaweedfs/bin/weed"
_USERS = {"identities": [{"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}]}
# It has a /tmp of its own, since it makes sockets there whose names are fixed. That may hide the program.
_START = f"""
exec 9<"$1" && "$2" link set lo up && mount -t tmpfs none /tmp && cd /tmp && echo '{json.dumps(_USERS)}' > users.json &&
exec /proc/self/fd/9 mini -dir=/tmp -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -admin.ui=false \
    -webdav=false -s3.port.iceberg=0 -s3.config=users.json -s3.localSocket=/tmp/s3.sock
"""


class SeaweedFs:
    """Runs in a network that has nothing but loopback. Its Unix socket is the only way in.

    Version 4.18 takes only one upload in its first 15 seconds. The one before it has no markers for folders.
    """

    def __init__(self):
        if not _PROGRAM.exists():
            pytest.skip("needs SeaweedFS: run scripts/install_peers.sh")
        unshare = ["unshare", "--net", "--mount", *["--map-root-user"] * bool(os.geteuid())]
        self._process = subprocess.Popen(
            [*unshare, "sh", "-c", _START, "sh", _PROGRAM, outside.program("ip")],
            env={"PATH": os.defpath},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.socket = f"/proc/{self._process.pid}/root/tmp/s3.sock"
        until(lambda: self.request("PUT", "") is not None)

    def request(self, method, path):
        """With curl, which sends what obstore would refuse to. Returns the body, or None after an error."""
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"]
        command = [outside.program("curl"), "-sf", "--noproxy", "*", "--unix-socket", self.socket, *signed]
        done = subprocess.run(
            [*command, "-X", method, f"http://localhost/{BUCKET}{path}"], capture_output=True, check=False
        )
        return None if done.returncode else done.stdout.decode()

    def close(self):
        assert self._process.poll() is None, f"SeaweedFS has exited by itself, with code {self._process.returncode}"
        self._process.kill()
        self._process.wait()


class Proxy(ThreadingHTTPServer):
    """`requests` has the method and path of each. `fault` may return a status and a body to answer one with instead."""

    request_queue_size = 128
    HANG_UP = (0, "")

    def __init__(self, socket_path, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.socket_path, self.url = socket_path, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.header_values = [], set()
        self.fault = lambda method, path: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        """A client may hang up at any time."""

    def close(self):
        self.shutdown()
        self.server_close()


def error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>So says the test.</Message></Error>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _pass_on(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        self.server.header_values.update(self.headers.values())
        if fault := self.server.fault(self.command, self.path):
            status, data, headers = fault[0], fault[1].encode(), {}
        else:
            status, data, headers = self._ask(body)
        if not status:
            self.close_connection = True
            return
        self.send_response_only(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def _ask(self, body):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(self.server.socket_path)
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            return response.status, response.read(), dict(response.getheaders())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _pass_on

    def log_message(self, *_):
        pass
