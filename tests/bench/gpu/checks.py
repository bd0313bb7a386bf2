"""The checks. Each returns its figures, or raises CheckError or UnavailableError."""

import math
import signal
import statistics
from functools import cache, partial

from .runner import CheckError, UnavailableError

MAX_WORK_ERROR = 0.02
MAX_DEVICE_BOUND_COST = 0.03
MAX_LAUNCH_BOUND_COST_US = 2000
LONG_CAPTURE_S = 5.5
GRAPH_KERNEL_MS = 10
COMPILE_S = 120
FAULTY_STEPS, ONSET = 80, 40
# Of the 20 steps of a short job. The host may be ahead by a few when the job ends.
MIN_STEPS = 15


def expect(is_met, figures, problem):
    if not is_met:
        raise CheckError(f"{problem}; {figures}")


def need_cuda(runner, what):
    if runner.device != "cuda":
        raise UnavailableError(f"the simulated device has no {what}")


def compare_losses(plain, hooked):
    pairs = list(zip(plain.result["losses"], hooked.result["losses"]))
    for step, pair in enumerate(pairs):
        without, with_hook = map(float.fromhex, pair)
        figures = f"{with_hook!r} with the hook and {without!r} without"
        expect(math.isfinite(without), figures, f"loss {step} is not finite")
        expect(pair[0] == pair[1], figures, f"loss {step} differs")
    watched = len(hooked.watched_steps)
    figures = f"{len(pairs)} losses are bit-identical, {watched} steps have device times"
    expect(watched >= MIN_STEPS, figures, f"fewer than {MIN_STEPS} steps were timed")
    return figures


def equal_losses(runner, job):
    return compare_losses(runner.plain(job), runner.hooked(job))


def whole_graph(runner, capture_s):
    """The graph has a long kernel, which events on another stream than the replay's would miss."""
    plain = runner.plain("whole_graph", kernel_ms=GRAPH_KERNEL_MS)
    hooked = runner.hooked("whole_graph", kernel_ms=GRAPH_KERNEL_MS, capture_s=capture_s)
    figures = compare_losses(plain, hooked)
    work_ms = statistics.median(row["deviceWorkNs"] for row in hooked.watched_steps.values()) / 1e6
    figures += f", {work_ms:.2f} ms of work in a replay with a kernel of {GRAPH_KERNEL_MS} ms"
    # A GPU's kernel counts cycles, so its length follows the clock's speed.
    expect(work_ms > GRAPH_KERNEL_MS / 2, figures, "the replays' work was missed")
    return figures


def graphed_callables(runner):
    need_cuda(runner, "make_graphed_callables")
    return equal_losses(runner, "graphed_callables")


@cache
def compiler_problem(runner):
    try:
        runner.plain("probe_compiler", timeout_s=COMPILE_S)
    except UnavailableError as reason:
        return str(reason)
    return None


def compiled(runner, mode):
    if mode:
        need_cuda(runner, "Inductor")
    if problem := compiler_problem(runner):
        raise UnavailableError(problem)
    # The hook meets the whole compilation. The second job gets the same tuned kernels from a cache.
    hooked = runner.hooked("compiled", timeout_s=COMPILE_S, mode=mode)
    plain = runner.plain("compiled", timeout_s=COMPILE_S, mode=mode)
    counts, usual = hooked.result["counts"], plain.result["counts"]
    figures = ", ".join(f"{name} {counts[name]} ({usual[name]} without)" for name in counts)
    expect(counts["graphs"], figures, "nothing was compiled")
    for name in counts:
        expect(counts[name] <= usual[name], figures, f"the hook adds {name}")
    return f"{compare_losses(plain, hooked)}, {figures}"


def device_collectives(runner, run):
    records = [record for record in runner.records(run) if record["kind"] == "Communication"]
    return [record for record in records if record.get("asynchronous") and not record.get("tid")]


def parallel(runner, job, min_collectives):
    plain, hooked = runner.plain(job), runner.hooked(job)
    count = len(device_collectives(runner, hooked))
    figures = f"{compare_losses(plain, hooked)}, {count} collectives timed on the device"
    expect(count >= min_collectives, figures, f"fewer than {min_collectives} collectives")
    return figures


def all_reduce(runner):
    counts = {"blocking": 1024, "async": 2048}
    run = runner.hooked("all_reduce", counts=counts)
    seen = [record.get("count") for record in device_collectives(runner, run)]
    timed = {kind: seen.count(count) for kind, count in counts.items()}
    figures = f"{timed['blocking']} blocking and {timed['async']} async calls timed on the device"
    expect(run.result["is_right"], figures, "an all-reduce gave wrong values")
    expect(min(timed.values()) >= MIN_STEPS, figures, f"fewer than {MIN_STEPS} of a kind")
    return figures


def device_times(runner):
    run = runner.hooked("profiled")
    work_ns, rows, errors = dict(run.result["work_ns"]), run.watched_steps, {}
    for step, true_ns in work_ns.items():
        if step not in rows or not true_ns:
            raise CheckError(f"{'the hook' if true_ns else 'the profiler'} missed step {step}")
        errors[step] = rows[step]["deviceWorkNs"] / true_ns - 1
    worst = max(errors, key=lambda step: abs(errors[step]))
    figures = (
        f"{len(errors)} steps of {statistics.median(work_ns.values()) / 1e6:.2f} ms, median error "
        f"{statistics.median(errors.values()):+.3%}, worst {errors[worst]:+.3%} in step {worst}"
    )
    expect(abs(errors[worst]) <= MAX_WORK_ERROR, figures, f"off by over {MAX_WORK_ERROR:.0%}")
    return figures


def judge(run, verdict, cause, details):
    """With no cause there must be no finding, and only the kernel events may be missing."""
    named = [(finding["rank"], finding["cause"]) for finding in run.why["findings"]]
    said = ", ".join(f"{each} on rank {rank}" for rank, each in named) or "no finding"
    figures = f"{run.why['verdict']}, {said}; {details}"
    notes = [*run.why["notes"], *(note for job in run.why["jobs"] for note in job["notes"])]
    if not cause and any("kernel events" in note for note in notes):
        verdict, figures = "insufficient-data", f"{figures}; no kernel events"
    is_right = run.why["verdict"] == verdict and named == ([(0, cause)] if cause else [])
    expect(is_right, "; ".join([figures, *notes]), f"expected {verdict}, {cause or 'no finding'}")
    return figures


def slowdown(runner, verdict, cause, **fault):
    run = runner.hooked("faulty", steps=FAULTY_STEPS, onset=ONSET, **fault)
    before = [row for step, row in run.watched_steps.items() if step < ONSET]
    after = [row for step, row in run.watched_steps.items() if step >= ONSET]
    figures = f"{len(before)} before the fault and {len(after)} after"
    expect(min(len(before), len(after)) >= MIN_STEPS, figures, "too few steps were timed")

    def change(field):
        medians_ns = (statistics.median(row[field] for row in rows) for rows in (before, after))
        return " -> ".join(f"{ns / 1e6:.1f}" for ns in medians_ns) + " ms"

    details = f"device work {change('deviceWorkNs')}, idle {change('deviceIdleNs')}"
    return judge(run, verdict, cause, details)


def stuck_kernel(runner):
    run = runner.hooked("stuck", status=128 + signal.SIGKILL)
    lost_s = max((finding["costNs"] for finding in run.why["findings"]), default=0) / 1e9
    return judge(run, "hung", "slow-device", f"{lost_s:.1f} s until the job was killed")


def cost(runner):
    """The faster of two processes on each side, in an order that cancels a drift in speed."""
    order = (runner.plain, runner.hooked, runner.hooked, runner.plain)
    first, *hooked, last = (run("timed").result for run in order)
    costs_us, shares, parts = {}, {}, []
    for model in ("device-bound", "launch-bound"):
        plain_us = min(first[model], last[model])
        hooked_us = min(result[model] for result in hooked)
        costs_us[model], shares[model] = hooked_us - plain_us, hooked_us / plain_us - 1
        change = f"{costs_us[model]:+,.0f} us, {shares[model]:+.2%}"
        parts.append(f"{model} {plain_us:,.0f} -> {hooked_us:,.0f} us a step ({change})")
    limits = f"{MAX_DEVICE_BOUND_COST:.0%} and {MAX_LAUNCH_BOUND_COST_US:,} us"
    figures = f"{', '.join(parts)}; the bounds are {limits}"
    expect(shares["device-bound"] <= MAX_DEVICE_BOUND_COST, figures, "too costly")
    expect(costs_us["launch-bound"] <= MAX_LAUNCH_BOUND_COST_US, figures, "too costly")
    return figures


# Compilation comes last, as its time is the least certain.
CHECKS = {
    "losses": partial(equal_losses, job="eager"),
    "device-times": device_times,
    "slow-loader": partial(slowdown, verdict="slow", cause="dataloader", loader_share=1.6),
    "hidden-loader": partial(slowdown, verdict="healthy", cause=None, loader_share=0.4),
    "slow-device": partial(slowdown, verdict="slow", cause="slow-device", kernel_share=0.5),
    "stuck-kernel": stuck_kernel,
    "graph-step": partial(whole_graph, capture_s=0),
    "graph-callables": graphed_callables,
    "graph-long-capture": partial(whole_graph, capture_s=LONG_CAPTURE_S),
    "all-reduce": all_reduce,
    "ddp": partial(parallel, job="ddp", min_collectives=MIN_STEPS),
    # With one rank, FSDP2 may leave out its collectives.
    "fsdp2": partial(parallel, job="fsdp", min_collectives=0),
    "cost": cost,
    "compile": partial(compiled, mode=None),
    "compile-reduce-overhead": partial(compiled, mode="reduce-overhead"),
}
