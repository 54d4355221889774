"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Integer, LargeBinary, Text

revision = "1"
down_revision = None

Id = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    counters = op.create_table(
        "counters",
        Column("last_job_id", Id, nullable=False),
        Column("last_pool_id", Id, nullable=False),
        Column("logs_pruned_to", Id, nullable=False),
        Column("events_pruned_to", Id, nullable=False),
        Column("pruned_event_count", Id, nullable=False),
        Column("last_pruned_sequence", Id, nullable=False),
    )
    op.bulk_insert(
        counters,
        [
            {
                "last_job_id": 0,
                "last_pool_id": 0,
                "logs_pruned_to": 0,
                "events_pruned_to": 0,
                "pruned_event_count": 0,
                "last_pruned_sequence": 0,
            }
        ],
    )
    op.create_table(
        "tokens",
        Column("name", Text, primary_key=True),
        Column("hash", Text, nullable=False),
        Column("role", Text, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_table("resources", Column("name", Text, primary_key=True), Column("total", Integer, nullable=False))
    op.create_table("drains", Column("node", Text, primary_key=True), Column("deadline", Double))
    op.create_table(
        "jobs",
        Column("id", Id, primary_key=True, autoincrement=False),
        Column("user", Text, nullable=False),
        Column("state", Text, nullable=False),
        Column("policy", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("total", Integer, nullable=False),
        Column("next_task", Integer, nullable=False),
        Column("claimed_user", Text),
        Column("retry_of", Id),
        Column("queue_by", Double),
        Column("started_at", Double),
        Column("stopped_at", Double),
        Column("ended_at", Double),
        Column("failure", Text),
        Column("exit_code", Integer),
        Column("running", Integer, nullable=False),
        Column("setting_up", Integer, nullable=False),
        Column("succeeded", Integer, nullable=False),
        Column("failed", Integer, nullable=False),
        Column("cancelled", Integer, nullable=False),
        Column("retried", BigInteger, nullable=False),
    )
    op.create_index("jobs_by_state", "jobs", ["state"])
    op.create_table("inheritances", Column("hash", Text, primary_key=True), Column("content", Text, nullable=False))
    op.create_table(
        "list_chunks",
        Column("hash", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("content", LargeBinary, nullable=False),
    )
    op.create_table(
        "list_uses",
        Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("hash", Text, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("list_uses_by_hash", "list_uses", ["hash"])
    op.create_table(
        "submissions",
        Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
        Column("request_id", Text),
        Column("pipeline_id", Id),
        Column("inheritance_hash", Text, ForeignKey("inheritances.hash")),
        Column("name", Text, nullable=False),
        Column("summary", Text, nullable=False),
        Column("remarks", Text),
        Column("spec", Text, nullable=False),
        Column("subset", Text),
    )
    op.create_index("submissions_by_inheritance", "submissions", ["inheritance_hash"])
    op.create_index("submissions_by_pipeline", "submissions", ["pipeline_id"])
    op.create_index("submissions_by_request", "submissions", ["request_id"], unique=True)
    op.create_table(
        "labels",
        Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("key", Text, primary_key=True),
        Column("value", Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("labels_by_content", "labels", ["key", "value", "job_id"])
    op.create_table(
        "cloud_jobs",
        Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
        Column("project", Text, nullable=False),
        Column("location", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("message", LargeBinary, nullable=False),
    )
    op.create_index("cloud_jobs_by_name", "cloud_jobs", ["name"], unique=True)
    op.create_index("cloud_jobs_by_parent", "cloud_jobs", ["project", "location", "job_id"])
    op.create_table(
        "cloud_operations",
        Column("id", Id, primary_key=True),
        Column("verb", Text, nullable=False),
        Column("job_id", Id, nullable=False),
        Column("target", Text, nullable=False),
        Column("user", Text, nullable=False),
        Column("request_id", Text),
        Column("is_shown", Boolean, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("ended_at", Double),
        sqlite_autoincrement=True,
    )
    op.create_index("cloud_operations_by_job", "cloud_operations", ["job_id"])
    op.create_index("cloud_operations_by_request", "cloud_operations", ["request_id"])
    op.create_table(
        "attempts",
        Column("job_id", Id, primary_key=True),
        Column("task_index", Integer, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("state", Text, nullable=False),
        Column("losses", Integer, nullable=False),
        Column("requeues", Integer, nullable=False),
        Column("not_before", Double),
        Column("slot", Integer),
        Column("node", Text),
        Column("gpus", Text),
        Column("worker", Text),
        Column("pid", Integer),
        Column("assigned_at", Double),
        Column("started_at", Double),
        Column("pull_started_at", Double),
        Column("pulled_at", Double),
        Column("set_up_at", Double),
        Column("stopped_at", Double),
        Column("collecting_at", Double),
        Column("ended_at", Double),
        Column("exit_code", Integer),
        Column("signal", Integer),
        Column("failure", Text),
        Column("is_retried", Boolean, nullable=False),
        Column("peak_memory", BigInteger),
        Column("cpu_time", Double),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "event_runs",
        Column("last_sequence", Id, primary_key=True, autoincrement=False),
        Column("job_id", Id, nullable=False),
        Column("length", Integer, nullable=False),
        Column("events", Text, nullable=False),
    )
    op.create_index("event_runs_by_job", "event_runs", ["job_id"])
    op.create_table(
        "endings",
        Column("position", Id, primary_key=True),
        Column("job_id", Id, nullable=False),
        Column("ended_at", Double, nullable=False),
        Column("is_deleted", Boolean, nullable=False),
        Column("log_bytes", BigInteger),
        sqlite_autoincrement=True,
    )
    op.create_index("endings_by_job", "endings", ["job_id"])
    op.create_table("swept_jobs", Column("job_id", Id, primary_key=True, autoincrement=False))
    op.create_table("swept_lists", Column("id", Id, primary_key=True), Column("hash", Text, nullable=False))
