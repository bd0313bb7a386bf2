"""The records a second that a monitor with its defaults takes from an agent, on one CPU."""

import re
import time

from bench.costs.harness import Figure
from bench.costs.producer import FIRST_CPU, LAST_CPU, Producer, serve_with_defaults

TARGET = 5_000_000
RATES = (TARGET, 6_500_000, 8_000_000, 10_000_000)


def process_cpu_ns(pid):
    """Also of its threads that have ended."""
    return time.clock_gettime_ns(~pid << 3 | 2)  # what clock_getcpuclockid() gives


def count_stored(rig):
    """The records that the store has, and those that it says are gone."""
    said = rig.cli("trace", "--last", "1h", "-o", "/dev/null").stderr.replace(",", "")
    kept, gone = re.search(r"(\d+) records?\b.*?(\d+) lost", said).groups()
    return int(kept), int(gone)


def run(bench, rate):
    """Long enough to fill the store, and for the triggers to judge all of it at step 30."""
    with bench.rig() as rig:
        monitor = serve_with_defaults(rig, wrapper=LAST_CPU)
        producer = Producer(rig, FIRST_CPU)
        before_ns = process_cpu_ns(monitor.pid)
        made, elapsed_ns = producer.ask("pace", rate, bench.size(5000, 200))
        cpu_ns = process_cpu_ns(monitor.pid) - before_ns
        lost = rig.ps()[0]["lost"]
        result = {"rate": made * 1e3 / elapsed_ns, "lost": lost, "ns": cpu_ns / (made - lost)}
        if rate == TARGET:
            kept, gone = count_stored(rig)
            assert kept + gone >= made, "records are missing, and in no Gap"
            result.update(kept=kept / 1e6, evicted=(gone - lost) / 1e6)
        return result


def measure(bench):
    rates = bench.size(RATES, RATES[:1])
    runs = bench.interleave({rate: lambda rate=rate: run(bench, rate) for rate in rates}, 3)

    def at_target(key):
        return [result[key] for result in runs[TARGET]]

    best = [
        max((result["rate"] for result in results if not result["lost"]), default=0)
        for results in zip(*runs.values())
    ]
    yield Figure("the highest rate with nothing lost", best, "M/s", at_least=TARGET / 1e6)
    yield Figure("at 5 M/s: lost from the rings", at_target("lost"), "records", at_most=0)
    yield Figure("  in the store at the end", at_target("kept"), "million")
    yield Figure("  evicted, and counted in a Gap", at_target("evicted"), "million")
    yield Figure("  the monitor's CPU, with its verdicts", at_target("ns"), "ns each")
