"""Reads findings from each place that shows them, and waits for the right one.

A finding is a dict with at least `verdict`, `rank` and `cause`, as in the JSON of `why`.
"""

import re

from support.rig import until
from support.synthetic.jobs import MS

# A finding's first two lines, as `why`, `top`, `run` and the monitor's log print them.
FINDING_LINES = re.compile(r"\b(SLOW|HUNG|FAILED) .*: ([a-z-]+)\n.*\bWHO +(.*)\n")


def await_finding(read, verdict, rank, cause, *, earlier=(), having=None, timeout=60):
    """Polls `read` until its findings have this one, and returns it.

    A finding with another rank or cause fails at once, unless that pair is in `earlier`, which is
    for findings that are right before this one is, such as the test's earlier faults. Otherwise it
    waits on: while there is no finding, while a hang is still only slow, and until `having` is true
    of the finding.
    """

    def find():
        findings = read()
        wrong = [f for f in findings if (f["rank"], f["cause"]) not in [(rank, cause), *earlier]]
        assert not wrong, f"expected {cause} on rank {rank}, but found {wrong}"
        for finding in findings:
            is_expected = identify(finding) == (verdict, rank, cause)
            if is_expected and (having is None or having(finding)):
                return finding
        return None

    return until(find, timeout)


def identify(finding):
    return finding["verdict"], finding["rank"], finding["cause"]


def cost_ms(finding):
    return finding["costNs"] / MS / (finding["steps"][1] - finding["steps"][0] + 1)


def findings_in_text(text):
    """For output that has no JSON form. Only this function knows the layout of the lines."""
    findings = []
    for label, cause, who in FINDING_LINES.findall(text):
        named = re.search(r"\brank (\d+) on ", who)
        rank = int(named[1]) if named else None
        findings.append({"verdict": label.lower(), "rank": rank, "cause": cause})
    return findings


def findings_in_metrics(label_sets):
    """From the labels of each series of rankscope_finding_cost_seconds."""
    return [
        {**labels, "rank": None if labels["rank"] == "none" else int(labels["rank"])}
        for labels in label_sets
    ]


def logged(monitor):
    return findings_in_text(monitor.log())


def has_logged_a_hang(monitor):
    return any(finding["verdict"] == "hung" for finding in logged(monitor))


def assert_mentions(text, *fragments):
    """For the facts that only a sentence carries. Their order and the words between may change."""
    assert all(fragment in text for fragment in fragments), (fragments, text)
