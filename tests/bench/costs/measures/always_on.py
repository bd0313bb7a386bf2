"""Hooks, probes and monitor on two-rank DDP with steps of 100 ms, as shares of the job's CPU time.

Whole runs differ by far more than all three, so each is accounted for by itself:

- The hook: the CPU time of all a rank's threads outside its matrix products, with the hook and a
  monitor that has no probes, less that of a job with neither. The two take turns, step by step.
- The probes: the kernel's statistics of their runs on the whole machine, and for each run the price
  of entering a probe, taken from the page fault's, which has the longest way in.
- The monitor: its CPU time, at the defaults, over a long run.
"""

import contextlib
import ctypes
import json
import mmap
import os
import time
from functools import partial
from pathlib import Path
from statistics import mean, median

from bench.costs.harness import Figure, differences, ratios

from support.needs import need_torch
from support.process_resources import held_ids, probe_runs
from support.rig import until

JOB = Path(__file__).parents[1] / "ddp_job.py"
RANKS = 2
# The long run's warm-up takes in the one verdict that the triggers make of every job at step 30.
WARM_STEPS, LONG_WARM_STEPS = 4, 40


@contextlib.contextmanager
def probe_statistics():
    """The kernel times BPF programs for as long as this descriptor is open."""
    descriptor = ctypes.CDLL("libbpf.so.1").bpf_enable_stats(0)
    if descriptor < 0:
        raise OSError(-descriptor, "the kernel refused BPF_ENABLE_STATS")
    try:
        yield
    finally:
        os.close(descriptor)


def process_cpu_ns(pid):
    """With its threads and helpers that have ended."""
    children = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[13:15]
    own_ns = time.clock_gettime_ns(~pid << 3 | 2)  # as clock_getcpuclockid() makes it
    return own_ns + sum(map(int, children)) * 10**9 // os.sysconf("SC_CLK_TCK")


def fault_ns():
    pages, best_ns = 256, float("inf")
    with mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE) as memory:
        for _ in range(200):
            began_ns = time.perf_counter_ns()
            memory[:: mmap.PAGESIZE]
            best_ns = min(best_ns, time.perf_counter_ns() - began_ns)
            memory.madvise(mmap.MADV_DONTNEED)
    return best_ns / pages


class Job:
    def __init__(self, rig):
        self.rig = rig
        self.monitor = rig.serve("--triggers", "all", bpf=True)
        self.without_probes = str(rig.path(".sock"))
        rig.serve("--socket", self.without_probes)
        env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HOME": str(rig.folder)}
        self.process = rig.start([need_torch(), JOB], env=env)

    def await_detachment(self):
        until(lambda: not held_ids(self.monitor, "link_id"))

    def run(self, sockets, stretches):
        """Yields what the ranks say after each stretch."""
        orders = {"sockets": sockets, "store": str(self.rig.path("-")), "stretches": stretches}
        self.process.stdin.write(json.dumps(orders).encode() + b"\n")
        for _ in stretches:
            yield [self.process.hear(timeout=120) for _ in range(RANKS * len(sockets))]
        assert self.process.hear(), "a rank failed"
        self.await_detachment()

    def steady(self, stretches):
        """What each stretch but the first took, for each rank and step."""
        readings, cpu_ns = [], 0
        with probe_statistics():
            for said in self.run([self.rig.socket], stretches):
                cpu_ns += sum(rank["cpu"] for rank in said)
                runs, probes_ns = probe_runs(self.monitor)
                monitor_ns = process_cpu_ns(self.monitor.pid)
                readings.append(dict(cpu=cpu_ns, runs=runs, probes=probes_ns, monitor=monitor_ns))
        records = self.rig.trace("--last", "10m", "--kinds", "Communication")
        assert sum(r.get("name") == "all_reduce" for r in records) == sum(stretches) * RANKS
        return [
            {name: (after[name] - before[name]) / (steps * RANKS) for name in after}
            for before, after, steps in zip(readings, readings[1:], stretches[1:])
        ]

    def hook_ns(self, stretches):
        """The mean over neighbouring steps, without the tenth at each end that others disturbed."""
        said = [
            rank for ranks in self.run([None, self.without_probes], stretches) for rank in ranks
        ]
        plain, hooked = (
            [
                sum(step) / RANKS
                for step in zip(*[r["rests"] for r in said if r["job"] == j][RANKS:])
            ]
            for j in (0, 1)
        )
        added = sorted(differences(hooked, plain))
        return mean(added[len(added) // 10 : len(added) - len(added) // 10])

    def wall_ns(self, socket, stretches):
        *_, said = self.run([socket], stretches)
        return max(rank["wall"] for rank in said)

    def entry_ns(self):
        """A fault of a process that is no trainer enters two probes, which return at once."""
        detached_ns = fault_ns()
        trainer = self.rig.trainer("say(rankscope.register()); hear()")
        assert trainer.hear()
        attached_ns = fault_ns()
        trainer.communicate()
        self.await_detachment()
        return (attached_ns - detached_ns) / 2


def measure(bench):
    with bench.rig() as rig:
        job = Job(rig)
        steady = job.steady(bench.size([LONG_WARM_STEPS, 100, 100, 100], [2, 2]))
        entry_ns = median(job.entry_ns() for _ in range(bench.size(3, 1)))
        turns = bench.size([WARM_STEPS, 32], [2, 2])
        hook_ns = [job.hook_ns(turns) for _ in range(bench.size(7, 1))]
        short, sockets = bench.size([WARM_STEPS, 12], [2, 2]), {"on": rig.socket, "off": None}
        walls = bench.interleave({n: partial(job.wall_ns, s, short) for n, s in sockets.items()}, 7)

    cpu_ns = mean(s["cpu"] for s in steady)
    parts = {
        "the probes' runs": [s["probes"] for s in steady],
        "entering the probes": [s["runs"] * entry_ns for s in steady],
        "the monitor": [s["monitor"] for s in steady],
    }
    yield Figure("the job's CPU time, a rank and step", [s["cpu"] / 1e6 for s in steady], "ms")
    yield Figure("runs of a probe, a rank and step", [s["runs"] for s in steady])
    for name, samples in {"the hook, with the agent's threads": hook_ns, **parts}.items():
        yield Figure(f"{name}, a rank and step", [ns / 1e3 for ns in samples], "us")
    # Their mean, as a median would leave out a rare verdict of the triggers'.
    others_ns = sum(map(mean, parts.values()))
    shares = [100 * (ns + others_ns) / cpu_ns for ns in hook_ns]
    yield Figure("all together, of the job's CPU time", shares, "%", at_most=0.25)
    added = [100 * (ratio - 1) for ratio in ratios(walls["on"], walls["off"])]
    yield Figure("wall-clock time added, in paired runs", added, "%")
