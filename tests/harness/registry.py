"""An image made of this machine's BusyBox, and a registry on loopback that serves it. No test pulls from elsewhere."""

import base64
import functools
import gzip
import hashlib
import io
import json
import platform
import re
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import outside

USERNAME, PASSWORD = "me", "hush, $(hush)"
CONFIG = {
    "Entrypoint": ["/bin/env", "VIA=entrypoint"],
    "Cmd": ["echo", "its own command"],
    "Env": ["PATH=/bin", "OF_IMAGE=yes", "EITHER=image"],
    "WorkingDir": "/srv",
}
_TYPE = "application/vnd.oci.image"


def _tar(entries):
    """Bytes are a file, a string is a link, and None is a directory."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(content, bytes):
                entry.size = len(content)
            else:
                entry.type, entry.linkname = (tarfile.SYMTYPE, content) if content else (tarfile.DIRTYPE, "")
            tar.addfile(entry, io.BytesIO(content) if entry.size else None)
    return packed.getvalue()


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@functools.cache
def _image():
    busybox = outside.program("busybox")
    links = {f"bin/{name}": "busybox" for name in subprocess.check_output([busybox, "--list"], text=True).split()}
    layer = _tar({**dict.fromkeys(["bin", "srv", "tmp", "root"]), **links, "bin/busybox": Path(busybox).read_bytes()})
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    layers = {"type": "layers", "diff_ids": [_digest(layer)]}
    return json.dumps({"architecture": architecture, "os": "linux", "config": CONFIG, "rootfs": layers}).encode(), layer


def archive():
    """As `docker save` writes it."""
    config, layer = _image()
    manifest = [{"Config": "config.json", "RepoTags": ["localhost/saved:latest"], "Layers": ["layer.tar"]}]
    return _tar({"config.json": config, "layer.tar": layer, "manifest.json": json.dumps(manifest).encode()})


class Registry(ThreadingHTTPServer):
    """Every repository holds the image, but that `missing` has none, `limited` is past its rate, `private` needs a
    login, and `slow` answers only once `is_open` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.requests = []
        self.is_open = threading.Event()
        config, layer = _image()
        parts = {"config.v1+json": config, "layer.v1.tar+gzip": gzip.compress(layer, 1)}
        self.blobs = {_digest(data): data for data in parts.values()}
        first, second = ({"mediaType": f"{_TYPE}.{k}", "digest": _digest(v), "size": len(v)} for k, v in parts.items())
        manifest = {"schemaVersion": 2, "mediaType": f"{_TYPE}.manifest.v1+json", "config": first, "layers": [second]}
        self.manifest = json.dumps(manifest).encode()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def image(self, repository="busybox"):
        return f"{self.address}/{repository}:1"

    def asked_for(self, part):
        return [path for path in self.requests if part in path]

    def handle_error(self, request, client_address):
        """Clients try TLS first, and are cancelled half way."""

    def close(self):
        self.is_open.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        if self.rfile.peek(1)[:1] == b"\x16":  # A TLS greeting, which has no end of line to wait for.
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        self.server.requests.append(self.path)
        match = re.fullmatch(r"/v2/(.+)/(manifests|blobs)/(.+)", self.path)
        repository, kind, name = match.groups() if match else ("", "", "")
        proof = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
        if repository.startswith("slow"):
            self.server.is_open.wait()
        if not match or (repository.startswith("private") and self.headers["Authorization"] != f"Basic {proof}"):
            self._refuse(401, "UNAUTHORIZED", "authentication required")
        elif repository == "missing":
            self._refuse(404, "MANIFEST_UNKNOWN", "manifest unknown")
        elif repository == "limited":
            self._refuse(429, "TOOMANYREQUESTS", "You have reached your pull rate limit")
        elif kind == "manifests":
            self._send(200, self.server.manifest, f"{_TYPE}.manifest.v1+json")
        else:
            self._send(200, self.server.blobs[name], "application/octet-stream")

    do_HEAD = do_GET

    def _refuse(self, status, code, message):
        self._send(status, json.dumps({"errors": [{"code": code, "message": message}]}).encode(), "application/json")

    def _send(self, status, body, content_type):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", _digest(body))
        self.send_header("WWW-Authenticate", 'Basic realm="tests"')
        self.send_header("Retry-After", "0")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
