"""Steps that are overdue: one rank's save, evaluation or data preparation, and ranks that spin."""

import contextlib
import signal

import pytest

from support.cgroups import cgroup
from support.findings import (
    assert_mentions,
    await_finding,
    has_logged_a_hang,
    logged,
)
from support.metrics import ANY_PORT, fetch, port_of
from support.needs import ROOT, need_torch
from support.rig import until
from support.synthetic.jobs import MS, Job
from support.synthetic.traces import why

OPEN = {"unfinished": True}


def spins(rank, ms):
    rank.work(ms)


def naps(rank, ms):
    for _ in range(ms // 100):
        rank.work(0.1)
        rank.off(99.9)


def saves(rank, ms):
    with rank.range("save", "checkpoint"):
        rank.work(ms)


def spins_in_a_range(rank, ms):
    with rank.range("retry", **OPEN):
        rank.work(ms)


def evaluates(rank, ms):
    for _ in range(ms // 200):
        with rank.range("next", "dataloader"):
            rank.off(120)
        with rank.range("evaluate"):
            rank.work(80)


def writes_files(rank, ms):
    for _ in range(ms // 200):
        rank.work(150)
        rank.off(50, "IO")


def fills_memory(rank, ms):
    for _ in range(ms // 1000):
        rank.spend("sum", 1000, of="KIND_PAGE_FAULT", count=900, total_ns=2 * MS, own_ns=2 * MS)


def waits_for_workers(rank, ms):
    worker = {"pid": rank.pid + 1, "tid": rank.pid + 1}
    for at in range(rank.now, rank.now + ms * MS, 200 * MS):
        rank.add("off_cpu", at + 150 * MS, at + 200 * MS, state="IO", **worker)
    rank.off(ms, on_lock=True, **OPEN)


PAUSES = [
    (saves, "checkpoint"),
    (evaluates, "loader"),
    (writes_files, "working"),
    (fills_memory, "working"),
    (waits_for_workers, "working"),
]


def others_wait(traces, act, steps=20, **collective):
    """Rank 0 acts, and the trace ends while the others wait for it."""
    job = Job(traces).run(steps)
    act(job.ranks[0])
    for rank in job.ranks:
        if rank.number:
            began, end = rank.now, job.ranks[0].now
            rank.all_reduce(end, job.seq, spins=True, **collective, **OPEN)
            rank.add("off_cpu", began, end, state="SLEEPING", **OPEN)
        rank.end_step(steps, **OPEN)
    return job


def all_do(traces, act, ms, world=4):
    job = Job(traces, world).run(20)
    for rank in job.ranks:
        act(rank, ms)
        rank.end_step(20, **OPEN)
    return job


def unsure_note(rig, path):
    verdict = why(rig, path)
    assert (verdict["verdict"], verdict["findings"]) == ("insufficient-data", [])
    return verdict["jobs"][0]["notes"][0]


@pytest.mark.parametrize("world", [1, 4])
@pytest.mark.parametrize(
    ("act", "hung_ms"), [(spins, 31_000), (naps, 2100), (spins_in_a_range, 601_000)]
)
def test_an_overdue_step_is_not_healthy_and_later_hung(rig, traces, world, act, hung_ms):
    assert why(rig, all_do(traces, act, 800, world).write())["verdict"] == "healthy"
    for ms in (1200, hung_ms * 9 // 10):
        assert "overdue" in unsure_note(rig, all_do(traces, act, ms, world).write())
    assert why(rig, all_do(traces, act, hung_ms, world).write())["verdict"] == "hung"


def test_a_step_of_over_ten_minutes_is_no_hang_where_all_are_so_long(rig, traces):
    job = Job(traces)
    job.run(8, job.everyone(lambda rank: rank.work(900_000)))
    for rank in job.ranks:
        rank.work(800_000)
        rank.end_step(job.step, **OPEN)
    assert why(rig, job.write())["verdict"] == "healthy"


def test_an_overdue_step_with_ranges_that_keep_ending_or_a_counter_at_0(rig, traces):
    assert "overdue" in unsure_note(rig, all_do(traces, evaluates, 20_000).write())
    job = Job(traces).run(20)
    for rank in job.ranks:
        rank.work(31_000)
        rank.end_step(0, **OPEN)
    assert why(rig, job.write())["verdict"] == "hung"


def test_a_job_that_works_on_after_its_loop_and_exits_well_is_healthy(rig, traces):
    job = all_do(traces, spins, 20_000)
    for rank in job.ranks:
        rank.exit()
    assert why(rig, job.write())["verdict"] == "healthy"


@pytest.mark.parametrize(("act", "doing"), PAUSES)
def test_one_ranks_pause_is_no_hang_until_ten_minutes_and_no_finding_after(rig, traces, act, doing):
    for wait in ({"name": "barrier"}, {"asynchronous": True}):
        job = others_wait(traces, lambda rank: act(rank, 60_000), **wait)
        assert_mentions(unsure_note(rig, job.write()), "overdue", "60.0 s", "rank 0", doing)
    verdict = why(rig, others_wait(traces, lambda rank: act(rank, 601_000)).write())
    assert (verdict["verdict"], verdict["findings"][0]["rank"]) == ("hung", 0)

    job = Job(traces).run(20).run(1, {0: lambda rank: act(rank, 5000)}).run(20)
    # This one comes after the step's collective, so the others wait in their next step.
    job.all_reduce(100)
    act(job.ranks[0], 5000)
    job.end_step()
    assert why(rig, job.run(20).write())["verdict"] == "healthy"


@pytest.mark.parametrize("act", [saves, evaluates, writes_files])
@pytest.mark.parametrize("from_ms", [30_000, 55_000, 62_050])
def test_a_window_that_begins_inside_a_pause(rig, traces, act, from_ms):
    job = Job(traces).run(20).run(1, {0: lambda rank: (act(rank, 59_800), rank.work(200))}).run(30)
    assert why(rig, job.window(from_ms, 70_000))["verdict"] == "healthy"


def test_data_preparation_before_the_first_step(rig, traces):
    job = others_wait(traces, lambda rank: writes_files(rank, 60_000), steps=0)
    assert_mentions(unsure_note(rig, job.write()), "rank 0", "working")


@pytest.mark.parametrize("in_save", [False, True])
@pytest.mark.parametrize(
    ("state", "cause"), [({"state": "STOPPED"}, "stopped"), ({"on_lock": True}, "blocked")]
)
def test_a_pause_that_turns_into_a_hang_is_called_at_once(rig, traces, in_save, state, cause):
    def act(rank):
        with rank.range("save", "checkpoint", **OPEN) if in_save else contextlib.nullcontext():
            writes_files(rank, 60_000)
            rank.off(1300, **state, **OPEN)

    verdict = why(rig, others_wait(traces, act).write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(0, cause)])


def waits_for_a_worker(rank, ms, state, off_ms):
    """Of each 50 ms, the worker is kept from its CPU for `off_ms`."""
    worker = {"pid": rank.pid + 1, "tid": rank.pid + 1}
    delay = {"run_delay_ns" if state == "PREEMPTED" else "throttled_ns": off_ms * MS}
    for at in range(rank.now, rank.now + ms * MS, 50 * MS):
        rank.add("off_cpu", at, at + off_ms * MS, state=state, **delay, **worker)
    rank.off(ms, **OPEN)


@pytest.mark.parametrize("state", ["PREEMPTED", "THROTTLED"])
def test_a_worker_that_is_kept_from_its_cpu_is_busy(rig, traces, state):
    job = others_wait(traces, lambda rank: waits_for_a_worker(rank, 5000, state, 45))
    assert_mentions(unsure_note(rig, job.write()), "rank 0", "working")

    # One that polls is seldom preempted.
    job = others_wait(traces, lambda rank: waits_for_a_worker(rank, 5000, state, 2))
    verdict = why(rig, job.write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(0, "blocked")])

    def in_loader(rank):
        with rank.range("next", "dataloader", **OPEN):
            waits_for_a_worker(rank, 5000, state, 45)

    verdict = why(rig, others_wait(traces, in_loader).write())
    assert (verdict["verdict"], verdict["findings"][0]["rank"]) == ("hung", 0)


def works_beside_a_hog(rank, ms):
    for _ in range(ms // 100):
        rank.work(30)
        rank.preempted(70)


def works_under_a_quota(rank, ms):
    for _ in range(ms // 100):
        rank.work(30)
        rank.throttled(70)


def waits_for_a_disk(rank, ms):
    for _ in range(ms // 100):
        rank.off(100, "IO")


def waits_for_a_batch(rank, ms):
    with rank.range("next", "dataloader"):
        rank.off(ms)


def waits_for_a_throttled_worker(rank, ms):
    worker = rank.pid + 1
    throttled = {"state": "THROTTLED", "throttled_ns": ms * MS, "pid": worker, "tid": worker}
    rank.add("off_cpu", rank.now, rank.now + ms * MS, **throttled)
    rank.off(ms, waker_pid=worker, waker_tid=worker, waker_comm="worker")


def waits_for_a_worker_that_reads(rank, ms):
    worker = rank.pid + 1
    rank.add("off_cpu", rank.now, rank.now + ms * MS, state="IO", pid=worker, tid=worker)
    rank.off(ms, waker_pid=worker, waker_tid=worker, waker_comm="worker")


def waits_in_another_group(rank, ms):
    rank.all_reduce(rank.now + ms * MS, 0, comm_name="other")


@pytest.mark.parametrize(
    "before",
    [
        works_beside_a_hog,
        works_under_a_quota,
        waits_for_a_disk,
        waits_for_a_batch,
        waits_for_a_throttled_worker,
        waits_for_a_worker_that_reads,
        waits_in_another_group,
    ],
)
def test_a_hang_has_the_cause_of_its_wait_and_not_of_what_came_before(rig, traces, before):
    def act(rank):
        with rank.range("earlier"):
            before(rank, 5000)
        rank.off(2000, on_lock=True, **OPEN)

    verdict = why(rig, others_wait(traces, act).write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(0, "blocked")])
    [finding] = verdict["findings"]
    assert not finding.get("culprit")
    assert_mentions(finding["evidence"], "lock", "2.00 s")
    assert "earlier" not in finding["evidence"]


@pytest.mark.parametrize("before", [waits_for_a_batch, waits_for_a_throttled_worker])
def test_a_hang_that_polls_is_not_blamed_on_an_earlier_wait(rig, traces, before):
    def act(rank):
        with rank.range("earlier"):
            before(rank, 5000)
        naps(rank, 2000)

    verdict = why(rig, others_wait(traces, act).write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(0, "blocked")])
    [finding] = verdict["findings"]
    assert not finding.get("culprit")
    assert "earlier" not in finding["evidence"]


@pytest.mark.parametrize("act", [works_beside_a_hog, works_under_a_quota])
def test_an_endless_loop_has_the_same_cause_on_a_busy_cpu(rig, traces, act):
    alone = why(rig, others_wait(traces, lambda rank: spins(rank, 6000)).write())
    verdict = why(rig, others_wait(traces, lambda rank: act(rank, 6000)).write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", alone["named"])


def test_an_endless_loop_after_a_long_wait_for_a_batch_is_a_hang(rig, traces):
    job = others_wait(traces, lambda rank: (waits_for_a_batch(rank, 5000), spins(rank, 4500)))
    verdict = why(rig, job.write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(0, "more-work")])


def test_a_rank_that_gets_no_cpu_is_hung_for_that(rig, traces):
    verdict = why(rig, others_wait(traces, lambda rank: rank.preempted(6000)).write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(0, "cpu-contention")])


def test_a_spin_or_naps_after_some_work_are_a_hang(rig, traces):
    for act in (
        lambda rank: (fills_memory(rank, 60_000), spins(rank, 4100)),
        lambda rank: naps(rank, 1100),
    ):
        verdict = why(rig, others_wait(traces, act).write())
        assert (verdict["verdict"], verdict["findings"][0]["rank"]) == ("hung", 0)


def test_a_deadlock_beside_a_logger_that_syncs_is_a_hang_and_then_a_stall(rig, traces):
    def act(rank, **fields):
        logger = {"pid": rank.pid, "tid": rank.pid + 1}
        for at in range(rank.now, rank.now + 5000 * MS, 250 * MS):
            rank.add("off_cpu", at + 248 * MS, at + 250 * MS, state="IO", **logger)
        rank.off(5000, on_lock=True, **fields)

    verdict = why(rig, others_wait(traces, lambda rank: act(rank, **OPEN)).write())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(0, "blocked")])
    verdict = why(rig, Job(traces).run(20).run(1, {0: act}).run(20).write())
    assert (verdict["verdict"], verdict["named"]) == ("slow", [(0, "blocked")])


def test_a_save_does_not_excuse_another_rank_that_is_stuck(rig, traces):
    job = Job(traces, 3).run(20)
    saves(job.ranks[0], 5000)
    job.ranks[1].off(5000, on_lock=True, **OPEN)
    job.ranks[2].all_reduce(job.ranks[0].now, job.seq, **OPEN)
    for rank in job.ranks:
        rank.end_step(20, **OPEN)
    [finding] = why(rig, job.write())["findings"]
    assert (finding["verdict"], finding["ranks"], finding["cause"]) == ("hung", [1], "blocked")


def test_a_time_out_that_is_shorter_than_an_evaluation(rig, traces):
    job = Job(traces, 2).run(20)
    evaluates(job.ranks[0], 6400)
    job.ranks[0].exit(signal=signal.SIGTERM)
    job.ranks[1].all_reduce(job.ranks[1].now + 6000 * MS, job.seq, name="barrier")
    job.ranks[1].exit(status=1)
    [finding] = why(rig, job.write())["findings"]
    assert (finding["verdict"], finding["rank"]) == ("failed", 0)
    assert_mentions(finding["evidence"], "rank 1", "6.00 s")
    assert "time-out" in finding["advice"]


# In step 20, rank 0 saves until there is a file `go`, and then deadlocks inside its save.
LIVE = """
    import multiprocessing, socket
    def work():
        real_time(False)
        while not os.path.exists("go"): pass
    def save_and_deadlock():
        with rankscope.range("save", domain="checkpoint"):
            work()
            threading.Event().wait()
    def train(rank, link):
        if str(rank) in os.environ.get("RANKS_HERE", "01"):
            rankscope.register(rank=rank, world_size=2, job="j", timeout=30)
        real_time()
        for step in range(10**6):
            time.sleep(0.02)
            if step == 20 and rank == 0:
                save_and_deadlock()
            with rankscope.collective("barrier", comm_name="dp"):
                link.send(b"x"), link.recv(1)
            rankscope.step()
    for arguments in enumerate(socket.socketpair()):
        multiprocessing.Process(target=train, args=arguments).start()
"""


def waiting_ns(rig):
    return max((trainer["waitingNs"] for trainer in rig.ps()), default=0)


@pytest.mark.slow
def test_the_triggers_log_a_save_only_once_it_has_become_a_hang(rig):
    monitor = rig.serve("--triggers", "hangs", *ANY_PORT, bpf=True)
    rig.trainer(LIVE)
    until(lambda: waiting_ns(rig) > 1.2e9, 30)
    while waiting_ns(rig) < 2.5e9:
        [job] = why(rig)["jobs"]
        assert job["verdict"] != "hung"
        assert 'verdict="hung"' not in fetch(port_of(monitor)).text
    assert_mentions(" ".join(why(rig)["jobs"][0]["notes"]), "rank 0", "checkpoint")
    until(lambda: 'rankscope_job_paused{training_job="j"' in fetch(port_of(monitor)).text, 30)
    assert not has_logged_a_hang(monitor)
    (rig.folder / "go").touch()
    await_finding(lambda: logged(monitor), "hung", 0, "blocked")
    assert "job j is hung" in monitor.log()


# Work that leaves no kernel event, in place of the save.
UNMARKED = {
    "io_bytes": """
    def save_and_deadlock():
        def read():
            with open("/dev/zero", "rb", 0) as file:
                while not os.path.exists("go"): file.read(4096)
        thread = threading.Thread(target=read)
        thread.start(), thread.join()
        threading.Event().wait()
""",
    "worker_cpu_ns": """
    def save_and_deadlock():
        worker = multiprocessing.Process(target=work)
        worker.start(), worker.join()
        threading.Event().wait()
""",
}


@pytest.fixture
def high_priority():
    """A wrapper. A worker's CPU time is recorded only if it gets a third of a CPU."""
    with cgroup("cpu") as group:
        group.set_highest_cpu_weight()
        yield group.wrapper


def assert_hung_only_after_go(rig, monitor):
    until(lambda: waiting_ns(rig) > 1.2e9, 30)
    while waiting_ns(rig) < 3e9:
        assert why(rig)["verdict"] != "hung"
    assert not has_logged_a_hang(monitor)
    (rig.folder / "go").touch()
    await_finding(lambda: logged(monitor), "hung", 0, "blocked")
    assert "job j is hung" in monitor.log()


@pytest.mark.unsanitized
@pytest.mark.parametrize("counter", UNMARKED)
def test_a_wait_for_a_busy_thread_or_worker_is_a_hang_only_once_that_has_stopped(
    rig, high_priority, counter
):
    monitor = rig.serve("--triggers", "hangs", bpf=True)
    rig.trainer(LIVE.replace("    def train(", UNMARKED[counter] + "    def train("), high_priority)
    assert_hung_only_after_go(rig, monitor)
    counters = rig.trace("--last", "1m", "--kinds", "Counter")
    counters = [r for r in counters if r["endNs"] > r["startNs"]]
    assert {(r["rank"], r["name"], r["scope"]) for r in counters} == {(0, counter, "process")}


@pytest.mark.unsanitized
def test_a_wait_for_a_worker_with_a_tenth_of_a_cpu_is_a_hang_only_once_that_has_stopped(rig):
    source = """
    def work_in_group():
        with open(os.environ["GROUP"], "w") as members: members.write("0")
        work()
    """ + UNMARKED["worker_cpu_ns"].replace("target=work", "target=work_in_group")
    monitor = rig.serve("--triggers", "hangs", bpf=True)
    with cgroup("cpu") as group:
        group.limit_cpu(10_000, 100_000)
        rig.trainer(
            LIVE.replace("    def train(", source + "    def train("),
            env={"GROUP": str(group.path / "cgroup.procs")},
        )
        assert_hung_only_after_go(rig, monitor)


@pytest.mark.unsanitized
def test_a_node_that_waits_for_another_does_not_log_a_hang(rig):
    monitor = rig.serve("--triggers", "hangs")
    rig.trainer(LIVE, env={"RANKS_HERE": "1"})
    until(lambda: "warning: job j " in monitor.log(), 30)
    assert "other nodes" in monitor.log()
    assert not has_logged_a_hang(monitor)


@pytest.mark.unsanitized
def test_top_and_why_do_not_call_a_live_job_that_spins_healthy(rig):
    rig.serve(bpf=True)
    rig.trainer("""
        rankscope.register(timeout=30)
        for _ in range(8): time.sleep(0.02), rankscope.step()
        spin(1.1), say(), spin(60)
    """).hear()
    [job] = why(rig)["jobs"]
    assert job["verdict"] != "healthy"
    assert "overdue" in job["notes"][0]
    assert "healthy" not in rig.cli("top", "--once").stdout


@pytest.mark.unsanitized
def test_pytorch_saves_evaluates_and_prepares_data_on_rank_0(rig, bpf):
    rig.env.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torchrun = need_torch().with_name("torchrun")
    script = ROOT / "tests/torch/lone_pauses.py"
    result = rig.run([torchrun, "--nproc-per-node", "2", "--master-addr", "127.0.0.1", script])
    assert "hung" not in result.stderr.lower()
    # A busy machine may slow the other steps, but by far less than a pause.
    findings = why(rig, result.path)["findings"]
    own = [f for f in findings if f["cause"] != "cpu-contention"]
    assert [f for f in own if f["verdict"] != "slow" or f["costNs"] > 1e9] == []
