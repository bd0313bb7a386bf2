"""A few of the accuracy benchmark's real faults, made strong enough to stand out on any machine."""

from dataclasses import replace

import pytest
from bench.accuracy import parallel_scenarios
from bench.accuracy.recorder import record
from bench.accuracy.scenarios import scenario
from bench.accuracy.score import Outcome, why

from support.needs import need_root, need_torch

pytestmark = pytest.mark.unsanitized


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("spinner", "synthetic"),
        ("quota", "synthetic"),
        ("busy-thread", "synthetic"),
        ("cold-mapping-in-nice-worker", "synthetic"),
        ("out-of-memory", "synthetic"),
        ("large-heap", "torch"),
        ("inherited-lock", "torch"),
    ],
)
def test_the_rank_the_cause_and_the_culprit_are_named(rig, bpf, name, job):
    need_root()
    need_torch()
    plan = scenario(2, name, job, strength=2)
    # In every step. Otherwise the busy thread only spins, and that costs a tenth as much.
    plan = replace(plan, faults=[replace(fault, every=1) for fault in plan.faults])
    truth, trace = record(plan, rig.folder)
    outcome = Outcome(truth, why(trace))
    assert outcome.is_right, str(outcome)
    culprits = outcome.named_first["culprits"]
    assert not culprits or outcome.findings[0]["culprit"]["pid"] in culprits


def test_crossed_sends_in_a_real_pipeline_are_a_deadlock_of_those_two_ranks(rig, bpf):
    need_root()
    need_torch()
    truth, trace = record(parallel_scenarios.scenario(2, "crossed-sends"), rig.folder)
    outcome = Outcome(truth, why(trace))
    assert outcome.is_right, str(outcome)
