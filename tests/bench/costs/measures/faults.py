"""CPU time that the probes add to a minor page fault, always on."""

from bench.costs.harness import Figure
from bench.costs.kernel_load import Probes


def measure(bench):
    with bench.rig() as rig:
        probes = Probes(rig, "faults", bench.size(200, 10))
        results = bench.interleave(
            {
                "in a trainer": lambda: probes.added_by(probes.inside()),
                "outside one": lambda: probes.added_by(probes.outside()),
            },
            rounds=11,
        )
    yield Figure("a minor fault, bare", [bare for _, bare in results["outside one"]], "ns")
    for where, pairs in results.items():
        yield Figure(f"added {where}", [hooked - bare for hooked, bare in pairs], "ns")
        yield Figure(
            f"added {where}, as a share",
            [100 * (hooked / bare - 1) for hooked, bare in pairs],
            "%",
            at_most=10 if where == "in a trainer" else None,
        )
    yield Figure("the monitor's CPU time for a trainer's fault", probes.monitor_ns, "ns")
