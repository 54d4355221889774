"""Renders templates. Everything is escaped, and no template marks a value as safe."""

from pathlib import Path

import jinja2
from starlette.responses import HTMLResponse

from batchctl import units
from batchctl.core.jobs.dependencies import VERBS
from batchctl.ostext import to_wire
from batchctl.store.tokens import Role
from batchctl.web import assets, charts, words

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(static=assets.PREFIX, Role=Role, VERBS=VERBS, SPANS=charts.SPANS)
_ENVIRONMENT.filters.update(
    size=units.size,
    number=units.number,
    counted=units.count,
    duration=words.duration,
    moment=words.moment,
    spoken=words.spoken,
    sentence=words.sentence,
    shape=words.shape,
    job_title=words.title,
    job_state=words.job_state,
    percent=words.percent,
    task_counts=words.task_counts,
    stacked=charts.stacked,
    to_wire=to_wire,
)


def render(template: str, status: int, **values: object) -> HTMLResponse:
    page = _ENVIRONMENT.get_template(template).render(values)
    return HTMLResponse(page.encode(errors="backslashreplace"), status)  # A user's text need not be UTF-8.
