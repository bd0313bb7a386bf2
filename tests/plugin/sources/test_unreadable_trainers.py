"""Trainers that the monitor cannot read, or could not for a time. Each loss must show."""

import json
import signal
import subprocess

import pytest

from support.cgroups import cgroup
from support.faults import TIMEOUT_S, kept_and_lost, pause
from support.needs import need_root
from support.rig import script, select_records, steps, until

pytestmark = pytest.mark.slow

STEPPER = """
    import gc
    gc.disable()
    while line := hear():
        exec(line)
        say()
"""


def start(rig, **options):
    trainer = rig.trainer(STEPPER, **options)

    def do(line):
        trainer.stdin.write(line.encode() + b"\n")
        trainer.hear(TIMEOUT_S)

    trainer.do = do
    return trainer


def test_a_trainer_that_can_have_no_ring_is_seen_and_says_why(rig):
    monitor = rig.serve()
    trainer = start(rig, wrapper=["prlimit", "--fsize=8192"], stderr=subprocess.PIPE)
    trainer.do("for _ in range(10): rankscope.step()")
    [listed] = until(rig.ps)
    assert (listed["pid"], listed["lost"]) == (trainer.pid, 1)
    assert "ulimit -f" in monitor.log()
    assert json.loads(rig.cli("why", "--json", status=3).stdout)["verdict"] == "insufficient-data"
    [warning] = trainer.communicate()[1].decode().splitlines()
    assert "not recording" in warning
    assert "ulimit -f" in warning


def test_a_trainer_without_room_for_a_ring_in_its_address_space_is_seen(rig):
    monitor = rig.serve()
    trainer = start(rig)
    trainer.do("import resource; size = int(open('/proc/self/statm').read().split()[0]) * 4096")
    trainer.do("resource.setrlimit(resource.RLIMIT_AS, (size + 4_000_000, -1)); rankscope.step()")
    assert [(t["pid"], t["lost"]) for t in until(rig.ps)] == [(trainer.pid, 1)]
    assert "Cannot allocate memory" in monitor.log()


def test_without_a_monitor_it_says_nothing(rig):
    assert rig.call(["prlimit", "--fsize=8192", *script("rankscope.step()")]).stderr == ""


def test_a_trainer_without_descriptors_warns_and_later_records_under_the_right_numbers(rig):
    rig.serve()
    trainer = start(rig, stderr=subprocess.PIPE)
    trainer.do("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (3, 64))")
    trainer.do("for _ in range(10): rankscope.step()")
    assert b"Too many open files" in trainer.stderr.readline()
    trainer.do("resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))")
    until(rig.ps)
    trainer.do("for _ in range(3): rankscope.step()")
    records = rig.trace("--last", "1h")
    assert steps(records) == [10, 11, 12]
    assert kept_and_lost(records)[1] == {0: 10}


def test_a_ring_that_becomes_possible_reaches_the_monitor_that_had_none(rig):
    rig.serve()
    trainer = start(rig, wrapper=["prlimit", "--fsize=8192:unlimited"], stderr=subprocess.PIPE)
    trainer.do("for _ in range(10): rankscope.step()")
    until(rig.ps)
    trainer.do("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    until(lambda: rig.ps()[0]["step"] == 10)
    trainer.do("rankscope.step()")
    assert steps(rig.trace("--last", "1h")) == [10]
    assert len(rig.ps()) == 1


def test_a_trainer_that_may_start_no_thread_is_recorded_and_finds_the_next_monitor(rig):
    need_root()
    monitor = rig.serve()
    with cgroup("pids") as group:
        (group.path / "pids.max").write_text("1")
        trainer = start(rig, wrapper=group.wrapper)
        trainer.do("for _ in range(3): rankscope.step()")
        assert until(lambda: steps(rig.trace("--last", "1h"))) == [0, 1, 2]
        monitor.terminate()
        monitor.wait()
        rig.serve()
        trainer.do("time.sleep(0.5); rankscope.step()")
        until(rig.ps)
        assert steps(rig.trace("--last", "1h")) == [3]
        (group.path / "pids.max").write_text("max")
        trainer.do("time.sleep(0.5); rankscope.step(); assert rankscope.register(timeout=60)")
        trainer.do("assert len(os.listdir('/proc/self/task')) == 2")
        assert steps(rig.trace("--last", "1h")) == [3, 4]


@pytest.mark.parametrize("is_reaped", [True, False])
def test_a_trainer_that_comes_and_goes_while_the_monitor_is_stopped_is_listed(rig, is_reaped):
    monitor = rig.serve()
    pause(monitor)
    trainer = rig.trainer("rankscope.step(); say()", env={"RANK": "3", "RANKSCOPE_JOB": "brief"})
    trainer.hear()
    trainer.wait() if is_reaped else trainer.stdout.read()
    monitor.send_signal(signal.SIGCONT)
    [listed] = until(rig.ps)
    assert (listed["job"], listed["rank"], listed["lost"]) == ("brief", 3, 1)
    until(lambda: rig.ps()[0]["state"] == "exited")
    assert [r["source"] for r in select_records(rig.trace("--last", "1h"), "Gap")] == ["agent"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_ps_and_the_trace_count_what_a_restart_lost(rig, ending):
    monitor = rig.serve(bpf=True)
    rig.call(script("rankscope.step()"), env={"RANK": "1"})
    trainer = start(rig)
    trainer.do("for _ in range(20): time.sleep(0.002); rankscope.step()")
    rig.ps()
    monitor.send_signal(ending)
    monitor.wait()
    rig.serve(bpf=True)
    [listed] = until(rig.ps)
    path = rig.path()
    said = rig.cli("trace", "--last", "1h", "-o", path).stderr
    lost = {gap["source"]: gap["lost"] for gap in select_records(rig.records(path), "Gap")}
    assert lost["restart"] == 20
    assert lost["kernel"] > 20
    assert listed["lost"] == sum(lost.values())
    assert "trainers that exited before are missing" in said
    assert ending == signal.SIGKILL or "the records of 1 exited trainer" in monitor.log()
