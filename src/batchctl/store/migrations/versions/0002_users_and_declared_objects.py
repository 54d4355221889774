"""Adds OS users, limits, usage, the declared objects and blobs, and keeps what others need of a deleted job."""

import json
import time

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, ForeignKey, Integer, LargeBinary, Text, text

revision = "2"
down_revision = "1"

Id = BigInteger().with_variant(Integer, "sqlite")
_IS_ON_NODE = "state IN ('assigned', 'running') AND job_id IN (SELECT id FROM jobs WHERE ended_at IS NULL)"


def upgrade() -> None:
    _rename_columns()
    op.create_table("home", Column("id", Text, primary_key=True))
    op.add_column("attempts", Column("log_size", BigInteger))
    op.add_column("attempts", Column("log_segment", Integer))
    op.add_column("attempts", Column("stop_reason", Text))
    op.add_column("jobs", Column("os_user", Text))
    op.add_column("tokens", Column("os_user", Text))
    _add_blobs()
    _add_exec_groups()
    _add_dependencies()
    _add_retried_by()
    _add_is_unneeded()
    _add_deleted_jobs()
    _give_requests_to_users()
    _add_endings_of_workers()
    _add_kinds_and_pools()
    _add_services()
    _number_slots_across_jobs()
    _record_stops_of_drains()
    _add_schedules()
    _add_limits()
    _add_notifiers()
    _add_usage()
    _add_prefetch()
    op.add_column("attempts", Column("result", Text))


def _rename_columns() -> None:
    op.execute("ALTER TABLE submissions RENAME COLUMN remarks TO annotations")
    op.execute("ALTER TABLE counters RENAME COLUMN last_pool_id TO last_internal_id")
    op.execute("UPDATE counters SET last_internal_id = -last_internal_id")


def _add_prefetch() -> None:
    op.add_column("attempts", Column("is_prefetched", Boolean))
    op.create_table("prefetched_jobs", Column("job_id", Id, primary_key=True), Column("slot", Text, nullable=False))


def _add_limits() -> None:
    op.create_table("user_limits", Column("user", Text, primary_key=True), Column("record", Text, nullable=False))
    op.create_table(
        "recent_use",
        Column("user", Text, primary_key=True),
        Column("share", Double, nullable=False),
        Column("at", Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.add_column("jobs", Column("stopped_by", Text))
    op.add_column("jobs", Column("warning", Text))
    op.add_column("attempts", Column("stopped_by", Text))


def _add_dependencies() -> None:
    op.create_table(
        "dependencies",
        Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("other_id", Id, primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("dependencies_by_other", "dependencies", ["other_id"])
    op.execute("""
        INSERT INTO dependencies
        SELECT DISTINCT jobs.id, json_extract(other.value, '$.job_id') FROM jobs, json_each(policy, '$.after') AS other
    """)


def _add_retried_by() -> None:
    op.add_column("jobs", Column("retried_by", Id))
    retries = op.get_bind().execute(text("SELECT retry_of, max(id) FROM jobs WHERE retry_of IS NOT NULL GROUP BY 1"))
    for old, new in retries.all():
        op.get_bind().execute(text("UPDATE jobs SET retried_by = :new WHERE id = :old"), {"old": old, "new": new})


def _add_is_unneeded() -> None:
    """The message of a failure is the only record of why a dependency broke, as that job may be deleted."""
    op.add_column("jobs", Column("is_unneeded", Boolean, nullable=False, server_default=text("0")))
    op.execute("""
        WITH RECURSIVE unneeded(id) AS (
            SELECT id FROM jobs WHERE json_extract(failure, '$.kind') = 'dependency'
            AND json_extract(failure, '$.message') LIKE '%had to fail, but succeeded'
            UNION
            SELECT jobs.id FROM unneeded JOIN dependencies ON other_id = unneeded.id JOIN jobs ON jobs.id = job_id
            WHERE json_extract(failure, '$.message')
                = 'its dependency, job ' || unneeded.id || ', had to succeed, but failed'
        )
        UPDATE jobs SET is_unneeded = 1 WHERE id IN unneeded
    """)


def _add_deleted_jobs() -> None:
    op.create_table(
        "deleted_jobs",
        Column("id", Id, primary_key=True, autoincrement=False),
        Column("retry_of", Id),
        Column("pipeline_id", Id),
        Column("name", Text, nullable=False),
        Column("record", Text, nullable=False),
    )
    op.create_index("deleted_jobs_by_pipeline", "deleted_jobs", ["pipeline_id"])


def _give_requests_to_users() -> None:
    op.add_column("submissions", Column("requested_by", Text))
    op.drop_index("submissions_by_request", "submissions")
    op.create_index(
        "submissions_by_request", "submissions", ["request_id"], sqlite_where=text("request_id IS NOT NULL")
    )
    op.create_table(
        "deleted_requests",
        Column("user", Text, primary_key=True),
        Column("request_id", Text, primary_key=True),
        Column("title", Text, nullable=False),
        Column("deleted_at", Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("deleted_requests_by_time", "deleted_requests", ["deleted_at"])


def _add_endings_of_workers() -> None:
    op.add_column("endings", Column("worker", Integer))
    op.execute("""
        INSERT INTO endings (job_id, worker, ended_at, is_deleted)
        SELECT job_id, task_index, ended_at, 1 FROM attempts WHERE job_id < 0 AND ended_at IS NOT NULL ORDER BY ended_at
    """)


def _add_kinds_and_pools() -> None:
    """In format 1 a pool was its workers' job, which was held while the pool slept or had stopped."""
    op.add_column("jobs", Column("kind", Text, nullable=False, server_default="batch"))
    op.add_column("jobs", Column("owner", Text, nullable=False, server_default=""))
    op.add_column("jobs", Column("replicas", Integer))
    op.create_table(
        "pools",
        Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
        Column("record", Text, nullable=False),
    )
    run = op.get_bind().execute
    for job in run(text("SELECT id, policy, failure, stopped_at FROM jobs WHERE id < 0")).all():
        policy = json.loads(job.policy)
        if job.stopped_at is None:  # Otherwise it has been removed, and its last workers are ending.
            record = {
                "rules": policy["of_pool"],
                "size": policy["max_parallel"],
                "job_id": job.id,
                "is_asleep": policy.get("held", False),
                "failure": job.failure and json.loads(job.failure),
            }
            run(text("INSERT INTO pools VALUES (:id, :record)"), {"id": job.id, "record": json.dumps(record)})
    op.execute("""
        UPDATE jobs SET kind = 'pool', owner = json_extract(policy, '$.of_pool.name'), replicas = 0, failure = NULL,
            policy = json_remove(policy, '$.of_pool', '$.held', '$.start_after', '$.max_parallel')
        WHERE id < 0
    """)
    op.execute("""
        UPDATE submissions SET spec = json_remove(spec, '$.policy.of_pool', '$.policy.task_count') WHERE job_id < 0
    """)


def _add_services() -> None:
    op.create_table("services", Column("name", Text, primary_key=True), Column("record", Text, nullable=False))
    for name in ("endpoints", "address", "probe_error"):
        op.add_column("attempts", Column(name, Text))


def _number_slots_across_jobs() -> None:
    """In format 1 each job numbered its own. These slots get no more work, so no runner needs the old numbers."""
    run = op.get_bind().execute
    numbers: dict[tuple[int, int], int] = {}
    for attempt in run(text(f"SELECT job_id, task_index, number, slot FROM attempts WHERE {_IS_ON_NODE}")).all():
        slot = numbers.setdefault((attempt.job_id, attempt.slot), len(numbers))
        run(
            text(
                "UPDATE attempts SET slot = :slot WHERE (job_id, task_index, number) = (:job_id, :task_index, :number)"
            ),
            {**attempt._asdict(), "slot": slot},
        )


def _record_stops_of_drains() -> None:
    is_due = "node IN (SELECT node FROM drains WHERE deadline <= :now)"
    stop = text(f"UPDATE attempts SET stop_reason = 'drained' WHERE {_IS_ON_NODE} AND {is_due}")
    op.get_bind().execute(stop, {"now": time.time()})


def _add_usage() -> None:
    """Counts the attempts and the ended jobs that the home still holds."""
    op.add_column("attempts", Column("peak_gpu_memory", BigInteger))
    op.add_column("attempts", Column("gpu_utilization", Double))
    op.create_table(
        "usage",
        Column("job_id", Id, primary_key=True),
        Column("hour", Integer, primary_key=True),
        Column("user", Text, nullable=False),
        Column("os_user", Text),
        *(Column(name, BigInteger, nullable=False) for name in ("jobs", "attempts", "peak_memory", "peak_gpu_memory")),
        *(Column(name, Double, nullable=False) for name in ("started_at", "ended_at", "wait_time", "run_time")),
        *(Column(f"{name}_granted", Double, nullable=False) for name in ("cpus", "gpus", "memory")),
        *(Column(f"{name}_used", Double, nullable=False) for name in ("cpus", "gpus")),
        Column("name", Text, nullable=False),
        Column("labels", Text, nullable=False),
        sqlite_with_rowid=False,
    )
    op.execute("""
        INSERT INTO usage
        SELECT id, hour, user, NULL, job_count, attempt_count, peak, 0, first, last, waited, ran,
            held * coalesce(json_extract(policy, '$.shape.cpu_milli'), 1000) / 1000,
            held * coalesce(json_extract(policy, '$.shape.gpu_milli'), 0) / 1000,
            held * coalesce(json_extract(policy, '$.shape.memory'), 0),
            used, 0, CASE WHEN id < 0 THEN 'pool ' || owner ELSE name END,
            (SELECT json_group_object(key, value) FROM labels WHERE labels.job_id = jobs.id)
        FROM (
            SELECT job_id, CAST(ended_at / 3600 AS INTEGER) AS hour, sum(is_job) AS job_count,
                sum(NOT is_job) AS attempt_count, coalesce(max(peak_memory), 0) AS peak, min(started_at) AS first,
                max(ended_at) AS last, total(waited) AS waited, total(max(ended_at - started_at, 0)) AS ran,
                total(max(ended_at - started_at, 0) * (worker IS NULL)) AS held, total(cpu_time) AS used
            FROM (
                SELECT job_id, 0 AS is_job, started_at, ended_at, 0 AS waited, worker, peak_memory, cpu_time
                FROM attempts WHERE started_at IS NOT NULL AND ended_at IS NOT NULL
                UNION ALL
                SELECT id, 1, ended_at, ended_at,
                    max(started_at - max(created_at, coalesce(json_extract(policy, '$.start_after'), 0)), 0),
                    NULL, NULL, NULL
                FROM jobs WHERE id > 0 AND started_at IS NOT NULL AND ended_at IS NOT NULL
            ) GROUP BY 1, 2
        ) JOIN submissions USING (job_id) JOIN jobs ON id = job_id
    """)


def _add_notifiers() -> None:
    op.create_table("notifiers", Column("name", Text, primary_key=True), Column("record", Text, nullable=False))
    op.create_table(
        "notices",
        Column("position", Id, primary_key=True),
        Column("notifier", Text, ForeignKey("notifiers.name", ondelete="CASCADE"), nullable=False),
        Column("id", Text, nullable=False),
        Column("tries", Integer, nullable=False),
        Column("due_at", Double, nullable=False),
        Column("record", Text, nullable=False),
    )
    op.create_index("notices_by_time", "notices", ["notifier", "due_at"])


def _add_schedules() -> None:
    op.create_table(
        "schedules", Column("id", Id, primary_key=True, autoincrement=False), Column("record", Text, nullable=False)
    )
    op.create_table(
        "schedule_fires",
        Column("schedule_id", Id, primary_key=True),
        Column("number", Id, primary_key=True),
        Column("record", Text, nullable=False),
        sqlite_with_rowid=False,
    )


def _add_blobs() -> None:
    op.create_table(
        "blobs",
        Column("hash", Text, primary_key=True),
        Column("owner", Text, primary_key=True),
        Column("size", BigInteger, nullable=False),
        Column("tree_state", Integer, nullable=False, server_default=text("0")),
        Column("check_at", Double),
        sqlite_with_rowid=False,
    )
    op.create_index("blobs_by_check", "blobs", ["check_at"], sqlite_where=text("check_at IS NOT NULL"))
    op.create_index("large_blobs_by_size", "blobs", ["size"], sqlite_where=text("size >= 16777216"))
    op.create_table(
        "blob_holds",
        Column("holder", Text, primary_key=True),
        Column("owner", Text, primary_key=True),
        Column("hash", Text, primary_key=True),
        Column("size", BigInteger, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("blob_holds_by_hash", "blob_holds", ["hash", "owner"])
    op.create_table(
        "outputs",
        Column("id", Id, primary_key=True),
        Column("job_id", Id, nullable=False),
        Column("task_index", Integer, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("task_output", LargeBinary, nullable=False),
        Column("part_count", Integer, nullable=False),
        Column("path", LargeBinary, nullable=False),
        Column("mode", Integer, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("content", Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("outputs_by_job", "outputs", ["job_id"])
    op.create_index("outputs_by_path", "outputs", ["job_id", "path", "task_index", "attempt"], unique=True)


def _add_exec_groups() -> None:
    op.create_table(
        "exec_groups",
        Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("task_index", Integer, primary_key=True),
        Column("attempt", Integer, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("name", Text, nullable=False),
        Column("size", Integer, nullable=False),
        Column("cpus", Double, nullable=False),
        Column("started_at", Double, nullable=False),
        Column("ended_at", Double),
        Column("exit_code", Integer, nullable=False),
        Column("signal", Integer, nullable=False),
        Column("gang_tasks", Text, nullable=False),
        sqlite_with_rowid=False,
    )
