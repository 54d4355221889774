"""How many texts a pool embeds in a second, against a multiprocessing.Pool with the model preloaded.

It runs examples/batch_inference, and needs that example's requirements. Every side has a process for each CPU, one
thread in each, and writes the same files. Both pools have loaded the model before the clock starts. Ours is timed
from the submission until the job has ended. Beside them, a job with no pool loads the model for every file.
"""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from batchctl import Client
from benchmarks.figures import Figure, Target
from benchmarks.isolation import ROOT
from benchmarks.machine import SLOTS
from benchmarks.plan import Plan, seconds
from benchmarks.server import serving

EXAMPLE = ROOT / "examples/batch_inference"
TEXTS = 200
COLD_TEXTS = 6  # how many of them get a process of their own
ONE_FILE = "import os, model; model.Model().embed_file(os.environ['BATCH_INPUT'], os.environ['BATCH_OUTPUT'])"

model = None


def load_model() -> None:
    global model  # noqa: PLW0603
    os.environ["OMP_NUM_THREADS"] = "1"  # as batchctl sets it for a task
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


def measure(plan: Plan) -> Iterator[Figure]:
    assert find_spec("onnxruntime"), "install examples/batch_inference/requirements.txt first"
    count, scratch = plan.size(TEXTS), plan.directory()
    texts, few = make_texts(scratch / "texts", count), make_texts(scratch / "few", min(COLD_TEXTS, count))
    loop = [sys.executable, EXAMPLE / "loop.py", scratch / "expected", *texts.iterdir()]
    subprocess.run(loop, env={**os.environ, "OMP_NUM_THREADS": "1"}, check=True)
    expected = contents(scratch / "expected")
    with (
        serving(plan.directory(), "--cpus", str(2 * SLOTS)) as server,  # The workers hold half, also while they idle.
        Client(home=server.home, start_server=False) as client,
        multiprocessing.get_context("spawn").Pool(SLOTS, load_model) as processes,
    ):

        def by_job(texts: Path, output: Path, **how: object) -> None:
            client.submit(each_file=texts / "*.txt", output_dir=output, **how).wait()

        def by_hand(texts: Path, output: Path) -> None:
            # One at a time, as larger chunks would leave a process idle at the end.
            processes.starmap(embed_file, [(file, output / file.name) for file in texts.iterdir()], chunksize=1)

        client.create_pool("minilm", [sys.executable, "worker.py"], size=SLOTS, workdir=EXAMPLE)
        by_processes = partial(by_job, command=[sys.executable, "-c", ONE_FILE], workdir=EXAMPLE, max_parallel=SLOTS)
        sides = {
            "ours": partial(rate, partial(by_job, pool="minilm"), texts, expected),
            "theirs": partial(rate, by_hand, texts, expected),
            "cold": partial(rate, by_processes, few, expected),
        }
        sides["ours"](), sides["theirs"]()
        ours, theirs, cold = plan.take_turns(sides).values()
    work = f"Embedding {count:,} texts with MiniLM, in a pool"
    yield Figure(work, "texts/s", ours, "`multiprocessing.Pool`, preloaded", theirs, Target("at least", 0.85))
    yield Figure("The same", "texts/s", ours, "A process for each file", cold)
