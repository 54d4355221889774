"""What was granted and used over a span of time: in charts, and by user, name or label. And users' limits."""

import time
from collections.abc import Sequence

from starlette.responses import Response

from batchctl.api.auth import for_readers
from batchctl.app.monitoring.usage_reports import Group, Span, grouping_from
from batchctl.core.accounting import HOUR, Usage
from batchctl.spec.spec import MILLI
from batchctl.web.charts import Columns
from batchctl.web.request import PageRequest, route

_DAY = 24 * HOUR
# How many columns each span has, and how long each is.
_SPANS = {"24h": (24, HOUR), "7d": (28, 6 * HOUR), "30d": (30, _DAY), "90d": (90, _DAY), "1y": (52, 7 * _DAY)}
_DEFAULT_SPAN = "30d"
_PAGE_SIZE = 50


@for_readers
async def show(request: PageRequest) -> Response:
    label = request.text("label")
    grouping = grouping_from(f"label:{label}" if label else request.text("by"))
    span = _span_until_now(*request.choice("since", _SPANS, _SPANS[_DEFAULT_SPAN]))
    groups = request.latest(await request.app.usage_reports.cached_report(span, grouping, request.by)) or []
    periods = _totals_by_period(groups, span)
    shown, later = request.page_of(groups, _PAGE_SIZE)
    charts = {
        "CPU": Columns.from_periods([(name, one.cpus_granted / HOUR, one.cpus_used / HOUR) for name, one in periods]),
        "GPU": Columns.from_periods([(name, one.gpus_granted / HOUR, one.gpus_used / HOUR) for name, one in periods]),
    }
    return request.render(
        "usage.html",
        spans=list(_SPANS),
        since=request.text("since") or _DEFAULT_SPAN,
        grouping=grouping,
        charts=charts,
        period_names=[name for name, _ in periods],
        total=Usage.total(usage for _, usage in periods),
        groups=shown,
        later=later,
    )


def _span_until_now(periods: int, length: int) -> Span:
    """The end is rounded up to a whole period or to the server's midnight, so that viewers share one cached scan."""
    step, offset = min(length, _DAY), time.localtime().tm_gmtoff
    until = ((time.time() + offset) // step + 1) * step - offset
    return Span(until - periods * length, until, periods)


def _totals_by_period(groups: Sequence[Group], span: Span) -> list[tuple[str, Usage]]:
    """The label of each period, with the usage of all groups in it."""
    totals = [Usage() for _ in range(span.periods)]
    for group in groups:
        for number, usage in group.periods.items():
            totals[number].add(usage)
    pattern = "%b %d" if span.period >= _DAY else "%b %d %H:%M"
    return [(time.strftime(pattern, time.localtime(span.start_of(n))), total) for n, total in enumerate(totals)]


@for_readers
async def show_limits(request: PageRequest) -> Response:
    return request.render("limits.html", limits=await request.app.limits.all(), MILLI=MILLI)


ROUTES = [route("/usage", show), route("/limits", show_limits)]
