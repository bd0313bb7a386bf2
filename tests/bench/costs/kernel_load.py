"""Drives tests/bench/kernel_load.c, bare and under the probes."""

import contextlib
import os
from pathlib import Path

from bench.costs.harness import BUILD, cpu_ns

from support.rig import until

CPUS = sorted(os.sched_getaffinity(0))


def on_cpu(cpu):
    return ["taskset", "-c", cpu]


def holds(process, kind):
    """Whether it has a descriptor of this kind, such as `bpf_link`."""
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if kind in os.readlink(descriptor).replace("-", "_"):
                return True
    return False


class Load:
    def __init__(self, rig, kind, rank=None, cpu=CPUS[-1]):
        env = {} if rank is None else {"RANK": str(rank)}
        self.process = rig.start([*on_cpu(cpu), BUILD / "tests/bench/kernel_load", kind], env=env)
        self.pids = self.process.hear()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.wait()

    def begin(self, bursts):
        self.process.stdin.write(b"%d\n" % bursts)

    def run(self, bursts):
        self.begin(bursts)
        return self.process.hear()


class Probes:
    """A monitor at its defaults, on another CPU than the load. Each sample is CPU ns an event."""

    def __init__(self, rig, kind, bursts):
        self.rig, self.kind, self.bursts = rig, kind, bursts
        self.monitor = rig.serve("--triggers", "on", bpf=True, wrapper=on_cpu(CPUS[0]))
        self.stranger = Load(rig, kind)
        self.monitor_ns = []

    def bare(self):
        return self.stranger.run(self.bursts)["ns"]

    def added_by(self, hooks):
        """The time under `hooks`, a context that gives the load, and the mean of those around."""
        before = self.bare()
        with hooks as sample:
            hooked = sample()
        return hooked, (before + self.bare()) / 2

    @contextlib.contextmanager
    def trainer(self):
        with Load(self.rig, self.kind, rank=0) as load:
            yield load
        until(lambda: not holds(self.monitor, "bpf_link"))

    @contextlib.contextmanager
    def inside(self):
        def sample():
            used_ns = -cpu_ns(self.monitor.pid)
            result = load.run(self.bursts)
            # Asking has the monitor read what is left in its rings.
            assert not self.rig.ps()[-1]["lost"], "events were lost, and so cost too little"
            self.monitor_ns.append((used_ns + cpu_ns(self.monitor.pid)) / result["events"])
            return result["ns"]

        with self.trainer() as load:
            yield sample

    @contextlib.contextmanager
    def outside(self):
        with self.trainer():
            yield self.bare
