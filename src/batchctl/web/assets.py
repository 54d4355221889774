"""Serves the scripts and styles. Their paths hold a hash of them all, so browsers keep them until an upgrade."""

import hashlib
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    path.name: (path.read_bytes(), _TYPES[path.suffix])
    for path in sorted(Path(__file__).with_name("static").iterdir())
    if path.suffix in _TYPES
}
PREFIX = f"/static/{hashlib.sha256(b''.join(content for content, _ in _FILES.values())).hexdigest()[:12]}"


async def _asset(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _FILES:
        raise HTTPException(404)
    content, kind = _FILES[name]
    return Response(content, media_type=kind, headers={"cache-control": "max-age=31536000, immutable"})


ROUTES = [Route(f"{PREFIX}/{{name}}", _asset)]  # For anybody: the page that asks for a token needs them.
