"""Hints: each kind with its gain, and none for a job that has nothing to gain."""

import pytest

from support.synthetic.code import LOOP, CodeJob, calls, counter, fact, instant, run_in, stack_of
from support.synthetic.jobs import MS
from support.synthetic.traces import why


def hints(rig, job):
    verdict = why(rig, job.write())
    assert verdict["verdict"] == "healthy"
    return verdict["hints"]


def test_a_job_with_a_little_of_everything_has_none(rig, traces):
    job = CodeJob(traces)
    job.run(100, job.everyone(calls("log", 15)), transfer_ms=15)
    with job.ranks[0].range("save", "checkpoint"):
        job.ranks[0].work(300)
    assert hints(rig, job.run(20, job.everyone(calls("log", 15)), transfer_ms=15)) == []


def test_outside_model(rig, traces):
    job = CodeJob(traces)
    [hint] = hints(rig, job.run(30, job.everyone(calls("tokenize", 150))))
    assert (hint["kind"], hint["where"]["function"]) == ("outside-model", "tokenize")
    assert (hint["ranks"], hint["stepGainNs"], hint["share"]) == ([0, 1, 2, 3], 150 * MS, 0.6)
    assert hint["gainNs"] == 29 * 150 * MS


def test_exposed_communication_and_extra_syncs(rig, traces):
    def repeats(rank):
        for _ in range(3):
            instant(rank, "marker", name="extra sync", domain="loop")

    [hint] = hints(rig, CodeJob(traces).run(30, transfer_ms=80))
    assert (hint["kind"], hint["stepGainNs"]) == ("exposed-communication", 80 * MS)
    job = CodeJob(traces)
    [hint] = hints(rig, job.run(30, job.everyone(repeats), transfer_ms=80))
    assert (hint["kind"], hint["stepGainNs"]) == ("extra-syncs", pytest.approx(60 * MS))


def test_debug_mode(rig, traces):
    def records_tracebacks(rank):
        with rank.range("forward"):
            run_in(rank, 40, f"{LOOP};extract (/usr/lib/python3.12/traceback.py:400)")

    job = CodeJob(traces, world=2)
    for rank in job.ranks:
        fact(rank, "torch anomaly detection", "True")
    [hint] = hints(rig, job.run(30, job.everyone(records_tracebacks)))
    assert (hint["kind"], hint["stepGainNs"]) == ("debug-mode", pytest.approx(40 * MS, rel=0.05))


@pytest.mark.parametrize(
    ("name", "domain", "kind"),
    [("save", "checkpoint", "checkpoints"), ("evaluate", "phase", "evaluation")],
)
def test_pauses_of_one_rank(rig, traces, name, domain, kind):
    def pauses(rank):
        with rank.range(name, domain):
            run_in(rank, 2000, stack_of("at_epoch_end"))

    job = CodeJob(traces).run(20).run(1, {0: pauses}).run(20).run(1, {0: pauses}).run(10)
    [hint] = hints(rig, job)
    assert (hint["kind"], hint["ranks"], hint["gainNs"]) == (kind, [0], 4000 * MS)
    assert hint["where"]["function"] == "at_epoch_end"


def test_start_up(rig, traces):
    job = CodeJob(traces).run(1, {2: calls("build_index", 20000)}).run(50)
    [hint] = hints(rig, job)
    assert (hint["kind"], hint["gainNs"]) == ("start-up", 20000 * MS)
    assert hint["where"]["function"] == "build_index"


@pytest.mark.parametrize(
    ("megabytes", "kinds"),
    [
        (lambda step: 500 + 4 * step, ["memory-growth"]),
        (lambda step: 500 + 20 * min(step, 40), []),
        (lambda step: 500 + 40 * (step % 20), []),
        (lambda step: 500 + 900 * (step > 60), []),
    ],
)
def test_only_memory_that_keeps_growing_is_a_hint(rig, traces, megabytes, kinds):
    job = CodeJob(traces)
    job.run(100, {1: lambda rank: counter(rank, "resident_bytes", megabytes(job.step) << 20)})
    found = hints(rig, job)
    assert [hint["kind"] for hint in found] == kinds
    assert all(hint["ranks"] == [1] and "gainNs" not in hint for hint in found)


def test_outside_model_names_the_innermost_function_whose_calls_add_up(rig, traces):
    def report(rank):
        for line, helper in enumerate(("sort", "plot", "upload"), 20):
            run_in(rank, 25, f"{stack_of('report', line)};{helper} (/src/log.py:5)")

    job = CodeJob(traces)
    [hint] = hints(rig, job.run(30, job.everyone(report)))
    assert (hint["where"]["function"], hint["stepGainNs"]) == ("report", 75 * MS)


def test_shares_are_of_the_whole_time_with_its_pauses(rig, traces):
    job = CodeJob(traces)
    job.run(20, job.everyone(calls("tokenize", 150)))
    with job.ranks[0].range("save", "checkpoint"):
        job.ranks[0].work(10_000)
    found = hints(rig, job.run(21, job.everyone(calls("tokenize", 150))))
    assert {h["kind"]: h["share"] for h in found} == {"outside-model": 0.3, "checkpoints": 0.5}
