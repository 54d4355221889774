"""Keeps other sites out. Their scripts run in the user's browser, and so connect as the user."""

import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request

from batchctl.core.errors import Forbidden

# Our scripts send it. Another origin's would have to ask leave first, and we give none.
_ACTION_HEADER = "x-batchctl-action"

RESPONSE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def check(request: Request) -> None:
    """All that another origin may do is link to a page."""
    headers, is_reading = request.headers, request.method in ("GET", "HEAD")
    is_ours = headers.get("sec-fetch-site", "none") in ("same-origin", "none")
    is_link = is_reading and headers.get("sec-fetch-dest") == "document"
    origin = headers.get("origin")
    if not (is_ours or is_link) or (origin is not None and origin.partition("://")[2] != headers.get("host")):
        raise Forbidden("this request comes from another site. If that is your proxy, let it pass `Host` on unchanged.")
    if not is_reading and (origin is None or _ACTION_HEADER not in headers):
        raise Forbidden("only the dashboard's own pages may act here. Programs use the gRPC API.")


def is_called_by_address(request: Request) -> bool:
    """Any site can make its own name lead here, and is then of one origin with us. It cannot do so with these."""
    try:
        host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
        return host == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False
