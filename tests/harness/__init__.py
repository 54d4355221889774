"""What the tests drive batchctl with: real servers, the real command, and tasks that wait to be let through."""
