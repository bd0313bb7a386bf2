"""Hangs across groups: several roots, mismatches, deadlocks, and groups that never form."""

import collections
import random
import signal
from typing import NamedTuple

import pytest

from support.findings import assert_mentions
from support.needs import ROOT, need_torch
from support.synthetic.jobs import MS, Job
from support.synthetic.traces import span, why

OPEN = {"unfinished": True}
STEPS, HANG_MS = 12, 5000


class Call(NamedTuple):
    group: str
    members: tuple
    name: str = "all_reduce"  # "send" is a receive on the second member
    count: int = 64
    data_type: str = "FP32"


def mesh(tp, pp, dp):
    """A step's calls. A rank is (stage * dp + replica) * tp + shard."""
    world = range(tp * pp * dp)

    def layers(stage):
        firsts = range(stage * dp * tp, (stage + 1) * dp * tp, tp)
        return 2 * [Call(f"tp{first}", tuple(range(first, first + tp))) for first in firsts]

    def messages(stage, to):
        ranks = range(stage * dp * tp, (stage + 1) * dp * tp) if 0 <= to < pp else ()
        pairs = [(rank, rank + (to - stage) * dp * tp) for rank in ranks]
        return [Call(f"pp:{a}>{b}", (a, b), "send") for a, b in pairs]

    calls = []
    for stage in range(pp):
        calls += layers(stage) + messages(stage, stage + 1)
    for stage in reversed(range(pp)):
        calls += layers(stage) + messages(stage, stage - 1)
    for first in (rank for rank in world if rank % (dp * tp) < tp):
        calls.append(Call(f"dp{first}", tuple(range(first, first + dp * tp, tp))))
    return [*calls, Call("world", tuple(world), count=1)]


class Grid:
    """A job whose step is a list of calls. With `queue`, a host runs that many calls ahead."""

    def __init__(self, traces, calls, queue=0, declares=True, steps=STEPS):
        self.job = Job(traces, 1 + max(max(call.members) for call in calls))
        self.ranks, self.queue = self.job.ranks, queue
        self.programs = [[c for c in calls if r.number in c.members] for r in self.ranks]
        self.seqs = collections.Counter()
        for rank, program in zip(self.ranks, self.programs):
            for group, members in dict(c[:2] for c in program if c.name != "send").items():
                if declares:
                    declare(rank, group, members)
        self.run(steps)

    def enter(self, rank, call, ms, **fields):
        seq = self.seqs[rank.number, call.group]
        self.seqs[rank.number, call.group] += 1
        name = call.name
        if name == "send":
            is_receiver = rank.number == call.members[1]
            name, fields["peer"] = "recv" if is_receiver else name, call.members[not is_receiver]
        sizes = {"count": call.count, "data_type": call.data_type}
        rank.spend("communication", ms, name=name, comm_name=call.group, seq=seq, **sizes, **fields)

    def run(self, steps, programs=None):
        for _ in range(steps):
            for rank in self.ranks:
                for call in (programs or {}).get(rank.number, self.programs[rank.number]):
                    self.enter(rank, call, 0.1)
                rank.now = rank.step_began + 100 * MS
            self.job.end_step()
        return self

    def count_completed(self, programs):
        done = [0] * len(programs)
        has_moved = True
        while has_moved:
            has_moved = False
            heads = [program[count : count + 1] for program, count in zip(programs, done)]
            for call in {head[0] for head in heads if head}:
                if all(heads[member] == [call] for member in call.members):
                    has_moved = True
                    for member in call.members:
                        done[member] += 1
        return done

    def hang(self, programs=None, acts=None, time_out=False):
        """Some ranks have other `programs` in the last step, and do `acts` at the end of them."""
        programs = [(programs or {}).get(r.number, self.programs[r.number]) for r in self.ranks]
        counts = self.count_completed(programs)
        self.stuck = set()
        for rank, program, done in zip(self.ranks, programs, counts):
            act = (acts or {}).get(rank.number) if done == len(program) else None
            for call in program[: done + self.queue]:
                self.enter(rank, call, 0.1)
            if act:
                self.stuck.add(rank.number)
                act(rank)
            elif self.queue or done == len(program):
                rank.work(HANG_MS)
            else:
                self.enter(rank, program[done], HANG_MS, unfinished=not time_out)
            rank.end_step(self.job.step, **OPEN)
            if time_out and not act:
                rank.exit(**({"signal": signal.SIGABRT} if self.queue else {"status": 1}))
        return self


def declare(rank, name, members):
    rank.records.append(span("group", rank.now, rank.now, comm_name=name, ranks=members))


def findings(rig, job, **options):
    found = why(rig, job.write(**options))["findings"]
    return [finding for finding in found if finding["verdict"] != "slow"]


def named(finding):
    return finding["verdict"], finding["cause"], finding["rank"], finding["ranks"]


def locks(rank):
    rank.off(HANG_MS, on_lock=True, **OPEN)


def reads(rank):
    rank.off(HANG_MS, "IO", **OPEN)


def sleeps(rank):
    rank.off(HANG_MS, on_timer=True, **OPEN)


def spins(rank):
    rank.work(HANG_MS)


@pytest.mark.parametrize("time_out", [False, True])
@pytest.mark.parametrize("queue", [0, 1, 3])
@pytest.mark.parametrize("layout", [(4, 2, 2), (2, 4, 2)])
def test_the_ranks_that_stopped_are_named_and_none_that_only_waits(
    rig, traces, layout, queue, time_out
):
    rng = random.Random(f"{layout}{queue}{time_out}")
    for _ in range(6):
        grid = Grid(traces, mesh(*layout), queue)
        faulty = rng.sample(range(16), 2)
        cut = {r: grid.programs[r][: rng.randrange(len(grid.programs[r]) - 1)] for r in faulty}
        grid.hang(cut, dict(zip(faulty, (locks, reads))), time_out)
        skews = {rank: rng.randrange(10**10) for rank in range(16)}
        causes = dict(zip(faulty, ("blocked", "io-wait")))
        found = {f["rank"]: named(f) for f in findings(rig, grid.job, skews=skews)}
        assert found == {rank: ("hung", causes[rank], rank, [rank]) for rank in found}
        # A lock behind queued calls looks like a wait for the device.
        certain = grid.stuck - ({faulty[0]} if queue else set())
        assert found
        assert certain <= set(found) <= grid.stuck


@pytest.mark.parametrize("act", [locks, sleeps])
def test_a_stuck_rank_is_named_before_any_peer_has_come_to_wait_for_it(rig, traces, act):
    calls = [Call("a", (0, 1)), Call("b", (1, 2)), Call("c", (2, 3))]
    grid = Grid(traces, calls).hang({0: [], 3: []}, {0: reads, 3: act})
    assert sorted(map(named, findings(rig, grid.job))) == [
        ("hung", "blocked", 3, [3]),
        ("hung", "io-wait", 0, [0]),
    ]


def test_roots_with_one_cause_share_a_finding_that_counts_who_waits(rig, traces):
    grid = Grid(traces, mesh(4, 2, 2))
    grid.hang({rank: grid.programs[rank][:1] for rank in (9, 14)}, {9: locks, 14: locks})
    [finding] = findings(rig, grid.job)
    assert (finding["cause"], finding["ranks"]) == ("blocked", [9, 14])
    assert_mentions(finding["who"], "8 rank(s) wait directly", "6 through them")


def test_without_group_records_the_members_are_those_seen(rig, traces):
    grid = Grid(traces, mesh(2, 2, 2), declares=False).hang({5: []}, {5: spins})
    assert [named(f) for f in findings(rig, grid.job)] == [("hung", "more-work", 5, [5])]


def test_groups_with_one_name_are_told_apart_by_their_members(rig, traces):
    calls = [Call("tp", (0, 1)), Call("tp", (2, 3), count=8), Call("tp", (2, 3), count=9)]
    grid = Grid(traces, [*calls, Call("world", (0, 1, 2, 3))]).hang({3: []}, {3: locks})
    assert [named(f) for f in findings(rig, grid.job)] == [("hung", "blocked", 3, [3])]


def test_members_that_are_not_in_the_data_are_named_as_absent(rig, traces):
    grid = Grid(traces, mesh(4, 1, 2)).hang({3: []}, {3: locks})
    [finding] = findings(rig, grid.job, only=[0, 1, 4, 5])
    assert named(finding) == ("hung", "unknown", None, [])
    assert finding["group"] == {"name": "tp0", "ranks": [0, 1, 2, 3]}
    assert "ranks 2 and 3 of 8" in finding["evidence"]


def test_a_save_that_others_wait_for_through_a_chain_is_no_hang(rig, traces):
    def saves(rank):
        with rank.range("save", "checkpoint", **OPEN):
            rank.work(HANG_MS)

    for queue in (0, 2):
        grid = Grid(traces, mesh(2, 2, 2), queue).hang({0: []}, {0: saves})
        assert findings(rig, grid.job) == []


def world_call(size, **changes):
    return Call("world", tuple(range(size)))._replace(**changes)


@pytest.mark.parametrize("time_out", [False, True])
@pytest.mark.parametrize("queue", [0, 2])
@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "all_gather"}, "all_gather of 64 FP32"),
        ({"count": 8}, "all_reduce of 8 FP32"),
        ({"data_type": "FP16"}, "all_reduce of 64 FP16"),
    ],
)
def test_the_odd_call_of_a_mismatch(rig, traces, change, words, size, queue, time_out):
    grid = Grid(traces, 3 * [world_call(size)], queue)
    grid.hang({1: [world_call(size), world_call(size, **change)]}, time_out=time_out)
    [finding] = findings(rig, grid.job)
    assert named(finding) == ("hung", "collective-mismatch", 1, [1])
    assert finding["group"] == {"name": "world", "ranks": list(range(size))}
    assert_mentions(finding["evidence"], f"rank 1 called {words}", "all_reduce of 64 FP32")
    assert_mentions(finding["evidence"], "tid 100", "tid 200")


def test_a_mismatch_in_one_group_is_not_blamed_on_those_that_wait_for_it(rig, traces):
    for queue in (0, 2):
        grid = Grid(traces, mesh(4, 2, 2), queue)
        grid.hang({6: [grid.programs[6][0]._replace(name="barrier", count=0)]})
        [finding] = findings(rig, grid.job)
        assert named(finding) == ("hung", "collective-mismatch", 6, [6])


def test_a_mismatch_behind_a_long_queue(rig, traces):
    grid = Grid(traces, 30 * [world_call(3)], 30).hang({2: [world_call(3, name="barrier")]})
    assert [named(f) for f in findings(rig, grid.job)] == [("hung", "collective-mismatch", 2, [2])]


def test_an_abort_that_only_the_agent_saw(rig, traces):
    grid = Grid(traces, [world_call(2)])
    for rank, count in zip(grid.ranks, (64, 128)):
        grid.enter(rank, world_call(2, count=count), 2)
    [finding] = findings(rig, grid.job, scheduler_since_unix_ns=0)
    assert named(finding) == ("failed", "collective-mismatch", 1, [1])


def test_a_backend_that_aborts_on_a_mismatch(rig, traces):
    grid = Grid(traces, [world_call(2)])
    for rank, count, how in zip(grid.ranks, (64, 128), ({"signal": 6}, {"status": 1})):
        grid.enter(rank, world_call(2, count=count), 2 + rank.number, unfinished=not rank.number)
        rank.end_step(STEPS, **OPEN)
        rank.exit(**how)
    [finding] = findings(rig, grid.job)
    assert named(finding) == ("failed", "collective-mismatch", 1, [1])


@pytest.mark.parametrize("cause", ["collective-mismatch", "deadlock"])
def test_ranks_that_have_timed_out_and_whose_exits_are_not_seen(rig, traces, cause):
    calls = [Call(name, (0, 1)) for name in "ab"]
    grid = Grid(traces, calls)
    odd = calls[1] if cause == "deadlock" else calls[0]._replace(name="barrier")
    for rank, call in zip(grid.ranks, (calls[0], odd)):
        grid.enter(rank, call, HANG_MS)
    [finding] = findings(rig, grid.job, scheduler_since_unix_ns=0)
    assert named(finding)[:3] == ("hung", cause, 1)


def test_with_no_earlier_steps_neither_of_two_is_the_odd_one(rig, traces):
    grid = Grid(traces, [world_call(2)], steps=0)
    grid.hang({1: [world_call(2, count=8)]}, time_out=True)
    [finding] = findings(rig, grid.job)
    assert named(finding) == ("hung", "collective-mismatch", None, [0, 1])


def test_the_rank_that_leaves_out_a_periodic_call_is_the_odd_one(rig, traces):
    logged = [world_call(2, name="all_gather"), world_call(2)]
    grid = Grid(traces, [world_call(2)], steps=4)
    for _ in range(3):
        grid.run(1, {0: logged, 1: logged}).run(4)
    [finding] = findings(rig, grid.hang({0: logged}).job)
    assert named(finding) == ("hung", "collective-mismatch", 1, [1])


def test_sizes_that_may_differ_are_no_mismatch(rig, traces):
    grid = Grid(traces, [world_call(3, name="all_to_all"), world_call(3)])
    for name in ("all_to_all", "all_gather"):
        grid.run(1, {r: [world_call(3, name=name, count=r + 1), world_call(3)] for r in range(3)})
    grid.hang({2: []}, {2: locks})
    assert [named(f) for f in findings(rig, grid.job)] == [("hung", "blocked", 2, [2])]


@pytest.mark.parametrize(("count", "words"), [(2, "an extra"), (0, "left out")])
def test_wrong_calls_that_were_paired_until_a_rank_left(rig, traces, count, words):
    grid = Grid(traces, [world_call(2)]).run(1, {1: count * [world_call(2)]}).run(10)
    gone, waiter = grid.ranks if count else reversed(grid.ranks)
    gone.exit()
    # The trace has its last call as ended, as the calls of a device are.
    waiter.work(HANG_MS)
    waiter.end_step(grid.job.step, **OPEN)
    [finding] = findings(rig, grid.job)
    assert named(finding) == ("hung", "collective-mismatch", 1, [1])
    assert_mentions(finding["evidence"], f"step {STEPS}", words)


def test_a_rank_that_ends_its_step_without_the_call_that_others_wait_in(rig, traces):
    grads, loss = Call("grads", (0, 1)), Call("loss", (0, 1), count=1)
    grid = Grid(traces, [grads, loss])
    waiter, skipper = grid.ranks
    with waiter.range("backward", **OPEN):
        waiter.work(50)
        grid.enter(waiter, grads, HANG_MS, **OPEN)
    waiter.end_step(STEPS, **OPEN)
    with skipper.range("backward"):
        skipper.work(50)
    grid.enter(skipper, loss, HANG_MS, **OPEN)
    skipper.end_step(STEPS, **OPEN)
    [finding] = findings(rig, grid.job)
    assert named(finding) == ("hung", "collective-mismatch", 1, [1])
    assert "find_unused_parameters" in finding["advice"]


@pytest.mark.parametrize("time_out", [False, True])
@pytest.mark.parametrize(("size", "ranks"), [(2, [0, 1]), (4, [1])])
def test_two_groups_that_are_entered_in_opposite_orders(rig, traces, size, ranks, time_out):
    calls = [Call(name, tuple(range(size))) for name in "ab"]
    grid = Grid(traces, calls).hang({1: calls[::-1]}, time_out=time_out)
    [finding] = findings(rig, grid.job)
    assert named(finding) == ("hung", "deadlock", 1, ranks)
    assert_mentions(finding["evidence"], 'all_reduce 12 of "a"', 'all_reduce 12 of "b"')


@pytest.mark.parametrize("time_out", [False, True])
def test_two_sends_and_not_the_ranks_that_wait_for_them(rig, traces, time_out):
    there, back = Call("1>2", (1, 2), "send"), Call("2>1", (2, 1), "send")
    grid = Grid(traces, [there, back, world_call(4)]).hang({2: [back, there]}, time_out=time_out)
    [finding] = findings(rig, grid.job)
    assert named(finding) == ("hung", "deadlock", 2, [1, 2])
    assert_mentions(finding["evidence"], "send to rank 2", "send to rank 1")


@pytest.mark.parametrize("time_out", [False, True])
def test_two_sends_in_the_first_step(rig, traces, time_out):
    there, back = Call("0>1", (0, 1), "send"), Call("1>0", (1, 0), "send")
    grid = Grid(traces, [there, back], steps=0)
    for rank, call in zip(grid.ranks, (there, back)):
        grid.enter(rank, call, 3 * HANG_MS, unfinished=not time_out)
        rank.end_step(0, **OPEN)
        if time_out:
            rank.exit(status=1)
    assert [named(f) for f in findings(rig, grid.job)] == [("hung", "deadlock", None, [0, 1])]


def test_a_deadlock_and_a_stuck_rank_at_once(rig, traces):
    a, b = Call("a", (0, 1)), Call("b", (0, 1))
    grid = Grid(traces, [a, b, Call("c", (2, 3)), world_call(4)]).hang(
        {1: [b, a], 3: []}, {3: reads}
    )
    assert sorted(map(named, findings(rig, grid.job))) == [
        ("hung", "deadlock", 1, [0, 1]),
        ("hung", "io-wait", 3, [3]),
    ]


def test_a_rank_that_sleeps_beside_a_posted_receive_is_in_no_deadlock(rig, traces):
    there, back = Call("0>1", (0, 1), "send"), Call("1>0", (1, 0), "send")
    grid = Grid(traces, [there, back])
    for rank, call in zip(grid.ranks, (back, there)):
        rank.add(
            "off_cpu",
            rank.now,
            rank.now + HANG_MS * MS,
            state="SLEEPING",
            on_lock=bool(rank.number),
            **OPEN,
        )
        grid.enter(rank, call, HANG_MS, asynchronous=True, **OPEN)
        rank.end_step(STEPS, **OPEN)
    assert [named(f) for f in findings(rig, grid.job)] == [("hung", "blocked", 0, [0])]


def test_a_rank_that_is_stuck_before_it_collects_a_result(rig, traces):
    scatter = Call("shards", (0, 1), "reduce_scatter")
    grid = Grid(traces, [scatter, world_call(2)])
    stuck, waiter = grid.ranks
    began = stuck.now
    grid.enter(stuck, scatter, HANG_MS, asynchronous=True, **OPEN)
    stuck.add("off_cpu", began, stuck.now, state="SLEEPING", on_lock=True, **OPEN)
    grid.enter(waiter, scatter, 1, asynchronous=True)
    grid.enter(waiter, world_call(2), HANG_MS, **OPEN)
    for rank in grid.ranks:
        rank.end_step(STEPS, **OPEN)
    assert [named(f) for f in findings(rig, grid.job)] == [("hung", "blocked", 0, [0])]


def test_a_barrier_in_the_clean_up_after_a_time_out_is_no_mismatch(rig, traces):
    pair = Call("tp", (2, 3))
    grid = Grid(traces, [pair, world_call(4)])
    for rank in grid.ranks[:2]:
        grid.enter(rank, world_call(4), HANG_MS, **OPEN)
    grid.enter(grid.ranks[2], pair, HANG_MS - 300)
    grid.enter(grid.ranks[2], world_call(4, name="barrier"), 300, **OPEN)
    locks(grid.ranks[3])
    for rank in grid.ranks:
        rank.end_step(STEPS, **OPEN)
    assert [named(f) for f in findings(rig, grid.job)] == [("hung", "blocked", 3, [3])]


@pytest.mark.parametrize(
    ("comes_ms", "teardown_ms", "expected"),
    [
        (6000, 0, ("hung", "blocked", 1)),
        (6000, 12_000, ("hung", "blocked", 1)),
        (4000, 0, ("failed", "died", 0)),
    ],
)
def test_a_rank_that_comes_after_the_time_out_or_just_in_time(
    rig, traces, comes_ms, teardown_ms, expected
):
    grid = Grid(traces, [world_call(2)])
    first, late = grid.ranks
    grid.enter(first, world_call(2), 4001)
    first.work(teardown_ms)
    late.off(comes_ms, on_lock=True)
    grid.enter(late, world_call(2), 1)
    late.work(7000)
    for rank in grid.ranks:
        rank.end_step(STEPS, **OPEN)
        rank.exit(status=1)
    [finding] = findings(rig, grid.job, skews={0: 0, 1: 10**10})
    assert named(finding)[:3] == expected


def makes_group(rank, name, size, ms, seq=0, **fields):
    declare(rank, name, range(size))
    rank.spend("communication", ms, name=name, comm_name=name, seq=seq, **fields)


@pytest.mark.parametrize(("ms", "time_out"), [(12_000, False), (14_000, True), (4000, True)])
def test_ranks_that_never_came_to_init_process_group(rig, traces, ms, time_out):
    job = Job(traces, 2)
    for rank in job.ranks:
        makes_group(rank, "init_process_group", 4, ms, unfinished=not time_out)
        rank.end_step(0, **OPEN)
        if time_out:
            rank.exit(status=1)
    [finding] = findings(rig, job)
    assert named(finding) == ("hung", "blocked", None, [2, 3])
    assert_mentions(finding["summary"], "init_process_group")
    assert_mentions(finding["evidence"], "ranks 2 and 3 of 4 never came")


def test_an_error_after_a_slow_start_is_no_hang(rig, traces):
    job = Job(traces, 2)
    for rank in job.ranks:
        makes_group(rank, "init_process_group", 4, 14_000)
        declare(rank, "0", range(4))
        rank.work(100)
        rank.end_step(0, **OPEN)
        rank.exit(status=1)
    assert [finding["cause"] for finding in findings(rig, job)] == ["died"]


@pytest.mark.parametrize(
    ("ms", "only", "ranks"), [(8000, [0], []), (30_000, None, []), (45_000, None, [[1]])]
)
def test_a_rank_that_starts_late_is_given_time(rig, traces, ms, only, ranks):
    job = Job(traces, 2)
    makes_group(job.ranks[0], "init_process_group", 2, ms, **OPEN)
    job.ranks[0].end_step(0, **OPEN)
    job.ranks[1].off(ms, **OPEN)
    assert [finding["ranks"] for finding in findings(rig, job, only=only)] == ranks


@pytest.mark.parametrize("time_out", [False, True])
@pytest.mark.parametrize("size", [2, 3])
def test_a_group_that_not_every_rank_has_made(rig, traces, size, time_out):
    job = Job(traces, size)
    makes_group(job.ranks[0], "new_group", size, 1)
    job.run(STEPS)
    for rank in job.ranks:
        makes_group(rank, "new_group", size, HANG_MS, int(not rank.number), unfinished=not time_out)
        rank.end_step(STEPS, **OPEN)
        if time_out:
            rank.exit(status=1)
    [finding] = findings(rig, job)
    assert named(finding) == ("hung", "collective-mismatch", 0, [0] if size > 2 else [0, 1])
    assert "new_group on every rank" in finding["advice"]


@pytest.mark.unsanitized
def test_pytorch_jobs_that_time_out_or_abort(rig, bpf):
    rig.env.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    result = rig.run([need_torch(), ROOT / "tests/torch/hangs.py", rig.folder])
    found = [f for f in why(rig, result.path)["findings"] if f["verdict"] != "slow"]
    assert sorted((f["job"], f["cause"], f["rank"], f["ranks"]) for f in found) == [
        ("crossed_sends", "deadlock", 1, [0, 1]),
        ("lone_gather", "collective-mismatch", 1, [1]),
        ("other_size", "collective-mismatch", 1, [1]),
        ("stuck_in_mesh", "blocked", 3, [3]),
    ]
    assert {f["verdict"] for f in found if f["job"] != "other_size"} == {"hung"}
