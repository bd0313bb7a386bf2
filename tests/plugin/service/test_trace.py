"""Windows and selectors of `trace`, and the states of `ps`."""

import os
import pty
import signal
import time

import pytest

from support.rig import MS, NO_SAMPLES, length, script, select_records, steps, until

pytestmark = pytest.mark.slow

STEPPER = """
    rankscope.step(int(os.environ.get("FROM", 0)))
    say(rankscope.register())
    while True:
        with rankscope.range("forward"): time.sleep(0.01)
        with rankscope.range("backward"), rankscope.collective("all_reduce"): time.sleep(0.01)
        rankscope.step()
"""


def start(rig, job, rank, first=0):
    trainer = rig.trainer(
        STEPPER, env={"RANKSCOPE_JOB": job, "RANK": f"{rank}", "FROM": f"{first}"}
    )
    assert trainer.hear()
    return trainer


def test_steps_are_the_same_whole_ones_on_each_rank_of_a_job(rig):
    rig.serve()
    start(rig, "a", 0), start(rig, "a", 1, first=20), start(rig, "b", 0, first=5000)
    records = rig.trace("--steps", "4")
    first = steps(records, job="a", rank=0)[0]
    assert first > 20
    for rank in (0, 1):
        assert steps(records, job="a", rank=rank) == list(range(first, first + 4))
        assert len(select_records(records, "Marker", job="a", rank=rank, name="forward")) == 4
    assert len(steps(records, job="b")) == 4
    assert not [r for r in records if r.get("unfinished")]


@pytest.mark.parametrize("ending", [signal.SIGSTOP, signal.SIGKILL])
def test_steps_that_never_come_end_the_trace_with_a_note(rig, ending):
    rig.serve()
    trainer = start(rig, "a", 0)
    trace = rig.start_trace(
        "--steps", "1000", "--timeout", "1s" if ending == signal.SIGSTOP else "9m"
    )
    time.sleep(0.2)
    trainer.send_signal(ending)
    assert select_records(trace.finish(), "Marker", domain="step", unfinished=True)
    assert "1 of 1 trainer(s) did not finish" in trace.said


def test_a_window_holds_what_overlaps_it(rig):
    rig.serve()
    start(rig, "a", 0)
    time.sleep(0.6)
    for window in ("--last", "--duration"):
        before = time.time_ns()
        records = rig.trace(window, "300ms")
        after = time.time_ns()
        found = select_records(records, "Marker", domain="step")
        # The last may have ended between the window's end and the monitor's look at it.
        assert not any(r.get("unfinished") for r in found[:-1])
        assert [r["id"] for r in found] == list(range(found[0]["id"], found[-1]["id"] + 1))
        assert found[-1]["endNs"] - found[0]["startNs"] >= 299 * MS
        assert found[-1]["startNs"] - found[0]["endNs"] <= 301 * MS
        shift = 300 * MS if window == "--last" else 0
        assert all(before - shift <= r["endNs"] <= after for r in records)


def test_selectors(rig):
    rig.serve(NO_SAMPLES)
    for job, rank in [("a", 0), ("a", 1), ("a", 3), ("b", 3)]:
        start(rig, job, rank)
    time.sleep(0.1)

    def seen(field, *selectors):
        return {r[field] for r in rig.trace("--last", "9s", *selectors)}

    assert seen("rank", "--job", "b") == {3}
    assert seen("rank", "--ranks", "0, 2-3") == {0, 3}
    assert seen("kind", "--kinds", "communication") == {"Communication"}
    assert seen("name", "--filter", "Marker:forw") == {"forward", "all_reduce"}
    both = ["--filter", "Marker:forw", "--filter", "Marker:back", "--kinds", "Marker"]
    assert seen("name", *both) == {"forward", "backward"}
    assert "has rank 9" in rig.cli("trace", "--last", "1s", "--ranks", "0,9", "-o", "t.pb").stderr
    assert "no trainer" in rig.error("trace", "--last", "1s", "--job", "c", "-o", "t.pb")
    assert steps(rig.records("t.pb"))


def test_what_a_small_store_evicted_is_a_gap_and_a_quiet_trainer_keeps_its_share(rig):
    rig.serve("--store-size", "1MiB", NO_SAMPLES)
    rig.call(script("rankscope.step()"), env={"RANK": "1"})
    flood = """
        import gc; gc.disable()
        for n in range(300_000): rankscope.mark('m'); n % 20000 or rankscope.flush(9)
    """
    rig.call(script(flood))
    records = rig.trace("--last", "100s")
    [gap] = select_records(records, "Gap", rank=0, source="store")
    assert gap["lost"] + len(select_records(records, "Marker", rank=0)) == 300_000
    assert steps(records, rank=1) == [0]


def test_a_node_holds_three_hundred_trainers(rig):
    rig.serve("--bpf", "auto")
    parent = rig.trainer("""
        for rank in range(300):
            if not os.fork():
                rankscope.register(rank=rank, timeout=60)
                rankscope.step()
                time.sleep(600)
        hear()
    """)
    until(lambda: sum(t["step"] for t in rig.ps()) == 300, timeout=90)
    records = rig.trace("--last", "100s", "--kinds", "Marker")
    assert sorted(
        r["rank"] for r in select_records(records, "Marker", domain="step", id=0)
    ) == list(range(300))
    os.killpg(parent.pid, signal.SIGKILL)
    until(lambda: {t["state"] for t in rig.ps()} == {"exited"}, timeout=60)


def test_an_exited_trainer_is_forgotten_in_time_and_a_trace_says_so(rig):
    rig.serve("--keep-exited", "200ms")
    rig.call(script("rankscope.step()"))
    until(lambda: rig.ps() == [])
    assert "see keep_exited" in rig.cli("trace", "--last", "60s", "-o", "t.pb").stderr


@pytest.mark.parametrize("bpf", [False, True])
def test_ps_tells_running_from_waiting_stopped_and_exited(rig, bpf):
    rig.serve(bpf=bpf)
    trainers = [start(rig, "a", rank) for rank in range(3)]
    trainers[1].send_signal(signal.SIGSTOP)
    trainers[2].kill()
    in_collective = "with rankscope.collective('all_gather', comm_name='tp'): time.sleep(60)"
    rig.trainer(f"rankscope.register(3, 'a')\n{in_collective}")
    rig.trainer("rankscope.register(4, 'a'); threading.Event().wait()")
    expected = ["running", "stopped", "exited", "waiting", "waiting"]
    until(lambda: [t["state"] for t in rig.ps()] == expected)
    listed = rig.ps()
    assert listed[3]["detail"] == "in all_gather 0 of tp"
    assert listed[3]["waitingNs"] >= 1000 * MS
    assert listed[0]["step"] > 0
    table = rig.cli("ps").stdout.splitlines()
    assert table[1].split()[:5] == ["a", "0", "0", f"{trainers[0].pid}", "running"]
    if bpf:
        assert [listed[2]["detail"], listed[4]["detail"]] == ["killed by signal 9", "on a lock"]
        hung = select_records(rig.trace("--last", "100ms"), "OffCpu", tid=listed[4]["pid"])
        assert [(r["unfinished"], r["onLock"], length(r) > 1000 * MS) for r in hung] == [
            (True,) * 3
        ]


def test_progress_shows_on_a_terminal_and_only_there(rig):
    rig.serve()
    start(rig, "a", 0)
    arguments = ["trace", "--duration", "900ms", "-o", "t.pb"]
    assert "tracing" not in rig.cli(*arguments).stderr
    ours, theirs = pty.openpty()
    assert rig.start([rig.command, *arguments], stderr=theirs).wait() == 0
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "\rtracing: " in shown
    assert "1 trainer(s)" in shown
