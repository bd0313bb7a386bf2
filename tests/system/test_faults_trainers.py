"""Trainers that die in numbers, flood their rings, scribble over them, or lack descriptors."""

import signal
from collections import Counter

import pytest

from support.faults import TIMEOUT_S, Unruly, Watched, kept_and_lost, pause, stat_field
from support.rig import select_records, steps, until
from support.wire import IdleReader

pytestmark = pytest.mark.slow


def test_a_thousand_trainers_come_and_die(rig):
    monitor = Watched(rig, bpf=True)
    steady = Unruly(rig, 5000, job="steady")
    monitor.note_probes()
    steady.begin("work", 1)
    trace = rig.start_trace("--duration", "1h", "--kinds", "Marker,Exit")
    # Each child would otherwise search its memory for leaks, which takes longer than its life.
    rig.call([rig.prefix / "tests/programs/mayflies", 1000], env={"ASAN_OPTIONS": "detect_leaks=0"})
    steady.leave()
    until(lambda: [t["state"] for t in rig.ps()] == ["exited"] * 1001, TIMEOUT_S)

    live = [r for r in trace.finish(interrupt=True) if r["job"] != "steady"]
    past = rig.trace("--last", "1h", "--kinds", "Marker,Exit")
    made = Counter({rank: 1 + rank % 7 for rank in range(1000)})
    assert kept_and_lost(live) == (made, {})
    assert kept_and_lost(past) == (made + Counter({5000: steady.made}), {})
    for records in (live, past):
        last = select_records(records, "Marker", name="last", unfinished=True)
        assert sorted(r["rank"] for r in last) == list(range(1000))
    signals = {r["rank"]: r["signal"] for r in select_records(live, "Exit")}
    assert signals == {rank: signal.SIGKILL * (rank % 3 == 2) for rank in range(1000)}
    monitor.assert_leaks_nothing()


def test_a_flood_of_the_agents_ring_and_the_store_costs_only_the_flooder(rig, pb):
    monitor = Watched(rig, "--store-size", "1MiB")
    flooder, *neighbours = trainers = [Unruly(rig, rank) for rank in range(3)]
    slow_reader = IdleReader(rig, pb)
    for trainer in neighbours:
        trainer.do("marks", 1000)
    pause(monitor.process)
    flooder.do("marks", 400_000)
    monitor.process.send_signal(signal.SIGCONT)
    assert rig.ps()[0]["lost"] > 0
    for _ in range(5):
        flooder.begin("marks", 200_000)
        for trainer in neighbours:
            trainer.do("marks", 100)
        flooder.do("marks", 0)
        rig.ps()
    for trainer in trainers:
        trainer.leave()

    for records in (slow_reader.finish(), rig.trace("--last", "1h")):
        kept, lost = kept_and_lost(records)
        assert select_records(records, "Gap", source="store")
        assert set(lost) == {flooder.rank}
        assert kept + lost == {trainer.rank: trainer.made for trainer in trainers}
    monitor.assert_leaks_nothing()


def test_a_flood_of_a_shared_kernel_ring_costs_only_the_flooder(rig):
    # With nothing but faults, the kernel's own counter says how many events were made.
    monitor = Watched(rig, "--ring-size", "64KiB", "--scheduler", "off", bpf=True)
    flooder, *neighbours = trainers = [Unruly(rig, rank) for rank in range(18)]
    monitor.note_probes()
    rings = [t["ring"] for t in rig.ps()]
    assert rings.count(rings[flooder.rank]) == 2

    def faults():
        return Counter({t.rank: stat_field(t.process, 10) for t in trainers})

    for trainer in trainers:
        trainer.do("faults", 1)
    before_window = faults()
    trace = rig.start_trace("--duration", "1h", "--kinds", "PageFault", "--detail", "full")
    in_window = faults()
    pause(monitor.process)
    flooder.do("faults", 20_000)
    for trainer in neighbours:
        trainer.do("faults", 100)
    monitor.process.send_signal(signal.SIGCONT)
    at_least = faults() - in_window
    kept, lost = kept_and_lost(trace.finish(interrupt=True), "PageFault")
    at_most = faults() - before_window

    assert set(lost) == {flooder.rank}
    assert at_least[flooder.rank] >= 20_000 and min(at_least.values()) >= 100
    for rank in range(18):
        assert at_least[rank] <= kept[rank] + lost[rank] <= at_most[rank]
    assert {t["rank"]: t["lost"] for t in rig.ps() if t["lost"]} == lost
    assert f"{lost[flooder.rank]} lost" in trace.said
    for trainer in trainers:
        trainer.leave()
    monitor.assert_leaks_nothing()


def test_trainers_that_scribble_over_their_rings_spoil_only_their_own_records(rig):
    monitor = Watched(rig, "--triggers", "all", bpf=True)
    parts = ["header", "spans", "names", "records"]
    neighbour, *scribblers = trainers = [Unruly(rig, rank) for rank in range(1 + len(parts))]
    monitor.note_probes()
    neighbour.begin("work", 3)
    for trainer, part in zip(scribblers, parts):
        trainer.do("marks", 100)
        trainer.begin(part, 10)
    trace = rig.start_trace("--duration", "1h")
    until(lambda: rig.ps()[0]["step"] > 500, TIMEOUT_S)
    for trainer in trainers:
        trainer.leave()
    until(lambda: {t["state"] for t in rig.ps()} == {"exited"}, TIMEOUT_S)
    trace.finish(interrupt=True)
    assert rig.cli("why", trace.path, status=None).returncode in (0, 1, 3)

    records = rig.trace("--last", "1h")
    kept, lost = kept_and_lost(records)
    assert (kept[0], lost[0]) == (neighbour.made, 0)
    assert steps(records, rank=0) == list(range(neighbour.made // 4))
    for record in select_records(records, "Marker"):
        assert record["pid"] in (0, trainers[record["rank"]].process.pid)
    damaged = {r["rank"] for r in select_records(records, "Gap", source="agent-damaged")}
    assert damaged >= {1 + parts.index("header"), 1 + parts.index("records")}
    monitor.assert_leaks_nothing()


USES_UP_DESCRIPTORS = """
    import gc, resource
    gc.disable()
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    held = []
    def use_up(spare):
        try:
            while True: held.append(os.dup(0))
        except OSError: release(spare)
    def release(count):
        for _ in range(count): os.close(held.pop())
    def work():
        for _ in range(100): rankscope.mark("work")
    say()
    while line := hear(): say(eval(line))
"""


def start_descriptor_user(rig):
    trainer = rig.trainer(USES_UP_DESCRIPTORS)
    trainer.hear()

    def ask(line):
        trainer.stdin.write(line.encode() + b"\n")
        return trainer.hear(TIMEOUT_S)

    trainer.ask = ask
    return trainer


@pytest.mark.parametrize("spare", [0, 1], ids=["none for the ring", "none for the socket"])
def test_a_trainer_without_descriptors_runs_on_and_registers_once_it_has_some(rig, spare):
    monitor = Watched(rig)
    trainer = start_descriptor_user(rig)
    trainer.ask(f"use_up({spare})")
    assert trainer.ask("rankscope.register(timeout=30)") is False
    trainer.ask("work()")
    trainer.ask("release(8)")
    assert trainer.ask("rankscope.register(timeout=30)") is True
    trainer.ask("work()")
    trainer.stdin.close()
    assert trainer.wait(TIMEOUT_S) == 0
    assert kept_and_lost(rig.trace("--last", "1h")) == (
        ({0: 200}, {}) if spare else ({0: 100}, {0: 100})
    )
    monitor.assert_leaks_nothing()


def test_a_trainer_that_cannot_reconnect_for_want_of_descriptors_keeps_its_records(rig):
    first = Watched(rig)
    trainer = start_descriptor_user(rig)
    assert trainer.ask("rankscope.register(timeout=30)")
    first.end()
    # Below the number of its socket, which the agent would otherwise close and use again.
    trainer.ask("resource.setrlimit(resource.RLIMIT_NOFILE, (3, 64))")
    monitor = Watched(rig)
    trainer.ask("work()")
    assert trainer.ask("rankscope.register(timeout=30)") is False
    trainer.ask("resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))")
    until(rig.ps, TIMEOUT_S)
    trainer.stdin.close()
    assert trainer.wait(TIMEOUT_S) == 0
    assert kept_and_lost(rig.trace("--last", "1h")) == ({0: 100}, {})
    monitor.assert_leaks_nothing()
