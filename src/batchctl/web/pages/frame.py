"""What all the pages of one job have at their top."""

from starlette.responses import Response

from batchctl.core.records import Job
from batchctl.web.visits import Visit


def job_of(visit: Visit) -> Job:
    return visit.app.queries.job(visit.number("job_id"))


async def render(visit: Visit, template: str, job: Job, **values: object) -> Response:
    """For a template that extends job_frame.html."""
    queries = visit.app.queries
    return visit.render(
        template,
        job=job,
        view=queries.view(job.id),
        spec=queries.spec(job.id),
        wait=queries.wait_reason(job.id),
        end=(await visit.app.summaries.expected_ends([job])).get(job.id),
        first_task=visit.app.summaries.first_task(job),
        **values,
    )
