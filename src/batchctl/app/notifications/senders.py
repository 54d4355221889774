"""Checks a notifier's URL, and sends one message to it: as a signed webhook, or through Apprise.

These functions block. A URL is a secret, so no error repeats it, or what a library or a receiver said of it.
"""

import base64
import hmac
import http.client
import logging
import re
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit, urlunsplit

from batchctl import __version__
from batchctl.app.notifications.messages import Message
from batchctl.errors import Invalid, quoted
from batchctl.store.notifiers import Notifier

if TYPE_CHECKING:
    from apprise import Apprise

TIMEOUT = 10.0  # for the connection, and then for the whole answer
_LONGEST_URL = 4096
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{0,31})://", re.IGNORECASE | re.ASCII)
_PORTS = {"http": 80, "https": 443}
_SECRET_PREFIX = "whsec_"
_APPRISE_TYPES = {"succeeded": "success", "failed": "failure", "cancelled": "warning"}


class NotDelivered(Exception):
    """Its text is the cause, for the notifier's owner."""


def is_webhook(url: str) -> bool:
    return _scheme_of(url) in _PORTS


def target_of(url: str) -> str:
    """The part that may be shown. Apprise's URLs have tokens even in place of the host."""
    return f"{_scheme_of(url)}://{urlsplit(url).netloc.rpartition('@')[2] if is_webhook(url) else ''}"


def is_on_one_of(url: str, hosts: Collection[str]) -> bool:
    """Whether it is a webhook on one of these. A host that is listed without a port has its scheme's."""
    if not is_webhook(url):
        return False
    parts, usual = urlsplit(url), _PORTS[_scheme_of(url)]
    allowed = (urlsplit(f"//{host}") for host in hosts)
    return any((one.hostname, one.port or usual) == (parts.hostname, parts.port or usual) for one in allowed)


def check_form(url: str) -> None:
    if not _scheme_of(url):
        raise Invalid("url", "does not start with a scheme. Give one such as https://HOST/PATH or ntfy://TOPIC.")
    if len(url) > _LONGEST_URL:
        raise Invalid("url", f"has {len(url):,} characters, and the limit is {_LONGEST_URL:,}.")
    if not url.isprintable() or (is_webhook(url) and (" " in url or not url.isascii())):
        raise Invalid("url", "has a space or another character that a URL cannot have. Write it as %XX.")
    if is_webhook(url) and not _has_host_and_port(url):
        raise Invalid("url", "has no valid host and port. Write it as https://HOST/PATH or https://HOST:PORT/PATH.")


def apprise_for(url: str) -> "Apprise":
    """Raises Invalid."""
    scheme = quoted(target_of(url))
    try:
        import apprise  # An extra, and slow to load.
    except ImportError:
        remedy = "Install it where the server runs, with `pip install 'batchctl[notify]'`, or give an https URL."
        raise Invalid("url", f"{scheme} needs Apprise. {remedy}") from None
    logging.getLogger("apprise").propagate = False  # Its warnings quote URLs.
    # With a timeout of its own it would use a thread that delays the server's exit. Its sockets have timeouts anyway.
    asset = apprise.AppriseAsset(app_id="batchctl", async_mode=False, service_timeout=0, http_redirects=False)
    if (service := apprise.Apprise.instantiate(url, asset)) is None:
        raise Invalid("url", f"Apprise knows no service {scheme}, or cannot read the rest. Its manual has each form.")
    service.redirects = False  # whatever the URL asks for
    return apprise.Apprise([service], asset)


def new_secret() -> str:
    return _SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def send(notifier: Notifier, delivery_id: str, message: Message) -> None:
    """Raises NotDelivered."""
    if is_webhook(notifier.url):
        _post(notifier.url, message.payload, _signed_headers(notifier.secret, delivery_id, message.payload))
        return
    try:
        apprise = apprise_for(notifier.url)
    except Invalid as error:  # The extra may have been removed since.
        raise NotDelivered(error.problem) from None
    kind = _APPRISE_TYPES.get(message.notice.type, "info")
    # Declared as text, it is escaped for the services that take HTML or Markdown.
    result = apprise.notify(message.text, message.title, kind, body_format="text")
    if not result:
        cause = _cause_in(" ".join(entry.message for entry in result.logs()))
        raise NotDelivered(f"{cause}. `apprise -v -b test URL` shows more")


def _cause_in(apprise_log: str) -> str:
    """Its text can have parts of the URL, so none of it is repeated."""
    if status := re.search(r"error=([3-5]\d\d)\b", apprise_log):
        return _describe(int(status[1]))
    return "the connection failed" if "connection error" in apprise_log.lower() else "Apprise could not deliver it"


def _describe(status: int) -> str:
    return f"HTTP {status}, a redirect, which is not followed" if 300 <= status < 400 else f"HTTP {status}"


def _has_host_and_port(url: str) -> bool:
    """An empty port, as from a variable that is not set, would send notices to another program."""
    try:
        parts = urlsplit(url)
        return bool((parts.hostname or "").encode("idna")) and parts.port != 0 and not parts.netloc.endswith(":")
    except ValueError:
        return False


def _scheme_of(url: str) -> str:
    return match[1].lower() if (match := _SCHEME.match(url)) else ""


def _signed_headers(secret: str, delivery_id: str, body: bytes) -> dict[str, str]:
    """As Standard Webhooks specifies. The time is that of this try, since receivers refuse an old one."""
    key, now = base64.b64decode(secret.removeprefix(_SECRET_PREFIX)), str(int(time.time()))
    signature = base64.b64encode(hmac.digest(key, f"{delivery_id}.{now}.".encode() + body, "sha256")).decode()
    return {"webhook-id": delivery_id, "webhook-timestamp": now, "webhook-signature": f"v1,{signature}"}


def _post(url: str, body: bytes, headers: dict[str, str]) -> None:
    parts = urlsplit(url)
    headers = headers | {"content-type": "application/json", "user-agent": f"batchctl/{__version__}"}
    headers["via"] = "1.1 batchctl"  # Otherwise our own port would take the request for one by the server's user.
    if parts.username:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    host, port = parts.hostname or "", parts.port or _PORTS[parts.scheme]
    connection = (
        http.client.HTTPSConnection(host, port, timeout=TIMEOUT, context=_tls())
        if parts.scheme == "https"
        else http.client.HTTPConnection(host, port, timeout=TIMEOUT)
    )
    try:
        with closing(connection):
            connection.request("POST", urlunsplit(("", "", parts.path or "/", parts.query, "")), body, headers)
            with _time_limited(connection.sock), connection.getresponse() as response:
                status = response.status
    except TimeoutError:
        raise NotDelivered(f"no answer within {TIMEOUT:g} seconds") from None
    except ssl.SSLCertVerificationError as error:
        raise NotDelivered(f"its certificate is not trusted: {error.verify_message}") from None
    except OSError as error:
        raise NotDelivered(error.strerror or "the receiver closed the connection") from None
    except http.client.HTTPException:
        raise NotDelivered("the answer was not HTTP") from None
    if not 200 <= status < 300:
        raise NotDelivered(_describe(status))


@contextmanager
def _time_limited(connection: socket.socket) -> Iterator[None]:
    """A socket's own timeout starts anew with each byte, so it would never end an answer that trickles."""
    is_late = threading.Event()

    def cut() -> None:
        is_late.set()
        with suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # TLS's own method is not safe in another thread.

    timer = threading.Timer(TIMEOUT, cut)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if is_late.is_set():
            raise TimeoutError


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
