"""A job's spec, as a native job file."""

import asyncio

from starlette.responses import Response

from batchctl.api.access import for_readers
from batchctl.api.specs import spec_to
from batchctl.core.specs.spec import JobSpec
from batchctl.jobfiles import writer
from batchctl.jobfiles.after import After
from batchctl.jobfiles.errors import Place
from batchctl.jobfiles.job import Job
from batchctl.web.pages import frame
from batchctl.web.visits import Visit, route


@for_readers
async def show(visit: Visit) -> Response:
    job = frame.job_of(visit)
    spec = visit.app.queries.current_spec(job)
    return await frame.render(visit, "spec.html", job, text=await asyncio.to_thread(_as_file, spec))


def _as_file(spec: JobSpec) -> str:
    """By way of the API's message, which leaves out whatever is write-only."""
    message = spec_to(spec)
    message.ClearField("after")
    after = [After(str(other.job_id), other.condition) for other in spec.policy.after]
    return writer.write([Job(Place(), message, after)])


ROUTES = [route("/jobs/{job_id}/spec", show)]
