"""The examples work as their READMEs say.

They need their requirements.txt installed, and one downloads a model, so they run only with BATCHCTL_TEST_EXAMPLES=1.
"""

import math
import os
import re
import shutil
from pathlib import Path

import pytest

from harness import outside
from harness.clusters import Network, RayCluster
from harness.conditions import until

__test__ = bool(os.environ.get("BATCHCTL_TEST_EXAMPLES"))

SUMS = ["rank 0 of 2: the sum is 3", "rank 1 of 2: the sum is 3"]


def copy_of(name, cli):
    """Returns a copy of the example, and the scripts in its README that follow the installation."""
    directory = shutil.copytree(outside.ROOT / "examples" / name, cli.directory / name)
    install, *blocks = re.findall(r"```sh\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)
    assert install == "pip install -r requirements.txt\n"
    return directory, [f"set -e\n{block}" for block in blocks]


def sums_in(output):
    return re.findall(r"^rank .*", output, re.MULTILINE)


@pytest.fixture
def network():
    """torchrun listens on every address, so it is given none but loopback."""
    with Network() as network:
        yield network


@pytest.fixture
def cluster(network):
    with RayCluster(network) as cluster:
        yield cluster


@pytest.fixture
def model_hub(cli):
    cli.env["HF_HOME"] = str(Path.home() / ".cache/huggingface")
    cli.env |= {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_CERT_"))}


def test_a_batch_against_a_model_server_embeds_texts_as_a_plain_loop_does(cli, serve, model_hub):
    serve("--cpus", "2")
    copy_of("batch_inference", cli)
    directory, (in_a_pipeline, with_a_loop, by_itself) = copy_of("model_server", cli)
    cli.shell(in_a_pipeline, cwd=directory)
    assert cli.shell(with_a_loop, cwd=directory).stdout == "same\n"
    assert cli.shell(by_itself, cwd=directory).stdout == "384\n"


def test_a_pool_embeds_texts_as_a_plain_loop_does(cli, serve, model_hub):
    serve("--cpus", "2")
    directory, (with_a_pool, with_a_loop) = copy_of("batch_inference", cli)

    cli.shell(with_a_pool, cwd=directory)
    assert cli.shell(with_a_loop, cwd=directory).stdout == "same\n"
    vectors = {tuple(map(float, file.read_text().split())) for file in directory.glob("embeddings/*.txt")}
    assert len(vectors) == 200
    assert {(len(vector), round(math.hypot(*vector), 4)) for vector in vectors} == {(384, 1)}

    (directory / "texts/latin.txt").write_bytes(b"caf\xe9")
    cli.shell(with_a_pool, cwd=directory, code=100)
    assert "latin.txt" in cli("status", "last").stdout


def test_torchrun_reduces_over_a_gang(network, cli, serve):
    serve("--cpus", "2", under=network.enter, is_open=False)
    directory, (on_one_machine, _) = copy_of("torchrun", cli)
    assert sums_in(cli.shell(on_one_machine, cwd=directory).stdout) == SUMS


def test_torchrun_reduces_over_two_nodes(cluster, cli, serve):
    cluster.start_head()
    cluster.add_node(cpus=2)
    cluster.add_node(cpus=2)
    server = cluster.serve(serve)
    until(lambda: len(server.nodes()) == 3)
    directory, (_, on_a_cluster) = copy_of("torchrun", cli)

    assert sums_in(cli.shell(on_a_cluster, cwd=directory).stdout) == SUMS
    assert len({attempt.node for attempt in server.attempts(1)}) == 2
