"""Turns the options of a job into messages. Start reading at `submission`."""
