"""Trainers in namespaces of their own, and trainers that could be taken for one another."""

import json
from pathlib import Path

import pytest

from support.needs import need, need_root
from support.rig import ALICE, MS, REUSE_PID, as_user, length, script, select_records, steps, until

pytestmark = pytest.mark.slow

# All that it has of the host's /tmp is the package and, read-only, the socket's folder.
ENTER = """
    mount -t tmpfs none /mnt && mkdir /mnt/run /mnt/python &&
    mount --bind -o ro "$(dirname "$RANKSCOPE_SOCKET")" /mnt/run &&
    mount --bind "$PYTHONPATH" /mnt/python && mount -t tmpfs none /tmp && cd / &&
    RANKSCOPE_SOCKET=/mnt/run/monitor.sock PYTHONPATH=/mnt/python exec "$@"
"""
NAMESPACES = ["--user", "--map-root-user", "--pid", "--net", "--mount", "--mount-proc", "--fork"]
CONTAINER = ["unshare", *NAMESPACES, "sh", "-c", ENTER, "sh"]
NAPPER = """
    def nap(name):
        with rankscope.range(name): time.sleep(0.02)
    def brief_thread():
        nap("thread")
        rankscope.flush(10) if os.environ.get("LINGER") else None
    assert rankscope.register(timeout=10)
    thread = threading.Thread(target=brief_thread)
    thread.start(); thread.join()
    if not os.fork():
        nap("worker")
        sys.exit()
    os.wait()
    nap("main")
    rankscope.step()
    say(os.getpid())
    hear()
"""


@pytest.fixture(autouse=True)
def may_unshare(rig):
    need_root()
    works = rig.call([*CONTAINER, "true"], status=None, **as_user(ALICE)).returncode == 0
    need(works, "user namespaces for ordinary users")


def assert_naps_join(records):
    for name in ("main", "thread", "worker"):
        [marker] = select_records(records, "Marker", name=name)
        spans = select_records(records, "OffCpu", pid=marker["pid"], tid=marker["tid"])
        inside = [r for r in spans if marker["startNs"] <= r["startNs"] <= marker["endNs"]]
        assert max(map(length, inside)) >= 19 * MS


def test_two_trainers_that_are_both_pid_1_stay_apart_with_their_threads_joined(rig):
    rig.serve(bpf=True)
    boxes = [
        rig.trainer(NAPPER, wrapper=CONTAINER, env={"RANK": rank}, **as_user(ALICE))
        for rank in "01"
    ]
    assert [box.hear() for box in boxes] == [1, 1]
    listed = rig.ps(**as_user(ALICE))
    assert [(t["rank"], t["uid"]) for t in listed] == [(0, ALICE), (1, ALICE)]
    records = rig.trace("--last", "60s")
    for trainer, box in zip(listed, boxes):
        assert f"PPid:\t{box.pid}\n" in Path(f"/proc/{trainer['pid']}/status").read_text()
        own = [r for r in records if r["rank"] == trainer["rank"]]
        assert_naps_join(own)
        assert steps(own, pid=trainer["pid"], tid=trainer["pid"]) == [0]
    pids = [{r["pid"] for r in records if r["rank"] == rank} for rank in (0, 1)]
    assert [len(pids[0]), len(pids[1]), len(pids[0] | pids[1])] == [2, 2, 4]


def test_without_the_probes_thread_ids_come_from_proc(rig):
    rig.serve()
    rig.trainer(NAPPER, wrapper=CONTAINER, env={"LINGER": "1"}, **as_user(ALICE)).hear()
    [trainer] = rig.ps()
    markers = {r["name"]: r for r in rig.trace("--last", "60s", "--kinds", "Marker")}
    assert markers["main"]["tid"] == markers["thread"]["pid"] == trainer["pid"]
    assert markers["worker"]["tid"] == markers["worker"]["pid"] != trainer["pid"]
    assert markers["thread"]["tid"] not in (0, 2, 3, trainer["pid"])


def test_a_container_finds_a_restarted_monitor_through_the_mounted_folder(rig):
    monitor = rig.serve()
    rig.trainer(NAPPER, wrapper=CONTAINER, **as_user(ALICE)).hear()
    monitor.terminate()
    monitor.wait()
    rig.serve()
    assert [t["step"] for t in until(rig.ps, timeout=2)] == [1]


def test_a_clock_of_its_own_does_not_shift_a_trainers_markers(rig):
    need(Path("/proc/self/timens_offsets").exists(), "time namespaces")
    rig.serve(bpf=True)
    rig.trainer(NAPPER, wrapper=["unshare", "--time", "--monotonic", "86400", "--fork"]).hear()
    assert_naps_join(rig.trace("--last", "60s"))


def test_an_elastic_restart_is_another_trainer_even_while_the_first_lingers(rig):
    rig.serve(bpf=True)
    attempts = [rig.trainer(NAPPER, env={"TORCHELASTIC_RESTART_COUNT": n}) for n in "01"]
    pids = [attempt.hear() for attempt in attempts]
    attempts[0].kill()
    until(lambda: [t["state"] == "exited" for t in rig.ps()] == [True, False])
    records = rig.trace("--last", "60s")
    assert [steps(records, attempt=n, pid=pid) for n, pid in enumerate(pids)] == [[0], [0]]
    assert [r["attempt"] for r in select_records(records, "Exit", signal=9)] == [0]


def test_a_reused_pid_is_a_stranger_until_it_registers_and_then_another_trainer(rig):
    rig.serve(bpf=True)
    pid = json.loads(rig.call(script(NAPPER), env={"RANK": "0"}).stdout)
    rig.trainer("say(rankscope.register(rank=9)); hear()").hear()
    rig.call([*script(REUSE_PID), pid, "/bin/sleep", "0.05"])
    assert (
        rig.call([*script(REUSE_PID), pid, *script(NAPPER)], env={"RANK": "1"}).stdout == f"{pid}\n"
    )
    records = rig.trace("--last", "60s")
    assert not select_records(records, "OffCpu", comm="sleep")
    assert [(t["rank"], t["pid"]) for t in rig.ps()][:2] == [(0, pid), (1, pid)]
    first, second = ([r for r in records if r["rank"] == rank] for rank in (0, 1))
    assert max(r["endNs"] for r in first) < min(r["startNs"] for r in second)
    assert_naps_join(second)
