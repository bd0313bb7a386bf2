"""Compares the device work that rankscope gives for each step with what the device really ran."""

import json
import statistics
import subprocess
from dataclasses import dataclass, field

WARM_UP_STEPS = 3
TOLERANCE = 0.02
HEAD = ["Layout", "Steps measured", "Median error", "Worst error", f"Within {TOLERANCE:.0%}"]


@dataclass
class Errors:
    steps: int = 0  # of all ranks, whether measured or not
    measured: list = field(default_factory=list)  # (relative error, seed, rank, step)

    def add(self, truth, work_ns):
        for rank, steps in enumerate(truth["deviceWorkNs"]):
            for step, true_ns in list(enumerate(steps))[WARM_UP_STEPS:]:
                self.steps += 1
                if (rank, step) in work_ns:
                    error = abs(work_ns[rank, step] / true_ns - 1)
                    self.measured.append((error, truth["seed"], rank, step))

    def cells(self):
        count = f"{len(self.measured)} of {self.steps}"
        if not self.measured:
            return [count, *["not measured"] * 3]
        errors = [error for error, *_ in self.measured]
        return [
            count,
            f"{statistics.median(errors):.2%}",
            "{:.2%} (seed {}, rank {}, step {})".format(*max(self.measured)),
            f"{sum(error <= TOLERANCE for error in errors) / len(errors):.1%}",
        ]


def measured_work_ns(trace, rankscope):
    """By rank and step. It is empty if the program cannot give steps."""
    argv = [rankscope, "why", "--json", "--steps", trace]
    result = subprocess.run(argv, capture_output=True, text=True)
    if result.returncode not in (0, 1, 3):
        return {}
    jobs = json.loads(result.stdout).get("jobs") or [{}]
    rows = jobs[0].get("steps", [])
    return {
        (r["rank"], int(r["step"])): int(r["deviceWorkNs"]) for r in rows if "deviceWorkNs" in r
    }


def rows(truths, folder, rankscope):
    """Those of the table under HEAD: one for each layout, and one for all."""
    layouts, total = {}, Errors()
    for truth in truths:
        work_ns = measured_work_ns(folder / f"{truth['seed']}.pb", rankscope)
        layouts.setdefault(truth["layout"], Errors()).add(truth, work_ns)
        total.add(truth, work_ns)
    return [[name, *errors.cells()] for name, errors in (*sorted(layouts.items()), ("all", total))]
