"""What one user may take of the monitor, and what is then left for another."""

import re
import resource
import signal
import struct
from pathlib import Path

import pynng
import pytest

from support import metrics
from support.needs import ROOT, need, need_root
from support.rig import ALICE, BOB, NO_SAMPLES, PYTHON, as_user, select_records, steps, until

pytestmark = pytest.mark.slow

GREEDY_USER = (ROOT / "tests/support/greedy_user.py").read_text()
EVAL_LOOP = """
import json, sys
links.append(connect())
while line := sys.stdin.readline():
    print(json.dumps(eval(line)), flush=True)
"""
# It needs many times what an equal share for each trainer would give it in the store.
WORKER = """
    say(rankscope.register(job="greedy", timeout=120))
    hear()
    for step in range(10):
        for number in range(1000):
            rankscope.mark(f"{step * 1000 + number:0200}")
        rankscope.step()
        rankscope.flush(120)
    say()
    hear()
"""
MEMORY_CAP_MIB = 448


@pytest.fixture(autouse=True)
def as_root():
    need_root()


def ring_layout(rig):
    """Of a real agent's ring: its magic number, and the size of its header."""
    trainer = rig.trainer("say(rankscope.register(job='sample', timeout=60)); hear()")
    assert trainer.hear()
    fds = Path(f"/proc/{trainer.pid}/fd").iterdir()
    ring = next(fd for fd in fds if fd.exists() and "rankscope-ring" in str(fd.readlink()))
    with ring.open("rb") as stream:
        magic, capacity = struct.unpack("QQ", stream.read(16))
    layout = f"{magic} {ring.stat().st_size - capacity}"
    trainer.tell()
    trainer.wait()
    return layout


def start_greedy_user(rig, **env):
    """A function that has the greedy user evaluate an expression."""
    process = rig.start([PYTHON, "-S", "-c", GREEDY_USER + EVAL_LOOP], env, **as_user(ALICE))

    def ask(expression):
        process.stdin.write(f"{expression}\n".encode())
        return process.hear(300)

    return ask


def assert_refused(answer, count, words):
    assert answer[0] == count, answer
    assert words in answer[1]


def own_memory_mib(process):
    """Without the rings, which are the trainers' memory."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) >> 10


@pytest.mark.unsanitized
@pytest.mark.timeout(900)
def test_a_user_at_every_limit_costs_another_user_nothing(rig):
    need(resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= 5000, "5,000 descriptors")
    services = ["--triggers=all", "--metrics=127.0.0.1:0", "--interval=2s"]
    monitor = rig.serve("--store-size=32MiB", *services, bpf=True)
    greedy = start_greedy_user(rig, RING=ring_layout(rig))
    early = rig.trainer(WORKER, env={"RANK": "0"}, **as_user(BOB))
    assert early.hear()
    early.tell()
    early.hear(120)

    assert_refused(greedy("until_refused(start_trace)"), 32, "too many traces")
    assert greedy("until_refused(become_another_rank, 600)") == [600, ""]
    assert greedy("fork(1440)") == [1440, ""]
    assert greedy("fork(63, True, 64 * KIB, names(1))") == [63, ""]
    assert greedy("fork(1, True, 64 * MIB, names(17_000))") == [1, ""]
    assert_refused(greedy("fork(512, False, 4 * MIB, ranges(250))"), 511, "see max_trainers")
    assert greedy("fork(31, True, 64 * MIB)") == [31, ""]
    assert_refused(greedy("fork(1, True, 128 * KIB)"), 0, "4 GiB")
    assert_refused(greedy("fork(2)"), 1, "2048 processes")
    assert_refused(
        greedy("until_refused(lambda: hold_connection(60 * KIB))"), 2304 - 2051, "closed"
    )
    greedy("publish()")

    late = rig.trainer(WORKER, env={"RANK": "1"}, **as_user(BOB))
    assert late.hear(150)
    late.tell()
    late.hear(150)
    records = rig.trace("--last", "1h", "--host-timeout", "120s", **as_user(BOB))
    assert not select_records(records, "Gap")
    for rank, trainer in enumerate([early, late]):
        assert steps(records, rank=rank) == list(range(10))
        assert len(select_records(records, "Marker", rank=rank, domain="default")) == 10_000
        assert select_records(records, "OffCpu", pid=trainer.pid)
        assert f"(pid {trainer.pid}) has registered" in monitor.log()
    assert {r["pid"] for r in records} == {early.pid, late.pid}

    port, running = (
        metrics.port_of(monitor),
        'rankscope_rank_running{training_job="greedy",uid="%d"',
    )
    until(lambda: metrics.values(port, running % BOB) == [1, 1], 120)
    assert len(metrics.values(port, running % ALICE)) == 1024
    until(lambda: metrics.values(port, "rankscope_store_bytes") == [32 << 20], 120)
    assert own_memory_mib(monitor) < MEMORY_CAP_MIB


def test_full_rings_are_read_in_turns_and_only_so_many_get_a_decoder(rig, pb):
    monitor = rig.serve("--store-size=8MiB", NO_SAMPLES)
    greedy = start_greedy_user(rig, RING=ring_layout(rig))
    assert greedy("fork(3, False, 64 * MIB, ranges(1000, 120))") == [3, ""]
    assert greedy("fork(65, False, 64 * KIB, names(1))") == [65, ""]
    monitor.send_signal(signal.SIGSTOP)
    greedy("publish()")
    monitor.send_signal(signal.SIGCONT)
    with pynng.Req0(dial=f"ipc://{rig.socket}", recv_timeout=120_000) as req:

        def counts():
            req.send(pb.control.Request(list_trainers={}).SerializeToString())
            trainers = pb.control.Response.FromString(req.recv()).trainers.trainers
            return [t.records for t in trainers if t.job == "greedy"]

        until(lambda: counts() == [120_000] * 3 + [0] * 65, 120)

    def damage():
        gaps = rig.trace("--last", "1h", "--kinds", "Gap")
        return [(g["rank"] > 2, g["lost"]) for g in gaps if g["source"] == "agent-damaged"]

    assert until(damage, 120) == [(True, 1)]


@pytest.mark.unsanitized
def test_only_a_trace_that_ends_before_a_ring_is_read_has_a_gap_for_it(rig):
    monitor = rig.serve("--store-size=8MiB", NO_SAMPLES)
    greedy = start_greedy_user(rig, RING=ring_layout(rig))
    assert greedy("fork(32, False, 64 * MIB, ranges(1000, 110))") == [32, ""]
    monitor.send_signal(signal.SIGSTOP)
    greedy("publish()")
    monitor.send_signal(signal.SIGCONT)

    def behind():
        gaps = rig.trace("--last", "1h", "--kinds", "Gap", "--job", "greedy")
        return [gap for gap in gaps if gap["source"] == "behind"]

    assert behind()
    until(lambda: [t["records"] for t in rig.ps() if t["job"] == "greedy"] == [110_000] * 32, 120)
    assert not behind()
    assert not any(trainer["lost"] for trainer in rig.ps())


def test_unfinished_requests_hold_only_so_much(rig):
    need(resource.getrlimit(resource.RLIMIT_NOFILE)[1] >= 5000, "5,000 descriptors")
    rig.serve()
    greedy = start_greedy_user(rig)
    assert greedy("until_refused(lambda: hold_connection(60 * KIB), 1200)") == [1200, ""]
    until(lambda: greedy("count_open()") <= 1 + (64 << 10) // 60, 120)
    assert greedy("start_trace().decode()") == ""


def test_a_trace_that_is_not_read_keeps_only_so_many_exited_trainers(rig):
    monitor = rig.serve()
    greedy = start_greedy_user(rig)
    assert greedy("start_trace().decode()") == ""
    assert_refused(greedy("until_refused(become_another_rank)"), 2048, "read or end that trace")
    greedy("links.pop().close() or hold_connection().decode()")
    until(lambda: greedy("len(become_another_rank())") == 0, 60)

    # Her lines of this second are used up, and his are not.
    bob = rig.trainer("hear(); say(rankscope.register(timeout=60))", **as_user(BOB))
    flood = "[refusal(links[0], REGISTER, {1: b'j' * 256}) for _ in range(300)] and 0"
    until(lambda: greedy(flood) or f"were dropped for user {ALICE}" in monitor.log(), 120)
    greedy(flood)
    bob.tell()
    assert bob.hear(60)
    assert f"(pid {bob.pid}) has registered" in monitor.log()


def test_a_job_of_the_same_name_takes_neither_anothers_verdict_nor_its_saved_traces(rig):
    (folder := rig.folder / "kept").mkdir()
    older = {f"incident-1.uid{BOB}.pb": 400_000, f"incident-2.uid{ALICE}.pb": 648_576}
    for name, size in older.items():
        (folder / name).write_bytes(bytes(size))
    places = ["--incident-dir", folder, "--incident-quota", "1MiB"]
    monitor = rig.serve("--triggers", "all", *places, bpf=True)
    dying = "rankscope.register(timeout=60); rankscope.step(); os.kill(os.getpid(), 9)"
    for uid in (ALICE, BOB):
        trainer = rig.trainer(dying, **as_user(uid))
        saved = until(lambda: re.search(rf"saved as (\S+uid{uid}\.pb)", monitor.log()), 60)  # noqa: B023
        assert {r["pid"] for r in rig.records(saved[1])} == {trainer.pid}
        assert "Permission denied" in rig.error("why", saved[1], **as_user(ALICE + BOB - uid))
    assert [(folder / name).exists() for name in older] == [True, False]
