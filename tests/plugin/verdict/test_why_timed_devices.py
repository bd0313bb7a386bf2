"""The verdict on devices that are known by their timing events."""

import random

import pytest

from support.findings import assert_mentions, cost_ms
from support.synthetic.jobs import MS, Job, collects
from support.synthetic.timed_devices import AUTOGRAD, LAUNCH_THREAD, TimedJob
from support.synthetic.traces import parts, span, why


def sleeps(ms):
    return lambda rank: rank.off(ms, on_timer=True)


def device_ms(verdict, rank, step):
    [row] = [s for s in verdict["jobs"][0]["steps"] if (s["rank"], s["step"]) == (rank, step)]
    times = [row[f"device{name}Ns"] for name in ("Work", "Wait", "Idle")]
    assert sum(times) == row["lengthNs"]
    return pytest.approx([ns / MS for ns in times], abs=0.3)


@pytest.mark.parametrize("ahead", [0, 1, 5])
def test_device_time_belongs_to_the_step_that_launched_it(rig, traces, ahead):
    job = TimedJob(traces, ahead=ahead).run(20)
    job.speeds[2] = 1.5
    verdict = why(rig, job.run(30).write(), "--steps")
    [finding] = verdict["findings"]
    assert (finding["rank"], finding["cause"], finding["steps"][0]) == (2, "slow-device", 20)
    assert cost_ms(finding) == pytest.approx(42, abs=1)
    assert device_ms(verdict, 2, 19) == [84, 4, 0]
    assert device_ms(verdict, 2, 20) == [126, 4, 0]
    assert device_ms(verdict, 0, 21) == [84, 46, 0]


@pytest.mark.parametrize("ahead", [0, 5])
def test_slower_transfers_blame_no_rank(rig, traces, ahead):
    job = TimedJob(traces, ahead=ahead).run(20)
    job.transfer_ms = 6
    assert why(rig, job.run(30).write())["named"] == [(None, "slow-communication")]


def test_a_loader_costs_only_the_time_for_which_the_device_was_idle(rig, traces):
    job = TimedJob(traces, ahead=1).run(20).run(30, {(1, "loader"): sleeps(120)})
    verdict = why(rig, job.write(), "--steps")
    [finding] = verdict["findings"]
    assert (finding["rank"], finding["cause"]) == (1, "dataloader")
    assert cost_ms(finding) == pytest.approx(33, abs=3)


@pytest.mark.parametrize("onset", [0, 20])
@pytest.mark.parametrize(
    ("ahead", "place", "fault"), [(1, "loader", sleeps(60)), (0, 3, collects(50))]
)
def test_a_stall_that_the_queue_hides_is_no_finding(rig, traces, onset, ahead, place, fault):
    job = TimedJob(traces, ahead=ahead).run(onset)
    job.run(50 - onset, {(rank, place): fault for rank in range(4)})
    assert why(rig, job.write())["verdict"] == "healthy"


@pytest.mark.parametrize("onset", [0, 20])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (collects(50), "gc"),
        (sleeps(50), "blocked"),
        (lambda rank: rank.work(50), "more-work"),
        (lambda rank: rank.preempted(50), "cpu-contention"),
        (lambda rank: rank.throttled(50), "cpu-throttled"),
    ],
)
def test_a_stall_between_two_events_is_no_slow_device(rig, traces, onset, fault, cause):
    job = TimedJob(traces).run(onset).run(50 - onset, {(3, 0): fault})
    verdict = why(rig, job.write(), "--steps")
    [finding] = verdict["findings"]
    assert (finding["rank"], finding["cause"]) == (3, cause)
    assert device_ms(verdict, 3, 30) == [84, 4, 40.3]


def test_a_starved_launch_thread_of_ascends_is_no_slow_device(rig, traces):
    job = TimedJob(traces).run(20)

    def starves(rank):
        stream, thread = job.streams[rank.number], rank.pid + LAUNCH_THREAD
        held = {"run_delay_ns": 30 * MS, "holders": [(9, "spinner", 30 * MS)]}
        ids = {"tid": thread, "comm": "acl_thread", "state": "PREEMPTED"}
        rank.add("off_cpu", stream.free, stream.free + 30 * MS, **ids, **held)
        stream.free += 30 * MS

    [finding] = why(rig, job.run(30, {(1, 2): starves}).write())["findings"]
    assert (finding["rank"], finding["cause"]) == (1, "cpu-contention")
    assert finding["culprit"]["comm"] == "spinner"


def test_the_autograd_threads_time_is_the_ranks_while_it_waits_for_that(rig, traces):
    def backward(rank, throttled_ms):
        thread = {"tid": rank.pid + AUTOGRAD, "comm": "pt_autograd_0"}
        start, end = rank.now, rank.now + (30 + throttled_ms) * MS
        rank.add("off_cpu", start - 50 * MS, start, state="SLEEPING", **thread)
        held = {"state": "THROTTLED", "throttled_ns": throttled_ms * MS}
        rank.add("off_cpu", start + MS, start + MS + throttled_ms * MS, **held, **thread)
        waker = {"waker_pid": rank.pid, "waker_tid": thread["tid"], "waker_comm": thread["comm"]}
        rank.off((end - start) / MS, on_lock=True, **waker)

    job = Job(traces, 2)
    usual = job.everyone(lambda rank: backward(rank, 0))
    path = job.run(20, usual).run(30, {**usual, 1: lambda rank: backward(rank, 40)}).write()
    assert why(rig, path)["named"] == [(1, "cpu-throttled")]
    lines = [line for line in traces.analyze(path, "--tool", "ledger") if line.get("rank") == 1]
    assert "lockWait" not in parts(lines[-1])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda job: None, []),
        (lambda job: job.speeds.update({1: 1.5}), [(1, "slow-device")]),
        (lambda job: setattr(job, "transfer_ms", 8), [(None, "unknown")]),
    ],
)
def test_with_no_collective_timed_a_rank_that_waits_is_not_slow(rig, traces, change, named):
    job = TimedJob(traces, times_collectives=False).run(20)
    change(job)
    assert why(rig, job.run(30).write())["named"] == named


def test_with_no_collective_timed_a_peers_stall_is_no_slow_device(rig, traces):
    job = TimedJob(traces, times_collectives=False).run(20).run(30, {(2, 0): collects(50)})
    assert why(rig, job.write())["named"] == [(2, "gc")]


def test_a_device_that_is_not_watched_blames_no_rank_for_spinning(rig, traces):
    job = TimedJob(traces).run(20)
    job.speeds[1] = 1.5
    verdict = why(rig, job.run(30).unwatch().write(), "--steps")
    assert verdict["named"] == [(None, "unknown")]
    assert_mentions(verdict["jobs"][0]["notes"][0], "0-3", "not watched")
    assert not any("deviceWorkNs" in step for step in verdict["jobs"][0]["steps"])


def test_a_device_that_is_not_watched_still_shows_a_starving_loader(rig, traces):
    job = TimedJob(traces).run(20).run(30, {(1, "loader"): sleeps(50)})
    assert why(rig, job.unwatch().write())["named"] == [(1, "dataloader")]


@pytest.mark.parametrize("slow", [None, 1])
def test_one_device_that_is_not_watched_gets_no_other_rank_blamed(rig, traces, slow):
    job = TimedJob(traces, 2, ahead=20).run(30)
    job.speeds[slow] = 1.5
    named = why(rig, job.run(40).unwatch([1]).write())["named"]
    assert named == ([(None, "unknown")] if slow else [])


@pytest.mark.parametrize(("extra_ms", "named"), [(0.5, []), (15, [(1, "more-work")])])
def test_where_hosts_are_the_limit_the_one_that_lags_slightly_is_healthy(
    rig, traces, extra_ms, named
):
    def launches(ms):
        return lambda rank: rank.work(ms)

    job = TimedJob(traces, 2, ahead=100)
    job.speeds = {0: 0.1, 1: 0.1}
    faults = {(r, layer): launches(20 + r * extra_ms) for r in (0, 1) for layer in range(4)}
    assert why(rig, job.run(60, faults).write())["named"] == named


def test_an_evaluation_on_one_ranks_device_is_a_pause(rig, traces):
    job = TimedJob(traces)
    for _ in range(3):
        job.run(15).evaluate(0, 600)
    assert why(rig, job.run(15).write())["verdict"] == "healthy"


def test_a_host_that_waits_while_its_device_ends_steps_is_not_hung(rig, traces):
    job = TimedJob(traces, ahead=100).run(100).drain(left_ms=500)
    assert why(rig, job.write())["verdict"] == "healthy"


def test_kernel_records_refine_the_same_rows(rig, traces):
    job = TimedJob(traces, ahead=0).run(20, {(0, 0): sleeps(30)})
    for stream in job.streams:
        stream.has_kernel_records = True
    verdict = why(rig, job.run(20, {(0, 0): sleeps(30)}).write(), "--steps")
    assert device_ms(verdict, 0, 30) == [84, 4, 20.3]
    assert verdict["named"] == [(0, "blocked")]


def test_steps_that_a_device_has_not_ended_are_left_out_and_are_no_hole(rig, traces):
    job = TimedJob(traces, ahead=5).run(40)
    for rank in job.ranks:
        rank.records = [record for record in rank.records if record[2] <= rank.step_began]
        rank.end_step(job.step, unfinished=True)
    verdict = why(rig, job.write())
    assert (verdict["verdict"], verdict["jobs"][0]["notes"]) == ("healthy", [])
    assert verdict["jobs"][0]["judgedSteps"] < 35


@pytest.mark.parametrize("ahead", [0, 3])
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"stuck": [2]}, [(2, "slow-device")]),
        ({"absent": [2]}, [(2, "blocked")]),
        ({"stuck": [1], "absent": [3]}, [(1, "slow-device"), (3, "blocked")]),
        ({}, [(None, "slow-communication")]),
    ],
)
def test_a_hang_is_judged_by_where_the_devices_stand(rig, traces, ahead, fault, named):
    verdict = why(rig, TimedJob(traces, ahead=ahead).run(20).hang(**fault).write())
    assert (verdict["verdict"], sorted(verdict["named"])) == ("hung", named)


@pytest.mark.parametrize(
    ("fault", "named"),
    [({"absent": [2]}, [(2, "blocked")]), ({"stuck": [2]}, [(None, "slow-device")])],
)
def test_a_device_that_may_be_in_an_untimed_collective_is_not_named(rig, traces, fault, named):
    job = TimedJob(traces, times_collectives=False).run(20).hang(**fault)
    assert why(rig, job.write())["named"] == named


def test_the_device_tool_reads_the_spans(rig, traces):
    job = TimedJob(traces, 2).run(10, {(0, "loader"): sleeps(12)})
    lines = {line["rank"]: line for line in traces.analyze(job.write(), "--tool", "device")}
    names = ("computeNs", "exposedNs", "idleNs")
    assert [lines[0][name] / MS for name in names] == pytest.approx([840, 40, 121], abs=3)
    assert [lines[1][name] / MS for name in names] == pytest.approx([840, 160, 1], abs=3)


@pytest.mark.parametrize("seed", range(8))
def test_lost_and_damaged_spans_still_give_rows_that_add_up(rig, traces, seed):
    rng = random.Random(seed)
    job = TimedJob(traces, 2, ahead=seed % 4).run(30).hang(stuck=[1])
    for rank in job.ranks:
        for _ in range(20):
            kind, start, end, fields = rank.records.pop(rng.randrange(len(rank.records)))
            if fields.get("domain") == "stream":
                fields = {**fields, "queued_ns": rng.getrandbits(rng.choice((20, 30, 64)))}
                fields["name"] = rng.choice(("wait", "other", "unwatched"))
                fields["count"] = rng.getrandbits(rng.choice((1, 64)))
            rank.records.append(span(kind, start, end + rng.getrandbits(28), **fields))
    rows = why(rig, job.write(), "--steps")["jobs"][0]["steps"]
    assert rows
    for row in rows:
        times = [ns for name, ns in row.items() if name.startswith("device")]
        assert sum(times) in (0, row["lengthNs"])
