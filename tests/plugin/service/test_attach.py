"""Following a running process that has no agent."""

import pytest

from support.needs import need_root
from support.rig import ALICE, BOB, as_user, select_records, steps, until

UNAWARE = """
    def naps():
        while True: time.sleep(0.01)
    thread = threading.Thread(target=naps)
    thread.start()
    say([thread.native_id, os.fork() or naps()])
    hear()
    say(os.fork() or naps())
    hear()
"""


@pytest.mark.slow
def test_it_follows_threads_and_children_old_and_new_until_it_is_detached(rig):
    rig.serve(bpf=True)
    process = rig.trainer(UNAWARE, env={"RANK": "6", "SLURM_JOB_ID": "88"})
    tids = process.hear()
    assert "as rank 6 of job 88" in rig.cli("attach", process.pid, env={"RANK": "1"}).stderr
    process.tell()
    tids.append(process.hear())
    records = rig.trace("--duration", "300ms")
    assert {r["tid"] for r in select_records(records, "OffCpu", rank=6)} == {process.pid, *tids}
    assert "detach it first" in rig.error("attach", process.pid)

    rig.cli("attach", process.pid, "--detach")
    assert [t["detail"] for t in rig.ps()] == ["detached"]
    assert rig.trace("--duration", "100ms") == []
    rig.cli("attach", process.pid, "--rank", "3", "--job", "mine")
    process.kill()
    until(lambda: [t["detail"] for t in rig.ps() if t["job"] == "mine"] == ["killed by signal 9"])
    [end] = select_records(rig.trace("--last", "9s"), "Exit", job="mine", rank=3)
    assert (end["pid"], end["signal"], end["oomKilled"]) == (process.pid, 9, False)


def test_the_children_of_an_attached_launcher_can_still_be_trainers(rig):
    rig.serve(bpf=True)
    launcher = rig.trainer("hear(); os.fork() or rankscope.step() or sys.exit(); os.wait()")
    rig.cli("attach", launcher.pid)
    launcher.tell()
    assert launcher.wait() == 0
    assert steps(rig.trace("--last", "9s")) == [0]


def test_a_trace_of_steps_does_not_wait_for_an_attached_process(rig):
    rig.serve(bpf=True)
    process = rig.trainer(UNAWARE)
    rig.cli("attach", process.pid, "--job", "other")
    assert "no steps to wait for" in rig.error("trace", "--steps", "3", "-o", "t.pb")
    rig.trainer("say(rankscope.register())\nwhile True: time.sleep(0.01); rankscope.step()").hear()
    records = rig.trace("--steps", "3")
    assert len(steps(records)) == 3
    assert select_records(records, "OffCpu", job="other")


def test_what_cannot_be_attached_is_refused_with_its_reason(rig):
    need_root()
    monitor = rig.serve(bpf=True)
    process = rig.trainer(UNAWARE, **as_user(ALICE))
    thread, _ = process.hear()
    agent = rig.trainer("rankscope.register(); say(os.fork() or hear()); hear()")
    private = rig.trainer(
        "import ctypes; say(ctypes.CDLL(None).prctl(4, 0)); hear()", **as_user(BOB)
    )
    private.hear()
    assert f"a worker of process {agent.pid}" in rig.error("attach", agent.hear())
    assert "not a plain process of yours" in rig.error("attach", process.pid, **as_user(BOB))
    assert "not a plain process of yours" in rig.error("attach", private.pid, **as_user(BOB))
    assert f"attach its process, {process.pid}" in rig.error("attach", thread)
    assert "the monitor itself" in rig.error("attach", monitor.pid)
    assert "through its agent" in rig.error("attach", agent.pid)
    assert "no process 2147483647" in rig.error("attach", 2**31 - 1)
    assert "not attached" in rig.error("attach", process.pid, "--detach")
    assert "not a process id" in rig.error("attach", "python")
    contained = ["unshare", "--pid", "--fork", rig.command, "attach", "1"]
    assert "from the host" in rig.call(contained, status=2).stderr

    # Root's attachment is the user's to see, and no other user's to end.
    rig.cli("attach", process.pid)
    assert [t["pid"] for t in rig.ps(**as_user(ALICE))] == [process.pid]
    assert "of yours" in rig.error("attach", process.pid, "--detach", **as_user(BOB))


def test_a_monitor_without_probes_says_that_it_has_nothing_to_follow_with(rig):
    rig.serve()
    assert "this monitor has none" in rig.error("attach", rig.start(["sleep", "60"]).pid)
