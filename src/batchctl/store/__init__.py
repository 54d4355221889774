"""SQLite, through SQLAlchemy Core: the truth about every job.

`store.Store` holds the parts. `writer` commits what `core` decides, `reader` answers about jobs, and `tables` is the
schema.
"""
