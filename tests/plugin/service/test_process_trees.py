"""Which processes of a tree are trainers and which are workers, also across restarts."""

import json
import signal
import time

import pytest

from support.rig import script, select_records, steps, until

pytestmark = pytest.mark.slow

LOAD = "import rankscope, time\nwhile True: rankscope.mark('load'); time.sleep(0.01)"


def test_forked_and_spawned_children_are_workers_and_never_step(rig):
    source = """
        import subprocess
        rankscope.register(rank=3, job="demo")
        work = "import rankscope\\nwith rankscope.range('load'): rankscope.step()"
        with rankscope.range("around the fork"):
            if not (child := os.fork()):
                exec(work)
                sys.exit()
        os.waitpid(child, 0)
        spawned = subprocess.Popen([sys.executable, "-c", work])
        spawned.wait()
        rankscope.step()
        say([os.getpid(), child, spawned.pid])
    """
    result = rig.run(script(source), env={"RANK": "0"})
    parent, *workers = json.loads(result.stdout)
    assert {(r["job"], r["rank"]) for r in result.records} == {("demo", 3)}
    assert [r["pid"] for r in select_records(result.records, "Marker", name="load")] == workers
    assert [r["pid"] for r in select_records(result.records, "Marker", domain="step")] == [parent]
    assert len(select_records(result.records, "Marker", name="around the fork")) == 1


def test_workers_that_leave_at_once_through_underscore_exit_lose_nothing(rig, bpf):
    source = """
        rankscope.register()
        for n in range(20):
            os.fork() or (rankscope.mark("brief"), os._exit(0))
            os.wait()
        os._exit(0)
    """
    markers = select_records(rig.run(script(source)).records, "Marker")
    assert len(select_records(markers, "Marker", name="brief")) == 20
    assert not select_records(markers, "Marker", domain="step")


def test_a_child_that_registers_or_has_another_rank_is_a_trainer(rig):
    source = """
        rankscope.register()
        for rank in (1, 2):
            if not os.fork():
                if rank == 1: rankscope.register(rank=1)
                else: os.environ["RANK"] = "2"
                rankscope.step()
                rankscope.flush()
                time.sleep(0.02)
                sys.exit()
            os.wait()
    """
    records = rig.run(script(source), env={"RANK": "0"}).records
    assert [steps(records, rank=rank) for rank in range(3)] == [[], [0], [0]]
    for rank in (1, 2):
        assert len({r["pid"] for r in records if r["rank"] == rank}) == 1


def test_a_worker_that_finds_a_late_monitor_first_is_still_a_worker(rig):
    trainer = rig.trainer("""
        import subprocess
        work = "import rankscope, time\\nwhile True: rankscope.mark('load'); time.sleep(0.01)"
        rankscope.register(rank=3)
        for _ in range(4):
            time.sleep(0.12)
            subprocess.Popen([sys.executable, "-c", work])
        say()
        hear()
    """)
    trainer.hear()
    rig.serve()
    until(lambda: len({r["pid"] for r in rig.trace("--last", "1s", "--kinds", "Marker")}) == 5)
    assert [(t["pid"], t["rank"]) for t in rig.ps()] == [(trainer.pid, 3)]


def test_a_launcher_that_uses_the_agent_does_not_take_rank_0s_steps(rig):
    source = """
        import subprocess
        with rankscope.range("launch"):
            for rank in "01":
                step = [sys.executable, "-c", "import rankscope; rankscope.step()"]
                subprocess.run(step, env={**os.environ, "RANK": rank})
    """
    records = rig.run(script(source)).records
    assert [steps(records, rank=rank) for rank in (0, 1)] == [[0], [0]]


def test_a_descendant_whose_parent_has_exited_is_still_a_worker(rig):
    rig.serve(bpf=True)
    source = (
        "rankscope.register(); os.system(f'(sleep 0.1; {sys.executable} -c \"$LOAD\") &'); hear()"
    )
    trainer = rig.trainer(source, env={"RANK": "3", "LOAD": LOAD})
    until(lambda: select_records(rig.trace("--last", "1s"), "Marker", name="load", rank=3))
    assert [t["pid"] for t in rig.ps()] == [trainer.pid]


def test_workers_wait_for_a_stopped_trainer_to_find_a_new_monitor(rig):
    monitor = rig.serve()
    source = """
        import subprocess
        rankscope.register(rank=5)
        subprocess.Popen([sys.executable, "-c", os.environ["LOAD"]])
        os.fork() or exec(os.environ["LOAD"])
        hear()
    """
    trainer = rig.trainer(source, env={"LOAD": LOAD})

    def both_load():
        loads = select_records(rig.trace("--last", "1s"), "Marker", name="load", rank=5)
        return len({r["pid"] for r in loads}) == 2

    until(both_load)
    trainer.send_signal(signal.SIGSTOP)
    monitor.kill()
    monitor.wait()
    rig.serve()
    time.sleep(2)
    assert rig.ps() == []
    trainer.send_signal(signal.SIGCONT)
    until(both_load)
    assert [t["pid"] for t in rig.ps()] == [trainer.pid]


def test_a_short_job_is_traced_under_a_script_that_has_an_agent_of_its_own(rig):
    run = [rig.command, "run", "-o", "t.pb", "--", *script("rankscope.step()")]
    rig.call(script(f"import subprocess; rankscope.mark('sweep'); subprocess.run({run!r})"))
    assert steps(rig.records("t.pb")) == [0]


def test_a_trainer_that_has_daemonised_is_told_why_it_has_no_steps(rig):
    rig.serve()
    rig.call(script("rankscope.register(); os.fork() and sys.exit(); rankscope.step()"))
    assert "have it call register()" in rig.cli("trace", "--last", "9s", "-o", "t.pb").stderr
