"""Asks for the verdict on each recorded trace, and compares it with the truth."""

import json
import subprocess
from collections import Counter
from dataclasses import dataclass

from .recorder import RANKSCOPE, BenchmarkError
from .scenarios import JOBS

FAULTY_RUNS, RIGHT_SHARE = 200, 0.98
HEALTHY_RUNS, ALARM_SHARE = 100, 0.01
NOTHING = "none"


def names(finding, fault, world):
    """Whether the finding has both the fault's cause and its rank."""
    if finding["cause"] != fault["cause"]:
        return False
    if fault["cause"] == "slow-communication":
        return finding.get("rank") is None
    if len(fault["ranks"]) > 1:
        return bool(finding.get("everyRank"))
    return [finding.get("rank")] == fault["ranks"] and (world == 1 or not finding.get("everyRank"))


@dataclass
class Outcome:
    truth: dict
    verdict: dict

    @property
    def findings(self):
        return self.verdict["findings"]

    def fault_named_by(self, finding):
        faults = self.truth["faults"]
        return next((f for f in faults if names(finding, f, self.truth["world"])), None)

    @property
    def named_first(self):
        return self.fault_named_by(self.findings[0]) if self.findings else None

    @property
    def is_right(self):
        return bool(self.named_first) if self.truth["faults"] else not self.findings

    @property
    def names_all(self):
        named = [self.fault_named_by(finding) for finding in self.findings]
        return all(fault in named for fault in self.truth["faults"])

    @property
    def cell(self):
        """Of two faults, the row is the one whose cause was named, or else the first."""
        said = self.findings[0]["cause"] if self.findings else NOTHING
        causes = [fault["cause"] for fault in self.truth["faults"]] or [NOTHING]
        if said in causes:
            return said, said if self.is_right else "wrong rank"
        return causes[0], said

    def __str__(self):
        said = [
            f"{f['cause']} on {'every rank' if f.get('everyRank') else f.get('rank')}"
            for f in self.findings
        ]
        return f"{describe(self.truth)}: said {', '.join(said) or self.verdict['verdict']}"


def describe(truth):
    words = [f"seed {truth['seed']}", truth["scenario"], f"{truth['job']} x{truth['world']}"]
    for fault in truth["faults"]:
        ranks = "+".join(map(str, fault["ranks"]))
        words.append(f"{fault['cause']} on {ranks} from step {fault['onset']}")
    if truth["slowdown"] is not None:
        words.append(f"{truth['slowdown']:+.0%}")
    return ", ".join(words)


def why(trace):
    """The verdict gets the trace and nothing else."""
    result = subprocess.run([RANKSCOPE, "why", trace, "--json"], capture_output=True, text=True)
    if result.returncode not in (0, 1, 3):
        raise BenchmarkError(f"why {trace} exited {result.returncode}: {result.stderr.strip()}")
    return json.loads(result.stdout)


def share(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)}" + (f" ({sum(flags) / len(flags):.1%})" if flags else "")


def print_table(head, rows):
    print()
    for row in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def print_list(title, outcomes):
    if outcomes:
        print(f"\n{title}:\n")
        for outcome in outcomes:
            print(f"- {outcome}")


def print_matrix(outcomes):
    cells = Counter(outcome.cell for outcome in outcomes)
    rows = sorted({row for row, _ in cells}, key=lambda cause: (cause == NOTHING, cause))
    columns = rows + sorted({column for _, column in cells} - set(rows))
    print_table(
        ["Injected \\ named first", *columns],
        [[row, *(cells[row, column] or "" for column in columns)] for row in rows],
    )


def score(folder):
    """Prints Markdown, and returns whether the targets were met."""
    truths = sorted((json.loads(p.read_text()) for p in folder.glob("*.json")), key=by_seed)
    if not truths:
        raise BenchmarkError(f"{folder} has no runs; record some first")
    outcomes = [Outcome(truth, why(folder / f"{truth['seed']}.pb")) for truth in truths]
    faulty, healthy, weak, disturbed = (
        [o for o in outcomes if o.truth["standing"] == standing]
        for standing in ("faulty", "healthy", "weak", "disturbed")
    )
    misses = [o for o in faulty if not o.is_right]
    alarms = [o for o in healthy if not o.is_right]
    finds = len(faulty) >= FAULTY_RUNS and len(faulty) - len(misses) >= RIGHT_SHARE * len(faulty)
    is_quiet = len(healthy) >= HEALTHY_RUNS and len(alarms) <= ALARM_SHARE * len(healthy)

    print(f"{len(outcomes)} runs, seeds {truths[0]['seed']} to {truths[-1]['seed']}.")
    print_table(
        ["Measure", "Result", "Target"],
        [
            [
                "Rank and cause named first",
                share(o.is_right for o in faulty),
                f"{RIGHT_SHARE:.0%} of {FAULTY_RUNS} or more: {'met' if finds else 'NOT met'}",
            ],
            [
                "Healthy runs with a finding",
                share(not o.is_right for o in healthy),
                f"{ALARM_SHARE:.0%} of {HEALTHY_RUNS} or more: {'met' if is_quiet else 'NOT met'}",
            ],
            *([*row, ""] for row in other_measures(faulty, healthy, weak)),
        ],
    )
    print_table(
        ["Job", "Rank and cause named first", "Healthy runs with a finding"],
        [
            [
                job,
                share(o.is_right for o in faulty if o.truth["job"] == job),
                share(not o.is_right for o in healthy if o.truth["job"] == job),
            ]
            for job in JOBS
            if any(truth["job"] == job for truth in truths)
        ],
    )
    print_matrix(faulty + healthy)
    print_list("Misses", misses)
    print_list("Findings in healthy runs", alarms)
    print_list("Not counted, as the fault cost under 10%", weak)
    print_list("Not counted, as the job slowed by 5% or more beside its neighbour", disturbed)
    return finds and is_quiet


def by_seed(truth):
    return truth["seed"]


def other_measures(faulty, healthy, weak):
    blamed = [o for o in faulty if o.named_first and o.named_first["culprits"]]
    yield (
        "Culprit right, where a right finding has a process to blame",
        share(
            (o.findings[0].get("culprit") or {}).get("pid") in o.named_first["culprits"]
            for o in blamed
        ),
    )
    yield "Both of two faults named", share(o.names_all for o in faulty if o.truth["faults"][1:])
    yield "Healthy runs called healthy", share(o.verdict["verdict"] == "healthy" for o in healthy)
    yield "Faults under 10% named first", share(o.is_right for o in weak)
