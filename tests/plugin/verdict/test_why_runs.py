"""Which processes are one job: after an elastic restart, and where two jobs have one name."""

import signal

import pytest

from support.synthetic.jobs import MS, Job
from support.synthetic.traces import why

CONTENTION = {2: lambda rank: rank.preempted(40)}
HOUR_MS = 3_600_000


def simulate(traces, start_ms=0, pids=0, faults=None, world=4):
    job = Job(traces, world)
    for rank in job.ranks:
        rank.pid += pids
        rank.now = rank.step_began = rank.now + start_ms * MS
    return job.run(20).run(30, faults)


def on_two_nodes(job, attempts, skew_ms=0):
    yield from job.chunks(only=[0, 1], host="a", attempt=attempts[0])
    skews = dict.fromkeys(range(4), skew_ms * MS)
    yield from job.chunks(skews, only=[2, 3], host="b", attempt=attempts[1])


def jobs(verdict):
    return [(job["attempt"], job["ranks"], job["verdict"]) for job in verdict["jobs"]]


@pytest.mark.parametrize("skew_ms", [0, 300, 2 * HOUR_MS])
def test_nodes_with_unequal_restart_counts_are_one_job(rig, traces, skew_ms):
    verdict = why(
        rig, traces.write(*on_two_nodes(simulate(traces, faults=CONTENTION), (0, 2), skew_ms))
    )
    assert jobs(verdict) == [(2, 4, "slow")]
    assert [(f["attempt"], f["rank"], f["host"]) for f in verdict["findings"]] == [(2, 2, "b")]


def test_each_restart_is_a_run_of_its_own_whatever_the_counts(rig, traces):
    path = traces.write(
        *on_two_nodes(simulate(traces), (0, 0)),
        *on_two_nodes(simulate(traces, 10_000, 1, CONTENTION), (1, 0)),
        *on_two_nodes(simulate(traces, 20_000, 2), (2, 1)),
    )
    assert jobs(why(rig, path)) == [(0, 4, "healthy"), (1, 4, "slow"), (2, 4, "healthy")]
    tables = rig.cli("analyze", path, "--tool", "ledger").stdout.split("\n\n")
    assert [(table.split(":")[0], len(table.splitlines())) for table in tables] == [
        (f"job demo, attempt {attempt}", 2 + 4) for attempt in range(3)
    ]
    page = rig.path(".html")
    rig.cli("report", path, "-o", page)
    assert all(f"attempt {attempt}, 4 ranks" in page.read_text() for attempt in range(3))


def test_equal_counts_keep_runs_apart_although_a_clock_is_wrong(rig, traces):
    first, second = simulate(traces), simulate(traces, 10_000, 1, CONTENTION)
    path = traces.write(
        *on_two_nodes(first, (0, 0), HOUR_MS), *on_two_nodes(second, (1, 1), HOUR_MS)
    )
    assert jobs(why(rig, path)) == [(0, 4, "healthy"), (1, 4, "slow")]


def test_halves_of_two_runs_are_not_joined(rig, traces):
    first, second = simulate(traces), simulate(traces, 10_000, 1)
    for rank in first.ranks:
        rank.exit()
    chunks = [
        *first.chunks(only=[0, 1], host="a"),
        *second.chunks(only=[2, 3], host="b", attempt=1),
    ]
    assert [job[:2] for job in jobs(why(rig, traces.write(*chunks)))] == [(0, 2), (1, 2)]


def says_to_set_the_name(job):
    return any("RANKSCOPE_JOB" in note for note in job["notes"])


def staggered(traces, faults, world=4):
    """Two jobs whose ranks begin in turn, as they do in a window that cuts both."""
    pair = simulate(traces), simulate(traces, 0, 1, faults, world)
    for job in pair:
        for rank in job.ranks:
            rank.records = [r for r in rank.records if r[1] >= rank.number * 100 * MS]
    return pair


@pytest.mark.parametrize(
    ("other", "world"), [({"container": 7}, 4), ({"host": "n2"}, 4), ({}, 3)], ids=str
)
def test_two_jobs_with_one_name_are_kept_apart_where_that_is_known(rig, traces, other, world):
    good, bad = staggered(traces, CONTENTION, world)
    verdict = why(rig, traces.write(*good.chunks(), *bad.chunks(**other)))
    assert sorted(jobs(verdict)) == sorted([(0, 4, "healthy"), (0, world, "slow")])
    assert verdict["named"] == [(2, "cpu-contention")]
    assert all(map(says_to_set_the_name, verdict["jobs"]))


@pytest.mark.parametrize("spread", [False, True])
def test_ranks_that_may_be_of_either_job_are_not_compared(rig, traces, spread):
    def chunks(job, container):
        return on_two_nodes(job, (0, 0)) if not spread else job.chunks({0: 0}, container=container)

    good, bad = staggered(traces, CONTENTION)
    verdict = why(rig, traces.write(*chunks(good, 1), *chunks(bad, 2)))
    assert (jobs(verdict), verdict["findings"]) == ([(0, 4, "insufficient-data")] * 2, [])
    assert all(map(says_to_set_the_name, verdict["jobs"]))
    bad.ranks[1].exit(signal=signal.SIGSEGV)
    assert why(rig, traces.write(*chunks(good, 1), *chunks(bad, 2)))["named"] == [(1, "died")]


def test_the_pods_of_one_job_may_share_a_host(rig, traces):
    job = simulate(traces)
    pods = [*job.chunks(only=[0, 1], container=1), *job.chunks(only=[2, 3], container=2, attempt=1)]
    verdict = why(rig, traces.write(*pods))
    assert (jobs(verdict), verdict["jobs"][0]["notes"]) == ([(1, 4, "healthy")], [])
