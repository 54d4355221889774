"""How a new job is checked and committed. Start with `Submissions.submit`."""
