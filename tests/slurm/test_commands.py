"""What the transcripts cannot hold: where batchctl differs from Slurm, and what it adds."""

import os
import pty
import re
import signal
import socket
import subprocess
import time
from contextlib import closing

import pytest
import yaml

from batchctl.compat.slurm import job_file, jobs, programs, translation, values
from batchctl.compat.slurm.options import SBATCH
from batchctl.compat.slurm.values import JobId
from batchctl.errors import UserError
from batchctl.spec.indexes import IndexSet
from batchctl.v1.notifier_service_pb2 import CreateNotifierRequest, DeleteNotifierRequest
from batchctl.v1.notifier_service_pb2_grpc import NotifierServiceStub
from harness.receiver import Receiver


def spec_of(line):
    return translation.spec_of(SBATCH.parse(line.split())[0], "job", "/", list, print)


def test_install_makes_the_commands_and_replaces_no_other_file(cli):
    paths = cli("slurm", "install", "a b").stdout.splitlines()
    assert {"sbatch", "srun", "squeue", "sacct", "scancel", "scontrol", "sinfo"} <= set(map(os.path.basename, paths))
    assert programs.install(str(cli.directory / "a b")) == paths

    (cli.directory / "a b/srun").write_text("the real one")
    with pytest.raises(UserError, match="srun exists"):
        programs.install(str(cli.directory / "a b"))


@pytest.mark.parametrize(
    ("line", "cpus", "gpus", "mebibytes", "gang", "per_node"),
    [
        ("-N3 -n7 -c2 --mem-per-cpu=1G", 6, 0, 6144, 3, "3,2(x2)"),
        ("-n8 --ntasks-per-node=4 --gpus-per-task=1 --mem-per-gpu=512", 4, 4, 2048, 2, "4(x2)"),
        ("--gres=gpu:a100:2 --cpus-per-gpu=3 --ntasks-per-gpu=1 --mem=1500K", 6, 2, 2, 0, "2"),
        ("-N2-4 -G4 --mem=0", 1, 2, 0, 2, "1(x2)"),
    ],
)
def test_the_size_of_a_job_becomes_a_shape_on_each_node(line, cpus, gpus, mebibytes, gang, per_node):
    spec = spec_of(line)
    assert (spec.resources.cpus, spec.resources.gpus, spec.resources.memory >> 20) == (cpus, gpus, mebibytes)
    assert (spec.gang, spec.leader_only, spec.env["SLURM_TASKS_PER_NODE"]) == (gang, bool(gang), per_node)


@pytest.mark.parametrize(
    ("text", "minutes"), [("5", 5), ("1:01", 2), ("1:0:0", 60), ("1-2", 1560), ("1-0:30", 1470), ("UNLIMITED", 0)]
)
def test_a_time_limit_is_in_whole_minutes(text, minutes):
    assert spec_of(f"-t {text}").timeout.seconds == 60 * minutes


@pytest.mark.parametrize("text", ["2031-02-03T16:05", "02/03/31-16:05:00", "020331-4:05pm"])
def test_a_moment_has_several_notations(text):
    assert values.moment(text) == time.mktime((2031, 2, 3, 16, 5, 0, 0, 0, -1))


@pytest.mark.parametrize(("job_id", "index"), [(1, 0), (123_456, 9999), (2**40, 2**31 - 2)])
def test_the_own_id_of_an_element_leads_back_to_it(job_id, index):
    element = JobId(values.element_id(job_id, index, IndexSet.parse(str(index)))).as_element()
    assert (element.number, str(element.indexes)) == (job_id, str(index))


@pytest.mark.parametrize(
    ("directive", "words"),
    [
        ("--deadline=now", "--deadline is not supported"),
        ("hetjob", "heterogeneous jobs are not supported"),
        ("--gres=fpga:1", "--gres=fpga:1 is not supported"),
        ("-N2 -a1-2", "--array with more than one node"),
        ("-C 'a|b'", "--constraint only as names"),
        ("-d afterparty:1", "Job dependency problem"),
        ("--tiem=5", "unrecognized option '--tiem=5'"),
        ("-J 'open", "Unmatched quote"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_name_and_line(directive, words):
    with pytest.raises(UserError, match="job.sh, line 3") as caught:  # noqa: RUF043
        job_file.read(f"#!/bin/sh\n#SBATCH -c1\n#SBATCH {directive}\ntrue\n".encode(), "job.sh")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("size", "line", "is_enforced"), [("1", "true", False), ("100M", "true", True), ("100M", "srun true", False)]
)
def test_memory_is_enforced_unless_it_is_too_little_to_start_in(size, line, is_enforced):
    job = job_file.read(f"#!/bin/sh\n#SBATCH --mem {size}\n{line}\n".encode(), "job.sh")
    assert job.spec.soft_memory != is_enforced


def test_mpi_is_refused_by_name(shared_slurm):
    assert "MPI (--mpi=pmix) is not supported" in shared_slurm("srun --mpi=pmix true", code=1).stderr


def test_submit_reads_a_script_and_its_flags_win(shared_slurm):
    script = "#!/bin/sh\n#SBATCH -t 2 -c 2 -A lab -a 1,5 -o %a.out\necho $SLURM_JOB_ACCOUNT $SLURM_CPUS_ON_NODE\n"
    (shared_slurm.directory / "job").write_text(script)

    shown = shared_slurm("batchctl submit -f job --dry-run --cpus 1 | tee native.yaml")
    shared_slurm("batchctl run -f native.yaml")

    job = yaml.safe_load(shown.stdout)
    assert (job["timeout"], job["labels"]["slurm.account"], shown.stderr) == ("2m", "lab", "")
    assert (shared_slurm.directory / "5.out").read_text() == "lab 1\n"


def test_a_script_as_nextflow_writes_it_is_warned_before_its_limit_and_can_requeue_itself(shared_slurm):
    script = """#!/bin/bash
#SBATCH -J nf-task_(1)
#SBATCH -o .command.log
#SBATCH --signal B:USR2@58
#SBATCH -t 00:01:00
#SBATCH --open-mode=append
trap 'echo warned; scontrol requeue $SLURM_JOB_ID' USR2
[ $SLURM_RESTART_COUNT ] && trap '' USR2 && exec squeue --noheader -o '%j %t' -t all -u $SLURM_JOB_USER -j $SLURM_JOB_ID
sleep 100 & wait; wait
"""
    (shared_slurm.directory / "job").write_text(script)

    job_id = int(shared_slurm("sbatch --parsable --wait < job").stdout)

    log = (shared_slurm.directory / ".command.log").read_text()
    assert (log.startswith("warned\n"), log.endswith("nf-task_(1) R\n")) == (True, True), log
    assert f"`batchctl retry {job_id}`" in shared_slurm(f"scontrol requeue {job_id}", code=1).stderr


def test_the_environment_goes_unasked_only_to_our_own_server(shared_slurm):
    server = shared_slurm.server
    token, line = server.new_token("slurm-user"), "sbatch -QW -o out --wrap 'echo [$MINE] $(command -v srun)'"
    start = f"export MINE=1 BATCHCTL_SERVER={server.address}"
    srun = shared_slurm.directory / "bin/srun"

    own = shared_slurm(f"{start}; {line}; cat out")
    other = shared_slurm(f"{start} BATCHCTL_TOKEN={token}; {line}; cat out; SBATCH_EXPORT=ALL {line}; cat out")

    assert (own.stdout, own.stderr) == (f"[1] {srun}\n", "")
    assert other.stdout == f"[] {srun}\n[1] {srun}\n"
    assert other.stderr.count("--export=ALL") == 1


def test_a_process_that_only_listens_is_not_taken_for_our_server():
    with socket.create_server(("127.0.0.1", 0)) as tunnel:
        assert not jobs._is_our_server(os.getpid(), tunnel.getsockname()[1], "server.lock")


def test_a_login_shell_finds_our_commands_and_a_cancel_ends_the_output(shared_slurm):
    script = "#!/bin/bash -l\n#SBATCH -o out\n\necho $LINENO $(type -p srun) >up\nexec sleep 100\n"
    (shared_slurm.directory / "job").write_text(script)

    job_id, *seen = shared_slurm("mkfifo up; sbatch --parsable job; cat up").stdout.split()
    shared_slurm(f"scancel {job_id}")
    shared_slurm.server.wait(int(job_id))

    assert seen == ["4", str(shared_slurm.directory / "bin/srun")]
    last_line = (shared_slurm.directory / "out").read_text().splitlines()[-1]
    assert re.fullmatch(rf"slurmstepd: error: \*\*\* JOB {job_id} ON \S+ CANCELLED AT [-\dT:]+ \*\*\*", last_line)


def test_an_unknown_dependency_is_met_and_a_cancelled_element_has_its_own_row(shared_slurm):
    line = "A=$(sbatch --parsable -H -a 1-3 --wrap true); scancel ${A}_2; sacct -nXPj $A -o jobid,state; scancel $A"
    result = shared_slurm(f"{line}; sbatch -QW -d afterany:$A,afterok:999999 --wrap true")

    assert re.findall(r"_(\S+\|\w+)", result.stdout) == ["[1,3]|PENDING", "2|CANCELLED"]
    assert "no job 999999" in result.stderr


def test_native_jobs_are_listed_with_their_causes(shared_slurm):
    server = shared_slurm.server
    late = server.submit("sleep 100", timeout={"nanos": 10**7}, name="a\nb")
    large = server.submit("head -c 500M /dev/zero | tail; sleep 100", resources={"memory": 20 << 20}, name="large")
    server.wait(late), server.wait(large)

    answer = shared_slurm(f"sacct -nXP -o jobname,state,exitcode -j {late},{large}").stdout

    assert answer == "a?b|TIMEOUT|0:0\nlarge|OUT_OF_MEMORY|0:125\n"


def test_mail_type_chooses_what_the_notifier_of_the_address_reports_or_warns(shared_slurm):
    line = "sbatch -QW --mail-user=ann@example.org --mail-type"
    unheard = shared_slurm(f"{line} END --wrap true")
    notifiers = NotifierServiceStub(shared_slurm.server.channel)
    with closing(Receiver()) as receiver:
        notifiers.CreateNotifier(CreateNotifierRequest(name="ann@example.org", url=receiver.url))
        heard = shared_slurm(f"{line} FAIL --wrap true; {line} BEGIN --wrap true; {line} FAIL --wrap false", code=1)
        receiver.wait_for(2)
        notifiers.DeleteNotifier(DeleteNotifierRequest(name="ann@example.org"))

    assert "batchctl notifier create ann@example.org" in unheard.stderr
    assert (sorted(post.json["type"] for post in receiver.posts), heard.stderr) == (["job.failed", "job.started"], "")


def test_srun_gives_a_terminal_and_its_job_ends_when_it_is_killed(shared_slurm):
    ours, theirs = pty.openpty()
    command = [shared_slurm.directory / "bin/srun", "--pty", "sh", "-c", "test -t 0 && echo $SLURM_JOB_ID; sleep 100"]
    with subprocess.Popen(command, env=shared_slurm.env, cwd="/", stdin=theirs, stdout=theirs) as srun:
        job_id = int(os.read(ours, 100))
        srun.send_signal(signal.SIGKILL)
    os.close(ours), os.close(theirs)

    assert shared_slurm.server.outcome(job_id) == "FAILED"


@pytest.mark.parametrize("command", ["sbatch -o /dev/null --wrap true", "squeue"])
def test_the_common_commands_load_nothing_slow(shared_slurm, command):
    name, arguments = f"{command} ".split(" ", 1)
    report = shared_slurm(f"python -v bin/{name} {arguments}").stderr
    loaded = {line.split("'")[1] for line in report.splitlines() if line.startswith("import '")}
    assert not loaded & {"click", "msgspec", "yaml", "batchctl.client.calls", "batchctl.spec.options"}


def test_users_run_steps_as_themselves_and_cannot_touch_each_others_jobs(team):
    programs.install(str(directory := team.machine.directory / "slurm"))
    line = f"PATH={directory}:$PATH; mkfifo up; sbatch --parsable --comment=secret --wrap 'srun id -un >up; sleep 100'"
    job_id, name = team.shell("ann", f"{line}; cat up").stdout.split()

    seen = team.shell("bob", f"{directory}/squeue -hj {job_id} -o '%u %t %k'; {directory}/scancel {job_id}", code=1)
    team.shell("ann", f"{directory}/scancel --me --name wrap")

    assert (name, seen.stdout, team.outcome(int(job_id))) == ("ann", "ann R (null)\n", "CANCELLED")
    assert "Access/permission denied" in seen.stderr
