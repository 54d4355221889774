"""What memory holds: the unfinished jobs, and the queue, ledger and indexes that are derived from them."""
