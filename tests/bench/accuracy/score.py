"""Asks for the verdict on each recorded trace, and compares it with the truth."""

import json
import subprocess
from collections import Counter
from dataclasses import dataclass

from . import device_work
from .recorder import RANKSCOPE, BenchmarkError

LONG_STEPS = 2000
COST_TOLERANCE = 0.25
OF_SEVERAL_RANKS = ("slow-communication", "stage-imbalance", "deadlock")
NOTHING = "none"


def names(finding, fault, world):
    """Whether the finding has both the fault's cause and its rank."""
    if finding["cause"] != fault["cause"]:
        return False
    ranks, named = sorted(fault["ranks"]), sorted(finding.get("ranks") or [])
    if fault["cause"] == "load-imbalance":  # the slowest rank changes
        return True
    if fault["cause"] == "slow-communication" and len(ranks) == world:
        return finding.get("rank") is None
    if len(ranks) == world > 1 or fault["cause"] in OF_SEVERAL_RANKS:
        return named == ranks
    if len(ranks) > 1:  # a host's ranks may have a finding each
        return bool(named) and set(named) <= set(ranks)
    return [finding.get("rank")] == ranks and (world == 1 or not finding.get("everyRank"))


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
    def is_called_healthy(self):
        return self.verdict["verdict"] == "healthy"

    @property
    def steps(self):
        return self.truth.get("steps") or len(self.truth["stepsS"])

    @property
    def innocents(self):
        """The ranks that a finding names, although they have no fault."""
        named = {rank for finding in self.findings for rank in finding.get("ranks") or []}
        return named.difference(*(fault["ranks"] for fault in self.truth["faults"]))

    @property
    def cost_ratio(self):
        """The cost of a lone fault over its true gain, which only a simulation knows."""
        if "costNs" in self.truth and self.named_first and not self.truth["faults"][1:]:
            return self.findings[0]["costNs"] / self.truth["costNs"]
        return None

    @property
    def has_right_cost(self):
        return None if self.cost_ratio is None else abs(self.cost_ratio - 1) <= COST_TOLERANCE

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
            f"{f['cause']} on {'every rank' if f.get('everyRank') else f.get('ranks')}"
            for f in self.findings
        ]
        if self.cost_ratio is not None:
            said[0] += f" at {self.cost_ratio:.2f} of its cost"
        return f"{describe(self.truth)}: said {', '.join(said) or self.verdict['verdict']}"


def describe(truth):
    words = [f"seed {truth['seed']}", truth["scenario"], f"{truth['job']} x{truth['world']}"]
    if "details" in truth:
        words.append(truth["details"])
    for fault in truth["faults"]:
        is_all = len(fault["ranks"]) == truth["world"] > 1
        ranks = "every rank" if is_all else "+".join(map(str, fault["ranks"]))
        words.append(f"{fault['cause']} on {ranks} from step {fault['onset']}")
    if truth["slowdown"] is not None:
        words.append(f"{truth['slowdown']:+.0%}")
    return ", ".join(words)


def why(trace, rankscope=RANKSCOPE):
    """The verdict gets the trace and nothing else."""
    result = subprocess.run([rankscope, "why", trace, "--json"], capture_output=True, text=True)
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


@dataclass
class Target:
    measure: str
    flags: list
    share: float
    runs: int = 1

    @property
    def is_met(self):
        return len(self.flags) >= self.runs and sum(self.flags) >= self.share * len(self.flags)

    def row(self):
        runs = f" of {self.runs} or more" if self.runs > 1 else ""
        met = "met" if self.is_met else "NOT met"
        return [self.measure, share(self.flags), f"{100 * self.share:.4g}%{runs}: {met}"]


def targets(faulty, healthy, is_simulated):
    """Those of a kind of run that the set lacks are left out."""
    pairs = [o for o in faulty if o.truth["faults"][1:]]
    if faulty:
        yield Target("Rank and cause named first", [o.is_right for o in faulty], 0.99, 300)
    if pairs:
        yield Target("Both of two faults named", [o.names_all for o in pairs], 0.9)
    if not healthy:
        return
    quiet = [o.is_right for o in healthy]
    if is_simulated:  # under 1 in 1,000 has a finding
        yield Target("Healthy runs with no finding", quiet, 0.9991, 1000)
    else:
        yield Target("Healthy runs with no finding", quiet, 1, 100)
        long = [o.is_right for o in healthy if o.steps >= LONG_STEPS]
        yield Target(f"Those of {LONG_STEPS:,} steps or more", long, 1, 30)
    yield Target("Healthy runs called `healthy`", [o.is_called_healthy for o in healthy], 0.98)


def device_targets(faulty, healthy):
    if faulty:
        yield Target("Rank and cause named first", [o.is_right for o in faulty], 0.98, 150)
    if healthy:
        yield Target("Healthy runs with no finding", [o.is_right for o in healthy], 1, 50)


def print_breakdown(field, faulty, healthy):
    print_table(
        [field.capitalize(), "Rank and cause named first", "Healthy runs with a finding"],
        [
            [
                value,
                share(o.is_right for o in faulty if o.truth[field] == value),
                share(not o.is_right for o in healthy if o.truth[field] == value),
            ]
            for value in sorted({o.truth[field] for o in faulty + healthy})
        ],
    )


def report(outcomes):
    """Prints Markdown, and returns whether the targets were met."""
    faulty, healthy, weak, disturbed = (
        [o for o in outcomes if o.truth["standing"] == standing]
        for standing in ("faulty", "healthy", "weak", "disturbed")
    )
    is_simulated = all("costNs" in o.truth for o in outcomes)
    is_on_device = all("deviceWorkNs" in o.truth for o in outcomes)
    if is_on_device:
        goals = list(device_targets(faulty, healthy))
    else:
        goals = list(targets(faulty, healthy, is_simulated))
    seeds = [o.truth["seed"] for o in outcomes]
    print(f"{len(outcomes)} runs, seeds {min(seeds)} to {max(seeds)}.")
    others = [[name, share(flags), ""] for name, flags in other_measures(faulty, weak) if flags]
    print_table(["Measure", "Result", "Target"], [goal.row() for goal in goals] + others)
    print_breakdown("layout" if is_on_device else "job", faulty, healthy)
    print_breakdown("scenario", faulty, healthy)
    print_matrix(faulty + healthy)
    right = [o for o in faulty if o.is_right]
    print_list("Misses", [o for o in faulty if not o.is_right])
    print_list("Only one of two faults named", [o for o in right if not o.names_all])
    print_list("Right, but a rank with no fault is named too", [o for o in right if o.innocents])
    print_list("Right, but the cost is not", [o for o in right if o.has_right_cost is False])
    print_list("Healthy runs not called healthy", [o for o in healthy if not o.is_called_healthy])
    print_list("Not counted, as the fault cost under 10%", weak)
    print_list("Not counted, as what should have been harmless slowed the job", disturbed)
    return all(goal.is_met for goal in goals)


def score(folder, rankscope):
    truths = sorted((json.loads(p.read_text()) for p in folder.glob("*.json")), key=by_seed)
    if not truths:
        raise BenchmarkError(f"{folder} has no runs; record some first")
    is_met = report([Outcome(t, why(folder / f"{t['seed']}.pb", rankscope)) for t in truths])
    if on_device := [t for t in truths if "deviceWorkNs" in t]:
        print(f"\nDevice work in each rank's steps, after the first {device_work.WARM_UP_STEPS}:")
        print_table(device_work.HEAD, device_work.rows(on_device, folder, rankscope))
    return is_met


def by_seed(truth):
    return truth["seed"]


def other_measures(faulty, weak):
    blamed = [o for o in faulty if o.named_first and o.named_first["culprits"]]
    yield (
        "Culprit right, where a right finding has a process to blame",
        [
            (o.findings[0].get("culprit") or {}).get("pid") in o.named_first["culprits"]
            for o in blamed
        ],
    )
    yield "Faulty runs that name no rank without a fault", [not o.innocents for o in faulty]
    yield (
        f"Cost within {COST_TOLERANCE:.0%} of the true gain, where one fault is named",
        [o.has_right_cost for o in faulty if o.has_right_cost is not None],
    )
    yield "Faults under 10% named first", [o.is_right for o in weak]
