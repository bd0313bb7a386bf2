"""The verdict on hangs and deaths, in jobs whose every nanosecond is known."""

import signal

import pytest

from support.findings import (
    assert_mentions,
)
from support.synthetic.jobs import MS, Job
from support.synthetic.traces import why

OPEN = {"unfinished": True}


def waits(job, rank, ms, **fields):
    rank.work(99)
    rank.all_reduce(rank.now + ms * MS, job.seq, **fields)


def hang(traces, stuck, rank=2, others=lambda job, rank: waits(job, rank, 5000, **OPEN)):
    job = Job(traces).run(20)
    for each in job.ranks:
        stuck(each) if each.number == rank else others(job, each)
        each.end_step(20, **OPEN)
    return job


def only(rig, job, **options):
    verdict = why(rig, job.write(**options))
    [finding] = verdict["findings"]
    return verdict["verdict"], finding["rank"], finding["cause"], finding


@pytest.mark.parametrize(
    ("stuck", "cause"),
    [
        (lambda rank: rank.off(5099, "STOPPED", **OPEN), "stopped"),
        (lambda rank: rank.off(5099, on_lock=True, **OPEN), "blocked"),
        (lambda rank: rank.off(5099, "IO", **OPEN), "io-wait"),
        (lambda rank: rank.work(5099), "more-work"),
    ],
)
def test_the_rank_that_did_not_enter_and_what_it_does(rig, traces, stuck, cause):
    *named, finding = only(rig, hang(traces, stuck))
    assert named == ["hung", 2, cause]
    assert (finding["host"], finding["ranks"]) == ("n1", [2])
    assert_mentions(finding["who"], "0-1, 3", "all_reduce 20", "dp")
    assert (finding["steps"], finding["costNs"]) == ([20, 20], 5099 * MS)


def test_a_rank_that_is_stopped_inside_the_collective(rig, traces):
    def stuck(rank):
        rank.add(
            "communication",
            rank.now,
            rank.now + 5099 * MS,
            name="all_reduce",
            comm_name="dp",
            seq=20,
            **OPEN,
        )
        rank.off(5099, "STOPPED", **OPEN)

    assert only(rig, hang(traces, stuck))[:3] == ("hung", 2, "stopped")


def test_peers_that_enqueued_the_collective_and_spin_are_waiting_too(rig, traces):
    def enqueues(job, rank):
        waits(job, rank, 1, spins=True)
        rank.work(4999)

    assert only(rig, hang(traces, lambda rank: rank.work(5099), 3, enqueues))[:3] == (
        "hung",
        3,
        "more-work",
    )


def test_a_chain_of_waits_is_followed_to_its_end(rig, traces):
    def others(job, rank):
        waits(job, rank, 5000, comm_name="tp" if rank.number == 3 else "dp", **OPEN)

    *named, finding = only(rig, hang(traces, lambda rank: rank.off(5099, **OPEN), 2, others))
    assert (named, finding["ranks"]) == (["hung", 2, "blocked"], [2])


def test_a_worker_that_is_stuck_on_a_lock_is_the_culprit_with_its_line(rig, traces):
    def stuck(rank):
        end = rank.now + 5099 * MS
        for pid, on_lock in [(305, False), (306, True)]:
            ids = {"pid": pid, "tid": pid, "comm": "worker"}
            rank.add("off_cpu", rank.now, end, state="SLEEPING", on_lock=on_lock, **ids, **OPEN)
        stack = "load (/src/data.py:7);acquire (/usr/lib/python3.12/logging.py:9)"
        rank.add("sample", end, end, pid=306, tid=306, user_stack=stack)
        with rank.range("next", "dataloader", **OPEN):
            rank.off(5099, **OPEN)

    *named, finding = only(rig, hang(traces, stuck))
    assert (named, finding["culprit"]["pid"]) == (["hung", 2, "blocked"], 306)
    assert_mentions(finding["evidence"], "logging.py:9", "load (/src/data.py:7)")


def test_when_all_wait_no_rank_is_blamed(rig, traces):
    assert only(rig, hang(traces, None, None))[:3] == ("hung", None, "slow-communication")
    job = hang(traces, lambda rank: rank.off(5099, "STOPPED", **OPEN))
    assert only(rig, job, only=[0, 1])[:3] == ("hung", None, "unknown")


def test_a_brief_wait_and_a_checkpoint_of_all_are_no_hang(rig, traces):
    brief = hang(
        traces, lambda rank: rank.work(399), 2, lambda job, rank: waits(job, rank, 300, **OPEN)
    )

    def saves(job, rank):
        with rank.range("save", "checkpoint", **OPEN):
            rank.off(60_000, "IO", **OPEN)

    for job in (brief, hang(traces, None, None, saves)):
        assert why(rig, job.write())["verdict"] == "healthy"


@pytest.mark.parametrize(("state", "verdict"), [("SLEEPING", "hung"), ("IO", "insufficient-data")])
def test_a_rank_that_the_others_wait_for_inside_a_checkpoint(rig, traces, state, verdict):
    def saves(job, rank):
        with rank.range("save", "checkpoint", **OPEN):
            rank.off(60_099, state, **OPEN) if rank.number == 2 else waits(
                job, rank, 60_000, **OPEN
            )

    assert why(rig, hang(traces, None, None, saves).write())["verdict"] == verdict


def test_a_posted_receive_is_no_wait(rig, traces):
    def stuck(rank):
        posted = {"name": "recv", "comm_name": "0:3>2", "asynchronous": True, **OPEN}
        rank.add("communication", rank.now, rank.now + 5099 * MS, **posted)
        rank.off(5099, "IO", **OPEN)

    assert only(rig, hang(traces, stuck))[:3] == ("hung", 2, "io-wait")


def test_with_no_collective_marked_only_a_rank_that_differs_is_named(rig, traces):
    def sleeps(job, rank):
        rank.off(9000, **OPEN)

    differs = hang(traces, lambda rank: rank.off(9000, "IO", **OPEN), 2, sleeps)
    assert only(rig, differs)[:3] == ("hung", 2, "io-wait")
    assert only(rig, hang(traces, None, None, sleeps))[:3] == ("hung", None, "blocked")


def test_ranks_that_time_out_are_not_the_first_to_fail(rig, traces):
    job = Job(traces).run(20)
    for rank in job.ranks:
        if rank.number == 1:
            rank.off(9000, on_lock=True)
            rank.end_step(20, **OPEN)
            rank.exit(signal=signal.SIGTERM)
        else:
            waits(job, rank, 8000)
            rank.exit(status=1)
    *named, finding = only(rig, job)
    assert named == ["hung", 1, "blocked"]
    assert "signal 15" in finding["evidence"]
    assert "0, 2-3" in finding["ruledOut"]


def test_time_outs_in_a_collective_that_all_entered_blame_a_stopped_rank_or_none(rig, traces):
    for stopped, expected in [(None, (None, "slow-communication")), (3, (3, "stopped"))]:
        job = Job(traces).run(20)
        for rank in job.ranks:
            if rank.number == stopped:
                rank.all_reduce(rank.now + MS, 20, **OPEN)
                rank.off(9000, "STOPPED", **OPEN)
                rank.end_step(20, **OPEN)
            else:
                waits(job, rank, 8000)
                rank.exit(status=1)
        assert only(rig, job)[:3] == ("hung", *expected)


def test_an_error_that_all_ranks_meet_is_not_one_ranks(rig, traces):
    job = Job(traces).run(20)
    for rank in job.ranks:
        rank.work(10 + rank.number)
        rank.exit(status=1)
    *named, finding = only(rig, job)
    assert (named, finding["everyRank"], finding["ruledOut"]) == (["failed", 0, "died"], True, "")


def test_a_rank_that_raises_failed_first_although_its_peers_exit_sooner(rig, traces):
    job = Job(traces).run(20)
    for rank in job.ranks:
        rank.work(900) if rank.number == 3 else waits(job, rank, 50)
        rank.exit(status=1)
    *named, finding = only(rig, job)
    assert named == ["failed", 3, "died"]
    assert_mentions(finding["evidence"], "pid 400", "status 1")


def fails_in_a_posted_all_reduce(job, rank):
    """As in DDP when a peer has gone: most of the step is work, and the wait ends at once."""
    waits(job, rank, 5, spins=True, asynchronous=True, **OPEN)
    rank.end_step(20, **OPEN)
    rank.exit(status=1)


@pytest.mark.parametrize("exits_after_ms", [20, 900])
def test_a_rank_that_raises_and_not_peers_that_fail_at_once_in_a_posted_collective(
    rig, traces, exits_after_ms
):
    job = Job(traces).run(20)
    for rank in job.ranks[:3]:
        fails_in_a_posted_all_reduce(job, rank)
    job.ranks[3].work(exits_after_ms)
    job.ranks[3].exit(status=1)
    *named, finding = only(rig, job)
    assert (named, finding["ranks"]) == (["failed", 3, "died"], [3])
    assert_mentions(finding["who"], "0-2", "all_reduce 20", "dp")


@pytest.mark.parametrize(("how", "named"), [({"status": 1}, 3), ({"signal": signal.SIGABRT}, 0)])
def test_a_rank_that_posted_fewer_buckets_failed_first_unless_a_watchdog_ended_it(
    rig, traces, how, named
):
    job = Job(traces).run(20)
    for rank in job.ranks:
        ends = rank.now + (900 if rank.number == 3 else 100) * MS
        for seq in [20] if rank.number == 3 else [20, 21]:
            rank.work(40)
            posted = {"name": "all_reduce", "comm_name": "dp", "asynchronous": True, **OPEN}
            rank.add("communication", rank.now, ends, seq=seq, **posted)
        rank.now = ends
        rank.end_step(20, **OPEN)
        rank.exit(**(how if rank.number == 3 else {"status": 1}))
    *verdict, finding = only(rig, job)
    assert (verdict, finding["ranks"]) == (["failed", named, "died"], [named])


@pytest.mark.parametrize("peers", ["run on", "are ended", "fail in another group"])
def test_a_rank_that_raises_after_it_posted_a_collective_is_not_waiting(rig, traces, peers):
    job = Job(traces).run(20)
    fails_in_a_posted_all_reduce(job, job.ranks[3])
    for rank in job.ranks[:3]:
        rank.work(150)
        if peers == "fail in another group":
            waits(job, rank, 5, comm_name="tp", **OPEN)
        rank.end_step(20, **OPEN)
        if peers != "run on":
            rank.exit(**({"signal": signal.SIGTERM} if peers == "are ended" else {"status": 1}))
    assert only(rig, job)[:3] == ("failed", 3, "died")


@pytest.mark.parametrize("in_collective", [False, True])
def test_a_killed_rank_and_not_those_that_the_launcher_then_ends(rig, traces, in_collective):
    job = Job(traces).run(20)
    for rank in job.ranks:
        if rank.number == 2:
            rank.all_reduce(rank.now + MS, 20, **OPEN) if in_collective else rank.work(1)
        else:
            rank.work(80)
        rank.end_step(20, **OPEN)
        rank.exit(
            signal=signal.SIGKILL if rank.number == 2 else signal.SIGTERM,
            oom_killed=rank.number == 2,
        )
    *named, finding = only(rig, job)
    assert named == ["failed", 2, "died"]
    assert_mentions(finding["evidence"], "pid 300", "out of memory")


def test_one_rank_that_is_interrupted_is_not_a_job_that_was_ended(rig, traces):
    job = Job(traces).run(20)
    for rank in job.ranks:
        rank.work(1 if rank.number == 2 else 99)
        rank.exit(signal=signal.SIGINT if rank.number == 2 else signal.SIGTERM)
    assert only(rig, job)[:3] == ("failed", 2, "died")


def test_a_killed_rank_died_although_its_peers_then_hang(rig, traces):
    job = hang(traces, lambda rank: rank.work(8))
    job.ranks[2].exit(signal=signal.SIGKILL)
    assert only(rig, job)[:3] == ("failed", 2, "died")


def test_a_rank_that_ran_out_of_data_and_left(rig, traces):
    job = Job(traces).run(20)
    job.ranks[0].exit()
    for rank in job.ranks[1:]:
        waits(job, rank, 5000, **OPEN)
        rank.end_step(20, **OPEN)
    *named, finding = only(rig, job)
    assert named == ["failed", 0, "died"]
    assert_mentions(finding["evidence"], "pid 100", "status 0")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_job_that_is_ended_as_a_whole_keeps_its_verdict(rig, traces, number):
    hung = hang(traces, lambda rank: rank.off(5099, "STOPPED"))
    healthy = hang(traces, None, None, lambda job, rank: rank.work(50))
    for rank in hung.ranks + healthy.ranks:
        rank.exit(signal=number)
    assert only(rig, hung)[:3] == ("hung", 2, "stopped")
    [job] = why(rig, healthy.write())["jobs"]
    [note] = job["notes"]
    assert job["verdict"] == "healthy"
    assert_mentions(note, "together", f"signal {number}")
