"""The exception that came first, and the loss that was first not finite."""

import pytest

from support.synthetic.code import CodeJob, counter, instant, raises
from support.synthetic.jobs import MS
from support.synthetic.traces import why

TIMED_OUT = ("RuntimeError", "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 6000ms")


def wait(job, ranks, ms, name="all_reduce"):
    for number in ranks:
        rank = job.ranks[number]
        rank.all_reduce(rank.now + ms * MS, job.seq, name=name)


def test_the_first_exception_is_named_though_its_clean_up_hangs_and_peers_exit_first(rig, traces):
    job = CodeJob(traces, world=2).run(20)
    job.ranks[1].work(5)
    began = job.ranks[1].now
    for second in range(6):  # as the sampler sees it
        job.ranks[1].now = began + second * 1000 * MS
        raises(job.ranks[1], "IndexError", "Target 8 is out of bounds.\nmore", "handling")
    job.ranks[1].now = began
    wait(job, [1], 6000, "barrier")
    wait(job, [0], 6000)
    for rank in job.ranks:
        raises(rank, *TIMED_OUT, function="main")
    path = job.end(100, [1, 1]).write()
    [finding] = why(rig, path)["findings"]
    assert (finding["verdict"], finding["cause"], finding["ranks"]) == ("failed", "died", [1])
    assert finding["exception"]["type"] == "IndexError"
    assert finding["exception"]["message"] == "Target 8 is out of bounds.\nmore"
    assert (finding["where"]["function"], finding["where"]["line"]) == ("update", 31)
    assert finding["evidence"].endswith("it raised IndexError: Target 8 is out of bounds.")


def test_a_workers_exception_stands_for_the_one_that_reports_it(rig, traces):
    job = CodeJob(traces, world=2).run(20)
    raises(job.ranks[0], "KeyError", "'label'", "logged", "__getitem__", pid=7, tid=7)
    job.run(2).ranks[0].work(1)
    raises(job.ranks[0], "KeyError", "Caught KeyError in DataLoader worker process 0.")
    [finding] = why(rig, job.end(100, [1, 1]).write())["findings"]
    assert (finding["rank"], finding["exception"]["message"]) == (0, "'label'")
    assert finding["where"]["function"] == "__getitem__"


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("unable to write to file </torch_1_2>: No space left on device (28)", "/dev/shm"),
        ("[Errno 24] Too many open files", "descriptors"),
    ],
)
def test_shared_memory_and_descriptors_that_ran_out_are_named(rig, traces, message, words):
    job = CodeJob(traces, world=2).run(20)
    raises(job.ranks[1], "RuntimeError", message)
    assert words in why(rig, job.end(100, [1, 1]).write())["findings"][0]["advice"]


@pytest.mark.parametrize("source", ["logged", "handling"])
@pytest.mark.parametrize("later_steps", [0, 3])
def test_an_exception_that_the_rank_got_over_explains_no_later_hang(
    rig, traces, source, later_steps
):
    job = CodeJob(traces, world=2).run(20)
    job.ranks[1].work(1)
    raises(job.ranks[1], "OSError", "try again", source)
    job.run(later_steps)
    with job.ranks[1].range("forward"):
        job.ranks[1].work(5)
    job.ranks[1].off(4000, on_lock=True, unfinished=True)
    job.ranks[0].all_reduce(job.ranks[1].now, job.seq, unfinished=True)
    [finding] = why(rig, job.end(0, [None, None]).write())["findings"]
    assert (finding["verdict"], finding["rank"], finding["cause"]) == ("hung", 1, "blocked")
    assert "exception" not in finding


def test_an_exception_after_another_ranks_death_is_a_consequence(rig, traces):
    job = CodeJob(traces, world=2).run(20)
    job.ranks[0].work(10)
    job.ranks[0].end_step(job.step, unfinished=True)
    job.ranks[0].exit(signal=11)
    job.ranks[1].work(50)
    raises(job.ranks[1], "EOFError", "no answer")
    job.ranks[1].end_step(job.step, unfinished=True)
    job.ranks[1].exit(status=1)
    assert why(rig, job.write())["named"] == [(0, "died")]


def loss(job, name, *ranks):
    for number in ranks:
        instant(job.ranks[number], "marker", name=name, domain="loss", id=job.step)
    return job


def test_the_first_loss_that_is_not_finite_is_named_and_not_the_rank_that_noticed(rig, traces):
    job = loss(CodeJob(traces).run(30), "non-finite", 2).run(1)
    loss(job, "non-finite", 0, 1, 3).run(1)
    raises(job.ranks[0], "FloatingPointError", "the loss is nan")
    [finding] = why(rig, job.end(100, [1, 1, 1, 1]).write())["findings"]
    assert (finding["verdict"], finding["cause"], finding["ranks"]) == ("failed", "non-finite", [2])
    assert finding["steps"][0] == 30 and "rank 0, which only noticed" in finding["ruledOut"]


def test_a_loss_that_has_recovered_or_may_yet_is_no_finding(rig, traces):
    job = loss(CodeJob(traces).run(30), "non-finite", 0, 1, 2, 3).run(1)
    assert why(rig, job.write())["verdict"] == "healthy"
    [finding] = why(rig, loss(job.run(1), "diverged", 1).run(1).write())["findings"]
    assert (finding["rank"], finding["everyRank"]) == (None, True)
    assert why(rig, loss(job, "finite", 0, 1, 2, 3).run(5).write())["verdict"] == "healthy"


def test_a_rank_that_ran_out_of_memory_after_growing_in_each_step_has_a_leak(rig, traces):
    job = CodeJob(traces, world=1)
    job.run(60, {0: lambda rank: counter(rank, "resident_bytes", (500 + 12 * job.step) << 20)})
    job.end(10, [None]).ranks[0].exit(signal=9, oom_killed=True)
    [finding] = why(rig, job.write())["findings"]
    assert "grew by 12.0 MiB in every step" in finding["evidence"] and "leak" in finding["advice"]
