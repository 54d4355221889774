"""The scheduler's data: the `queue` of waiting jobs, the `ledger` of free `capacity`, `reservations`, and each user's
`fair_share` and `limits`.

It knows shapes and slots, and nothing of what a job is for. `core.dispatch` uses it to start tasks.
"""
