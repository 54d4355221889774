"""A server's dashboard, as a program that is no browser sees it."""

import html
import http.client
import re
from contextlib import closing, contextmanager
from typing import ClassVar, NamedTuple
from urllib.parse import urlsplit

from batchctl.v1.admin_service_pb2 import GetServerRequest
from harness.conditions import WAIT_TIMEOUT, until


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def html(self):
        return self.data.decode()

    @property
    def text(self):
        """What a reader sees, on one line."""
        return " ".join(html.unescape(re.sub(r"<[^>]*>", "", self.html)).split())


class Dashboard:
    """Like the pages' scripts, it sends the key of a session along with its cookie."""

    _keys: ClassVar = {}

    def __init__(self, server, tls=None):
        self.url = server.admin.GetServer(GetServerRequest()).web_url.rstrip("/")
        self.address = urlsplit(self.url).netloc
        self._tls = tls

    @contextmanager
    def stream(self, path, method="GET", body=None, **headers):
        if self._tls:
            connection = http.client.HTTPSConnection(self.address, timeout=WAIT_TIMEOUT, context=self._tls)
        else:
            connection = http.client.HTTPConnection(self.address, timeout=WAIT_TIMEOUT)
        with closing(connection):
            headers.setdefault("x_batchctl_session", self._keys.get(headers.get("cookie")))
            sent = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
            connection.request(method, path, body, sent)
            with connection.getresponse() as response:
                if key := response.headers["x-batchctl-session"]:
                    self._keys[response.headers["set-cookie"].partition(";")[0]] = key
                yield response

    def get(self, path, method="GET", body=None, **headers):
        with self.stream(path, method, body, **headers) as response:
            return Reply(response.status, response.headers, response.read())

    def post(self, path, body=None, **headers):
        """As the dashboard's own scripts do."""
        return self.get(path, "POST", body, **{"origin": self.url, "x_batchctl_action": "1", **headers})

    def page(self, path, **headers):
        """Once nothing on it is behind."""
        reply = until(lambda: "data-behind" not in (reply := self.get(path, **headers)).html and reply)
        assert reply.status == 200, reply.text
        return reply

    def log_in(self, token):
        """Returns the cookie."""
        return self.post("/login", f"token={token}").headers["set-cookie"].partition(";")[0]
