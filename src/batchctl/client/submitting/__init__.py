"""Turns the options of a job into messages, with no server. `submission` is the way in."""
