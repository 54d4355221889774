"""SkyPilot's task files."""

import sys

import pytest
import yaml

from batchctl.compat import formats
from batchctl.jobfiles.job import GivenFlags


def test_setup_and_run_find_what_skypilot_gives_them(from_file, tmp_path):
    (tmp_path / "code").mkdir()
    task = """
workdir: code
resources: {infra: aws, cpus: 1+}
envs: {EPOCHS: 010, MODEL: }
secrets: {TOKEN: }
setup: |
  echo 'export FROM_SETUP=yes EPOCHS=lost; cd /' >> ~/.bashrc
  echo $SKYPILOT_TASK_ID > made-by-setup
  cd /
run: |
  [[ -n $SKYPILOT_TASK_ID && $(< made-by-setup) == $SKYPILOT_TASK_ID ]] || exit 1
  echo ${PWD##*/} $FROM_SETUP $EPOCHS $MODEL $TOKEN
  echo $SKYPILOT_NODE_RANK $SKYPILOT_NUM_NODES $SKYPILOT_NODE_IPS $SKYPILOT_NUM_GPUS_PER_NODE
"""
    result = from_file("run", task, "--env", "MODEL=a b", "--secret", "TOKEN", env={"TOKEN": "hush"})
    assert result.stdout == "code yes 8 a b hush\n0 1 127.0.0.1 0\n"
    assert result.stderr == "warning: job: ignored, as they only describe a cloud: resources.infra\n"


def test_a_failed_setup_skips_run(from_file):
    result = from_file("run", "num_nodes: 1\nsetup: exit 4\nrun: echo ran\n", code=4)
    assert (result.stdout, "in its setup" in result.stderr) == ("", True)


def test_a_task_needs_no_run(from_file):
    assert from_file("run", "setup: echo ready\n").stdout == "ready\n"


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ("{cpus: 0.5+, memory: 4+}", {"cpus": 0.5, "memory": "4GiB"}),
        ("{instance_type: g2-standard-24, spot_recovery: FAILOVER}", {"gpus": 2}),
        ("{memory: 1.5}", {"memory": "1536MiB"}),
        ("{cpus: 2, memory: 4x}", {"cpus": 2, "memory": "8GiB"}),
        ("{accelerators: T4}", {"gpus": 1, "gpu_type": "T4,any"}),
        ("{gpus: 'A100:2'}", {"gpus": 2, "gpu_type": "A100,any"}),
        ("{gpus: 2, memory: 1}", {"gpus": 2, "memory": "1GiB"}),
        ("{accelerators: 'T4:0.5'}", {"gpus": 0.5, "gpu_type": "T4,any"}),
        ("{accelerators: {A100: 4}}", {"gpus": 4, "gpu_type": "A100,any"}),
        ("{accelerators: ['A100:4', 'T4:1', 'H100:4']}", {"gpus": 4, "gpu_type": "A100,H100,any"}),
        ("{accelerators: {L4:4, A100-80GB:2}}", {"gpus": 2, "gpu_type": "A100-80GB,any"}),
        ("{accelerators: '16GB+:2'}", {"gpus": 2}),
        ("{cpus: 2, any_of: [{accelerators: T4}, {infra: aws}]}", {"cpus": 2}),
        ("{ordered: [{accelerators: T4}, {infra: aws}]}", {"gpus": 1, "gpu_type": "T4,any"}),
    ],
)
def test_resources_become_a_shape(dry_run, resources, expected):
    assert dry_run(f"resources: {resources}\nrun: a\n").job["resources"] == expected


def test_scripts_see_the_gpus_that_a_flag_gives(dry_run):
    job = dry_run("resources: {accelerators: 'T4:4'}", "--gpus", "2").job
    assert (job["resources"]["gpus"], job["env"]["SKYPILOT_NUM_GPUS_PER_NODE"]) == (2, "2")


def test_mounts_become_volumes_with_the_variables_filled_in(dry_run, tmp_path):
    task = """
envs: {BUCKET: old, SIZE: 13b}
file_mounts:
  /code/${SIZE}: src
  /data: {name: $BUCKET-2, store: gcs}
  /set: {source: s3://set/train, mode: COPY}
volumes:
  /cache: {name: cache, sub_path: pip}
  /scratch: {size: 1Gi}
"""
    assert dry_run(task, "--env", "BUCKET=new").job["volumes"] == [
        {"source": f"{tmp_path}/src", "mount_path": "/code/13b", "copy": True},
        {"source": "gs://new-2", "mount_path": "/data"},
        {"source": "s3://set/train", "mount_path": "/set", "copy": True},
        {"source": "disk://cache/pip", "mount_path": "/cache"},
        {"mount_path": "/scratch"},
    ]


def test_a_pipeline_is_a_document_for_each_task(dry_run):
    first, second = dry_run("""
name: whole
---
num_nodes: 2
resources: {image_id: 'docker:ubuntu', job_recovery: {max_restarts_on_errors: 3}}
---
name: second
secrets: ['secrets:workspace.KEY']
""").jobs
    assert (first["name"], first["gang"], first["image"], first["retries"]) == ("whole-0", 2, "ubuntu", 3)
    assert (second["name"], second["secret_refs"]) == ("second", {"KEY": "workspace.KEY"})
    assert first["labels"] == second["labels"] == {"pipeline": "whole"}
    assert second["after"] == ["whole-0:succeeded"]


def test_tasks_run_in_turn_whatever_they_are_named(dry_run):
    jobs = dry_run("run: a\n---\nname: '7'\nrun: b\n---\nname: '7'\nrun: c\n", "--format", "skypilot").jobs
    assert [(job["name"], job["after"]) for job in jobs] == [
        ("task-0", []),
        ("7", ["task-0:succeeded"]),
        ("7-2", ["7:succeeded"]),
    ]


def test_a_task_may_use_more_memory_than_its_least(from_file):
    hog = f"{sys.executable} -c 'import time; data = b\"x\" * 80_000_000; time.sleep(PAUSE)'"
    from_file("run", f"resources: {{memory: 0.02+}}\nrun: {hog.replace('PAUSE', '1.5')}\n")
    task = f"resources: {{memory: 0.02+}}\nrun: {hog.replace('PAUSE', '60')}\n"
    assert "memory" in from_file("run", task, "--memory", "20M", code=137).stderr


def test_conda_can_activate_and_errors_keep_their_line(from_file, tmp_path):
    (tmp_path / "etc/profile.d").mkdir(parents=True)
    (tmp_path / "etc/profile.d/conda.sh").write_text('conda() { echo "function $1"; }')
    (tmp_path / "conda").write_text(f"#!/bin/sh\necho {tmp_path}")
    (tmp_path / "conda").chmod(0o755)
    task = f"envs: {{PATH: '{tmp_path}:/usr/bin:/bin'}}\nrun: |\n  conda activate a\n  echo $LINENO\n"
    assert from_file("run", task).stdout == "function activate\n2\n"


def test_docker_options_are_found_in_their_older_place(dry_run):
    older = "experimental: {config_overrides: {docker: {run_options: --shm-size 1g}}}"
    [step] = dry_run(f"{older}\nresources: {{image_id: 'docker:a'}}\nrun: a\n").job["steps"]
    assert step["container"]["options"] == ["--shm-size", "1g"]


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("resources: {instance_type: p3.2xlarge}", "line 2: resources.instance_type: has GPUs"),
        ("file_mounts: {/a: ~/$A}\nenvs: {A: ''}", "line 2: file_mounts./a: uses A, which is empty"),
        ("run: cd ~/sky_workdir", "line 2: run: uses ~/sky_workdir"),
    ],
)
def test_what_a_task_will_not_find_is_warned_about(dry_run, line, warning):
    assert warning in dry_run(f"num_nodes: 1\n{line}\n").warnings


def test_a_registrys_password_is_not_shown_even_from_envs(dry_run):
    login = "SKYPILOT_DOCKER_USERNAME: me, SKYPILOT_DOCKER_PASSWORD: hush, SKYPILOT_DOCKER_SERVER: registry.test"
    result = dry_run(f"envs: {{{login}}}\nresources: {{image_id: 'docker:tool'}}\nrun: a\n")
    assert "hush" not in result.text + result.warnings
    assert result.job["steps"][0]["container"] == {"image": "registry.test/tool", "username": "me", "workdir": "."}


def test_a_file_that_fits_both_formats_is_native_by_default(dry_run):
    assert "env" not in dry_run("run: a\n").job
    assert "SKYPILOT_NODE_RANK" in dry_run("run: a\n", "--format", "skypilot").job["env"]


@pytest.mark.parametrize(
    "value", ["true", "'true'", "off", "010", "0x1F", "1.10", "1e3", "1.0e+3", "1_000", "12:30", "2030-01-31", "[a, 1]"]
)
def test_a_variable_gets_the_text_that_skypilot_gives_it(value):
    [job] = formats.read(f"envs:\n  A: {value}\nsecrets:\n  B: {value}\n".encode(), "job", GivenFlags())
    assert job.spec.env["A"] == job.spec.secrets["B"] == str(yaml.safe_load(value))


def test_variables_cannot_make_a_small_file_large(refusal):
    task = f"envs: {{A: {'x' * 100_000}}}\nfile_mounts: {{/a: {'$A' * 100_000}}}"
    assert refusal(task).startswith("job, line 2: file_mounts./a: variables make the file grow past 16MiB")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("num_node: 2", "num_node: there is no such key. Did you mean num_nodes?"),
        ("resources: {acelerators: T4}", "resources.acelerators: there is no such key. Did you mean accelerators?"),
        ("envs: {MODEL: }", "envs.MODEL: has no value, so it must be given at submission. Add --env MODEL=VALUE."),
        ("resources: {accelerators: tpu-v4-8}", "resources.accelerators: asks for a TPU"),
        ("resources: {accelerators: 'T4:1.5'}", "resources.accelerators: "),
        ("service: {replicas: 1}", "service: has no readiness_probe"),
        ("workdir: {url: a}", "workdir: batchctl clones no repository"),
        ("file_mounts: {/a: {name: }}", "file_mounts./a.name: names no bucket"),
        ("file_mounts: {/a: gs://$KEY}\nsecrets: {KEY: hush}", "file_mounts./a: uses the secret KEY"),
        ("file_mounts: {/a: {source: $A}}\nenvs: {A: ''}", "file_mounts./a.source: is A, which is empty"),
        ("file_mounts: {/a: $A/}\nenvs: {A: ''}", "file_mounts./a: starts with A, which is empty"),
        ("file_mounts: {/a: gs://$A/b}\nenvs: {A: ''}", "file_mounts./a: starts with A, which is empty"),
        ("workdir: $A\nenvs: {A: ''}", "workdir: is A, which is empty"),
        ("file_mounts: {/a: ''}", "file_mounts./a: is empty"),
        ("file_mounts: {/a: {source: []}}", "file_mounts./a: names no bucket"),
        ("file_mounts: {/a: b, /$A: c}\nenvs: {A: a}", "file_mounts./$A: is '/a', as is the key on line 2"),
        ("resources: {accelerators: T4, gpus: 2}", "resources.gpus: is another name for accelerators"),
        ("secrets: {'secrets:A': hush}", "secrets.secrets:A: names a secret that the server holds"),
        ("inputs: [a, b]\nenvs: {A: a}", "inputs: in a SkyPilot task this only maps a bucket to its size"),
        ("execution: parallel\n---\nrun: a", "execution: the tasks of a job group"),
    ],
)
def test_what_would_change_the_result_is_refused_by_its_line(refusal, lines, message):
    assert refusal(f"name: a\n{lines}\n").startswith(f"job, line 2: {message}")
