"""The ledger of real runs, against the kernel's own counters. `pytest -s` shows the figures."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from support.cgroups import cgroup
from support.rig import MS, script

pytestmark = pytest.mark.slow

CPU = max(os.sched_getaffinity(0))
PINNED = ["taskset", "-c", str(CPU)]
ON_CPU = ("running", "irq", "pageFault", "swap", "reclaim", "compaction")
# The counters are read next to the ends of steps.
MEASURED = """
    import gc, mmap
    gc.disable()
    schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    def counters():
        while True:
            before = os.pread(schedstat, 99, 0).split()
            cpu_ns = time.thread_time_ns()
            rankscope.step()
            if before[1:] == os.pread(schedstat, 99, 0).split()[1:]:
                return [time.time_ns(), cpu_ns, int(before[1]), int(before[2])]
    assert rankscope.register()
    first = counters()
    for _ in range(60):
        spin(0.015)
        with mmap.mmap(-1, 1 << 20) as pages:
            pages.write(bytes(1 << 20))
        for _ in range(3):
            time.sleep(0.001)
        rankscope.step()
    say([first, counters()])
"""


def ledger(rig, path):
    out = rig.cli("analyze", path, "--tool", "ledger", "--json").stdout
    lines = [json.loads(line) for line in out.splitlines()]
    assert all(len(line["parts"]) == 16 for line in lines)
    assert all(sum(line["parts"].values()) == line["wallNs"] for line in lines)
    return lines


def total(lines):
    return sum((Counter(line["parts"]) for line in lines), Counter())


def stolen_ns():
    """What the hypervisor took. The thread's CPU clock leaves it out, and no probe can see it."""
    lines = Path("/proc/stat").read_text().splitlines()
    [fields] = [line.split() for line in lines if line.startswith(f"cpu{CPU} ")]
    return int(fields[8]) * 1000 * MS // os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize(("spinners", "detail"), [(0, "normal"), (2, "normal"), (1, "full")])
def test_the_ledger_agrees_with_the_cpu_clock_and_schedstat(rig, bpf, spinners, detail):
    for _ in range(spinners):
        rig.start([*PINNED, "sh", "-c", "while :; do :; done"])
    stolen = -stolen_ns()
    result = rig.run([*PINNED, *script(MEASURED)], "--detail", detail)
    stolen += stolen_ns()
    first, last = json.loads(result.stdout)
    _, cpu, delay, switches = (after - before for before, after in zip(first, last))
    lines = ledger(rig, result.path)
    assert [line["step"] for line in lines] == list(range(len(lines)))
    start = max(line["endNs"] for line in lines if line["endNs"] <= first[0])
    parts = total(line for line in lines if line["startNs"] >= start)
    on_cpu = sum(parts[part] for part in ON_CPU)
    waited = parts["runQueue"] + parts["throttled"]
    print(f"\non CPU {on_cpu} of {cpu} ns, {stolen} stolen")
    print(f"waited {waited} of {delay} ns in {switches} switches; unknown {parts['unknown']} ns")

    assert 0.97 * cpu <= on_cpu <= 1.03 * cpu + stolen
    assert waited == pytest.approx(delay, rel=0.03)
    assert waited > 0.3 * spinners * cpu
    assert parts["unknown"] < 0.01 * sum(parts.values())
    assert lines[0]["parts"]["unknown"] == 0
    assert parts["pageFault"] > 0
    assert parts["sleep"] >= 0.9 * 180 * MS


def test_throttled_time_agrees_with_cpu_stat(rig, bpf):
    rig.serve(bpf=True)
    trainer = rig.trainer(
        """
        say(rankscope.register())
        hear()
        rankscope.step()
        for _ in range(15):
            spin(0.02)
            rankscope.step()
        say()
        hear()
        """,
        wrapper=PINNED,
    )
    assert trainer.hear()
    with cgroup("cpu") as group:
        group.limit_cpu(10_000, 100_000)
        tracing = rig.start_trace("--duration", "60s")
        (group.path / "cgroup.procs").write_text(f"{trainer.pid}")
        trainer.tell()
        trainer.hear()
        counted = group.throttled_ns()
        tracing.finish(interrupt=True)
    parts = total(ledger(rig, tracing.path))
    print(f"\nthrottled {parts['throttled']} of {counted} ns")
    assert counted > 500 * MS
    assert parts["throttled"] == pytest.approx(counted, rel=0.1)


WAITS = """
    import gc
    assert rankscope.register()
    rankscope.step()
    with rankscope.range("next", domain="dataloader"):
        time.sleep(0.05)
    with rankscope.collective("all_reduce"):
        time.sleep(0.07)
    threading.Event().wait(0.03)
    time.sleep(0.02)
    gc.collect()
    rankscope.step()
"""


def test_each_wait_of_a_real_trainer_has_its_part(rig, bpf):
    parts = ledger(rig, rig.run(script(WAITS)).path)[1]["parts"]
    delayed = parts["runQueue"] + parts["throttled"] + MS
    for part, asked in {"dataWait": 50, "peerWait": 70, "lockWait": 30, "sleep": 20}.items():
        assert parts[part] + delayed >= asked * MS, parts
        assert parts[part] > 0, parts
    assert parts["gc"] > 0
    assert parts["unknown"] == 0


def test_without_probes_only_the_ranges_are_known(rig):
    rig.serve()
    trainer = rig.trainer(WAITS + "    say(); hear()")
    trainer.hear()
    path = rig.path()
    rig.cli("trace", "--last", "60s", "-o", path)
    parts = ledger(rig, path)[1]["parts"]
    assert {part for part in parts if parts[part]} == {"dataWait", "peerWait", "gc", "unknown"}
    assert "lack scheduler events" in rig.cli("analyze", path, "--tool", "ledger").stderr
