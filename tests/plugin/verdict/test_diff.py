"""`diff`, on runs whose every nanosecond is known."""

import json
import random

import pytest

from support.synthetic.code import FORWARD, CodeJob, calls, fact, instant, stack_of
from support.synthetic.jobs import MS


def diff(rig, before, after):
    result = rig.cli("diff", before.write(), after.write(), "--json", status=None)
    found = json.loads(result.stdout)
    assert result.returncode == (found["verdict"] == "slower")
    return found


def noisy(traces, speed, faults=None, seed=1):
    job, draw = CodeJob(traces), random.Random(seed)
    for _ in range(80):
        job.run(1, faults, speed * draw.uniform(0.93, 1.07))
    return job


@pytest.mark.parametrize("ranks", [[0, 1, 2, 3], [2]])
def test_the_function_behind_a_regression_comes_first_and_the_reverse_is_faster(rig, traces, ranks):
    before = CodeJob(traces).run(60)
    after = CodeJob(traces).run(60, dict.fromkeys(ranks, calls("log_norms", 10)))
    found = diff(rig, before, after)
    assert (found["verdict"], found["deltaNs"]) == ("slower", 10 * MS)
    assert found.get("rank") == (ranks[0] if len(ranks) == 1 else None)
    change = found["changes"][0]
    assert (change["name"], change["where"]["line"]) == ("log_norms", 20)
    assert change["deltaNs"] == pytest.approx(10 * MS, rel=0.1)
    assert diff(rig, after, before)["verdict"] == "faster"


def test_a_noisy_machines_speed_is_no_change_and_hides_none(rig, traces):
    before = noisy(traces, 1.0)
    same = diff(rig, before, noisy(traces, 1.15, seed=2))
    assert (same["verdict"], same["changes"]) == ("same", [])
    faster_host = noisy(traces, 0.88, before.everyone(calls("log", 10)), seed=3)
    hidden = diff(rig, before, faster_host)
    assert (hidden["verdict"], hidden["changes"][0]["name"]) == ("slower", "log")
    text = rig.cli("diff", before.write(), faster_host.write(), status=1).stdout
    assert text.startswith("SLOWER +") and "if the machine had been equally fast" in text
    assert diff(rig, before, noisy(traces, 1.6, seed=4))["verdict"] == "slower"


def test_on_a_quiet_machine_slower_transfers_and_kernels_are_named(rig, traces):
    found = diff(rig, CodeJob(traces).run(30), CodeJob(traces).run(30, transfer_ms=15))
    assert found["verdict"] == "slower"
    assert [(c["name"], c["deltaNs"]) for c in found["changes"]] == [("communication", 10 * MS)]

    def on_device(attention_ms):
        job = CodeJob(traces, world=1)
        for _ in range(20):
            job.ranks[0].spend("kernel", 50, name="matmul")
            job.ranks[0].spend("kernel", attention_ms, name="attention")
            job.end_step()
        return job

    [change] = diff(rig, on_device(20), on_device(30))["changes"]
    assert (change["kind"], change["name"]) == ("kernel", "attention")
    assert change["deltaNs"] == pytest.approx(10 * MS)


def test_the_settings_that_differ_are_listed_as_text(rig, traces):
    jobs = CodeJob(traces), CodeJob(traces)
    for job, version in zip(jobs, ("2.12.0", "2.13.0\x1b[2J")):
        fact(job.ranks[0], "torch", version)
        fact(job.ranks[0], "cpus", "8")
    fact(jobs[1].ranks[0], "NCCL_ALGO", "Tree")
    assert diff(rig, *(job.run(20) for job in jobs))["environment"] == [
        {"name": "torch", "before": "2.12.0", "after": "2.13.0\x1b[2J"},
        {"name": "NCCL_ALGO", "before": None, "after": "Tree"},
    ]
    text = rig.cli("diff", *(job.write() for job in jobs)).stdout
    assert text.startswith("SAME ") and "SET    torch: 2.12.0 -> 2.13.0\\x1b[2J\n" in text


def test_a_run_without_steps_is_refused_by_name(rig, traces):
    short = CodeJob(traces).run(1).write()
    assert f"{short} has no job with two steps" in rig.error(
        "diff", CodeJob(traces).run(9).write(), short
    )


def sampled_seldom(job, steps, function, weight_ms):
    """Steps that are like the others, with one sample of that weight in the forward pass."""
    for _ in range(steps):
        for rank in job.ranks:
            with rank.range("forward"):
                stack = stack_of(function) if function else FORWARD
                instant(rank, "sample", user_stack=stack, weight_ns=weight_ms * MS)
                rank.work(30)
            with rank.range("backward"):
                rank.work(60)
        job.all_reduce(5)
        for rank in job.ranks:
            with rank.range("optimizer"):
                rank.work(5)
        job.end_step()
    return job


def test_a_sample_from_the_slow_rate_is_one_observation_whatever_it_stands_for(rig, traces):
    before, after = (
        sampled_seldom(CodeJob(traces, world=1).run(20), 1, function, 400).run(20)
        for function in (None, "regularize")
    )
    found = diff(rig, before, after)
    assert (found["verdict"], found["changes"]) == ("same", [])


def test_the_first_sample_does_not_stand_for_the_time_before_the_compared_steps(rig, traces):
    before = CodeJob(traces, world=1).run(40)
    after = sampled_seldom(CodeJob(traces, world=1), 3, None, 800)
    for _ in range(37):
        with after.ranks[0].range("forward"):
            calls("check", 10)(after.ranks[0])
        after.run(1)
    change = diff(rig, before, after)["changes"][0]
    assert change["name"] == "check"
    assert change["deltaNs"] == pytest.approx(10 * MS, rel=0.2)
