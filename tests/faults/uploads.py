"""A job whose code, inputs and outputs all travel, as they do from a laptop."""

from batchctl.v1 import job_pb2
from batchctl.v1.spec_pb2 import JobSpec

# The second size takes several requests.
_SIZES = (10, 5 * 1024**2)


def uploads(load, chance):
    """Exactly the tasks that have succeeded have an output, and it is made of the job's code and the task's input."""
    directory = load.rig.directory / load.new_name()
    for name in ("code", "in"):
        (directory / name).mkdir(parents=True)
    (directory / "code/head").write_bytes(head := chance.randbytes(10))
    inputs = {str(index): chance.randbytes(_SIZES[index == 0]) for index in range(6)}
    for name, data in inputs.items():
        (directory / "in" / name).write_bytes(data)
    job = load.submit_job(
        command=load.command('cat head "$BATCH_INPUT" > "$BATCH_OUTPUT"'),
        upload=directory / "code",
        each_file=f"{directory}/in/*",
        output_dir=directory / "out",
        spec=JobSpec(store_outputs=True),
        lost_retries=chance.choice([0, 5]),
        retry_delay=0.02,
    )

    saved = load.retry(lambda: job.download_outputs(follow=True))

    load.wait(job)
    tasks = load.retry(lambda: list(job.tasks()))
    succeeded = [str(task.task_index) for task in tasks if task.state == job_pb2.TASK_STATE_SUCCEEDED]
    assert sorted(path.name for path in saved) == succeeded, f"job {job.id} has lost an output, or has one too many"
    assert all(path.read_bytes() == head + inputs[path.name] for path in saved), f"job {job.id} has a wrong output"
    for path in (*saved, directory / "in/0"):
        path.unlink()
