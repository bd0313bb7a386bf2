"""The shapes of slowdowns, imbalances, and what a verdict says of its own limits."""

import random

import pytest

from support.findings import assert_mentions
from support.rig import until
from support.synthetic.jobs import MS, Job
from support.synthetic.traces import EPOCH, why


def only_finding(rig, job):
    [finding] = why(rig, job.write())["findings"]
    return finding


def test_a_stall_in_every_tenth_step_has_its_period_and_its_own_length(rig, traces):
    job = Job(traces)
    for _ in range(12):
        job.run(9).run(1, {1: lambda rank: rank.off(150)})
    finding = only_finding(rig, job)
    assert (finding["rank"], finding["cause"], finding["periodSteps"]) == (1, "blocked", 10)
    assert finding["costNs"] == pytest.approx(12 * 150 * MS, rel=1e-4)
    assert_mentions(finding["summary"], "150 ms", "10 steps")
    assert "150 ms" in finding["evidence"]


def test_a_steady_rise_is_called_one_from_its_start(rig, traces):
    job = Job(traces, 2)
    for step in range(200):
        job.run(1, job.everyone(lambda rank, step=step: rank.work(step / 2)))
    finding = only_finding(rig, job)
    assert (finding["cause"], finding["everyRank"], finding["rising"]) == ("more-work", True, True)
    assert finding["steps"] == [1, 199]
    assert "steady rise" in finding["summary"]


@pytest.mark.parametrize("slow_steps", [10, 200, 3000])
def test_the_onset_stays_however_long_all_ranks_have_been_slow(rig, traces, slow_steps):
    job = Job(traces, 2).run(41)
    began = job.ranks[0].now
    finding = only_finding(rig, job.run(slow_steps, job.everyone(lambda rank: rank.work(30))))
    assert (finding["steps"], finding["everyRank"]) == ([41, 40 + slow_steps], True)
    assert (finding["startNs"], finding["endNs"]) == (EPOCH + began, EPOCH + job.ranks[0].now)


@pytest.mark.parametrize("slow_steps", [2, 9])
def test_a_few_steps_of_13_s_after_ninety_of_10_s_are_slow(rig, traces, slow_steps):
    noise, job = random.Random(3), Job(traces, 2)
    for step in range(90 + slow_steps):
        ms = 12_900 if step >= 90 else 9_900
        job.run(1, job.everyone(lambda rank, ms=ms: rank.work(noise.gauss(ms, 50))))
    assert only_finding(rig, job)["steps"] == [90, 89 + slow_steps]


def test_a_long_run_is_not_compared_with_its_luckiest_stretch(rig, traces):
    noise, job = random.Random(4), Job(traces, 2)
    for step in range(2000):
        level = 5 if 700 <= step < 760 else 25
        job.run(1, transfer_ms=noise.expovariate(1 / level))
    assert why(rig, job.write())["verdict"] == "healthy"


@pytest.mark.parametrize(("later_ms", "verdict"), [(50, "healthy"), (88, "slow")])
def test_a_quick_start_is_no_baseline_if_such_steps_come_again(rig, traces, later_ms, verdict):
    noise, job = random.Random(7), Job(traces, 2)
    for step in range(1500):
        ms = 50 if step < 50 else later_ms if step % 500 >= 400 and step < 1000 else 88
        job.run(1, job.everyone(lambda r, ms=ms: r.work(noise.gauss(ms, 15))))
    assert why(rig, job.write())["verdict"] == verdict


@pytest.mark.parametrize(
    ("more_ms", "transfer_ms", "causes"),
    [
        (0, 90, {"slow-communication"}),
        (65, 90, set()),
        (0, 16, {"slow-communication"}),
        (40, 16, set()),
    ],
)
def test_slower_cpus_are_not_taken_for_a_slow_link(rig, traces, more_ms, transfer_ms, causes):
    noise, job = random.Random(8), Job(traces, 2)
    for step in range(60):
        more = more_ms * (step >= 35)
        work = job.everyone(lambda r, more=more: r.work(noise.uniform(0, 60) + more))
        job.run(1, work, transfer_ms=transfer_ms if step >= 35 else 2)
    assert {f["cause"] for f in why(rig, job.write())["findings"]} - {"more-work"} == causes


@pytest.mark.parametrize(
    ("noise_ms", "more_ms", "is_named"), [(4, 25, False), (4, 70, True), (0, 25, True)]
)
def test_hidden_work_that_a_slower_cpu_would_explain_is_not_blamed(
    rig, traces, noise_ms, more_ms, is_named
):
    noise, job = random.Random(9), Job(traces, 2)
    for step in range(60):
        for rank in job.ranks:
            rank.work(noise.uniform(1, 1 + 2 * noise_ms))
        late = {0: lambda rank: rank.throttled(100), 1: lambda rank: rank.work(more_ms)}
        job.run(1, late if step >= 30 else None)
    assert why(rig, job.write())["named"] == [(0, "cpu-throttled")] + [(1, "more-work")] * is_named


@pytest.mark.parametrize("stall", ["sleeps", "works"])
def test_no_one_rank_is_blamed_while_the_whole_machine_is_slower(rig, traces, stall):
    def run(more_ms):
        noise, job = random.Random(10), Job(traces, 2)
        for step in range(70):
            for rank in job.ranks:
                rank.work(noise.uniform(0, 40) + more_ms * (step >= 40))
            late = {"sleeps": lambda rank: rank.off(20), "works": lambda rank: rank.work(30)}[stall]
            job.run(1, {1: late} if step >= 40 else None)
        return why(rig, job.write())["findings"]

    assert all(finding["everyRank"] for finding in run(50))
    if stall == "sleeps":
        assert [(f["rank"], f["cause"]) for f in run(0)] == [(1, "blocked")]


def test_a_healthy_verdict_says_how_small_a_slowdown_would_have_shown(rig, traces):
    def job(spread_ms, more_ms=0):
        noise, job = random.Random(5), Job(traces, 2)
        for step in range(80):
            more = [0, more_ms * (step >= 40)]
            job.run(
                1, job.everyone(lambda r, m=more: r.work(noise.uniform(0, spread_ms) + m[r.number]))
            )
        return job.write()

    assert why(rig, job(0))["jobs"][0]["detectableShare"] == 0.05
    [noisy] = why(rig, job(12))["jobs"]
    assert (noisy["verdict"], noisy["idealStepNs"]) == ("healthy", noisy["medianStepNs"])
    assert f"{noisy['detectableShare']:.0%} would have shown" in rig.cli("why", job(12)).stdout
    limit_ms = noisy["detectableShare"] * noisy["medianStepNs"] / MS
    assert why(rig, job(12, 1.3 * limit_ms))["named"] == [(1, "more-work")]


def test_unequal_batches_are_an_imbalance_with_the_gain_of_equal_ones(rig, traces):
    def job(is_even):
        noise, job = random.Random(6), Job(traces)
        for _ in range(100):
            ms = [noise.lognormvariate(4, 0.9) for _ in job.ranks]
            ms = [sum(ms) / len(ms)] * len(ms) if is_even else ms
            job.run(1, job.everyone(lambda rank, ms=ms: rank.work(ms[rank.number])))
        return job

    uneven, even = job(False), job(True)
    finding = only_finding(rig, uneven)
    assert (finding["cause"], finding["rank"], finding["everyRank"]) == (
        "load-imbalance",
        None,
        True,
    )
    assert finding["costNs"] == pytest.approx(uneven.ranks[0].now - even.ranks[0].now, rel=0.03)
    assert why(rig, even.write())["verdict"] == "healthy"


def two_stages(traces, last_ms, fault=lambda rank, step: None):
    """Ranks 0 and 1 send four batches each to ranks 2 and 3."""
    job = Job(traces)
    for step in range(60):
        for first, last in zip(job.ranks, job.ranks[2:]):
            link = {"comm_name": f"pp:{first.number}>{last.number}"}
            for batch in range(4):
                first.work(20)
                first.all_reduce(first.now + MS // 50, 4 * step + batch, name="send", **link)
                until = max(first.now, last.now + MS // 50)
                last.all_reduce(until, 4 * step + batch, name="recv", **link)
                last.work(last_ms)
            fault(first, step)
        job.all_reduce()
        job.end_step()
    return job


def test_a_long_stage_is_its_whole_role_and_no_one_rank(rig, traces):
    verdict = why(rig, two_stages(traces, 40).write())
    [finding] = verdict["findings"]
    assert (finding["cause"], finding["rank"], finding["ranks"]) == (
        "stage-imbalance",
        None,
        [2, 3],
    )
    [job] = verdict["jobs"]
    assert job["roles"] == [{"stage": 0, "ranks": [0, 1]}, {"stage": 1, "ranks": [2, 3]}]
    assert job["idealStepNs"] == pytest.approx(151 * MS, rel=0.01)  # five times 30 ms
    assert_mentions(finding["summary"], "+20% (181 ms a step, which would be 151 ms)")


def test_a_stall_in_a_pipelines_idle_time_is_no_finding_until_it_outlasts_that(rig, traces):
    def stalls(ms):
        return lambda rank, step: rank.number == 1 and step >= 30 and rank.throttled(ms)

    assert why(rig, two_stages(traces, 20, stalls(18)).write())["verdict"] == "healthy"
    finding = only_finding(rig, two_stages(traces, 20, stalls(50)))
    assert (finding["rank"], finding["cause"]) == (1, "cpu-throttled")
    assert finding["costNs"] == pytest.approx(30 * 30 * MS, rel=0.01)


def test_work_as_long_as_a_stall_is_no_wait_for_it_where_that_wait_is_marked(rig, traces):
    job = Job(traces, 2)
    first, last = job.ranks
    for step in range(40):
        first.work(30)
        if step >= 20:
            first.throttled(100)
        for sender, receiver in ((first, last), (last, first)):
            link = {"comm_name": f"pp:{sender.number}>{receiver.number}"}
            sender.all_reduce(sender.now + MS // 50, step, name="send", **link)
            receiver.all_reduce(sender.now, step, name="recv", **link)
            receiver.work((130 if step >= 20 else 30) if receiver is last else 1)
        job.all_reduce()
        job.end_step()
    assert sorted(why(rig, job.write())["named"]) == [(0, "cpu-throttled"), (1, "more-work")]


def test_a_slow_group_is_named_with_its_ranks_and_not_with_those_that_wait(rig, traces):
    job = Job(traces)
    for step in range(60):
        for name, ranks in (("left", job.ranks[:2]), ("right", job.ranks[2:])):
            transfer_ms = 31 if name == "right" and step >= 30 else 1
            for rank in ranks:
                rank.all_reduce(rank.now + transfer_ms * MS, step, comm_name=name)
        job.run(1)
    finding = only_finding(rig, job)
    assert (finding["cause"], finding["rank"]) == ("slow-communication", None)
    assert (finding["ranks"], finding["group"]) == ([2, 3], {"name": "right", "ranks": [2, 3]})
    assert finding["costNs"] == pytest.approx(30 * 30 * MS, rel=1e-3)


def test_thousands_of_collectives_a_step_give_the_same_finding(rig, traces):
    job = Job(traces, 2)
    for step in range(24):
        for _ in range(1001):
            job.ranks[0].work(0.1)
            job.ranks[1].work(0.15 if step >= 12 else 0.1)
            job.all_reduce(0.01, spins=True)
        job.end_step()
    chunks = [
        traces.chunk(r.records[at : at + 6000], rank=r.number, pid=r.pid, world_size=2)
        for r in job.ranks
        for at in range(0, len(r.records), 6000)
    ]
    [finding] = why(rig, traces.write(*chunks))["findings"]
    assert (finding["rank"], finding["steps"]) == (1, [12, 23])
    assert finding["costNs"] == pytest.approx(12 * 50 * MS, rel=0.01)


def test_time_that_a_profiler_took_is_the_profilers(rig, traces):
    job = Job(traces).run(30)
    with job.ranks[2].range("trace", "profiler"):
        job.run(20, {2: lambda rank: rank.work(40)})
    finding = only_finding(rig, job.run(30))
    assert (finding["rank"], finding["cause"], finding["steps"]) == (2, "profiler", [30, 49])


def test_a_rank_that_begins_to_sleep_long_after_its_first_fault_has_two(rig, traces):
    def both(rank):
        rank.throttled(40)
        rank.off(30)

    job = Job(traces).run(30).run(60, {1: lambda rank: rank.throttled(40)}).run(60, {1: both})
    found = [(f["rank"], f["cause"], f["steps"][0]) for f in why(rig, job.write())["findings"]]
    assert found == [(1, "cpu-throttled", 30), (1, "blocked", 90)]


def test_a_profiler_excuses_no_other_fault(rig, traces):
    job = Job(traces)
    with job.ranks[2].range("trace", "profiler"):
        job.run(30).run(20, {2: lambda rank: rank.work(40)})
    assert only_finding(rig, job)["cause"] == "more-work"


def test_a_culprit_that_is_another_rank_is_called_that(rig, traces):
    job = Job(traces, 2).run(30)
    job.run(30, {0: lambda rank: rank.preempted(60, job.ranks[1].pid, "python")})
    finding = only_finding(rig, job)
    assert finding["culprit"] == {"pid": 200, "tid": 200, "comm": "python", "rank": 1}
    assert "rank 1 of this job" in finding["evidence"]
    assert "own threads outnumber" in finding["advice"]


SLEEPS_BESIDE_A_SEND = """
    assert rankscope.register(rank=0, timeout=30)
    for step in range(8):
        span = rankscope._native.collective_begin(b"send", b"", b"pp", b"", 0, 0, 0, 0, True, 1)
        time.sleep(0.02)
        threading.Event().wait(0.01)
        rankscope._native.end(span)
        rankscope.step()
    hear()
"""


def test_a_sleep_that_a_rank_chose_is_no_wait_for_its_open_send(rig, traces):
    rig.serve(bpf=True)
    rig.trainer(SLEEPS_BESIDE_A_SEND)
    until(lambda: [trainer.get("step") for trainer in rig.ps()] == [8])
    path = rig.path()
    rig.cli("trace", "--last", "60s", "-o", path)
    steps = [line["parts"] for line in traces.analyze(path, "--tool", "ledger") if "step" in line]
    assert len(steps) >= 6
    assert sum(parts["sleep"] for parts in steps) >= len(steps) * 15 * MS, steps
    assert sum(parts["peerWait"] for parts in steps) >= len(steps) * 7 * MS, steps


@pytest.mark.parametrize(("worker_ms", "is_named"), [(140, True), (90, False), (None, False)])
def test_a_loader_that_a_worse_fault_hides_is_named_if_it_would_be_too_slow(
    rig, traces, worker_ms, is_named
):
    job = Job(traces, 2)
    for step in range(60):
        rank, step_ms = job.ranks[0], 200 if step >= 30 else 100
        asleep_ms = (
            step_ms if worker_ms is None else worker_ms if step >= 30 else 30
        )  # None: it polls
        worker = {"pid": 105, "tid": 105, "comm": "worker", "state": "SLEEPING"}
        woken = rank.now + asleep_ms * MS
        rank.add("off_cpu", rank.now, woken, on_timer=True, **worker)
        rank.add("off_cpu", woken, rank.now + step_ms * MS, **worker)
        with rank.range("next", "dataloader"):
            rank.work(0.01)
        job.run(1, {1: lambda rank, ms=step_ms - 100: ms and rank.throttled(ms)})
    verdict = why(rig, job.write())
    assert verdict["named"] == [(1, "cpu-throttled")] + [(0, "dataloader")] * is_named
    if is_named:
        hidden = verdict["findings"][1]
        assert (hidden["culprit"]["pid"], hidden["gainNs"], hidden["steps"]) == (105, 0, [30, 59])
        assert hidden["costNs"] == pytest.approx(30 * 40 * MS, rel=0.01)
