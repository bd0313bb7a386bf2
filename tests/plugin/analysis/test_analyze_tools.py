"""The built-in tools, on traces whose answers are known."""

import math
import random

from support.needs import capture
from support.rig import MS, select_records
from support.synthetic.traces import EPOCH, TID, off_cpu, parts, span, step

HOSTILE = 'a;b\n\x1b[2J"c'


def test_the_ledger_has_one_line_for_each_rank_and_finished_step(traces, rig):
    records = [off_cpu(MS, 3 * MS, run_delay_ns=MS), step(4, 0, 4 * MS), step(5, 4 * MS, 10 * MS)]
    records.append(step(6, 10 * MS, 11 * MS, unfinished=True))
    path = traces.write(traces.chunk(records, rank=1, attempt=2), traces.chunk(records[1:]))
    lines = traces.analyze(path, "--tool", "ledger")
    keys = [tuple(line[k] for k in ("host", "job", "attempt", "rank", "step")) for line in lines]
    assert keys == [("n1", "demo", a, r, s) for a, r in [(0, 0), (2, 1)] for s in (4, 5)]
    assert " ".join(lines[0]["parts"]) == (
        "running runQueue throttled irq pageFault swap reclaim compaction ioWait gc dataWait "
        "peerWait lockWait stopped sleep unknown"
    )
    assert lines[2]["wallNs"] == 4 * MS
    assert parts(lines[2]) == {"running": 2 * MS, "runQueue": MS, "sleep": MS}
    assert not traces.said

    heading, row = rig.cli("analyze", path, "--tool", "ledger").stdout.splitlines()[-2:]
    assert heading.split()[-4:] == ["running", "runQueue", "sleep", "HOST"]
    assert " ".join(row.split()) == "1 2 5.00 ms 6.00 ms 5 80.0% 10.0% 10.0% n1"


def test_a_step_counts_in_the_interval_in_which_it_ends(traces):
    path = traces.of(step(0, 0, 500), step(1, 500, 2500), step(2, 2500, 5_000_000))
    lines = [
        n for n in traces.analyze(path, "--tool", "ledger", "--interval", "1us") if "steps" in n
    ]
    ended = {line["startNs"] - EPOCH: line["wallNs"] for line in lines if line["steps"]}
    assert ended == {0: 500, 2000: 2000, 4_999_000: 4_997_500}


def test_summary_percentiles_are_within_one_percent_over_all_ranks(traces):
    chance = random.Random(1)
    lengths = [int(chance.lognormvariate(12, 2)) for _ in range(3000)]
    calls = [span("api", at, at + ns, name="launch") for at, ns in enumerate(lengths)]
    path = traces.write(*(traces.chunk(calls[rank::3], rank=rank) for rank in range(3)))
    [row] = traces.analyze(path, "--tool", "summary")
    assert (row["kind"], row["name"], row["count"]) == ("API", "launch", 3000)
    assert (row["totalNs"], row["maxNs"]) == (sum(lengths), max(lengths))
    for percent in (50, 99):
        exact = sorted(lengths)[math.ceil(30 * percent) - 1]
        assert exact <= row[f"p{percent}Ns"] <= 1.01 * exact


def test_summary_counts_summed_spans_and_keeps_unfinished_ones_apart(traces):
    path = traces.of(
        off_cpu(0, 1000),
        span("sum", 1000, 9000, of="KIND_OFF_CPU", state="SLEEPING", count=9, total_ns=90),
        off_cpu(9000, 99000, unfinished=True),
    )
    [row] = traces.analyze(path, "--tool", "summary")
    expected = {"name": "sleeping", "count": 10, "totalNs": 1090, "p50Ns": 10, "maxNs": 1000}
    expected |= {"summed": 9, "unfinished": 1, "unfinishedNs": 90000}
    assert {key: row[key] for key in expected} == expected


def test_summary_of_endless_names_is_bounded_and_loses_no_time(traces):
    path = traces.of(*(span("api", n, n + 5, name=f"batch {n}") for n in range(17000)))
    rows = traces.analyze(path, "--tool", "summary")
    assert len(rows) < 17000
    assert sum(row["totalNs"] for row in rows) == 17000 * 5
    assert "too many names" in traces.said


def test_offcpu_folds_stacks_phases_and_sums(traces, rig):
    stacks = {"user_stack": "main;read", "kernel_stack": "vfs_read;io_schedule"}
    short = {"of": "KIND_OFF_CPU", "tid": TID, "state": "SLEEPING", "on_lock": True}
    path = traces.of(
        span("sum", 0, 90, count=3, total_ns=30, run_delay_ns=5, **short),
        off_cpu(100, 200, "IO", run_delay_ns=10, **stacks),
        off_cpu(200, 300, "IO", **stacks),
        off_cpu(300, 400, "THROTTLED", run_delay_ns=1, throttled_ns=99),
        off_cpu(0, 900, tid=71, comm="loader", unfinished=True),
    )
    main, frames = "rank 0;python (70)", "main;read;vfs_read_[k];io_schedule_[k]"
    assert sorted(rig.cli("analyze", path, "--tool", "offcpu").stdout.splitlines()) == [
        "rank 0;loader (71);sleeping 900",
        f"{main};futex 25",
        f"{main};{frames};io 190",
        f"{main};{frames};runnable 10",
        f"{main};runnable 6",
        f"{main};throttled 99",
    ]


def test_offcpu_loses_no_time_when_it_has_more_threads_than_it_keeps(traces):
    path = traces.of(*(off_cpu(n, n + 5, tid=n + 1) for n in range(17000)))
    assert sum(line["totalNs"] for line in traces.analyze(path, "--tool", "offcpu")) == 17000 * 5


def test_device_counts_overlap_once_and_finds_exposed_communication(traces):
    path = traces.of(
        span("kernel", 0, 400, name="a"),
        span("kernel", 100, 500, name="b", stream_id=1),
        span("communication", 300, 1200, name="all_reduce"),
        span("kernel", 600, 700, name="c"),
        span("device_task", 1200, 1500, type="NOTIFY_WAIT"),
        span("device_task", 1800, 2000, type="MEMCPY_ASYNC"),
        span("kernel", 0, 50, name="a", device_id=1),
        span("communication", 0, 50, name="on the host alone", device_id=2, tid=TID),
    )
    keys = ("windowNs", "busyNs", "idleNs", "computeNs", "communicationNs", "exposedNs")
    lines = traces.analyze(path, "--tool", "device", "--interval", "1us")
    assert [(line.get("deviceId"), *(line[key] for key in keys)) for line in lines] == [
        (0, 2000, 1400, 600, 600, 900, 600),
        (1, 50, 50, 0, 50, 0, 0),
        (None, 1050, 1050, 0, 650, 700, 400),
        (None, 1000, 400, 600, 0, 200, 200),
    ]


def test_a_host_collective_that_names_no_device_counts_on_the_ranks_own(traces):
    path = traces.of(
        span("communication", 0, 100, name="all_reduce", tid=TID),
        span("kernel", 50, 200, name="a", device_id=3),
        span("communication", 200, 300, name="all_reduce", tid=TID),
    )
    [line] = traces.analyze(path, "--tool", "device")
    assert (line["deviceId"], line["communicationNs"], line["exposedNs"]) == (3, 200, 150)


def test_device_compute_time_of_a_real_capture_is_the_union_of_its_kernels(traces, rig):
    path = rig.path()
    rig.cli("decode", capture("910a-widedeep-hwts"), "-o", path)
    union = reached = 0
    for kernel in sorted(select_records(rig.records(path), "Kernel"), key=lambda r: r["startNs"]):
        union += max(kernel["endNs"] - max(kernel["startNs"], reached), 0)
        reached = max(reached, kernel["endNs"])
    [line] = traces.analyze(path, "--tool", "device")
    assert line["computeNs"] == union > 0


def test_users_text_stays_text(traces, rig):
    records = [step(0, 0, 100), off_cpu(10, 20, comm=HOSTILE, user_stack="f\n1;;g")]
    records.append(span("kernel", 0, 5, name=HOSTILE))
    records.append(span("marker", 0, 5, name="x", domain=HOSTILE))
    path = traces.write(traces.chunk(records, job=HOSTILE, host=HOSTILE), traces.chunk([]))
    tools = [f"--tool={name}" for name in ("ledger", "summary", "offcpu", "device")]
    result = rig.cli("analyze", path, *tools)
    assert "\x1b" not in result.stdout + result.stderr
    safe = 'a:b\\x0a\\x1b[2J"c'
    assert f"rank 0 of job {safe};{safe} (70);f\\x0a1;g;sleeping 10" in result.stdout.splitlines()
    lines = traces.analyze(path, *tools)
    assert {line["job"] for line in lines if "job" in line} == {HOSTILE}
    assert HOSTILE in {line.get("name") for line in lines}
