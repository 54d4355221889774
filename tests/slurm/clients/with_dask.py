import os
import subprocess
import time

from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    scheduler = {"host": "127.0.0.1", "dashboard_address": None, "dashboard": False}
    worker = ["--host", "127.0.0.1", "--no-dashboard"]
    options = {"scheduler_options": scheduler, "worker_extra_args": worker, "log_directory": "logs", "nanny": False}
    with SLURMCluster(cores=1, memory="2GB", queue="short", account="lab", **options) as cluster:
        cluster.scale(1)
        with Client(cluster) as client:
            job_id = client.submit(lambda: os.environ["SLURM_JOB_ID"]).result()
    query = ["sacct", "-nXP", "--delimiter= ", "-o", "jobname,state", "-j", job_id]
    while "RUNNING" in (answer := subprocess.check_output(query, text=True)):
        time.sleep(0.5)
    print(answer)
