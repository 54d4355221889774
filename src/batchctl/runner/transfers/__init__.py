"""Fetches what an attempt needs before it begins, and stores its output elsewhere before its result is reported.

transfers    the runner's end, which holds attempts and results back meanwhile
process      the process that does a job's transfers, so that the runner never waits for them
directories  the job's directories on this node: the copy of its working directory, inputs and outputs
remotes      what a source of inputs and a sink of outputs must do
server       the server as both: its blobs, and its own files for a node that cannot see them
objects      buckets as both
cache        what a node has fetched before
relocation   points a launch at the copy of its working directory
"""
