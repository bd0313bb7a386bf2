"""What always-on sampling of Python's stacks costs, for each rank of a real PyTorch job."""

import subprocess
import time
from pathlib import Path

from bench.costs.harness import Figure, cpu_ns

from support.needs import ROOT, need_torch
from support.rig import until

JOB = ROOT / "tests/bench/lines/jobs/plain.py"


def samplers_ns(monitor):
    threads = Path(f"/proc/{monitor.pid}/task").iterdir()
    own = (t for t in threads if (t / "comm").read_text() == "rankscope-stack\n")
    return [int((thread / "schedstat").read_text().split()[0]) for thread in own]


def one_round(bench, python):
    """After its first slow steps a trainer is sampled fast for a while, which is left out."""
    with bench.rig() as rig:
        monitor = rig.serve(bpf=True)
        env = {"RANKSCOPE_HOOK": "1", "STEPS": "100000", "GLOO_SOCKET_IFNAME": "lo"}
        torchrun = [python.with_name("torchrun"), "--nproc-per-node", "2"]
        launcher = rig.start(
            [*torchrun, "--master-addr", "127.0.0.1", JOB], env=env, stderr=subprocess.DEVNULL
        )
        until(lambda: [t["step"] > 10 for t in rig.ps()] == [True, True], timeout=60)
        time.sleep(bench.size(25, 0))
        before, all_before, began = samplers_ns(monitor), cpu_ns(monitor.pid), time.monotonic_ns()
        time.sleep(bench.size(30, 0.5))
        elapsed = time.monotonic_ns() - began
        shares = [100 * (b - a) / elapsed for a, b in zip(before, samplers_ns(monitor))]
        whole = 100 * (cpu_ns(monitor.pid) - all_before) / elapsed / 2
        launcher.terminate()
        launcher.wait()
        return sum(shares) / len(shares), whole


def measure(bench):
    samplers, wholes = zip(*(one_round(bench, need_torch()) for _ in range(bench.size(2, 1))))
    yield Figure("the sampler, for each rank", list(samplers), "% of a core", at_most=0.05)
    yield Figure("the whole monitor, for each rank", list(wholes), "% of a core")
