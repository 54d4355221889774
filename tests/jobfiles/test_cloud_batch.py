"""Cloud Batch's job files."""

import pytest

from batchctl.compat.cloudbatch.job_file import translate
from batchctl.jobfiles.nodes import BadFile

SCRIPT = {"script": {"text": "true"}}
BARRIER = {"barrier": {"name": "ready"}}


def file(*runnables, task=(), group=(), **job):
    return {"taskGroups": [{"taskSpec": {"runnables": runnables or [SCRIPT], **dict(task)}, **dict(group)}], **job}


def script(text, **more):
    return {"script": {"text": text}, **more}


def test_scripts_run_by_cloud_batchs_rules(from_file, tmp_path):
    (tmp_path / "step.sh").write_text('echo "$WHO by path"')
    job = file(
        script("sleep 600", background=True),
        script('tr "\\0" "\\n" < /proc/$$/cmdline | head -n 1; exit 9', ignoreExitStatus=True),
        BARRIER,
        script("#!/bin/bash\r\necho ${BASH_VERSION:+bash} $(wc -l < $BATCH_HOSTS_FILE)\r\n"),
        {"script": {"path": "step.sh"}, "environment": {"variables": {"WHO": "step"}}},
        script("echo $WHO $BATCH_TASK_INDEX of $BATCH_TASK_COUNT; exit 3"),
        script("echo skipped"),
        script("echo always", alwaysRun=True),
        task={"environment": {"variables": {"WHO": "task"}}},
        group={"requireHostsFile": True},
    )
    assert from_file("run", job, code=3).stdout == "/bin/sh\nbash 1\nstep by path\ntask 0 of 1\nalways\n"


def test_each_task_has_its_environment_and_its_retries(from_file, tmp_path):
    policy = {"action": "RETRY_TASK", "actionCondition": {"exitCodes": [42]}}
    job = file(
        script("echo $BATCH_TASK_INDEX $CODE $BATCH_TASK_RETRY_ATTEMPT >> out; exit $CODE"),
        task={"maxRetryCount": 1, "lifecyclePolicies": [policy]},
        group={"taskEnvironments": [{"variables": {"CODE": code}} for code in (42, 1)], "schedulingPolicy": "IN_ORDER"},
    )
    from_file("run", job, "--retry-delay", "1ms", code=100)
    assert (tmp_path / "out").read_text() == "0 42 0\n0 42 1\n1 1 0\n"


def test_a_file_may_mix_its_spellings_and_leave_out_brackets(dry_run, tmp_path):
    result = dry_run("""
name: projects/p/locations/l/jobs/nightly
priority: "7"
dependencies: {items: {projects/p/locations/l/jobs/fetch: FINISHED}}
task_groups:
  taskCount: "4"
  parallelism: 2
  task_spec:
    computeResource: {cpu_milli: "500", memoryMib: 64}
    maxRunDuration: {seconds: 3600}
    environment: {secretVariables: {KEY: projects/p/secrets/key/versions/1}}
    runnables:
      container:
        image_uri: busybox
        commands: echo hello
        volumes: /mnt/a:/a
        options: --name 'a b'
        blockExternalNetwork: true
        password: projects/p/secrets/login/versions/latest
    volumes:
    - {gcs: {remotePath: bucket/dir}, mountPath: /mnt/a, mountOptions: "-o ro"}
    - {nfs: {server: files, remotePath: /export}, mountPath: /mnt/b}
    - {deviceName: old, mountPath: /mnt/c}
    - {deviceName: new, mountPath: /mnt/d}
allocationPolicy:
  instances:
    policy:
      machineType: a2-highgpu-2g
      disks: [{deviceName: old, existingDisk: data}, {deviceName: new, newDisk: {type_: pd-ssd}}]
logsPolicy: {destination: CLOUD_LOGGING}
""")
    container = {
        "image": "busybox",
        "volumes": ["/mnt/a:/a"],
        "options": ["--name", "a b"],
        "internal_network": True,
        "password_ref": "projects/p/secrets/login/versions/latest",
    }
    assert result.job == {
        "name": "nightly",
        "priority": 7,
        "after": ["fetch:finished"],
        "task_count": 4,
        "max_parallel": 2,
        "resources": {"cpus": 0.5, "memory": "64MiB", "gpus": 2},
        "soft_memory": True,
        "timeout": "1h",
        "secret_refs": {"KEY": "projects/p/secrets/key/versions/1"},
        "steps": [{"command": ["echo hello"], "container": container}],
        "volumes": [
            {"source": "gs://bucket/dir", "mount_path": "/mnt/a", "read_only": True},
            {"source": "nfs://files/export", "mount_path": "/mnt/b"},
            {"source": "disk://data", "mount_path": "/mnt/c", "read_only": True},
            {"mount_path": "/mnt/d"},
        ],
        "workdir": str(tmp_path),
    }
    [warning] = [line for line in result.warnings.splitlines() if "ignored" in line]
    assert all(key in warning for key in ("policy.machineType", "disks[1].newDisk", "logsPolicy"))


def test_tasks_with_a_barrier_are_a_gang(dry_run):
    job = dry_run(file(SCRIPT, BARRIER, group={"taskCount": 3})).job
    assert (job["gang"], job["steps"][1]) == (3, BARRIER)
    job = dry_run(file(SCRIPT, BARRIER, group={"schedulingPolicy": "IN_ORDER"}), "--gang", "2").job
    assert (job["gang"], job["steps"][1]) == (2, BARRIER)


def test_tasks_that_share_a_machine_share_its_gpus(dry_run):
    allocation = {"instances": [{"policy": {"accelerators": [{"type": "nvidia-l4", "count": "1"}]}}]}
    job = dry_run(file(group={"taskCountPerNode": 4}, allocationPolicy=allocation)).job
    assert job["resources"] == {"gpus": 0.25, "gpu_type": "nvidia-l4,any"}


@pytest.mark.parametrize(
    ("action", "codes", "expected"),
    [
        ("RETRY_TASK", [50001], (0, 3, [], [])),
        ("RETRY_TASK", [7], (3, 0, [7], [])),
        ("RETRY_TASK", [50005], (3, 0, [50005], [])),
        ("FAIL_TASK", [50000], (3, 3, [], [50000])),
        ("FAIL_TASK", [7], (3, 3, [], [7])),
        ("FAIL_TASK", [50002], (3, 0, [], [])),
    ],
)
def test_the_services_own_exit_codes_keep_their_meaning(action, codes, expected):
    policy = {"action": action, "actionCondition": {"exitCodes": codes}}
    spec = translate(file(task={"maxRetryCount": 3, "lifecyclePolicies": [policy]})).spec
    assert (spec.retries, spec.lost_retries, spec.retry_on, spec.fail_on) == expected


@pytest.mark.parametrize(
    ("job", "key", "message"),
    [
        (file(task={"maxRunDuration": "${LIMIT}s"}), "maxRunDuration", "${LIMIT} is a placeholder"),
        (file(group={"taskCont": 2}), "taskCont", "Did you mean taskCount?"),
        (file(allocationPolicy={"location": {"allowedLocation": []}}), "allowedLocation", "allowedLocations?"),
        (file({"container": {"imageUri": ""}}), "imageUri", "image"),
        (file({"script": {"text": "a", "path": "b"}}), "script", "both text and path"),
        (file({"container": {"imageUri": "a", "commands": ["a", "\0"]}}), "container", "holds a NUL"),
        (file(script("a", background=True)), "runnables", "all are in the background"),
        (file(SCRIPT, BARRIER, group={"taskCount": 2, "parallelism": 1}), "barrier", "to run at once"),
        (file(group={"schedulingPolicy": "IN_ORDER", "parallelism": 2}), "schedulingPolicy", "one task at a time"),
        (file(task={"environment": {"encryptedVariables": {"keyName": "k"}}}), "encryptedVariables", "Cloud KMS"),
    ],
)
def test_what_would_change_the_result_is_refused_by_its_line(refusal, tmp_path, job, key, message):
    complaint = refusal(job)
    [line] = [n for n, text in enumerate((tmp_path / "job").read_text().splitlines(), 1) if f'"{key}"' in text]
    assert complaint.startswith(f"job, line {line}: ")
    assert message in complaint


def test_a_flag_gives_the_image_that_a_file_leaves_empty(dry_run):
    job = dry_run(file({"container": {"imageUri": ""}}), "--image", "busybox").job
    assert job["steps"] == [{"container": {"image": "busybox"}}]


@pytest.mark.parametrize(("machine", "gpus"), [("g4-standard-96", 2), ("a3-megagpu-8g", 8), ("n2-standard-4", None)])
def test_a_machine_type_brings_its_gpus(dry_run, machine, gpus):
    job = dry_run(file(allocationPolicy={"instances": [{"policy": {"machineType": machine}}]})).job
    assert job.get("resources", {}).get("gpus") == gpus


def test_a_variable_that_only_the_cloud_sets_is_warned_about(dry_run):
    job = file(script("echo $BATCH_JOB_UID $BATCH_NODE_INDEX"), group={"requireHostsFile": True})
    result = dry_run(job)
    assert "script: uses BATCH_JOB_UID, which is not set here" in result.warnings
    assert ("NODE_INDEX" in result.warnings, result.job["gang"]) == (False, 1)


def test_what_means_nothing_here_is_warned_about(dry_run):
    policy = {"action": "FAIL_TASK", "actionCondition": {"exitCodes": [1, 300]}}
    task = {"maxRetryCount": 1, "lifecyclePolicies": [policy]}
    warnings = dry_run(file(script("cat /etc/cloudbatch-taskgroup-hosts"), task=task)).warnings
    assert "no failure has the code 300" in warnings
    assert "Write $BATCH_HOSTS_FILE" in warnings


def test_a_job_with_no_priority_ranks_below_one_that_has_some(dry_run):
    assert [dry_run(file(**given)).job["priority"] for given in ({}, {"priority": 1})] == [0, 1]


def test_a_whole_request_names_its_job(dry_run):
    assert dry_run({"parent": "projects/p/locations/l", "jobId": "nightly", "job": file()}).job["name"] == "nightly"


def test_a_plain_mapping_is_refused_by_its_path():
    with pytest.raises(BadFile, match=r"^taskGroups\[0\]\.taskCount: '-1' is not a whole number"):
        translate(file(group={"taskCount": -1}))
