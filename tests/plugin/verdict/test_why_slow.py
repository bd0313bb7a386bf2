"""The verdict on slowdowns, in jobs whose every nanosecond is known."""

import random

import pytest

from support.findings import (
    assert_mentions,
)
from support.synthetic.jobs import MS, Job, waits_for_the_gil
from support.synthetic.traces import why


def in_range(domain, ms):
    def fault(rank):
        with rank.range("it", domain):
            rank.off(ms)

    return fault


FAULTS = {
    "cpu-contention": lambda rank: rank.preempted(20),
    "cpu-throttled": lambda rank: rank.throttled(20),
    "irq": lambda rank: rank.stall("irq", 20),
    "page-faults": lambda rank: rank.stall("page_fault", 20),
    "swap": lambda rank: rank.stall("swap", 20),
    "reclaim": lambda rank: rank.stall("reclaim", 20),
    "compaction": lambda rank: rank.stall("compaction", 20),
    "io-wait": lambda rank: rank.off(20, "IO"),
    "gc": in_range("gc", 20),
    "gil": waits_for_the_gil,
    "dataloader": in_range("dataloader", 20),
    "more-work": lambda rank: rank.work(20),
    "stopped": lambda rank: rank.off(20, "STOPPED"),
    "blocked": lambda rank: rank.off(20, on_lock=True, waker_pid=7, waker_tid=7, waker_comm="db"),
}
CONTENTION = FAULTS["cpu-contention"]


@pytest.mark.parametrize("cause", FAULTS)
def test_each_cause_is_named_with_its_rank_its_steps_and_its_exact_cost(rig, traces, cause):
    verdict = why(rig, Job(traces).run(20).run(30, {2: FAULTS[cause]}).run(10).write())
    assert (verdict["verdict"], verdict["named"]) == ("slow", [(2, cause)])
    [finding] = verdict["findings"]
    assert (finding["job"], finding["steps"]) == ("demo", [20, 49])
    assert finding["costNs"] == pytest.approx(600 * MS, rel=1e-4)
    assert finding["evidence"]
    # Without a stack, nothing says what to do about a wait.
    assert bool(finding["advice"]) == (cause != "blocked")
    culprits = {"cpu-contention": "spinner", "gil": "saver", "blocked": "db"}
    assert finding.get("culprit", {}).get("comm") == culprits.get(cause)


def test_the_layout_of_the_text(rig, traces):
    path = (
        Job(traces)
        .run(20)
        .run(30, {2: lambda rank: rank.preempted(18, 2211, "flu\x1b[2Jnt")})
        .write()
    )
    assert rig.cli("why", path, status=1).stdout.splitlines() == [
        "SLOW  +18% (100 ms -> 118 ms a step) since step 20: cpu-contention",
        "WHO   rank 2 on n1; 3 ranks wait for it",
        "WHY   waited 18.0 ms a step for a CPU (peers: 0 ns, other steps: 0 ns); "
        "100% of it behind flu\\x1b[2Jnt, pid 2211, on CPU 12",
        "NOT   throttling 0 ms, interrupts 0 ms, memory 0 ms, I/O 0 ms, GC 0 ms, "
        "GIL 0 ms, loader 0 ms",
        "DO    move flu\\x1b[2Jnt off CPU 12, or give the rank CPUs of its own",
        "STEP  111 ms: forward 89%, communication 8%, other 2%",
        "DATA  4 of 4 ranks, 0 records lost",
    ]


def test_clocks_that_differ_and_a_file_for_each_host_change_nothing(rig, traces):
    job = Job(traces).run(20).run(30, {2: CONTENTION})
    skews = {0: 7000 * MS, 1: 55 * MS, 3: 3 * 10**12}
    paths = [traces.write(chunk) for chunk in job.chunks(skews)]
    [finding] = why(rig, *paths)["findings"]
    assert (finding["rank"], finding["host"], finding["steps"]) == (2, "n2", [20, 49])
    assert finding["costNs"] == why(rig, job.write())["findings"][0]["costNs"]


@pytest.mark.parametrize("cause", ["more-work", "cpu-contention", "dataloader"])
def test_a_rank_that_was_slow_from_the_start_is_compared_with_its_peers(rig, traces, cause):
    assert why(rig, Job(traces, 2).run(30, {1: FAULTS[cause]}).write())["named"] == [(1, cause)]


def test_a_lone_rank_is_compared_with_its_past_or_with_no_fault_at_all(rig, traces):
    later = Job(traces, 1).run(15).run(30, {0: FAULTS["more-work"]})
    assert why(rig, later.write())["named"] == [(0, "more-work")]
    always = Job(traces, 1).run(30, {0: FAULTS["cpu-throttled"]})
    assert why(rig, always.write())["named"] == [(0, "cpu-throttled")]


@pytest.mark.parametrize("healthy_steps", [0, 20])
def test_a_cause_on_every_rank_is_one_finding_that_is_charged_once(rig, traces, healthy_steps):
    job = Job(traces).run(healthy_steps)
    [finding] = why(rig, job.run(31, job.everyone(FAULTS["cpu-throttled"])).write())["findings"]
    assert (finding["cause"], finding["everyRank"], finding["ranks"]) == (
        "cpu-throttled",
        True,
        [0, 1, 2, 3],
    )
    assert 599 * MS < finding["costNs"] < 621 * MS


def test_a_shared_quota_that_holds_one_rank_back_less_is_still_one_finding(rig, traces):
    job = Job(traces).run(20)
    for step in range(30):
        job.run(
            1,
            job.everyone(
                lambda r, s=step: r.throttled(10 if r.number == 0 else 30 + (r.number == s % 4))
            ),
        )
    assert [f["everyRank"] for f in why(rig, job.write())["findings"]] == [True]


def test_a_lone_rank_whose_workers_have_always_taken_its_cpu(rig, traces):
    def crowded(rank):
        rank.add("off_cpu", rank.now - MS, rank.now, pid=105, tid=105, state="SLEEPING")
        rank.preempted(150, 105, "worker")

    [finding] = why(rig, Job(traces, 1).run(30, {0: crowded}).write())["findings"]
    assert (finding["cause"], finding["culprit"]["pid"]) == ("cpu-contention", 105)


def test_ranks_that_collect_garbage_in_turn_are_one_finding(rig, traces):
    job = Job(traces).run(10)
    for step in range(40):
        job.run(1, {step % 4: FAULTS["gc"]})
    [finding] = why(rig, job.write())["findings"]
    assert (finding["cause"], finding["everyRank"]) == ("gc", True)


def test_a_fault_behind_a_longer_one_is_named_although_nothing_is_gained_from_it_alone(rig, traces):
    job = Job(traces).run(20).run(30, {0: lambda rank: rank.preempted(30), 3: FAULTS["gc"]})
    verdict = why(rig, job.write())
    assert [
        (f["rank"], round(f["costNs"] / MS), round(f["gainNs"] / MS)) for f in verdict["findings"]
    ] == [(0, 900, 300), (3, 600, 0)]
    assert "hidden behind" in verdict["findings"][1]["summary"]
    assert verdict["jobs"][0]["idealStepNs"] == pytest.approx(100 * MS, rel=1e-4)


def test_one_cause_on_two_ranks_at_different_times_is_two_findings(rig, traces):
    job = Job(traces).run(20).run(10, {0: lambda rank: rank.preempted(900)}).run(10)
    verdict = why(rig, job.run(40, {3: CONTENTION}).write())
    assert verdict["named"] == [(0, "cpu-contention"), (3, "cpu-contention")]


def test_two_faults_before_different_collectives_both_cost(rig, traces):
    job = Job(traces)
    for step in range(50):
        job.ranks[3].stall("reclaim", 30 * (step >= 20))
        job.all_reduce()
        job.run(1, {1: CONTENTION} if step >= 20 else None)
    findings = why(rig, job.write())["findings"]
    assert [(f["rank"], f["cause"], round(f["costNs"] / MS)) for f in findings] == [
        (3, "reclaim", 900),
        (1, "cpu-contention", 600),
    ]


def test_faults_before_each_of_several_collectives_are_not_the_networks(rig, traces):
    job = Job(traces)
    for step in range(40):
        for late in job.ranks:
            for rank in job.ranks:
                rank.work(24)
            if step >= 20:
                FAULTS["gc"](late)
            job.all_reduce()
        job.end_step()
    [finding] = why(rig, job.write())["findings"]
    assert (finding["cause"], finding["everyRank"], round(finding["costNs"] / MS)) == (
        "gc",
        True,
        1600,
    )


def test_a_pipelines_bubble_is_healthy_and_its_slow_stage_is_found(rig, traces):
    def pipeline(fault):
        job = Job(traces)
        for step in range(40):
            for before, stage in zip([None, *job.ranks], job.ranks):
                if before:
                    stage.all_reduce(
                        before.now + MS // 50, step, comm_name=f">{stage.number}", name="recv"
                    )
                stage.work(25)
                if step >= 20 and stage.number == 2:
                    fault(stage)
            job.all_reduce()
            job.end_step()
        return why(rig, job.write())

    assert pipeline(lambda stage: None)["verdict"] == "healthy"
    assert pipeline(CONTENTION)["named"] == [(2, "cpu-contention")]


def test_stalls_that_are_far_apart_add_up(rig, traces):
    job = Job(traces, 2)
    for _ in range(6):
        for step in range(100):
            if step == 50:
                job.ranks[1].throttled(100)
            job.all_reduce(2)
            job.end_step()
    assert why(rig, job.write())["named"] == [(1, "cpu-throttled")]


def test_neither_warm_up_nor_a_checkpoint_excuses_a_stop(rig, traces):
    def stops(rank):
        rank.off(20_000, "STOPPED")

    early = Job(traces).run(1).run(1, {2: stops}).run(30)
    assert why(rig, early.write())["named"] == [(2, "stopped")]
    job = Job(traces).run(20)
    stops(job.ranks[2])
    job.run(1, job.everyone(saves)).run(20)
    assert why(rig, job.write())["named"][0] == (2, "stopped")


def test_what_all_ranks_do_every_few_steps_is_routine_even_unmarked(rig, traces):
    for more, collective in [
        (lambda rank: rank.work(500), {}),
        (lambda rank: None, {"transfer_ms": 90}),
    ]:
        job = Job(traces)
        for _ in range(6):
            job.run(9).run(1, job.everyone(more), **collective)
        assert why(rig, job.write())["verdict"] == "healthy"


def test_a_counter_that_restarts_is_matched_by_epoch(rig, traces):
    job = Job(traces, 2)
    job.step = 29
    job.run(1)
    job.ranks[1].records.clear()
    for faults in (None, {1: CONTENTION}):
        job.step = 0
        job.run(30, faults)
    assert why(rig, job.write())["named"] == [(1, "cpu-contention")]


def test_a_rank_that_is_preempted_while_it_spins_for_a_late_peer_is_not_blamed(rig, traces):
    job = Job(traces, 2).run(20, spins=True)
    for _ in range(30):
        began = job.ranks[0].now + 99 * MS
        job.run(1, {1: lambda rank: rank.work(40)}, spins=True)
        ns = 30 * MS
        job.ranks[0].add(
            "off_cpu",
            began,
            began + ns,
            state="PREEMPTED",
            run_delay_ns=ns,
            holders=[(9, "spinner", ns)],
        )
    assert why(rig, job.write())["named"] == [(1, "more-work")]


@pytest.mark.parametrize("wait", ["work", "off"])
@pytest.mark.parametrize("cause", ["more-work", "io-wait"])
def test_peers_that_wait_after_an_enqueued_collective_are_not_blamed(rig, traces, wait, cause):
    job = Job(traces)
    for step in range(50):
        for rank in job.ranks:
            rank.work(90)
            if rank.number == 2 and step >= 20:
                FAULTS[cause](rank)
            rank.all_reduce(rank.now + MS // 10, step, spins=True)
        until = max(rank.now for rank in job.ranks) + 10 * MS
        for rank in job.ranks:
            getattr(rank, wait)((until - rank.now) / MS)
        job.end_step()
    [finding] = why(rig, job.write())["findings"]
    assert (finding["ranks"], finding["cause"]) == ([2], cause)


def test_a_stall_after_the_collective_is_charged_once_and_to_its_own_step(rig, traces):
    job = Job(traces).run(20)
    for rank in job.ranks:
        rank.work(99)
    job.all_reduce()
    job.ranks[1].off(2000, "STOPPED")
    job.end_step()
    [finding] = why(rig, job.run(20).write())["findings"]
    assert (finding["rank"], finding["cause"], finding["steps"]) == (1, "stopped", [20, 20])
    assert round(finding["costNs"] / MS) == 2000


def test_a_loader_wait_is_followed_to_the_workers_page_faults(rig, traces):
    def fault(rank, faults_ms):
        worker = {"pid": rank.pid + 5, "tid": rank.pid + 5, "comm": "pt_data_worker"}
        rank.add("page_fault", rank.now - faults_ms * MS, rank.now, own_ns=faults_ms * MS, **worker)
        with rank.range("next", "dataloader"):
            rank.work(0.01)
            rank.off(30, waker_pid=rank.pid + 5, waker_tid=rank.pid + 6, waker_comm="feeder")

    for faults_ms, cause in [(90, "page-faults"), (2, "dataloader")]:
        job = Job(traces).run(20).run(30, {1: lambda rank, ms=faults_ms: fault(rank, ms)})
        [finding] = why(rig, job.write())["findings"]
        assert (finding["rank"], finding["cause"]) == (1, cause)
        assert finding["culprit"] == {"pid": 205, "tid": 205, "comm": "pt_data_worker"}


@pytest.mark.parametrize(
    ("kernels", "each_ms", "cause"), [(4, 30, "slow-device"), (6, 20, "more-work")]
)
def test_the_same_kernels_for_longer_are_a_slow_device_and_more_are_more_work(
    rig, traces, kernels, each_ms, cause
):
    job = Job(traces)
    for step in range(50):
        for rank in job.ranks:
            count, ms = (kernels, each_ms) if rank.number == 3 and step >= 20 else (4, 20)
            for at in range(count):
                rank.add(
                    "kernel", rank.now + at * ms * MS, rank.now + (at + 1) * ms * MS, name="MatMul"
                )
            rank.off(count * ms + 1)
        job.all_reduce()
        job.end_step()
    assert why(rig, job.write())["named"] == [(3, cause)]


def test_slow_transfers_blame_no_rank_and_with_ranks_missing_not_even_the_network(rig, traces):
    job = Job(traces).run(20).run(30, transfer_ms=25)
    assert why(rig, job.write())["named"] == [(None, "slow-communication")]
    job = Job(traces).run(20).run(30, {3: CONTENTION, 0: lambda rank: rank.throttled(8)})
    assert why(rig, job.write(only=[0, 1]))["named"] == [(None, "unknown")]
    assert why(rig, job.write(only=[2, 3]))["named"] == [(3, "cpu-contention")]


def test_without_kernel_events_the_rank_is_named_and_the_cause_is_not_guessed(rig, traces):
    job = Job(traces).run(20, spins=True).run(30, {2: FAULTS["more-work"]}, spins=True)
    [finding] = why(rig, job.write(scheduler_since_unix_ns=0, memory_since_unix_ns=0))["findings"]
    assert (finding["rank"], finding["cause"]) == (2, "unknown")
    assert [part.split()[0] for part in finding["ruledOut"].split(", ")] == ["GC", "loader"]


def saves(rank):
    with rank.range("save", "checkpoint"):
        rank.off(2000 + 300 * rank.number, "IO")


def evaluates(rank):
    for _ in range(30):
        with rank.range("forward"):
            rank.work(30)


def test_warm_up_shared_pauses_and_small_losses_are_healthy(rig, traces):
    job = Job(traces)
    job.run(1, job.everyone(lambda rank: rank.work(9000))).run(3, {1: lambda rank: rank.work(400)})
    job.run(20).run(1, job.everyone(saves)).run(20).run(1, job.everyone(evaluates))
    job.run(20).run(1, {2: lambda rank: rank.preempted(200)}).run(20)
    job.run(60, {1: lambda rank: rank.preempted(3)})
    verdict = why(rig, job.write())
    assert (verdict["verdict"], verdict["findings"]) == ("healthy", [])


def test_a_cpu_whose_speed_varies_raises_the_threshold_for_more_work_and_says_so(rig, traces):
    def job(steps, faster_peer):
        noise = random.Random(1)
        job = Job(traces, 2)
        for step in range(steps):
            more = 30 * (step >= 20)
            ms = [noise.uniform(0, 50) + more, noise.uniform(0, 50) + more * (not faster_peer)]
            job.run(1, job.everyone(lambda rank, ms=ms: rank.work(ms[rank.number])))
        return why(rig, job.write())

    both = job(50, faster_peer=False)
    assert both["verdict"] == "healthy"
    assert "noise" in both["jobs"][0]["notes"][0]
    assert job(400, faster_peer=True)["named"] == [(0, "more-work")]


def test_a_checkpoint_that_one_rank_takes_in_every_step_is_a_finding(rig, traces):
    [finding] = why(rig, Job(traces).run(30).run(10, {0: saves}).write())["findings"]
    assert (finding["rank"], finding["cause"], finding["steps"]) == (0, "io-wait", [30, 39])
    assert "save" in finding["evidence"]


def test_missing_data_is_never_healthy(rig, traces):
    def note(*paths):
        verdict = why(rig, *paths)
        assert (verdict["verdict"], verdict["findings"]) == ("insufficient-data", [])
        return " ".join(verdict["notes"] + [n for job in verdict["jobs"] for n in job["notes"]])

    job = Job(traces).run(30)
    assert "no trainer" in note(traces.write())
    assert "2 step" in note(Job(traces).run(3).write())
    assert "1 of 4 ranks" in note(job.write(only=[0, 1, 3]))
    assert_mentions(note(job.write(memory_since_unix_ns=0)), "ranks 0-3", "kernel events")
    short = Job(traces).run(30)
    short.ranks[1].records.clear()
    assert "9 of 39 steps" in note(short.run(9).write())
    cut = job.write()
    cut.write_bytes(cut.read_bytes()[:-1])
    assert "cut short" in note(cut)

    # Rank 1's collectives are lost, so its waits for rank 0 would look like work.
    lost_from = job.ranks[1].now
    job.run(10, {0: FAULTS["more-work"]}, spins=True)
    records = job.ranks[1].records
    records[:] = [r for r in records if r[0] != "communication" or r[1] < lost_from]
    job.ranks[1].add("gap", lost_from, job.ranks[1].now, source="agent", lost=10)
    assert_mentions(note(job.run(10).write()), "10 step", "lost records")


def test_jobs_attempts_and_reruns_are_judged_apart(rig, traces):
    good, bad = Job(traces).run(30), Job(traces).run(20).run(30, {2: CONTENTION})
    later = dict.fromkeys(range(4), 60_000 * MS)
    chunks = [*good.chunks(job="a"), *bad.chunks(job="b"), *good.chunks(job="b", attempt=1)]
    chunks += [*bad.chunks(job="c"), *good.chunks(later, job="c", host="n9")]
    verdict = why(rig, traces.write(*chunks))
    assert [(j["job"], j["attempt"], j["verdict"]) for j in verdict["jobs"]] == [
        ("a", 0, "healthy"),
        ("b", 0, "slow"),
        ("b", 1, "healthy"),
        ("c", 0, "slow"),
        ("c", 0, "healthy"),
    ]


@pytest.mark.slow
def test_one_slow_rank_among_a_thousand(rig, traces):
    assert why(rig, Job(traces, 1024).run(8).run(12, {777: CONTENTION}).write())["named"] == [
        (777, "cpu-contention")
    ]


def test_mistakes(rig, traces):
    assert "cannot open" in rig.error("why", "none.pb")
    assert "--last" in rig.error("why", traces.write(), "--last", "5s")
    assert "monitor" in rig.error("why")
