"""A trace gets the same findings from its file as from its rows in ClickHouse."""

import subprocess

import pytest

from support.synthetic.jobs import MS, Job
from support.synthetic.timed_devices import TimedJob
from support.synthetic.traces import span, why

OPEN = {"unfinished": True}
SHARDS, ODD = 4, 6
FIELDS = "verdict", "rank", "ranks", "cause", "steps", "culprit", "group"


def reduce_in(job, name, ranks):
    until = max(rank.now for rank in ranks) + MS
    for rank in ranks:
        rank.all_reduce(until, job.step, comm_name=name)


def groups_of(job):
    """Rows of four ranks, and then columns."""
    rows = {f"tp{at}": job.ranks[at : at + SHARDS] for at in range(0, len(job.ranks), SHARDS)}
    return rows | {f"dp{at}": job.ranks[at::SHARDS] for at in range(SHARDS)}


def run(job, steps, fault=lambda rank: None):
    for _ in range(steps):
        for rank in job.ranks:
            rank.work(98)
        fault(job.ranks[ODD])
        for name, ranks in groups_of(job).items():
            reduce_in(job, name, ranks)
        job.end_step()


def stand_still(job, stuck):
    """One rank's row waits for it, and the other rows wait for that one, in their columns."""
    end = job.ranks[0].now + 20_000 * MS
    for rank in job.ranks:
        rank.work(98)
    for name, ranks in groups_of(job).items():
        if name.startswith("tp") and job.ranks[ODD] not in ranks:
            reduce_in(job, name, ranks)
            continue
        for rank in ranks:
            if rank.number == ODD and rank.now < end:
                stuck(rank, name, end)
            elif rank.now < end:
                rank.all_reduce(end, job.step, comm_name=name, **OPEN)
    for rank in job.ranks:
        rank.end_step(job.step, **OPEN)


def healthy(job):
    run(job, 10)


def slow(job):
    run(job, 10, lambda rank: rank.preempted(40))


def stopped(job):
    """Most of its step was work, so only its latest wait shows what it does."""

    def stuck(rank, _, end):
        rank.work(12_000)
        rank.off((end - rank.now) / MS, "STOPPED", **OPEN)

    stand_still(job, stuck)


def mismatched(job):
    def stuck(rank, group, end):
        rank.all_reduce(end, job.step, comm_name=group, name="broadcast", **OPEN)

    stand_still(job, stuck)


def store(rig, clickhouse, path):
    database = clickhouse.new_database()
    for table in "steps", "standstills":
        argv = [rig.prefix / "tests/programs/rows_of_trace", path, table]
        columns, rows = subprocess.check_output(argv).split(b"\n", 1)
        if rows:
            insert = f"INSERT INTO {table} ({columns.decode()}) FORMAT RowBinary"
            clickhouse.query(insert, rows, database=database)
    return database


@pytest.mark.unsanitized
@pytest.mark.parametrize("world", [8, 96])
@pytest.mark.parametrize(
    ("times_collectives", "fault", "named"),
    [
        (True, "slow", [(ODD, "slow-device")]),
        (False, "slow", [(ODD, "slow-device")]),
        (True, "stuck", [(ODD, "slow-device")]),
        (False, "absent", [(ODD, "blocked")]),
    ],
)
def test_timed_devices_get_the_same_findings(
    rig, traces, clickhouse, world, times_collectives, fault, named
):
    job = TimedJob(traces, world, times_collectives=times_collectives).run(20)
    if fault == "slow":
        job.speeds[ODD] = 1.5
        job.run(20)
    else:
        job.hang(**{fault: [ODD]})
    path = job.write()
    where = ["--clickhouse", clickhouse.url, "--clickhouse-database", store(rig, clickhouse, path)]
    assert why(rig, path)["named"] == named
    assert why(rig, "--job", "demo", *where)["named"] == named


@pytest.mark.unsanitized
@pytest.mark.parametrize("world", [8, 96])
@pytest.mark.parametrize(
    ("ending", "outcome", "named"),
    [
        (healthy, "healthy", []),
        (slow, "slow", [(ODD, "cpu-contention")]),
        (stopped, "hung", [(ODD, "stopped")]),
        (mismatched, "hung", [(ODD, "collective-mismatch")]),
    ],
)
def test_the_findings_are_the_same(rig, traces, clickhouse, world, ending, outcome, named):
    job = Job(traces, world)
    for name, ranks in groups_of(job).items():
        for rank in ranks:
            members = [member.number for member in ranks]
            rank.records.append(span("group", MS, MS, comm_name=name, ranks=members))
    run(job, 20)
    ending(job)
    path = job.write()
    database = store(rig, clickhouse, path)
    members = "SELECT DISTINCT group_members FROM steps WHERE rank = 6"
    assert clickhouse.query(members, database=database) == f"['2-{world - 2}/4','4-7']"

    where = ["--clickhouse", clickhouse.url, "--clickhouse-database", database]
    stored, filed = why(rig, "--job", "demo", *where), why(rig, path)
    assert (filed["verdict"], filed["named"]) == (outcome, named)
    assert (stored["verdict"], stored["named"]) == (outcome, named)
    assert (stored["jobs"][0]["ranks"], stored["jobs"][0]["worldSize"]) == (world, world)
    assert any("sums" in note for note in stored["jobs"][0]["notes"]) == (world > 64)
    assert not any("no step" in note for note in stored["jobs"][0]["notes"])
    for ours, theirs in zip(stored["findings"], filed["findings"]):
        assert [ours.get(field) for field in FIELDS] == [theirs.get(field) for field in FIELDS]
        assert ours["costNs"] == pytest.approx(theirs["costNs"], rel=0.01)
        assert ours["who"] == theirs["who"]
        if outcome == "hung" or world <= 64:
            assert ours["evidence"] == theirs["evidence"]
