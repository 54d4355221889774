"""Decides what happens to jobs. It does no I/O and reads no clock.

Each input is an `on_…` function that takes the `State` and the time, changes the state, and adds to its `Decision`:
the records and events to store, and the effects to start once they are committed. A function that refuses its input
raises before it has changed anything.

Users' inputs are in `jobs`, `nodes` and `controllers`, and engines' reports go to `attempts`. After each batch of
inputs, `commit.decide` runs the timers, the controllers and `dispatch`.
"""
