"""What a notice says: as JSON for programs, and as text for people."""

import json
import re
from datetime import UTC, datetime
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import asdict

from batchctl import units
from batchctl.app.jobs import failures
from batchctl.data.log_store import LogStore
from batchctl.store.notifiers import Notice
from batchctl.store.store import Store

_LINES = 10
_LONGEST_LINE = 300
_PAGES = {"job": "jobs/{}", "pipeline": "jobs/{}/pipeline", "service": "services/{}", "schedule": "schedules/{}"}
_COUNTED = {"job": "task", "pipeline": "job"}
_VERBS = {"cancelled": "was cancelled", "tested": "works"}
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# The starts of @everyone, <!channel> and [a](link). Some chat services act on them even in what they call plain text.
_CHAT_MARKUP = re.compile(r"(?<!\w)@(?=\S)|<(?=[!#])|\](?=\()")


class CommonestFailure(Struct, frozen=True):
    job_id: int
    message: str
    task_count: int
    task_index: int  # of the task that printed `last_lines`


class Message(Struct, frozen=True):
    notice: Notice
    link: str
    commonest: CommonestFailure | None
    last_lines: list[str]

    @property
    def title(self) -> str:
        notice = self.notice
        which = f"{notice.number} ({notice.name})" if notice.number and notice.name else notice.number or notice.name
        return _as_text(f"batchctl: {notice.subject} {which} {_VERBS.get(notice.type, notice.type)}")

    @property
    def text(self) -> str:
        notice, commonest, counts = self.notice, self.commonest, dict(self.notice.counts)
        lines = [f"User: {notice.user}"]
        if notice.schedule:
            lines.append(f"Schedule: {notice.schedule}")
        if counts:
            total = units.count(counts.pop("total"), _COUNTED[notice.subject])
            ends = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
            lines.append(f"{total}: {ends}" if ends else total)
        if notice.failure:
            lines.append(f"Failure: {notice.failure}")
        if commonest and (commonest.task_count > 1 or commonest.message not in notice.failure):
            lines.append(f"Commonest failure, in {units.count(commonest.task_count, 'task')}: {commonest.message}")
        if self.last_lines:
            lines.append(f"Last lines of task {commonest.task_index}:" if commonest else "Last lines:")
            lines += [f"  {line}" for line in self.last_lines]
        return "\n".join([*map(_as_text, lines), self.link]).rstrip()

    @property
    def payload(self) -> bytes:
        """In the form that Standard Webhooks recommends."""
        notice = self.notice
        data: dict[str, object] = {"name": notice.name, "user": notice.user}
        if notice.number:
            data |= {f"{notice.subject}_id": notice.number, f"{_COUNTED[notice.subject]}s": notice.counts}
        data |= {
            "schedule": notice.schedule or None,
            "labels": notice.labels,
            "exit_code": notice.exit_code,
            "failure": notice.failure or None,
            "commonest_failure": self.commonest and asdict(self.commonest),
            "last_lines": self.last_lines,
            "url": self.link or None,
        }
        time = datetime.fromtimestamp(notice.time, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        return json.dumps({"type": f"{notice.subject}.{notice.type}", "timestamp": time, "data": data}).encode()


def message_for(notice: Notice, web_url: str, store: Store, logs: LogStore) -> Message:
    """It reads logs, so call it off the event loop. What has been deleted since the event is left out."""
    commonest, attempt_id = None, notice.failed_attempt
    if notice.failed_job and (groups := failures.group_failures(store, logs, notice.failed_job)):
        group = groups[0]
        commonest = CommonestFailure(notice.failed_job, group.failure.message, group.task_count, group.task_indexes[0])
        attempts = store.reader.task_attempts(notice.failed_job, commonest.task_index)
        attempt_id = attempts[-1].id if attempts else None
    lines = failures.last_lines(logs.log(attempt_id), _LINES) if attempt_id else []
    page = _PAGES.get(notice.subject, "notifiers").format(notice.number or quote(notice.name))
    link = f"{web_url.rstrip('/')}/{page}" if web_url else ""
    return Message(notice, link, commonest, [line[:_LONGEST_LINE] for line in lines])


def _as_text(line: str) -> str:
    """One line, which cannot start a header, mention anybody or disguise a link."""
    return _CHAT_MARKUP.sub("\\g<0>\N{ZERO WIDTH SPACE}", _UNPRINTABLE.sub(" ", line))
