"""The verdict on jobs whose work runs on devices, behind their hosts."""

import pytest

from support.findings import (
    assert_mentions,
    await_finding,
    cost_ms,
)
from support.rig import until
from support.synthetic.devices import DeviceJob
from support.synthetic.jobs import MS, collects
from support.synthetic.traces import span, why


def loads(rank):
    with rank.range("next", "dataloader"):
        rank.off(40)


@pytest.mark.parametrize("spins", [False, True])
def test_slower_kernels_are_a_slow_device_whatever_stalls_they_hide(rig, traces, spins):
    stalls = {1: collects(45), 2: lambda rank: rank.preempted(45)}
    job = DeviceJob(traces, spins=spins).run(20).run(30, stalls, after=9, kernel_ms={2: 11})
    [finding] = why(rig, job.write())["findings"]
    assert (finding["rank"], finding["cause"]) == (2, "slow-device")
    assert cost_ms(finding) == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize("spins", [False, True])
@pytest.mark.parametrize(
    ("fault", "after", "cause", "lost_ms"),
    [
        (collects(40), 0, "gc", 40),
        (lambda rank: rank.preempted(40), 3, "cpu-contention", 22),
        (lambda rank: rank.off(40), 0, "blocked", 40),
        (loads, 0, "dataloader", 40),
    ],
)
def test_an_idle_device_is_charged_to_the_stall_that_starved_it(
    rig, traces, spins, fault, after, cause, lost_ms
):
    job = DeviceJob(traces, spins=spins).run(20).run(30, {1: fault}, after)
    [finding] = why(rig, job.write())["findings"]
    assert (finding["rank"], finding["cause"]) == (1, cause)
    assert cost_ms(finding) == pytest.approx(lost_ms, abs=0.5)


def test_a_stall_is_charged_when_the_device_runs_dry_only_after_it(rig, traces):
    job = DeviceJob(traces)
    for step in range(50):
        for rank in job.ranks:
            job.launch(rank, 60)
            if rank.number == 3 and step >= 20:
                collects(40)(rank)
            rank.work(55)
            job.launch(rank, 30)
        job.reduce(job.ranks)
        for rank in job.ranks:
            job.synchronize(rank)
        job.end_step()
    [finding] = why(rig, job.write())["findings"]
    assert (finding["rank"], finding["cause"]) == (3, "gc")
    assert cost_ms(finding) == pytest.approx(38, abs=0.5)


@pytest.mark.parametrize("fault", [collects(40), loads, lambda rank: rank.throttled(40)])
def test_a_stall_that_the_queue_absorbs_is_no_finding_even_if_it_was_always_there(
    rig, traces, fault
):
    job = DeviceJob(traces)
    assert why(rig, job.run(40, job.everyone(fault), after=9).write())["verdict"] == "healthy"


def test_a_kernel_that_runs_beside_the_job_hides_no_stall(rig, traces):
    job = DeviceJob(traces).run(20).run(30, {1: collects(40)})
    for rank in job.ranks:
        rank.records.append(span("kernel", MS, rank.now, name="Server", stream_id=9))
    assert why(rig, job.write())["named"] == [(1, "gc")]


def test_switching_the_devices_records_on_is_not_a_slow_device(rig, traces):
    job = DeviceJob(traces)
    job.is_watched = False
    job.run(20).run(20, {1: collects(30)})
    job.is_watched = True
    verdict = why(rig, job.run(15, {1: collects(30)}).write())
    assert verdict["named"] == [(1, "gc")]
    assert "15 of 55" in verdict["jobs"][0]["notes"][0]


def test_a_slowdown_in_the_steps_that_are_set_aside_is_not_healthy(rig, traces):
    job = DeviceJob(traces).run(30)
    job.is_watched = False
    assert why(rig, job.run(12, {1: collects(40)}).write())["verdict"] == "insufficient-data"


@pytest.mark.parametrize(
    ("slow", "named"), [(None, []), (2, [(2, "slow-device")]), (0, [(None, "unknown")])]
)
def test_a_rank_without_device_records_is_not_blamed_for_waiting(rig, traces, slow, named):
    job = DeviceJob(traces, spins=True).run(20).run(30, kernel_ms={slow: 11}).unwatch(0)
    assert why(rig, job.write())["named"] == named


def test_one_ranks_device_records_that_begin_late_are_no_slowdown(rig, traces):
    job = DeviceJob(traces).run(50).unwatch(0, until=2000 * MS)
    assert why(rig, job.write())["verdict"] == "healthy"


@pytest.mark.parametrize(
    ("depth", "change", "named"),
    [
        (2, {"faults": {1: collects(120)}, "every": 5}, []),
        (6, {"faults": {1: collects(100)}}, [(1, "gc")]),
        (6, {"kernel_ms": {2: 11}}, [(2, "slow-device")]),
    ],
)
def test_hosts_may_be_several_steps_ahead_of_their_devices(rig, traces, depth, change, named):
    job = DeviceJob(traces).run_ahead(40, depth).run_ahead(50, depth, **change)
    verdict = why(rig, job.write())
    assert verdict["named"] == named
    assert all(finding["steps"][0] >= 40 for finding in verdict["findings"])


def test_the_devices_steps_stand_in_where_the_host_has_none(rig, traces):
    job = DeviceJob(traces).run(20).run(30, kernel_ms={2: 11})
    for rank in job.ranks:
        for kind, _, _, fields in rank.records:
            if kind == "marker":
                fields.update(source_kind="DEVICE", pid=0, tid=0, id=fields["id"] + 1)
    [finding] = why(rig, job.write())["findings"]
    assert (finding["rank"], finding["cause"], finding["steps"]) == (2, "slow-device", [21, 50])


def test_slow_transfers_on_the_devices_blame_no_rank(rig, traces):
    job = DeviceJob(traces).run(20)
    job.transfer_ms = 30
    assert why(rig, job.run(30).write())["named"] == [(None, "slow-communication")]


def hang(job, stuck, idle=()):
    """For five seconds `stuck` are in a kernel, `idle` in their loaders, and the rest wait."""
    until = job.ranks[0].now + 5000 * MS
    for rank in job.ranks:
        if rank.number in stuck:
            job.launch(rank, (until - rank.now) / MS - 3, name="Flash", unfinished=True)
        elif rank.number not in idle:
            job.launch(rank, 9)
    waiting = [rank for rank in job.ranks if rank.number not in {*stuck, *idle}]
    job.reduce(waiting, until, unfinished=True)
    for rank in job.ranks:
        if rank.number in idle:
            rank.add("marker", rank.now, until, name="next", domain="dataloader", unfinished=True)
        rank.add("off_cpu", rank.now, until, state="SLEEPING", unfinished=True)
        rank.now = until
        rank.end_step(job.step, unfinished=True)
    return job


@pytest.mark.parametrize("world", [1, 2, 4])
def test_a_kernel_that_never_ends_is_a_hang_of_its_rank(rig, traces, world):
    verdict = why(rig, hang(DeviceJob(traces, world).run(20), [world - 1]).write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(world - 1, "slow-device")])
    assert_mentions(verdict["findings"][0]["evidence"], "Flash", "5.00 s", "device 0", "stream 2")


def test_the_time_out_that_ends_a_stuck_kernel_is_a_consequence(rig, traces):
    job = hang(DeviceJob(traces).run(20), [2])
    for number in (0, 2):
        job.ranks[number].exit(status=1)
    verdict = why(rig, job.write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(2, "slow-device")])


def test_in_a_capture_the_call_that_waited_shows_how_long_a_kernel_was_stuck(rig, traces):
    job = DeviceJob(traces, 1).run(20)
    [rank] = job.ranks
    job.launch(rank, 0, unfinished=True)
    assert why(rig, job.write())["named"] == []
    rank.spend("api", 60_000, name="aclrtSynchronizeStreamWithTimeout")
    verdict = why(rig, job.write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(0, "slow-device")])


def test_kernels_that_most_ranks_are_in_wait_for_the_rank_that_is_not(rig, traces):
    job = hang(DeviceJob(traces).run(20), [0, 1, 3], idle=[2])
    assert why(rig, job.write())["named"] == [(2, "dataloader")]


def test_a_start_whose_stream_went_on_is_no_stuck_kernel(rig, traces):
    job = DeviceJob(traces).run(19)
    began = job.ranks[1].now
    hang(job.run(1), [], idle=[3])
    job.ranks[1].records.append(
        span("kernel", began, job.ranks[1].now, name="Lost", stream_id=2, unfinished=True)
    )
    [finding] = why(rig, job.write())["findings"]
    assert (finding["rank"], finding["cause"]) == (3, "dataloader")
    assert_mentions(finding["who"], "0-2", "hcom_allReduce_")


STUCK = """
    import struct
    from rankscope import device
    from rankscope.device import Channel
    assert rankscope.register(rank=5, timeout=30)
    real_time()
    zero = time.time_ns()
    for clock in (device.HOST, 0):
        device.set_clock(clock, 10**9, 0, zero)
    device.send(Channel.HASH_NAMES, b"7:FlashAttention\\n")
    def log(edge, task):
        head = edge | (2 * task + edge) % 16 << 6
        ticks = time.time_ns() - zero
        device.send(Channel.STARS, struct.pack("<HHHHQ48x", head, 0x6BD3, 3, task, ticks))
    for task in range(9):
        report = (0x5A5A, 5000, 802, 1, time.time_ns() - zero, 0, 3, task, 0, 7)
        device.send(Channel.COMPACT, struct.pack("<HHII4xQHHH2xQQ16x", *report))
        log(0, task)
        time.sleep(0.01)
        if task == 8:
            hear()
        log(1, task)
        rankscope.step()
"""


@pytest.mark.slow
def test_a_live_kernel_that_never_ends_shows_in_ps_and_outlasts_its_trainer(rig):
    rig.serve()
    trainer = rig.trainer(STUCK)
    until(lambda: "in kernel FlashAttention" in rig.cli("ps").stdout, timeout=30)
    await_finding(lambda: why(rig)["findings"], "hung", 5, "slow-device")
    trainer.kill()
    until(lambda: rig.ps()[0]["state"] == "exited")
    [finding] = why(rig)["findings"]
    assert (finding["verdict"], finding["rank"], finding["cause"]) == ("hung", 5, "slow-device")
    assert "FlashAttention" in finding["evidence"]
