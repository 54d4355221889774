"""Renders the templates, and serves the scripts and styles. Every value is escaped: no template marks one as safe."""

import hashlib
from pathlib import Path

import jinja2
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from batchctl import units
from batchctl.core.model.principal import Role
from batchctl.web import charts, formatting
from batchctl.wire_text import to_wire

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {
    path.name: (path.read_bytes(), _TYPES[path.suffix])
    for path in sorted(Path(__file__).with_name("static").iterdir())
    if path.suffix in _TYPES
}
# The path has a hash of all the files, so browsers can cache them until an upgrade.
_PREFIX = f"/static/{hashlib.sha256(b''.join(content for content, _ in _FILES.values())).hexdigest()[:12]}"

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(static=_PREFIX, Role=Role, SPANS=charts.SPANS)
_ENVIRONMENT.filters.update(
    size=units.size,
    number=units.number,
    hours=lambda seconds: units.hours(seconds / 3600),
    counted=units.count,
    duration=formatting.duration,
    moment=formatting.moment,
    spoken=formatting.spoken,
    sentence=formatting.sentence,
    shape=formatting.shape,
    job_title=formatting.title,
    job_state=formatting.job_state,
    task_progress=formatting.task_progress,
    percent=formatting.percent,
    task_counts=formatting.task_counts,
    stacked=charts.stacked,
    shortened=lambda text, length: _ENVIRONMENT.call_filter("truncate", text, [length, True, "…"]),
    to_wire=to_wire,
)
_ENVIRONMENT.globals["parts"] = _ENVIRONMENT.get_template("parts.html").module


def render(template: str, status: int, **values: object) -> HTMLResponse:
    page = _ENVIRONMENT.get_template(template).render(values)
    return HTMLResponse(page.encode(errors="backslashreplace"), status)  # A user's text need not be UTF-8.


async def _asset(request: Request) -> Response:
    if (name := request.path_params["name"]) not in _FILES:
        raise HTTPException(404)
    content, kind = _FILES[name]
    return Response(content, media_type=kind, headers={"cache-control": "max-age=31536000, immutable"})


ROUTES = [Route(f"{_PREFIX}/{{name}}", _asset)]  # Open to all, as the login page needs them.
