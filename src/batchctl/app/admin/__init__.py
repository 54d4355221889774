"""What administrators manage: nodes, named resources, users and their limits."""
