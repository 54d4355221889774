"""Workloads whose tasks make files. What a task that has succeeded has made must stay whole through every fault."""

import os
import shutil

from batchctl.v1 import job_pb2
from batchctl.v1.spec_pb2 import JobSpec
from faults.workloads import QUICKLY
from harness.object_storage import BUCKET

_LARGE_UPLOAD = 5 * 1024**2  # It takes several requests.


def outputs(load, chance):
    """An output is one file or two, so that half of one would show."""
    directory, names = load.rig.outputs / load.new_name(), chance.choice([[""], ["/a", "/b"]])
    line = 'mkdir "$BATCH_OUTPUT"; ' * (len(names) > 1)
    line += "; ".join(f'seq $((100 + BATCH_TASK_INDEX)) > "$BATCH_OUTPUT{name}"' for name in names)
    options = {"array": 6, "max_parallel": 2, "lost_retries": chance.choice([0, 5]), **QUICKLY}
    job = load.submit(line, output_dir=directory, **options)
    succeeded = _succeeded(load, job)

    def check():
        with load.rig.disk_lock:
            for index in range(6):
                if index in succeeded or os.path.exists(f"{directory}/{index}"):
                    found = [(directory / f"{index}{name}").read_bytes() for name in names]
                    assert set(found) == {numbers(1, 100 + index)}, f"output {index} of job {job.id} is not whole"

    load.hold_to(check)


def artifacts(load, chance):
    """The larger size moves into blobs after the attempt has ended."""
    count = chance.choice([100, 20_000]) + chance.randrange(1000)
    (directory := load.rig.directory / load.new_name()).mkdir()
    directory.chmod(0o777)
    line = f"seq $(({count} + BATCH_TASK_INDEX)) > made.$BATCH_TASK_INDEX"
    job = load.submit(line, array=2, artifacts="made.*", workdir=directory, max_parallel=1)
    succeeded = _succeeded(load, job)

    def check():
        for index in succeeded:
            read = load.own_client.job(job.id).read_artifact
            found = load.retry(lambda: b"".join(read(f"made.{index}", index)))  # noqa: B023
            assert found == numbers(1, count + index), f"artifact {index} of job {job.id} is not whole"

    load.hold_to(check)


def uploads(load, chance):
    """Code, inputs and outputs all travel, as they do from a laptop. Only tasks that have succeeded have outputs."""
    directory = load.rig.directory / load.new_name()
    for name in ("code", "in"):
        (directory / name).mkdir(parents=True)
    (directory / "code/head").write_bytes(head := chance.randbytes(10))
    sizes = [chance.choice([_LARGE_UPLOAD, 100_000, 100_000, 100_000]), 10, 10, 10]
    inputs = {str(index): chance.randbytes(size) for index, size in enumerate(sizes)}
    for name, data in inputs.items():
        (directory / "in" / name).write_bytes(data)
    job = load.submit_job(
        command=load.command('cat head "$BATCH_INPUT" > "$BATCH_OUTPUT"'),
        upload=directory / "code",
        each_file=f"{directory}/in/*",
        output_dir=directory / "out",
        spec=JobSpec(store_outputs=True),
        lost_retries=chance.choice([0, 5]),
        **QUICKLY,
    )

    def check():
        saved = load.retry(lambda: job.download_outputs(follow=True))
        expected = {str(index): head + inputs[str(index)] for index in _succeeded(load, job)}
        is_right = {path.name: path.read_bytes() for path in saved} == expected
        assert is_right, f"job {job.id} has the wrong outputs: {saved}"
        shutil.rmtree(directory / "out", ignore_errors=True)

    load.hold_to(check)
    (directory / "in/0").unlink()


def bucket(load, chance):
    from obstore.store import S3Store  # It is an extra.

    store, name = S3Store(BUCKET, client_options={"allow_http": True}), load.new_name()
    inputs = [chance.randbytes(chance.choice([10, 100_000])) for _ in range(6)]
    for index, data in enumerate(inputs):
        store.put(f"{name}/in/{index}", data)
    job = load.submit(
        'cat "$BATCH_INPUT" > "$BATCH_OUTPUT"',
        each_file=f"s3://{BUCKET}/{name}/in/*",
        output_dir=f"s3://{BUCKET}/{name}/out",
        lost_retries=chance.choice([0, 5]),
        **QUICKLY,
    )
    succeeded = _succeeded(load, job)
    stored = {int(one["path"].rpartition("/")[2]): one["path"] for one in store.list(f"{name}/out/").collect()}
    assert stored.keys() >= set(succeeded), f"job {job.id} has lost an output"
    assert all(bytes(store.get(key).bytes()) == inputs[index] for index, key in stored.items()), f"job {job.id} differs"


def numbers(first, last):
    """What `seq` prints."""
    return b"".join(b"%d\n" % number for number in range(first, last + 1))


def _succeeded(load, job):
    """Waits for the job, and returns the indexes of those tasks."""
    load.wait(job)
    tasks = load.retry(lambda: list(job.tasks()))
    return [task.task_index for task in tasks if task.state == job_pb2.TASK_STATE_SUCCEEDED]
