"""Notifiers: which notices a commit queues, what they say, and their delivery."""
