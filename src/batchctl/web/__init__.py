"""The dashboard. Pages are rendered here and kept up to date by a few plain scripts. See docs/dashboard.md."""
