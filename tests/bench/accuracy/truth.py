"""What a run's faults were, and what they cost by the job's own clock."""

import dataclasses
import statistics

from .faults import INJECTORS

QUALIFYING = 0.10
HARMLESS = 0.05


def step_lengths(report):
    """A step ends when its last rank's does."""
    ends = [max(times) for times in zip(*report["clocks"])]
    return [end - start for start, end in zip(ends, ends[1:])]


def plain_steps(scenario, report):
    return {step: s for step, s in enumerate(step_lengths(report)) if scenario.is_plain(step)}


def slowdown(scenario, report, calibrated_s):
    """A lasting fault's cost over the steps since its onset; a single stall's over the run."""
    onset = min(fault.onset for fault in scenario.faults)
    steps = plain_steps(scenario, report)
    clean_s = calibrated_s or statistics.mean(s for step, s in steps.items() if step < onset)
    if INJECTORS[scenario.faults[0].injector].course == "once":
        stalled_s = max(step_lengths(report)[onset : onset + 3])
        return (stalled_s - clean_s) / (clean_s * scenario.steps)
    since = [s for step, s in steps.items() if step >= onset]
    return statistics.mean(since) / clean_s - 1 if since else 0


def truth(scenario, report, calibrated_s=None):
    """Its `standing` is healthy, faulty, weak (under 10%) or disturbed (a neighbour did harm)."""
    faults = [
        {
            **dataclasses.asdict(fault),
            "cause": INJECTORS[fault.injector].cause,
            "culprits": culprits,
        }
        for fault, culprits in zip(scenario.faults, report["culprits"])
        if INJECTORS[fault.injector].cause
    ]
    stopped = min(map(len, report["clocks"])) <= scenario.steps and scenario.is_fatal
    cost = None
    if scenario.faults and not scenario.is_fatal:
        cost = round(slowdown(scenario, report, calibrated_s), 4)

    if faults:
        standing = "faulty" if stopped or (cost or 0) >= QUALIFYING else "weak"
    elif scenario.name == "long-save":  # its cost is that of a pause
        standing = "healthy"
    else:
        standing = "healthy" if (cost or 0) < HARMLESS else "disturbed"
    details = {}
    if scenario.shards > 1 or scenario.stages > 1:
        layout = f"dp{scenario.replicas} tp{scenario.shards} pp{scenario.stages}"
        details["details"] = layout + f" {scenario.schedule}" * (scenario.stages > 1)
    if scenario.device:
        details["details"] = str(scenario.device)
        details["layout"] = scenario.device.layout
        details["deviceWorkNs"] = report["device_work_ns"]
    return {
        "seed": scenario.seed,
        "scenario": scenario.name,
        "job": scenario.job,
        "world": scenario.world,
        **details,
        "standing": standing,
        "faults": faults,
        "slowdown": cost,
        "stopped": stopped,
        "calibratedS": calibrated_s,
        "stepsS": [round(s, 5) for s in step_lengths(report)],
        "plan": dataclasses.asdict(scenario),
    }
