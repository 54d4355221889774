"""An update of which tasks a schedule's job has."""

from batchctl import Client


def test_a_count_replaces_indexes_with_gaps(server):
    with Client(server.address) as client:
        schedule = client.create_schedule("gaps", "true", every="1h", array="0,5")
        schedule.update(array=3)
        [job_id] = schedule.trigger().job_ids
        server.wait(job_id)
        schedule.delete()

    assert [task.task_index for task in server.tasks(job_id)] == [0, 1, 2]
