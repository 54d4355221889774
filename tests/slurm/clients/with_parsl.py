import parsl
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


@parsl.python_app
def step():
    import os

    return os.environ["SLURM_STEP_ID"]


if __name__ == "__main__":
    provider = SlurmProvider(launcher=SrunLauncher(), exclusive=False, init_blocks=1, max_blocks=1)
    executor = HighThroughputExecutor(provider=provider, address="127.0.0.1", max_workers_per_node=1, encrypted=False)
    with parsl.load(parsl.Config(executors=[executor], usage_tracking=0)):
        print("app ran in step", step().result())
