import os
from pathlib import Path

import hydra


@hydra.main(version_base=None)
def main(config):
    Path(f"result{config.x}").write_text(f"element {os.environ['SLURM_ARRAY_TASK_ID']}")


if __name__ == "__main__":
    main()
