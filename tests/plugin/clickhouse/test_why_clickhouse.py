"""`why --clickhouse` on a real job, and on made-up rows of more ranks than it reads in full."""

import pytest

from support.findings import (
    assert_mentions,
    await_finding,
)
from support.fleet_rows import DATA, GC, MS, PEERS, SLEEP, WORK, GridJob, MadeUpJob
from support.synthetic.traces import why

WORLD = 256
HOURS = "(intDiv(r, 8) % 5 - 3) * 3600000000000"


def notes(verdict):
    return "\n".join(verdict["jobs"][0]["notes"])


@pytest.mark.unsanitized
def test_one_straggler_is_named_with_its_culprit_whatever_the_clocks(rig, any_clickhouse):
    job = MadeUpJob(any_clickhouse, WORLD, name="it's \\ a job")
    job.skew = HOURS
    verdict = why(rig, *job.run(20).run(30, "r = 203", ms=180).arguments())
    [finding] = verdict["findings"]
    assert (finding["rank"], finding["host"], finding["cause"]) == (203, "n25", "cpu-contention")
    assert (finding["culprit"]["comm"], finding["steps"]) == ("fluent-bit", [20, 49])
    assert finding["costNs"] / MS == pytest.approx(30 * 180, rel=0.02)
    assert (verdict["jobs"][0]["ranks"], verdict["jobs"][0]["worldSize"]) == (WORLD, WORLD)


@pytest.mark.unsanitized
def test_a_straggler_is_followed_across_groups(rig, any_clickhouse):
    job, straggler = GridJob(any_clickhouse, 768), 32 * 21 + 8 * 2 + 5
    assert why(rig, *job.run(20).arguments())["verdict"] == "healthy"
    [finding] = why(rig, *job.run(20, straggler, ms=180).arguments())["findings"]
    assert (finding["ranks"], finding["cause"]) == ([straggler], "cpu-contention")
    assert finding["steps"] == [20, 39]
    assert finding["costNs"] / MS == pytest.approx(20 * 180, rel=0.1)


def test_a_rank_that_stalled_once_is_read(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD).run(5).run(1, "r = 131", GC, 8000).run(40)
    assert why(rig, *job.arguments())["named"] == [(131, "gc")]


@pytest.mark.parametrize("world", [4, 72])
def test_a_slowdown_that_fills_the_window_is_seen_against_older_steps(rig, clickhouse, world):
    job = MadeUpJob(clickhouse, world).run(30, "r = 1", DATA, 900)
    job.step = 0
    job.run(700).run(1100, "1", WORK, 300)
    verdict = why(rig, *job.arguments())
    assert [f["cause"] for f in verdict["findings"]] == ["more-work"]
    assert verdict["findings"][0]["steps"][0] == pytest.approx(700, abs=28)
    assert "hole" not in notes(verdict) and 1000 < verdict["jobs"][0]["judgedSteps"] <= 1320
    assert why(rig, *job.run(100).arguments(), "--last", "60s")["verdict"] == "healthy"


def test_shares_are_read_by_their_names(rig, clickhouse):
    job = MadeUpJob(clickhouse, 8).run(20).run(20, "r = 3", GC, 400)
    columns = [row[0] for row in clickhouse.rows("DESCRIBE steps", database=job.database)]
    later = {
        "job": "'later'",
        "share_names": "concat('new,', replaceOne(share_names, ',gc,gil,', ',gil,gc,'))",
        "shares_ns": "arrayConcat([toFloat32(0)], shares_ns)",
    }
    values = [later.get(column, column) for column in columns if column != "day"]
    job.query(f"INSERT INTO steps SELECT {', '.join(values)} FROM steps")
    job.name = "later"
    assert why(rig, *job.arguments())["named"] == [(3, "gil")]


def test_only_the_latest_run_is_judged_and_a_doubled_row_counts_once(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD).run(40, "r = 5", ms=300)
    job.step, job.pid = 0, 5000
    job.run(20)
    job.now -= 20 * 1000 * MS
    job.step = 0
    verdict = why(rig, *job.run(20).arguments())
    assert (verdict["verdict"], verdict["jobs"][0]["judgedSteps"]) == ("healthy", 19)
    job.attempt = 1
    assert why(rig, *job.run(20, "r = 9", DATA, 400).arguments())["named"] == [(9, "dataloader")]


@pytest.mark.unsanitized
def test_a_restart_that_each_node_counts_by_itself_is_one_run(rig, any_clickhouse):
    job = MadeUpJob(any_clickhouse, 32).run(20).stand("r = 3", "died", WORK, 0.5, 11)
    job.step, job.pid, job.now = 10, 5000, job.now + 30_000 * MS
    job.attempt = "[1, 0, 2, 0][intDiv(r, 8) + 1]"
    verdict = why(rig, *job.run(20).run(20, "r = 12", DATA, 400).arguments())
    [judged] = verdict["jobs"]
    assert (judged["ranks"], judged["attempt"], judged["judgedSteps"]) == (32, 2, 40)
    assert (verdict["verdict"], verdict["named"]) == ("slow", [(12, "dataloader")])


def test_a_node_that_is_silent_since_an_earlier_attempt_is_not_judged_by_it(rig, clickhouse):
    job = MadeUpJob(clickhouse, 32).run(20).stand("r = 20", "died", WORK, 0.5, 11)
    for attempt in 1, 2:
        job.attempt, job.pid = attempt, job.pid + 1000
        job.run(100, where="intDiv(r, 8) != 2")
    verdict = why(rig, *job.arguments())
    assert (verdict["verdict"], verdict["named"]) == ("insufficient-data", [])
    assert "no rows for ranks 16-23" in notes(verdict)


@pytest.mark.unsanitized
def test_two_jobs_of_one_name_are_not_mixed(rig, any_clickhouse):
    def two_jobs(other_world):
        job = MadeUpJob(any_clickhouse, 16)
        other = MadeUpJob(any_clickhouse, other_world, database=job.database)
        other.hosts, other.now = "m", job.now - 500 * MS
        other.run(20, "r = 2", DATA, 20)
        return job.run(20)

    job = two_jobs(16)
    verdict = why(rig, *job.arguments())
    assert (verdict["verdict"], verdict["jobs"]) == ("insufficient-data", [])
    assert_mentions(verdict["notes"][0], "two jobs", "big")
    assert_mentions(verdict["notes"][1], "m0,m1,n0,n1", "0-15")
    assert why(rig, *job.run(30).arguments(), "--last", "20s")["verdict"] == "healthy"

    verdict = why(rig, *two_jobs(8).arguments())
    assert (verdict["verdict"], verdict["jobs"][0]["ranks"]) == ("healthy", 16)


def test_a_doubled_row_does_not_hide_a_missing_one(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD, database=clickhouse.new_database(merges=False))
    job.run(20, where="r != 99 OR s != 10")
    job.query("INSERT INTO steps SELECT * FROM steps WHERE rank = 7 AND step = 10")
    assert "1 step(s) lack" in notes(why(rig, *job.arguments()))


def test_ranks_that_stall_in_turn_are_not_taken_for_the_network(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD).run(20).run(100, "r = s * 7 % 256", GC, 200)
    findings = why(rig, *job.arguments())["findings"]
    assert {finding["cause"] for finding in findings} == {"gc"}
    assert findings[0]["costNs"] / MS == pytest.approx(100 * 200, rel=0.05)
    assert set(findings[0]["ranks"]) == {step * 7 % 256 for step in range(20, 120)}
    job = MadeUpJob(clickhouse, 64).run(20).run(30, transfer_ms=200)
    assert why(rig, *job.arguments())["named"] == [(None, "slow-communication")]
    job = MadeUpJob(clickhouse, WORLD).run(20).run(30, transfer_ms=200)
    [finding] = why(rig, *job.arguments())["findings"]
    assert (finding["rank"], finding["cause"]) == (None, "slow-communication")


@pytest.mark.unsanitized
def test_steps_whose_last_rank_cannot_be_read_are_left_out(rig, clickhouse):
    job = MadeUpJob(clickhouse, 512).run(20).run(400, "r = s * 7 % 512", GC, 200)
    verdict = why(rig, *job.arguments())
    [finding] = verdict["findings"]
    assert (finding["cause"], finding["steps"][1]) == ("gc", 419)
    assert "are left out" in notes(verdict)


def test_nodes_without_rows_are_named_and_the_job_is_not_called_healthy(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD).run(100, where="intDiv(r, 8) != 30 AND (r > 23 OR s < 20)")
    verdict = why(rig, *job.arguments())
    assert (verdict["verdict"], verdict["jobs"][0]["ranks"]) == ("insufficient-data", WORLD - 32)
    assert verdict["jobs"][0]["judgedSteps"] == 99
    assert_mentions(notes(verdict), "end early for n[0-2]", "0-23")
    assert "no rows for ranks 240-247" in notes(verdict)


@pytest.mark.unsanitized
def test_a_hang_is_charged_to_the_one_rank_that_is_in_no_collective(rig, any_clickhouse):
    job = MadeUpJob(any_clickhouse, WORLD).run(20)
    job.stand("r != 77", "collective", PEERS).stand("r = 77", "dataloader", DATA)
    verdict = why(rig, *job.arguments())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(77, "dataloader")])
    assert why(rig, *job.run(20).arguments())["verdict"] == "healthy", "it has gone on since"


def test_a_hang_blames_no_rank_that_waits_for_a_silent_node(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD).run(20).stand("intDiv(r, 8) != 4", "collective", PEERS)
    verdict = why(rig, *job.arguments())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(None, "unknown")])
    assert_mentions(notes(verdict), "end early for n4", "32-39")


def test_of_many_deaths_the_first_is_named(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD)
    job.skew = HOURS
    job.run(20).stand("r != 150", "died", PEERS, 3, signal=15).stand(
        "r = 150", "died", WORK, 0.5, 11
    )
    verdict = why(rig, *job.arguments())
    assert (verdict["verdict"], verdict["named"]) == ("failed", [(150, "died")])


@pytest.mark.unsanitized
def test_an_earlier_epoch_is_kept_out_whatever_the_clocks(rig, any_clickhouse):
    job = MadeUpJob(any_clickhouse, WORLD)
    job.skew = HOURS
    job.run(30, "r = s * 7 % 256", GC, 300)
    job.step = 0
    verdict = why(rig, *job.run(30).arguments())
    assert (verdict["verdict"], verdict["jobs"][0]["judgedSteps"]) == ("healthy", 29)


def test_a_node_that_has_no_rows_of_a_rerun_is_not_judged_by_the_run_before(rig, clickhouse):
    job = MadeUpJob(clickhouse, 32).run(20).stand("r = 20", "died", WORK, 0.5, 11)
    job.step, job.pid, job.now = 0, 5000, job.now + 30_000 * MS
    verdict = why(rig, *job.run(20, where="intDiv(r, 8) != 2").arguments())
    assert (verdict["verdict"], verdict["named"]) == ("insufficient-data", [])
    assert "no rows for ranks 16-23" in notes(verdict)


def test_a_late_node_does_not_hang_a_job_that_has_gone_on(rig, clickhouse):
    job = MadeUpJob(clickhouse, 32).run(20).stand("r != 9", "collective", PEERS)
    job.stand("r = 9", "dataloader", DATA)
    assert why(rig, *job.run(10, where="intDiv(r, 8) != 1").arguments())["named"] == []


def test_neither_a_silent_node_that_is_ahead_nor_an_unknown_size_hides_a_rank(rig, clickhouse):
    job = MadeUpJob(clickhouse, 24)
    job.skew, job.states_size = "-intDiv(r, 8) * 3600000000000", False
    verdict = why(rig, *job.run(20).run(80, "r = 20", ms=400, where="r > 7").arguments())
    assert verdict["named"] == [(20, "cpu-contention")]
    assert verdict["findings"][0]["steps"] == [20, 99]


def test_a_hole_in_the_rows_of_any_rank_is_not_healthy(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD).run(40, where="r != 99 OR s NOT IN (20, 21)")
    verdict = why(rig, *job.arguments())
    assert verdict["verdict"] == "insufficient-data"
    assert "2 step(s) lack" in notes(verdict)


def test_the_ranks_that_are_read_have_the_jobs_median_and_the_whole_of_a_slow_node(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD).run(30, "r % 9 < 4", WORK, 900)
    [finding] = why(rig, *job.arguments())["findings"]
    assert (finding["cause"], finding["everyRank"]) == ("more-work", False)
    assert {rank % 9 for rank in finding["ranks"]} <= {0, 1, 2, 3}
    job = MadeUpJob(clickhouse, WORLD).run(20).run(10, "intDiv(r, 8) = 21", ms=300)
    assert why(rig, *job.arguments())["findings"][0]["ranks"] == list(range(168, 176))


def test_where_waits_are_not_marked_the_rank_that_works_longer_is_read(rig, clickhouse):
    job = MadeUpJob(clickhouse, WORLD)
    job.waits_in = SLEEP
    job.run(20).run(30, "r = 203", WORK, 900)
    assert why(rig, *job.arguments())["named"] == [(203, "more-work")]


def test_what_is_wrong_with_the_request_or_the_rows_is_said(rig, clickhouse):
    job = MadeUpJob(clickhouse, 8)
    assert "no rows of job big" in why(rig, *job.arguments())["notes"][0]
    assert "needs --job" in rig.error("why", "--clickhouse", clickhouse.url)
    job.run(10).query(
        "INSERT INTO steps (job, host, start_ns, step, pid, wall_ns) "
        f"SELECT 'big', 'n0', {job.now - 500 * MS}, 9, 1000, -1"
    )
    assert "rows cannot be read" in rig.error("why", *job.arguments())


@pytest.mark.unsanitized
def test_a_straggler_and_then_a_hang_on_four_hosts(hosts, clickhouse):
    where = ["--clickhouse", f"http://hub:{clickhouse.http}"]
    where += ["--clickhouse-database", clickhouse.new_database()]

    def verdict(*arguments):
        return why(hosts.hub.rig, "--job", "demo", *where, *arguments)

    with hosts.forward(clickhouse.http):
        hosts.serve(*where, "--interval", "300ms", "--clickhouse-flush", "300ms", bpf=True)
        job = hosts.job()
        job.run(15)
        job.slow_down(2, 0.1)
        job.run(20)
        await_finding(lambda: verdict()["findings"], "slow", 2, "dataloader")
        found = verdict("--hosts", "node[1-5]")
        assert (found["findings"][0]["host"], found["jobs"][0]["ranks"]) == ("node3", 4)
        assert "no rows for node5" in notes(found)

        job.hang(1)
        # Each host flushes by itself. Until rank 1's rows arrive, the hang must name no rank.
        earlier = [(2, "dataloader"), (None, "unknown")]
        await_finding(lambda: verdict()["findings"], "hung", 1, "dataloader", earlier=earlier)
        for node in hosts.nodes:
            node.monitor.terminate()
            assert node.monitor.wait(30) == 0


def test_a_slurm_jobs_id_stands_for_its_latest_step(rig, any_clickhouse):
    job = MadeUpJob(any_clickhouse, 8, name="123.0").run(20)
    job.name, job.step = "123.1", 0
    job.run(20).run(20, "r = 3", DATA, 400)
    job.name = "1234.0"
    job.run(20)
    job.name = "123"
    verdict = why(rig, *job.arguments())
    assert (verdict["jobs"][0]["job"], verdict["named"]) == ("123.1", [(3, "dataloader")])
    assert_mentions(verdict["notes"][0], "latest", "123.1")
    job.name = "123.0"
    assert why(rig, *job.arguments())["verdict"] == "healthy"
    job.name = "12"
    assert "no rows of job 12;" in why(rig, *job.arguments())["notes"][0]
