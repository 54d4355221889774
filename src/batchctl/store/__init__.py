"""SQLite, through SQLAlchemy Core: the truth about every job.

`store.Store` holds the parts. `writer` commits what `core` decides, `reader` answers about jobs, `job_cache` keeps
recent answers in memory, and `tables` is the schema.
"""
