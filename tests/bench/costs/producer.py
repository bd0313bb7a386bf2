"""Drives tests/bench/producer.c, and the monitor that it writes to."""

import os

from bench.costs.harness import BUILD

CPUS = sorted(os.sched_getaffinity(0))
FIRST_CPU, LAST_CPU = (("taskset", "-c", str(cpu)) for cpu in (CPUS[0], CPUS[-1]))


def serve_with_defaults(rig, **options):
    return rig.serve("--triggers", "all", bpf=True, **options)


class Producer:
    def __init__(self, rig, wrapper=(), finds_monitor=True, **options):
        self.process = rig.start([*wrapper, BUILD / "tests" / "bench" / "producer"], **options)
        assert self.process.hear() == finds_monitor

    def tell(self, *words):
        self.process.stdin.write(" ".join(map(str, words)).encode() + b"\n")

    def ask(self, *words):
        self.tell(*words)
        return self.process.hear(timeout=120)
