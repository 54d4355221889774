"""An HTTP server on loopback that takes notices."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from harness.conditions import until

SILENCE = None  # in place of a status: no answer until the receiver is closed


class Post(NamedTuple):
    path: str
    headers: dict
    body: bytes
    status: int | None

    @property
    def id(self):
        return self.headers["webhook-id"]

    @property
    def json(self):
        return json.loads(self.body)


class Receiver:
    def __init__(self, answer=lambda headers: 200, tls=None):
        """`answer` gives the status for a request. A redirect leads back here. `tls` is an SSLContext."""
        self.answer = answer
        self.posts = []
        self._closed = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                headers = {key.lower(): value for key, value in self.headers.items()}
                length = int(headers.get("content-length", 0))
                if len(body := self.rfile.read(length)) < length:  # The sender was killed.
                    return
                receiver.posts.append(Post(self.path, headers, body, status := receiver.answer(headers)))
                if status is SILENCE:
                    receiver._closed.wait()
                    return
                self.send_response(status)
                self.send_header("location", "/elsewhere")
                self.send_header("content-length", "0")
                self.end_headers()

            do_GET = do_POST

            def handle(self):
                with suppress(ConnectionError):
                    super().handle()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}/hook/s3cret"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def wait_for(self, count):
        until(lambda: len(self.posts) >= count)
        return self.posts[count - 1]

    def close(self):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
