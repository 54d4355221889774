"""Decides which waiting task runs next, and where. Start with `dispatch`.

The queue, and the ledger of free capacity, are in `core.state`.
"""
