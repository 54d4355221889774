"""How many texts a pool embeds in a second, against a multiprocessing.Pool with the model preloaded.

It runs examples/batch_inference, and needs that example's requirements. Every side has a process for each CPU, one
thread in each, and writes the same files. Both pools have loaded the model before the clock starts. Ours is timed
from the submission until the job has ended. Beside them, a job with no pool loads the model for every file.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from batchctl import Client
from harness import batchctl_server, print_machine, seconds, spread

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/batch_inference"
SLOTS = len(os.sched_getaffinity(0))
ONE_FILE = "import os, model; model.Model().embed_file(os.environ['BATCH_INPUT'], os.environ['BATCH_OUTPUT'])"

model = None


def load_model() -> None:
    global model  # noqa: PLW0603
    sys.path.insert(0, str(EXAMPLE))
    from model import Model

    model = Model()


def embed_file(source: Path, target: Path) -> None:
    model.embed_file(source, target)


def contents(directory: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def make_texts(directory: Path, count: int) -> Path:
    subprocess.run([sys.executable, EXAMPLE / "make_texts.py", directory, str(count)], check=True)
    return directory


def rate(embed: Callable[[Path, Path], object], texts: Path, expected: dict[str, bytes]) -> float:
    names = os.listdir(texts)
    with TemporaryDirectory() as output:
        took = seconds(lambda: embed(texts, Path(output)))
        assert contents(Path(output)) == {name: expected[name] for name in names}
    return len(names) / took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--texts", type=int, default=200)
    parser.add_argument("--cold-texts", type=int, default=6, help="how many of them get a process of their own")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_machine()
    os.environ["OMP_NUM_THREADS"] = "1"  # as batchctl sets it for a task
    with (
        batchctl_server("--cpus", str(2 * SLOTS)) as server,  # The workers hold half, also while they idle.
        Client(home=server.home, start_server=False) as client,
        multiprocessing.get_context("spawn").Pool(SLOTS, load_model) as processes,
    ):

        def by_job(texts: Path, output: Path, **how: object) -> None:
            client.submit(each_file=texts / "*.txt", output_dir=output, **how).wait()

        def by_hand(texts: Path, output: Path) -> None:
            # One at a time, as larger chunks would leave a process idle at the end.
            processes.starmap(embed_file, [(file, output / file.name) for file in texts.iterdir()], chunksize=1)

        scratch = server.home.parent
        texts = make_texts(scratch / "texts", options.texts)
        few = make_texts(scratch / "few", min(options.cold_texts, options.texts))
        subprocess.run([sys.executable, EXAMPLE / "loop.py", scratch / "expected", *texts.iterdir()], check=True)
        expected = contents(scratch / "expected")
        client.create_pool("minilm", [sys.executable, "worker.py"], size=SLOTS, workdir=EXAMPLE)
        by_processes = partial(by_job, command=[sys.executable, "-c", ONE_FILE], workdir=EXAMPLE, max_parallel=SLOTS)
        sides = [(partial(by_job, pool="minilm"), texts), (by_hand, texts), (by_processes, few)]
        rounds = [[rate(*side, expected) for side in sides] for _ in range(options.rounds + 1)][1:]
    ours, theirs, cold = zip(*rounds, strict=True)
    print(f"a batchctl pool       {spread(ours, ',.1f')} texts/s")
    print(f"multiprocessing.Pool  {spread(theirs, ',.1f')} texts/s")
    print(f"a process per file    {spread(cold, ',.1f')} texts/s")
    print(f"ratio of the pools    {spread([pool / peer for pool, peer, _ in rounds])}; target: 0.85 or more")
    print(f"ratio to no pool      {spread([pool / peer for pool, _, peer in rounds], '.0f')}")


if __name__ == "__main__":
    main()
