"""The server's own log: one line a record, as text or as JSON. What a call passes as `extra` becomes fields."""

import json
import logging
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from batchctl.core.model.decision import Decision

logger = logging.getLogger("batchctl")
_USUAL_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_LARGEST_FILE = 16 * 1024 * 1024


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={json.dumps(value)}" for key, value in _fields(record).items())
        return f"{self.formatTime(record)} {record.levelname} {record.message}{fields}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage(), **_fields(record)}
        return json.dumps(entry | ({"exception": self.formatException(record.exc_info)} if record.exc_info else {}))


def set_up(log_format: str, level: str, file: Path | None = None) -> None:
    """Without a file, it goes to stderr."""
    handler = RotatingFileHandler(file, maxBytes=_LARGEST_FILE, backupCount=1) if file else logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.raiseExceptions = False  # On a full disk, a record that cannot be written is dropped.
    logger.setLevel(level.upper())


def note_jobs(decision: Decision, seconds: float) -> None:
    for job in decision.jobs.values():
        if job.id in decision.submissions:
            logger.debug("accepted a job", extra={"job_id": job.id, "user": job.user})
        if job.state.is_final:
            cause = {"cause": job.failure.kind} if job.failure else {}
            logger.debug("a job ended", extra={"job_id": job.id, "state": job.state, **cause})


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {key: value for key, value in vars(record).items() if key not in _USUAL_ATTRIBUTES}
