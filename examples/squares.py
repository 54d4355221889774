"""Squares some numbers, one task each, and deals with the one that fails. Run it with `python squares.py`."""

from batchctl import Client

with Client() as client:
    job = client.submit(
        '[ "$BATCH_INPUT" != 3 ] || { echo "I do not like 3"; exit 1; }; echo $((BATCH_INPUT * BATCH_INPUT))',
        name="squares",
        inputs=range(1, 5),
        max_parallel=2,
        timeout="1m",
    )
    counts = job.wait().tasks
    print(f"{counts.succeeded} of {counts.total} succeeded")

    for task in job.tasks(state="succeeded"):
        print(f"{task.input} squared is {int(b''.join(job.logs(task.task_index)))}")
    for task in job.tasks(state="failed"):
        log = b"".join(job.logs(task.task_index, tail=1)).decode().strip()
        print(f"{task.input} {task.latest_attempt.failure.message}: {log}")
