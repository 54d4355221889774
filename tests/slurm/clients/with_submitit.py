import os
import time

import submitit


class Resumable:
    def __call__(self, is_resumed=False):
        while not is_resumed:
            time.sleep(0.1)
        return f"resumed after {os.environ['SLURM_RESTART_COUNT']} restart"

    def checkpoint(self, *_):
        return submitit.helpers.DelayedSubmission(self, True)


def executor(**parameters):
    made = submitit.AutoExecutor("logs", cluster="slurm")
    made.update_parameters(**{"timeout_min": 5, "mem_gb": 1} | parameters)
    return made


def final_state(job):
    while not job.done(force_check=True) or job.get_info(mode="force")["State"] == "RUNNING":
        time.sleep(0.5)
    return job.state


# Slurm's shortest limit is a minute. The signal comes 45 seconds before it, and submitit takes that for a timeout.
resumable = executor(timeout_min=1, slurm_signal_delay_s=45).submit(Resumable())
ranks = executor(tasks_per_node=2).submit(lambda: submitit.JobEnvironment().global_rank)
array = executor(slurm_array_parallelism=2).map_array(lambda x: x * x, range(3))
failing = executor().submit(lambda: 1 / 0)
cancelled = executor(slurm_additional_parameters={"begin": "now+1hour"}).submit(print)
cancelled.cancel()

print("function:", ranks.results())
print("array:", [job.result() for job in array])
print("failure:", "ZeroDivisionError" * ("ZeroDivisionError" in str(failing.exception())), final_state(failing))
print("checkpoint:", resumable.result())
print("cancel:", final_state(cancelled))
