"""A job's ranks share one name, on every node and after a restart, and no other job has it."""

import json
import os
import re

import pytest
import yaml

from support.metrics import ANY_PORT, port_of, values
from support.needs import ROOT, need_torch
from support.rig import PRELUDE, PYTHON, script, until
from support.synthetic.traces import why

pytestmark = pytest.mark.slow

HOST = os.uname().nodename
SHIPPED = ROOT / "scripts/packaging"
POD = "KUBERNETES_SERVICE_HOST=k HOSTNAME"
MASTER = "MASTER_ADDR=n1 MASTER_PORT=29500"
STEP = "SLURM_JOB_ID=123 SLURM_STEP_ID"
TORCHRUN = "TORCHELASTIC_RUN_ID=none"

# A rank's variables, and its job's name.
LAUNCHES = {
    f"{TORCHRUN} {MASTER}": "n1:29500",
    "MASTER_ADDR=n1 MASTER_PORT=29501": "n1:29501",
    "MASTER_ADDR=127.0.0.1 MASTER_PORT=7": f"{HOST}:7",
    "MASTER_ADDR=::1 MASTER_PORT=7": f"{HOST}:7",
    "MASTER_ADDR=n1": "default",
    f"TORCHELASTIC_RUN_ID=r {MASTER}": "r",
    f"RANKSCOPE_JOB=j {STEP}=0 {MASTER}": "j",
    # Kubernetes
    f"{POD}=j-worker-0 MASTER_ADDR=j-master-0 MASTER_PORT=23456": "j-master-0:23456",
    f"{POD}=j-master-0 MASTER_ADDR=localhost MASTER_PORT=23456": "j-master-0:23456",
    f"{POD}=j-worker-1 {TORCHRUN} PET_RDZV_ENDPOINT=j-worker-0:23456 {MASTER}": "j-worker-0:23456",
    f"{TORCHRUN} PET_RDZV_ENDPOINT=[fd00::1] {MASTER}": "[fd00::1]:29400",
    f"{POD}=alone": "alone",
    # Other launchers
    "MS_SCHED_HOST=10.0.0.1 MS_SCHED_PORT=8118": "10.0.0.1:8118",
    "OMPI_COMM_WORLD_RANK=1 PMIX_NAMESPACE=prterun-n1-77@1": "mpi-prterun-n1-77@1",
    f"{POD}=ray-worker-x RAY_JOB_ID=ffffffff {MASTER}": "n1:29500",
    # Slurm's steps
    f"{STEP}=0 {MASTER}": "123.0",
    f"{STEP}=1 SLURM_STEP_NUM_TASKS=8 WORLD_SIZE=8 {MASTER}": "123.1",
    f"{STEP}=1 SLURM_STEP_NUM_TASKS=2 GROUP_WORLD_SIZE=2 WORLD_SIZE=8 {TORCHRUN} {MASTER}": "123.1",
    f"{STEP}=2 TORCHELASTIC_RUN_ID=123": "123.2",
    f"{STEP}=2 TORCHELASTIC_RUN_ID=b": "123.2.b",
    f"{STEP}=0 SLURM_STEP_NUM_TASKS=1 GROUP_WORLD_SIZE=1 {TORCHRUN} {MASTER}": "123.0.n1:29500",
    # Jobs in an allocation that are not one step
    f"{STEP}=4294967290": "123",
    f"SLURM_JOB_ID=123 {TORCHRUN} {MASTER}": "123.n1:29500",
    f"{STEP}=3 SLURM_STEP_NUM_TASKS=1 GROUP_WORLD_SIZE=2 {TORCHRUN} {MASTER}": "123.n1:29500",
    f"{STEP}=4 SLURM_STEP_NUM_TASKS=1 WORLD_SIZE=2 {MASTER}": "123.n1:29500",
    f"{STEP}=5 RAY_JOB_ID=01000000 {MASTER}": "123.n1:29500",
    "SLURM_JOB_ID=123 OMPI_COMM_WORLD_RANK=0 PMIX_NAMESPACE=9": "123.mpi-9",
    f"{STEP}=0 OMPI_COMM_WORLD_RANK=8 PMIX_NAMESPACE=9": "123.mpi-9",
}


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def register(rig, text):
    trainer = rig.trainer("rankscope.register(timeout=30); rankscope.step()", env=variables(text))
    assert trainer.wait() == 0
    return trainer.pid


def test_each_launchers_variables_name_the_job(rig):
    rig.serve()
    pids = {register(rig, text): text for text in LAUNCHES}
    assert {pids[trainer["pid"]]: trainer["job"] for trainer in rig.ps()} == LAUNCHES


def test_a_requeue_is_a_new_attempt_under_torchrun_too(rig):
    rig.serve()
    register(rig, f"{STEP}=0 SLURM_RESTART_COUNT=2 TORCHELASTIC_RESTART_COUNT=0")
    register(rig, f"{STEP}=0 SLURM_RESTART_COUNT=2 TORCHELASTIC_RESTART_COUNT=1")
    assert [trainer["attempt"] for trainer in rig.ps()] == [2, 3]


def test_a_slurm_jobs_id_selects_its_steps_and_no_other_name_is_a_prefix(rig):
    rig.serve()
    for name in ("1234.0", "llama", "llama.v2"):
        register(rig, f"RANKSCOPE_JOB={name}")
    for text in (f"{STEP}=1", f"{STEP}=10", f"{STEP}=1 TORCHELASTIC_RUN_ID=b"):
        register(rig, text)

    def selected(name):
        return {record["job"] for record in rig.trace("--last", "5m", "--job", name)}

    assert selected("123") == {"123.1", "123.10", "123.1.b"}
    assert selected("123.1") == {"123.1", "123.1.b"}
    assert selected("llama") == {"llama"}


def test_a_slurm_step_is_counted_apart_from_its_job_and_top_finds_it(rig):
    port = port_of(rig.serve(*ANY_PORT))
    source = "for _ in range(int(os.environ['N'])): rankscope.step()\nsay(); hear()"
    rig.trainer(source, env=variables("SLURM_JOB_ID=123 N=2")).hear()
    first, _ = (rig.trainer(source, env=variables(f"{STEP}=0 N=3")) for _ in range(2))
    until(lambda: values(port, "rankscope_steps_total") == [2, 6], 30)
    assert values(port, "rankscope_rank_running") == [1, 2]
    first.communicate()
    until(lambda: values(port, "rankscope_rank_running") == [1, 1], 30)
    assert values(port, "rankscope_steps_total") == [2, 6]
    assert "123.0" in rig.cli("top", "--once", "--job", "123").stdout


# The script is rank 0, and starts rank 1 as Lightning does. Each has a worker of each kind.
SETS_ITS_ADDRESS = """
import multiprocessing, subprocess
def work(): rankscope.mark("work")
if __name__ == "__main__":
    rank = int(os.environ.get("LOCAL_RANK", 0))
    rankscope.register(rank, timeout=30)
    if rank == 0:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1])
        peer = subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "LOCAL_RANK": "1"})
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=work)
        worker.start(), worker.join()
    rankscope.step()
    say()
    hear()
"""


@pytest.mark.parametrize(
    ("text", "name"),
    [("", f"{HOST}:5"), (f"{POD}=pod", "pod:5"), ("SLURM_JOB_ID=123", f"123.{HOST}:5")],
)
def test_a_rank_that_sets_the_address_after_it_registered_shares_its_peers_name(rig, text, name):
    def ranks():
        return [(trainer["job"], trainer["rank"]) for trainer in rig.ps()]

    monitor = rig.serve()
    (rig.folder / "job.py").write_text(PRELUDE + SETS_ITS_ADDRESS)
    job = rig.start([PYTHON, "job.py", 5], env=variables(text))
    assert job.hear() and job.hear()
    assert ranks() == [(name, 0), (name, 1)]
    marks = rig.trace("--last", "5m", "--job", name, "--filter", "Marker:work")
    assert sorted(mark["rank"] for mark in marks if mark.get("name") == "work") == [0, 0, 1, 1]
    monitor.terminate()
    monitor.wait(30)
    rig.serve()
    until(lambda: ranks() == [(name, 0), (name, 1)], 30)


def test_the_name_that_the_hook_gave_before_the_script_set_its_address_is_no_job(rig):
    source = """
        rankscope.mark("start"); rankscope.flush(30); time.sleep(0.5)
        os.environ.update(MASTER_ADDR="n1", MASTER_PORT="5")
        rankscope.register(timeout=30)
        for _ in range(3): rankscope.step()
    """
    result = rig.run(script(source), env=variables("SLURM_JOB_ID=123 SLURM_PROCID=0"))
    assert [job["job"] for job in why(rig, result.path)["jobs"]] == ["123.n1:5"]


def test_two_running_trainers_with_one_job_and_rank_are_warned_of(rig):
    def start(rank, steps):
        source = f"for _ in range({steps}): rankscope.step()\nrankscope.flush(30); say(); hear()"
        trainer = rig.trainer(f"rankscope.register({rank}, 'j', timeout=30)\n{source}")
        trainer.hear()
        return trainer

    monitor = rig.serve()
    start(0, 3).communicate()
    until(lambda: rig.ps()[0]["state"] == "exited")
    _, _, first, second = start(0, 0), start(1, 3), start(0, 3), start(0, 3)
    warnings = re.findall(r"warning: pids (\d+) and (\d+) are both (.*), so", monitor.log())
    assert warnings == [(str(first.pid), str(second.pid), "job j rank 0")]


@pytest.mark.unsanitized
def test_torchrun_keeps_the_name_when_a_restart_takes_another_port(rig):
    rig.serve()
    source = """
        rankscope.register(timeout=30)
        say(os.environ["MASTER_PORT"])
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    torchrun = [need_torch(), "-m", "torch.distributed.run", "--max-restarts=1", "--no-python"]
    torchrun += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    # As before PyTorch 2.4, and as on a node that has become the first.
    launcher = rig.start([*torchrun, *script(source)], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    assert launcher.hear(120) != launcher.hear(120)
    name = f"{HOST}:pid{launcher.pid}"
    assert [(trainer["job"], trainer["attempt"]) for trainer in rig.ps()] == [(name, 0), (name, 1)]


@pytest.mark.parametrize("option", [["--rdzv_endpoint=head:7"], ["--rdzv-endpoint", "head:7"]])
def test_the_endpoint_is_found_behind_a_wrapper_script(rig, option):
    rig.serve()
    (rig.folder / "job.py").write_text(PRELUDE + "rankscope.register(timeout=30)")
    launcher = ["sh", "-c", f"sh -c '{PYTHON} job.py; true'; true", "torchrun", *option]
    rig.call(launcher, env=variables(f"{TORCHRUN} {MASTER}"))
    assert [trainer["job"] for trainer in rig.ps()] == ["head:7"]


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


# In place of PyTorch's, which takes seconds to start: it runs the script as one rank.
ONE_RANK = f'#!/bin/sh\nfor last; do :; done\nRANK=0 exec {PYTHON} "$last"\n'


@pytest.mark.parametrize("image_path", ["tbe", None])
def test_the_shipped_pod_keeps_its_images_path_and_entry_point(rig, prefix, image_path):
    def local(text):
        text = text.replace("/usr/lib/rankscope", f"{prefix}/lib/rankscope")
        return re.sub(r"(?<![\w-])/opt/rankscope", f"{rig.folder}/agent", text)

    rig.serve()
    pod = yaml.safe_load((SHIPPED / "kubernetes/trainer.yaml").read_text())["spec"]
    rig.call([local(word) for word in pod["initContainers"][0]["command"]])
    [container] = pod["containers"]
    env = {variable["name"]: local(variable["value"]) for variable in container["env"]}
    env |= {"POD_NAME": "train-0", "MASTER_ADDR": "train-master", "MASTER_PORT": "23456"}

    # The image: its ENV, its ENTRYPOINT, and its files.
    del rig.env["PYTHONPATH"]
    rig.env["PATH"] = f"{rig.folder}:{rig.env['PATH']}"
    if image_path:
        rig.env["PYTHONPATH"] = image_path
    entry_point = ["sh", "-c", 'export TOOLKIT=ready && exec "$@"', "--"]
    write_program(rig.folder / "torchrun", ONE_RANK)
    (rig.folder / "train.py").write_text(
        "import json, os; print(json.dumps([os.getenv('PYTHONPATH'), os.getenv('TOOLKIT')]))"
    )

    argv = [*container.get("command", entry_point), *container.get("args", [])]
    path, toolkit = json.loads(rig.call([local(word) for word in argv], env=env).stdout)
    assert path.split(":") == [f"{rig.folder}/agent", *filter(None, [image_path])]
    assert toolkit == "ready"
    assert [trainer["job"] for trainer in rig.ps()] == ["train-master:23456"]


def test_the_shipped_slurm_script_finds_its_step_and_keeps_the_jobs_variables(rig):
    rig.serve()
    (rig.folder / "rankscope").symlink_to(rig.command)
    write_program(rig.folder / "scontrol", "#!/bin/sh\necho n1\n")
    write_program(rig.folder / "srun", '#!/bin/sh\nSLURM_STEP_ID=0 SLURMD_NODENAME=n1 exec "$@"\n')
    write_program(rig.folder / "torchrun", ONE_RANK)
    source = "rankscope.step(); say([os.environ['TRACES'], sys.path[2]])"
    (rig.folder / "train.py").write_text(PRELUDE + source)
    env = variables("SLURM_JOB_ID=123 SLURM_JOB_NODELIST=n1 SLURM_JOB_NUM_NODES=1 TRACES=mine")
    env |= {"PATH": f"{rig.folder}:{rig.env['PATH']}", "PYTHONPATH": "/mine"}
    said = rig.call(["bash", SHIPPED / "slurm/train.sbatch", "train.py"], env=env).stdout
    assert json.loads(said.splitlines()[0]) == ["mine", "/mine"]
    assert {record["job"] for record in rig.records("rankscope-123/n1.pb")} == {"123.0"}
