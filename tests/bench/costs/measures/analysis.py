"""How fast `analyze` and `why` read a trace, on one core and on two, and at ten times the size.

The traces are a real two-rank job's, recorded on the spot and repeated over 16 ranks in the
monitor's own small chunks. In `device`, each step also has 300 launches and 300 device kernels.
"""

import os
import subprocess
import time
from dataclasses import replace
from functools import partial

from bench.accuracy.recorder import Recorder
from bench.accuracy.scenarios import scenario
from bench.costs.harness import BUILD, Figure, ratios

NODES = 8
KERNELS = {"host": 0, "device": 300}
TOOLS = ("ledger", "summary", "offcpu", "device")
COMMANDS = {**{tool: ["analyze", "--tool", tool] for tool in TOOLS}, "why": ["why"]}


def record_job(bench, folder):
    """The path of a healthy job's trace: DDP, or in a quick run a stand-in without PyTorch."""
    plan = scenario(1, "quiet", bench.size("torch", "synthetic"))
    plan = replace(plan.calibration(), world=2, lone_rank=0, steps=bench.size(50, 8))
    with Recorder() as recorder:
        return recorder.record(plan, folder)[1]


def write_trace(*arguments):
    """Returns how many records it has."""
    return int(subprocess.check_output([BUILD / "tests/bench/traces", *map(str, arguments)]))


def run(command, path, cores):
    """Seconds and megabytes. A child of Python would count its parent's memory, so `time` asks."""
    argv = ["/usr/bin/time", "-f", "%M", BUILD / "bin/rankscope", *command, "--json", path]
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    began = time.perf_counter()
    result = subprocess.run(
        ["taskset", "-c", cpus, *argv], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    seconds = time.perf_counter() - began
    if result.returncode not in (0, 1, 3):
        raise RuntimeError(result.stderr.decode())
    return seconds, int(result.stderr.split()[-1]) * 1024 / 1e6


def figures(bench, name, command, small, large, records):
    variants = {"small": (small, 1), "large": (large, 1), "two": (large, 2)}
    runs = bench.interleave({key: partial(run, command, *it) for key, it in variants.items()}, 3)
    seconds = {key: [s for s, _ in results] for key, results in runs.items()}
    megabytes = {key: [mb for _, mb in results] for key, results in runs.items()}
    rates = [records / 1e6 / s for s in seconds["large"]]
    yield Figure(f"{name}: records a second on one core", rates, "million", at_least=3)
    speedups = ratios(seconds["large"], seconds["two"])
    yield Figure(f"{name}: on two cores", speedups, "times", at_least=1.8)
    longer = ratios(seconds["large"], seconds["small"])
    yield Figure(f"{name}: time, at ten times the size", longer, "times", at_most=11)
    yield Figure(f"{name}: peak memory, at {records / 1e6:.1f} M records", megabytes["large"], "MB")
    larger = ratios(megabytes["large"], megabytes["small"])
    yield Figure(f"{name}: memory, at ten times the size", larger, "times", at_most=1.2)


def measure(bench):
    with bench.rig() as rig:
        real = record_job(bench, rig.folder)
        small, large = rig.folder / "small.pb", rig.folder / "large.pb"
        for mix, kernels in KERNELS.items():
            nodes = bench.size(NODES, 1)
            in_a_lap = write_trace("repeat", real, small, nodes, 1, kernels)
            laps = bench.size(max(1, round(500_000 / in_a_lap)), 1)
            write_trace("repeat", real, small, nodes, laps, kernels)
            records = write_trace("repeat", real, large, nodes, 10 * laps, kernels)
            with large.open("rb") as file:
                os.fsync(file.fileno())  # or the writeback would take from the second core
            for name, command in COMMANDS.items():
                yield from figures(bench, f"{mix} job, {name}", command, small, large, records)
