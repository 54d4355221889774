"""The schema. Change it together with a migration; a test compares the two. Times are seconds since 1970."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

from batchctl.core.model.declared import Declared, Pool, Schedule, Service

# The newest file in migrations/versions. It is named here so that a start need not import Alembic.
REVISION = 2

# SQLite makes a key the row's own id only if its type is spelled INTEGER, which has 64 bits there.
Id = BigInteger().with_variant(Integer, "sqlite")

metadata = MetaData()

# One row.
counters = Table(
    "counters",
    metadata,
    Column("last_job_id", Id, nullable=False),  # Ids are never reused, even when their jobs are gone.
    Column("last_internal_id", Id, nullable=False),  # The ids of internal jobs count down from -1.
    # Retention has removed the logs, and the events, of the jobs up to these positions in `endings`.
    Column("logs_pruned_to", Id, nullable=False),
    Column("events_pruned_to", Id, nullable=False),
    Column("pruned_event_count", Id, nullable=False),
    Column("last_pruned_sequence", Id, nullable=False),
)

# A random id, by which a restore tells this home's backups from those of others. A home of format 1 has no row.
home = Table("home", metadata, Column("id", Text, primary_key=True))

tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("hash", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("os_user", Text),  # Without one, the token is trusted.
)

# The totals of named resources, such as licences.
resources = Table(
    "resources", metadata, Column("name", Text, primary_key=True), Column("total", Integer, nullable=False)
)

drains = Table("drains", metadata, Column("node", Text, primary_key=True), Column("deadline", Double))

# The jobs that wait in a slot behind another job. They have no attempt until they start.
prefetched_jobs = Table(
    "prefetched_jobs", metadata, Column("job_id", Id, primary_key=True), Column("slot", Text, nullable=False)
)

# The default limit has an empty `user`.
user_limits = Table(
    "user_limits", metadata, Column("user", Text, primary_key=True), Column("record", Text, nullable=False)
)

# For fair share: each user's past use of the cluster, as it stood at the time `at`. It decays from then on.
recent_use = Table(
    "recent_use",
    metadata,
    Column("user", Text, primary_key=True),
    Column("share", Double, nullable=False),
    Column("at", Double, nullable=False),
    sqlite_with_rowid=False,
)

# What changes during a job's life. The rows are small, as each commit rewrites some.
jobs = Table(
    "jobs",
    metadata,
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
    Column("retried_by", Id),
    Column("is_unneeded", Boolean, nullable=False, server_default=text("0")),
    Column("warning", Text),
    Column("stopped_by", Text),
    Column("os_user", Text),
    Column("kind", Text, nullable=False, server_default="batch"),
    Column("owner", Text, nullable=False, server_default=""),  # for an internal job, its pool, service or schedule
    Column("replicas", Integer),
    Index("jobs_by_state", "state"),
)

pools = Table(
    "pools",
    metadata,
    Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)

services = Table("services", metadata, Column("name", Text, primary_key=True), Column("record", Text, nullable=False))

schedules = Table(
    "schedules",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("record", Text, nullable=False),
)

# The table of each kind of declared object. A row has the record's `key`, and the record as JSON.
DECLARED: dict[type[Declared], Table] = {Pool: pools, Service: services, Schedule: schedules}

# The latest times at which each schedule was due, and what came of each.
schedule_fires = Table(
    "schedule_fires",
    metadata,
    Column("schedule_id", Id, primary_key=True),
    Column("number", Id, primary_key=True),
    Column("record", Text, nullable=False),
    sqlite_with_rowid=False,
)

# The jobs that each job names in `after`.
dependencies = Table(
    "dependencies",
    metadata,
    Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("other_id", Id, primary_key=True),
    Index("dependencies_by_other", "other_id"),
    sqlite_with_rowid=False,
)

# See `batchctl.store.deleted_jobs` for these two.
deleted_jobs = Table(
    "deleted_jobs",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("retry_of", Id),
    Column("pipeline_id", Id),
    Column("name", Text, nullable=False),
    Column("record", Text, nullable=False),
    Index("deleted_jobs_by_pipeline", "pipeline_id"),
)

deleted_requests = Table(
    "deleted_requests",
    metadata,
    Column("user", Text, primary_key=True),
    Column("request_id", Text, primary_key=True),
    Column("title", Text, nullable=False),  # of what it made, such as "job 7"
    Column("deleted_at", Double, nullable=False),
    Index("deleted_requests_by_time", "deleted_at"),
    sqlite_with_rowid=False,
)

# Most jobs come from a few shells, so what they inherit is stored once, by its hash.
inheritances = Table(
    "inheritances", metadata, Column("hash", Text, primary_key=True), Column("content", Text, nullable=False)
)

# Lists with an entry for each task, in the format of `batchctl.store.lists`. A retry shares those of its job.
# In format 1, snapshots of working directories lay here too.
list_chunks = Table(
    "list_chunks",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# The lists and the blobs that each job's spec names.
list_uses = Table(
    "list_uses",
    metadata,
    Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("hash", Text, primary_key=True),
    Index("list_uses_by_hash", "hash"),
    sqlite_with_rowid=False,
)

# What was submitted. What can be large comes last, so that a listing never reads its overflow pages.
submissions = Table(
    "submissions",
    metadata,
    Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
    Column("request_id", Text),
    Column("requested_by", Text),  # if not the job's user, as when an administrator retries it
    Column("pipeline_id", Id),
    Column("inheritance_hash", Text, ForeignKey("inheritances.hash")),
    Column("name", Text, nullable=False),
    Column("summary", Text, nullable=False),
    Column("annotations", Text),
    Column("spec", Text, nullable=False),
    Column("subset", Text),
    # They leave NULL out, as each index that a commit touches costs it a page.
    Index("submissions_by_inheritance", "inheritance_hash", sqlite_where=text("inheritance_hash IS NOT NULL")),
    Index("submissions_by_pipeline", "pipeline_id", sqlite_where=text("pipeline_id IS NOT NULL")),
    Index("submissions_by_request", "request_id", sqlite_where=text("request_id IS NOT NULL")),
)

labels = Table(
    "labels",
    metadata,
    Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Index("labels_by_content", "key", "value", "job_id"),
    sqlite_with_rowid=False,
)

# The jobs that came by Cloud Batch's service: their names there, and Google's message as it was given.
cloud_jobs = Table(
    "cloud_jobs",
    metadata,
    Column("job_id", Id, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
    Column("project", Text, nullable=False),
    Column("location", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("message", LargeBinary, nullable=False),
    Index("cloud_jobs_by_name", "name", unique=True),
    Index("cloud_jobs_by_parent", "project", "location", "job_id"),
)

# What that service was asked to do to a job. There is no foreign key: a request may be repeated after a delete.
cloud_operations = Table(
    "cloud_operations",
    metadata,
    Column("id", Id, primary_key=True),
    Column("verb", Text, nullable=False),
    Column("job_id", Id, nullable=False),
    Column("target", Text, nullable=False),
    Column("user", Text, nullable=False),
    Column("request_id", Text),
    Column("is_shown", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("ended_at", Double),
    Index("cloud_operations_by_job", "job_id"),
    Index("cloud_operations_by_request", "request_id"),
    sqlite_autoincrement=True,
)

# A task that was never assigned has no row. There is no foreign key: millions cannot go in their job's commit.
attempts = Table(
    "attempts",
    metadata,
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
    Column("log_size", BigInteger),
    Column("log_segment", Integer),
    Column("stop_reason", Text),
    Column("endpoints", Text),
    Column("address", Text),
    Column("probe_error", Text),
    Column("stopped_by", Text),
    Column("peak_gpu_memory", BigInteger),
    Column("gpu_utilization", Double),
    Column("result", Text),
    Column("is_prefetched", Boolean),
    sqlite_with_rowid=False,
)

# See `batchctl.store.usage`, and `core.accounting.Usage` for the figures.
usage = Table(
    "usage",
    metadata,
    Column("job_id", Id, primary_key=True),
    Column("hour", Integer, primary_key=True),  # since 1970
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

# See `batchctl.store.event_log`. There is no foreign key: history may outlive its job.
event_runs = Table(
    "event_runs",
    metadata,
    Column("last_sequence", Id, primary_key=True, autoincrement=False),
    Column("job_id", Id, nullable=False),
    Column("length", Integer, nullable=False),
    Column("events", Text, nullable=False),
    Index("event_runs_by_job", "job_id"),
)

# Jobs and pools' workers in the order in which they ended, which is the order in which retention takes them.
endings = Table(
    "endings",
    metadata,
    Column("position", Id, primary_key=True),
    Column("job_id", Id, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("is_deleted", Boolean, nullable=False),  # by a user, which leaves its events; true for a worker
    Column("log_bytes", BigInteger),  # measured only if retention goes by size
    Column("worker", Integer),  # its number, if it is a worker of the pool that has this `job_id`
    Index("endings_by_job", "job_id"),
    sqlite_autoincrement=True,
)

# What deleted jobs have left to be swept away in small steps: their attempts and logs, and perhaps their lists.
swept_jobs = Table("swept_jobs", metadata, Column("job_id", Id, primary_key=True, autoincrement=False))
swept_lists = Table("swept_lists", metadata, Column("id", Id, primary_key=True), Column("hash", Text, nullable=False))

notifiers = Table("notifiers", metadata, Column("name", Text, primary_key=True), Column("record", Text, nullable=False))

# The notices that have not been delivered yet.
notices = Table(
    "notices",
    metadata,
    Column("position", Id, primary_key=True),
    Column("notifier", Text, ForeignKey("notifiers.name", ondelete="CASCADE"), nullable=False),
    Column("id", Text, nullable=False),
    Column("tries", Integer, nullable=False),
    Column("due_at", Double, nullable=False),  # 0 before the first try
    Column("record", Text, nullable=False),
    Index("notices_by_time", "notifier", "due_at"),
)

# See `batchctl.store.blobs` for these three.
blobs = Table(
    "blobs",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("tree_state", Integer, nullable=False, server_default=text("0")),
    Column("check_at", Double),  # when to look whether it is still used
    Index("blobs_by_check", "check_at", sqlite_where=text("check_at IS NOT NULL")),
    Index("large_blobs_by_size", "size", sqlite_where=text("size >= 16777216")),  # trees.LARGE_FILE
    sqlite_with_rowid=False,
)

blob_holds = Table(
    "blob_holds",
    metadata,
    Column("holder", Text, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("hash", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Index("blob_holds_by_hash", "hash", "owner"),
    sqlite_with_rowid=False,
)

# There is no foreign key: millions cannot go in their job's commit.
outputs = Table(
    "outputs",
    metadata,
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
    Index("outputs_by_job", "job_id"),
    Index("outputs_by_path", "job_id", "path", "task_index", "attempt", unique=True),
    sqlite_autoincrement=True,
)

# See `batchctl.store.exec_groups`.
exec_groups = Table(
    "exec_groups",
    metadata,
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
