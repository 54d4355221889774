"""What only the dashboard asks of the server: sums over many jobs and tasks, and logs in windows."""
