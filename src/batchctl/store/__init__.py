"""SQLite, through SQLAlchemy Core: the truth about every job."""
