"""The live verdict on 16 ranks of 60 threads and 8 workers, with 2,000 collectives a step."""

import time

from bench.costs.harness import BUILD, Figure, resident_mb
from bench.costs.measures.intake import process_cpu_ns

from support.findings import logged
from support.rig import until
from support.synthetic.traces import why

RANKS = 16
LIMIT_S = 0.3
ROUNDS = 5


def timed(call):
    began = time.monotonic()
    return call(), time.monotonic() - began


def ask_at_intervals(rig, seconds):
    """Each verdict, the time that it took, and that of `top --once`."""
    results = []
    for _ in range(ROUNDS):
        time.sleep(seconds / ROUNDS)
        verdict, why_s = timed(lambda: why(rig))
        results.append((verdict, why_s, timed(lambda: rig.cli("top", "--once"))[1]))
    return results


def names_the_fault(verdict, first_step):
    named = verdict["named"] == [(1, "dataloader")]
    return named and verdict["findings"][0]["steps"][0] == first_step


def measure_steps(bench, step_ms, healthy_steps, slow_steps, log_limit_s):
    step_s = step_ms / 1000
    with bench.rig() as rig:
        monitor = rig.serve("--triggers", "all", bpf=True)
        job = rig.start([BUILD / "tests/programs/busy_node", RANKS, step_ms])
        until(lambda: len(rig.ps()) == RANKS, 60)
        before_ns = process_cpu_ns(monitor.pid)
        _, quiet_s = timed(lambda: time.sleep(healthy_steps * step_s * 0.9))
        cpu_share = (process_cpu_ns(monitor.pid) - before_ns) / quiet_s / 1e9
        healthy = ask_at_intervals(rig, healthy_steps * step_s * 0.1)
        alarms = len(logged(monitor))
        job.tell()
        first_step = job.hear(timeout=3 * step_s + 30)
        _, log_s = timed(lambda: until(lambda: len(logged(monitor)) > alarms, 10 * step_s + 30))
        slow = ask_at_intervals(rig, slow_steps * step_s)
        memory_mb = resident_mb(monitor.pid)
        lost = sum(trainer["lost"] for trainer in rig.ps())

    not_healthy = sum(verdict["verdict"] != "healthy" for verdict, _, _ in healthy)
    wrong = sum(not names_the_fault(verdict, first_step) for verdict, _, _ in slow)
    yield Figure("before the fault: verdicts that are not healthy", [not_healthy], at_most=0)
    yield Figure("  findings in the log", [alarms], at_most=0)
    yield Figure("after it: verdicts without its rank, cause or first step", [wrong], at_most=0)
    yield Figure("  until it is logged", [log_s], "s", at_most=log_limit_s)
    yield Figure("why", [why_s for _, why_s, _ in healthy + slow], "s", at_most=LIMIT_S)
    yield Figure("top --once", [top_s for _, _, top_s in healthy + slow], "s", at_most=LIMIT_S)
    yield Figure("the monitor's CPU", [100 * cpu_share], "%")
    yield Figure("  its memory", [memory_mb], "MB")
    yield Figure("  records lost from the rings", [lost], "records")
