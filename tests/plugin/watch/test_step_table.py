"""The live verdict comes from the step table, whatever the store evicts and however old the job."""

import json
import os
import time

import pytest

from support.findings import await_finding, logged
from support.live_job import JOB, await_incident
from support.needs import need_root
from support.rig import ALICE, as_user, select_records, steps, until
from support.synthetic.traces import why

pytestmark = pytest.mark.slow

TINY_STORE = ("--store-size", "1MiB")
# Each line on standard input is Python for the trainer, which answers when it has run.
ONE_RANK = """
    rankscope.register(timeout=30)
    real_time()
    def train(count, load_s=0, work_s=0.002, marks=0):
        for _ in range(count):
            with rankscope.range("next", domain="dataloader"): time.sleep(load_s)
            time.sleep(work_s)
            for _ in range(marks): rankscope.mark("x")
            rankscope.step()
    while line := hear():
        exec(line)
        say(rankscope.flush(30))
"""


def ask(trainer, source):
    trainer.stdin.write(source.encode() + b"\n")
    trainer.hear(timeout=60)


def first_step(verdict):
    assert verdict["named"] == [(0, "dataloader")], verdict
    return verdict["findings"][0]["steps"][0]


def test_what_the_store_evicts_is_no_loss_to_the_verdict(rig):
    rig.serve(*TINY_STORE, bpf=True)
    trainer = rig.trainer(ONE_RANK)
    ask(trainer, "train(50, work_s=0.05, marks=4000)")
    records = rig.trace("--last", "1h")
    assert select_records(records, "Gap", source="store") and min(steps(records)) > 5
    verdict = why(rig)
    assert verdict["jobs"][0]["judgedSteps"] >= 40
    assert not verdict["jobs"][0]["lost"] and not verdict["notes"]
    assert not [note for note in verdict["jobs"][0]["notes"] if "lost" in note or "hole" in note]


@pytest.mark.unsanitized
def test_a_slowdown_of_every_rank_keeps_its_first_step_however_long_it_lasts(rig):
    rig.serve(*TINY_STORE, bpf=True)
    trainer = rig.trainer(ONE_RANK)
    trainer.stdin.write(b"train(333, work_s=0.001); train(10**6, 0.002, work_s=0.001)\n")

    def verdict_at(step):
        until(lambda: [t for t in rig.ps() if t["step"] >= step], 60)
        return why(rig)

    assert first_step(verdict_at(700)) == 333
    late = verdict_at(2000)
    assert first_step(late) == 333
    assert 1000 <= late["jobs"][0]["judgedSteps"] < 1700
    assert not late["jobs"][0]["notes"]


def test_an_incident_has_the_rows_of_steps_whose_records_are_gone(rig):
    monitor = rig.serve(*TINY_STORE, "--triggers", "hangs", bpf=True)
    trainer = rig.trainer(ONE_RANK)
    trainer.stdin.write(b"train(50, work_s=0.03, marks=4000); threading.Event().wait()\n")
    await_finding(lambda: logged(monitor), "hung", 0, "blocked")
    path = await_incident(monitor, "hung")
    assert min(steps(rig.records(path))) > 5
    saved = why(rig, path)
    assert saved["named"][0] == (0, "blocked") and saved["jobs"][0]["judgedSteps"] >= 40
    assert "threading.py" in json.dumps(saved["findings"][0])


def test_the_live_verdict_is_that_on_a_trace_of_the_whole_job(rig):
    rig.serve(bpf=True)
    trace = rig.start_trace("--duration", "60s")
    source = JOB.replace("exec(fault.value)", "step < 20 or slow_loader()")
    job = rig.trainer(source, env={"STEPS": "30"})
    job.stdin.close()
    assert job.wait(timeout=60) == 0
    time.sleep(0.6)  # the last rows are then built, and no longer made for the request
    trace.finish(interrupt=True)
    live, traced = why(rig), why(rig, trace.path)
    assert live["named"] == traced["named"] == [(1, "dataloader")]
    for field in ("steps", "ranks", "summary"):
        assert live["findings"][0][field] == traced["findings"][0][field]
    assert live["jobs"][0]["medianStepNs"] == traced["jobs"][0]["medianStepNs"]


def test_a_slowdown_that_ended_before_the_window_is_only_reported_for_a_longer_one(rig):
    rig.serve(bpf=True)
    trainer = rig.trainer(ONE_RANK)
    trainer.stdin.write(b"train(30, 0, 0.02); train(10, 0.06, 0.02); train(10**6, 0, 0.02)\n")
    until(lambda: [t for t in rig.ps() if t["step"] >= 100], 60)
    assert why(rig, "--last", "500ms")["named"] == []
    assert first_step(why(rig)) == 30


@pytest.mark.parametrize("hidden", [False, True])
def test_rows_name_another_users_process_only_where_proc_would(rig, hidden):
    need_root()
    rig.serve(bpf=True)
    pin = ["taskset", "-c", min(os.sched_getaffinity(0))]
    spin = "echo -n secret >/proc/self/comm; while :; do :; done"
    spinner = rig.start([*pin, "nice", "-n", "-5", "sh", "-c", spin])
    source = "rankscope.register(timeout=30)\nfor _ in range(12): spin(0.02), rankscope.step()"
    assert rig.trainer(source, wrapper=pin, **as_user(ALICE)).wait() == 0
    spinner.kill()
    hide = ["unshare", "-m", "sh", "-c", 'mount -t proc -o hidepid=2 proc /proc && exec "$@"', "sh"]
    become = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups"]
    said = rig.call([*(hide if hidden else []), *become, rig.command, "why", "--json"], status=1)
    assert json.loads(said.stdout)["findings"][0]["cause"] == "cpu-contention"
    assert ("secret" in said.stdout) is not hidden
