"""Decides what happens to jobs. It does no I/O and reads no clock.

A job takes this path:

1. `inputs.submit.on_submit` puts it in the queue.
2. `cycle.decide` runs after each batch of inputs, and calls `scheduler.dispatch`, which assigns an attempt to a slot.
3. `inputs.attempts.on_report` hears that the attempt has started and ended, and `inputs.job_end` ends the job.

Each step changes the `State` in memory and adds to its `Decision`: the records and events to store, and what the engine
must do once they are stored. An input that is refused raises before it has changed anything.

`controllers` adds dependencies, pools, services and schedules on top of that path.
"""
