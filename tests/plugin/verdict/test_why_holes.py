"""Traces with a hole between them: never healthy, and never a fault that was not seen."""

import pytest

from support.findings import (
    assert_mentions,
)
from support.fleet_rows import MadeUpJob
from support.rig import until
from support.synthetic.jobs import Job
from support.synthetic.traces import why


def unsure_notes(rig, *paths):
    verdict = why(rig, *paths)
    assert (verdict["verdict"], verdict["findings"]) == ("insufficient-data", [])
    [job] = verdict["jobs"]
    return job["notes"]


def note_on_hole(notes):
    [note] = [note for note in notes if "hole" in note]
    return note


def test_missing_steps_are_named(rig, traces):
    job = Job(traces).run(100)
    first, second = job.window(0, 3050), job.window(6050, 10_001)
    [note] = unsure_notes(rig, first, second)
    assert_mentions(note, "ranks 0-3", "30 to 59", "3.00 s")
    assert unsure_notes(rig, second, first) == [note]


def test_a_short_hole_on_one_rank(rig, traces):
    job = Job(traces).run(100)
    paths = job.window(0, 10_001, [0, 1, 3]), job.window(0, 3050, [2])
    [note] = unsure_notes(rig, *paths, job.window(3150, 10_001, [2]))
    assert_mentions(note, "rank 2", "step 30", "100 ms")


def test_steps_that_are_missing_inside_one_file(rig, traces):
    job = Job(traces).run(30)
    kept = [list(rank.records) for rank in job.ranks]
    job.run(5)
    for rank, records in zip(job.ranks, kept, strict=True):
        rank.records = records
    assert_mentions(unsure_notes(rig, job.run(30).write())[0], "30 to 34", "500 ms")


def test_steps_that_clickhouse_has_no_rows_of(rig, clickhouse):
    job = MadeUpJob(clickhouse, 16).run(60, where="s < 20 OR s >= 30")
    notes = unsure_notes(rig, *job.arguments())
    assert_mentions(note_on_hole(notes), "ranks 0-15", "20 to 29", "10.0 s")


def test_a_save_in_a_hole_inside_one_step_is_no_slowdown(rig, traces):
    def saves(rank):
        with rank.range("save", "checkpoint"):
            rank.off(5000, "IO")

    job = Job(traces).run(30)
    for rank in job.ranks:
        rank.work(100)
    job.run(1, job.everyone(lambda rank: (saves(rank), rank.work(100)))).run(30)
    [note] = unsure_notes(rig, job.window(0, 3050), job.window(8250, 12_000))
    assert_mentions(note, "ranks 0-3", "5.20 s", "step 30")


def test_collectives_that_ended_in_a_hole_are_no_hang(rig, traces):
    job = Job(traces).run(30)
    for _ in range(300):
        job.ranks[1].work(100)
        job.all_reduce()
    for rank in job.ranks:
        rank.work(5000)
    job.end_step()
    notes = unsure_notes(rig, job.window(0, 3050), job.window(33_400, 33_500))
    assert_mentions(note_on_hole(notes), "ranks 0-3", "30.4 s", "step 30")


def test_a_fault_that_was_seen_is_still_a_finding(rig, traces):
    slow = Job(traces).run(60).run(40, {2: lambda rank: rank.preempted(40)})
    paths = slow.window(0, 3050), slow.window(5050, 20_000)
    assert why(rig, *paths)["named"] == [(2, "cpu-contention")]
    hung = Job(traces).run(30).run(1, {2: lambda rank: rank.off(60_000, on_lock=True)})
    verdict = why(rig, hung.window(0, 3150), hung.window(20_000, 20_250))
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(2, "blocked")])


@pytest.mark.parametrize("second_from_ms", [3050, 2000])
def test_traces_that_touch_or_overlap_and_a_jump_in_numbers(rig, traces, second_from_ms):
    job = Job(traces).run(40)
    job.step = 5000
    job.run(20)
    verdict = why(rig, job.window(0, 3050), job.window(second_from_ms, 7000))
    assert (verdict["verdict"], verdict["jobs"][0]["notes"]) == ("healthy", [])


@pytest.mark.slow
def test_two_real_traces(rig):
    rig.serve(bpf=True)
    rig.trainer("""
        rankscope.register(timeout=30)
        while True: time.sleep(0.02), rankscope.step()
    """)
    until(lambda: [trainer["step"] > 2 for trainer in rig.ps()] == [True], 30)
    paths = rig.path(), rig.path()
    for path in paths:
        rig.cli("trace", "--steps", "8", "-o", path)
        goal = rig.ps()[0]["step"] + 3
        until(lambda goal=goal: rig.ps()[0]["step"] >= goal, 30)
    [job] = why(rig, *paths)["jobs"]
    assert job["verdict"] != "healthy"
    assert_mentions(note_on_hole(job["notes"]), "rank 0", "steps")
