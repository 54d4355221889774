"""Plays Docker's engine to the real `docker` client. A test says how each container ends, or has it run."""

import base64
import json
import os
import re
import shlex
import struct
import subprocess
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qs, parse_qsl, urlsplit

from batchctl.runner.processes import proc
from harness import outside, registry
from harness.conditions import until

# What the engine answers to a pull of these repositories.
_PULL_ERRORS = {
    "missing": (404, "manifest for missing:1 not found: manifest unknown: manifest unknown"),
    "hidden": (404, "pull access denied for hidden, repository does not exist or may require 'docker login'"),
    "limited": (500, "toomanyrequests: You have reached your pull rate limit"),
}


@dataclass
class Container:
    name: str
    request: dict
    state: dict = field(default_factory=lambda: {"Status": "created", "ExitCode": 0})
    signals: list = field(default_factory=list)
    output: bytes = b""
    has_ended: threading.Event = field(default_factory=threading.Event)
    process: subprocess.Popen | None = None

    @property
    def env(self):
        """A name with no value unsets the image's variable."""
        entries = (entry.partition("=") for entry in self.request["Env"] or ())
        return {name: value if equals else None for name, equals, value in entries}

    def start_in(self, root):
        """Runs it as root, with its mounts, in a PID namespace of its own and with `root` for its image."""
        host, init = self.request["HostConfig"], outside.program("catatonit")
        binds = {"/.init": init, "/dev": "/dev", **{one["Target"]: one["Source"] for one in host["Mounts"]}}
        commands = [["mkdir", "-p", f"{root}/proc"], ["mount", "-t", "proc", "proc", f"{root}/proc"]]
        for target, source in binds.items():
            point = f"{root}{target}"
            commands += [["mkdir", "-p", point]] if os.path.isdir(source) else [["install", "-D", "/dev/null", point]]
            commands += [["mount", "--rbind", source, point]]
        env = [f"{name}={value}" for name, value in self.env.items()]
        argv = [*(["/.init", "--"] if host.get("Init") else []), *self.request["Entrypoint"], *self.request["Cmd"]]
        chroot = [outside.program("chroot"), str(root)]
        commands.append(["exec", "env", "--default-signal", "-i", "PATH=/bin:/usr/bin", *env, *chroot, *argv])
        self.process = subprocess.Popen(
            ["unshare", "--pid", "--mount", "--kill-child", "sh", "-c", " && ".join(map(shlex.join, commands))],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        return self.process.stdout

    def end_with_its_process(self):
        """Returns the rest of its output."""
        with self.process:
            output = self.process.stdout.read()
        self.end(self.process.returncode)
        return output.decode()

    def signal(self, number):
        self.signals.append(number)
        for member in proc.trees([self.process.pid]) if self.process else ():
            if member.parent == self.process.pid:
                proc.send(member, int(number))

    def end(self, code=0, output=b"", **state):
        self.output, self.state = output, {"Status": "exited", "ExitCode": code, **state}
        self.has_ended.set()


class Engine(ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path):
        super().__init__(str(path), _Handler)
        self.host = f"unix://{path}"
        self.info = {"ServerVersion": "28.0.0", "MemoryLimit": True, "CpuCfsQuota": True}
        self.containers, self.images, self.logins = {}, set(), []
        self.networks, self.changes, self.execs = {}, [], {}
        self.start_error = None
        self.images_have_a_shell = False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def running(self):
        """Waits for a container that runs."""
        return until(lambda: [one for one in list(self.containers.values()) if one.state["Status"] == "running"])[0]

    def remove(self, name):
        container = self.containers.pop(name)
        if container.process:
            container.process.kill()
        if not container.has_ended.is_set():
            container.end(137)

    def handle_error(self, request, client_address):
        """Clients are killed half way."""

    def close(self):
        for name in list(self.containers):
            self.remove(name)
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, engine = urlsplit(self.path), self.server
        path, query = re.sub(r"^/v[\d.]+", "", url.path), dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if path in ("/_ping", "/info"):
            self._send(200, engine.info)
        elif path == "/containers/create":
            engine.containers[query["name"]] = Container(query["name"], json.loads(body))
            self._send(201, {"Id": query["name"]})
        elif path.endswith("/exec"):
            engine.execs[name := os.urandom(8).hex()] = json.loads(body)
            self._send(201, {"Id": name})
        elif path.startswith("/exec/"):
            self._on_exec(engine.execs[path.split("/")[2]], path.split("/")[3])
        elif path == "/commit":
            engine.images.add(query["repo"].rpartition("/")[2])
            engine.changes = parse_qs(url.query).get("changes", [])
            self._send(201, {"Id": "sha256:1"})
        elif path == "/networks/create":
            engine.networks[json.loads(body)["Name"]] = json.loads(body)
            self._send(201, {"Id": "1"})
        elif path.startswith("/networks/"):
            network = engine.networks[name := path.removeprefix("/networks/")]
            if self.command == "DELETE":
                del engine.networks[name]
            self._send(200, network)
        elif path == "/images/create":
            self._pull(f"{query['fromImage']}:{query['tag']}")
        elif path.startswith("/images/"):
            self._on_image(path.removeprefix("/images/").removesuffix("/json"))
        else:
            name, _, action = path.removeprefix("/containers/").partition("/")
            if name in engine.containers:
                self._on_container(engine.containers[name], action, query)
            else:
                self._send(404, {"message": f"No such container: {name}"})

    do_HEAD = do_POST = do_DELETE = do_GET

    def _on_exec(self, request, action):
        """Runs it on this machine, with no terminal."""
        if action in ("json", "resize"):
            self._send(200, request)
            return
        self.wfile.write(b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")
        env = dict(entry.split("=", 1) for entry in request["Env"] or ()) | {"PATH": os.defpath}
        stdin = self.connection if request["AttachStdin"] else subprocess.DEVNULL
        with subprocess.Popen(request["Cmd"], env=env, stdin=stdin, stdout=subprocess.PIPE) as process:
            while output := process.stdout.read1():
                self.wfile.write(output if request["Tty"] else struct.pack(">B3xI", 1, len(output)) + output)
        request["ExitCode"] = process.returncode if process.returncode >= 0 else 128 - process.returncode

    def _pull(self, image):
        self.server.logins.append(json.loads(base64.urlsafe_b64decode(self.headers["X-Registry-Auth"] or "e30=")))
        if error := _PULL_ERRORS.get(image.rpartition("/")[2].partition(":")[0]):
            self._send(error[0], {"message": error[1]})
        else:
            self.server.images.add(image)
            self._send(200, {"status": "Downloaded newer image"})

    def _on_image(self, name):
        if name not in self.server.images:
            self._send(404, {"message": f"No such image: {name}"})
        elif self.command == "DELETE":
            self.server.images.remove(name)
            self._send(200, [])
        else:
            self._send(200, {"Id": f"sha256:{'a' * 64}", "Config": registry.CONFIG})

    def _on_container(self, container, action, query):
        if self.command == "DELETE":
            self.server.remove(container.name)
            self._send(204)
        elif action == "json":
            self._send(200, {"Id": container.name, "State": container.state, "Config": {}, "HostConfig": {}})
        elif action == "start" and self.server.start_error:
            container.end(127, Status="created", Error=self.server.start_error)
            self._send(400, {"message": self.server.start_error})
        elif action == "start" and container.name.endswith("-shell"):
            container.end(0 if self.server.images_have_a_shell else 127)
            self._send(204)
        elif action == "start":
            container.state = {"Status": "running", "ExitCode": 0}
            self._send(204)
        elif action == "kill":
            container.signal(query["signal"])
            self._send(204)
        elif action == "wait":
            self._send(200)
            container.has_ended.wait()
            if container.request["HostConfig"].get("AutoRemove"):
                self.server.remove(container.name)
            self.wfile.write(json.dumps({"StatusCode": container.state["ExitCode"]}).encode())
        else:
            self.wfile.write(b"HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")
            container.has_ended.wait()
            self.wfile.write(struct.pack(">B3xI", 1, len(container.output)) + container.output)

    def _send(self, status, body=None):
        self.send_response(status)
        self.send_header("Api-Version", "1.43")
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if body is not None and self.command != "HEAD":
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass
