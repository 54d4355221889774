"""What a user submits: a job, a sweep, a pool, a service or a schedule. This package has no I/O and no clock.

options      declares each option once, for the SDK, the flags and the conversions
spec         the JobSpec that the server holds and stores
wire         converts the protos' messages to specs and back. It checks each field as it reads it.
checks       the checks of one value, such as a name or a size
job_checks   checks the fields of a whole job against each other, as `step_checks` and `sweep_checks` do for its parts
limits       how much a request may hold
"""
