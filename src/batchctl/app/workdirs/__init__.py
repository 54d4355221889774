"""Working directories that travel with their jobs."""
