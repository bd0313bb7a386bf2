"""CPU time that the probes add to a context switch, beside their peers; and a flood in full detail.

Two processes pass a byte through pipes on one CPU. Each sample lies between two with no hook.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from bench.costs.harness import Figure, cpu_ns, ratios
from bench.costs.kernel_load import CPUS, Load, Probes, holds, on_cpu

from support.rig import until

OFF_CPU = """
    tracepoint:sched:sched_switch {
        @left[args->prev_pid] = nsecs;
        $left = @left[args->next_pid];
        if ($left) { @off[args->next_pid] = sum(nsecs - $left); delete(@left[args->next_pid]); }
    }"""
TRACEFS = 'mount -t tracefs none /sys/kernel/tracing 2>/dev/null; exec "$@"'
PERF_OUTPUT = ["--no-buildid", "--no-bpf-event", "--synth", "no", "-o", "/dev/null"]
PEERS = {
    "offcputime": ["offcputime"],
    "runqslower": ["runqslower"],
    "bpftrace": ["bpftrace", "-e", OFF_CPU],
    "perf record": ["perf", "record", "-a", "-e", "sched:sched_switch", *PERF_OUTPUT],
    "perf sched record": ["perf", "sched", "record", *PERF_OUTPUT],
}


class RefusedError(Exception):
    pass


def is_waiting(process):
    """In a sleep or a poll, as each peer is once all its hooks are attached."""
    where = Path(f"/proc/{process.pid}/wchan").read_text()
    return any(word in where for word in ("poll", "nanosleep"))


@contextlib.contextmanager
def peer(rig, probes, argv):
    if not shutil.which(argv[0], path=rig.env["PATH"]):
        raise RefusedError("it is not installed")
    log = rig.path(".log")
    private = ["unshare", "--mount", "--propagation", "private", "sh", "-c", TRACEFS, "-"]
    with log.open("wb") as errors:
        process = rig.start(
            [*on_cpu(CPUS[0]), *private, *argv], stdout=subprocess.DEVNULL, stderr=errors
        )
    until(
        lambda: (
            process.poll() is not None
            or (
                is_waiting(process) and (holds(process, "bpf_link") or holds(process, "perf_event"))
            )
        ),
        timeout=60,
    )
    if process.poll() is not None:
        raise RefusedError(log.read_text().strip().split("\n")[-1])
    yield probes.bare
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def added(bench):
    refusals = {}
    with bench.rig() as rig:
        probes = Probes(rig, "switches", bench.size(30, 3))

        def under(name):
            try:
                return name not in refusals and probes.added_by(peer(rig, probes, PEERS[name]))
            except RefusedError as reason:
                refusals[name] = reason
                print(f"  {name} was not measured: {reason}", file=sys.stderr)
                return None

        variants = {
            "rankscope, traced": lambda: probes.added_by(probes.inside()),
            "rankscope, untraced": lambda: probes.added_by(probes.outside()),
            **{name: lambda name=name: under(name) for name in bench.size(PEERS, ["runqslower"])},
        }
        results = bench.interleave(variants, rounds=7)
    yield Figure("a switch, bare", [bare for _, bare in results["rankscope, traced"]], "ns")
    costs = {
        name: [hooked - bare for hooked, bare in pairs]
        for name, pairs in results.items()
        if name not in refusals
    }
    for name, samples in costs.items():
        yield Figure(f"added by {name}", samples, "ns")
    yield Figure("the monitor's CPU time for a traced switch", probes.monitor_ns, "ns")
    for ours, theirs, limit in ("traced", "offcputime", 1 / 3), ("untraced", "runqslower", 1):
        if theirs in costs:
            shares = ratios(costs[f"rankscope, {ours}"], costs[theirs])
            yield Figure(f"{ours}, against {theirs}", shares, "times", at_most=limit)


def departures(pid):
    """The kernel's count, for a thread that is asleep."""
    until(lambda: "pipe" in Path(f"/proc/{pid}/wchan").read_text())
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)


def finished_spans(rig, path, tids):
    """A trace of millions of records is counted as it streams past."""
    export = rig.start([rig.command, "export", path, "--format", "jsonl"])
    wanted = "|".join(map(str, tids))
    pattern = f'^(?=.*"kind":"OffCpu")(?=.*"tid":({wanted}),)(?!.*"unfinished")'
    return int(rig.call(["grep", "-cP", pattern], status=None, stdin=export.stdout).stdout)


def flood(bench):
    """A pair on each CPU, which the monitor and its client must share with them."""
    with bench.rig() as rig:
        monitor = rig.serve("--triggers", "on", bpf=True)
        loads = [Load(rig, "switches", rank, cpu) for rank, cpu in enumerate(CPUS[:16])]
        pids = [pid for load in loads for pid in load.pids]
        made = -sum(map(departures, pids))
        trace = rig.start_trace("--duration", "600s", "--detail", "full")
        used_ns, began = -cpu_ns(monitor.pid), time.monotonic()
        for load in loads:
            load.begin(bench.size(200, 10))
        for load in loads:
            load.process.hear()
        seconds = time.monotonic() - began
        made += sum(map(departures, pids))
        trace.send_signal(signal.SIGINT)
        assert trace.wait() == 0
        used_ns += cpu_ns(monitor.pid)
        return made / seconds, made - finished_spans(rig, trace.path, pids), used_ns / made


def measure(bench):
    yield from added(bench)
    rates, missing, costs = zip(*(flood(bench) for _ in range(bench.size(3, 1))))
    yield Figure("switches in full detail, a pair on each CPU", rates, "a second")
    yield Figure(
        "of those, not in the file, in the worst round", [max(missing, key=abs)], at_most=0
    )
    yield Figure("the monitor's CPU time for each", costs, "ns")
