"""Kineto's traces as an input: their forms, their faults, and the verdict on them."""

import gzip
import json
import os

import pytest

from support.needs import dynolog_wire
from support.rig import length, script, select_records, steps
from support.synthetic.jobs import Job
from support.synthetic.kineto import (
    BASE,
    GEMM,
    MS,
    NCCL,
    US,
    document,
    event,
    gpu_job,
    note,
    on_device,
    write_large,
)
from support.synthetic.traces import EPOCH, TID, off_cpu, parts, span, step, why


@pytest.fixture
def write(rig):
    def write(content, **options):
        path = rig.path(".trace")
        content = document(content, **options) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def write_job(write, ranks, **options):
    return [write(events, rank=n, world=len(ranks), **options) for n, events in enumerate(ranks)]


def said(rig, *paths):
    return rig.cli("export", *paths, "--format", "jsonl").stderr


def named(records):
    return {r["name"]: r for r in records if "name" in r}


def test_groups_and_peers_come_from_the_config_and_from_collectives(rig, write):
    def collective(at, name, group, ranks, **more):
        args = {"Collective name": name, "Process Group Name": group, "Process Group Ranks": ranks}
        return on_device("kernel", NCCL, at, at + 5, **args, **more)

    described = {"Process Group Description": "mesh_pp"}
    events = [
        collective(10, "allreduce", "0", "[0, 1, ...]"),
        collective(20, "send", "4", "[0, 2]", **described, **{"Dst Rank": 0}),
        collective(30, "recv", "4", "[0, 2]", **described, **{"Src Rank": 0}),
        collective(40, "allreduce", "5", "[2, 3, ..., 99]"),
    ]
    config = [
        {"pg_name": "0", "pg_desc": "default_pg", "ranks": [0, 1, 2, 3]},
        {"pg_name": "1", "pg_desc": "undefined", "ranks": [3, 2]},
    ]
    text = document(events, rank=2, world=4, base_last=True)
    text = text.replace('"world_size": 4', f'"world_size": 4, "pg_config": {json.dumps(config)}')
    records = rig.records(write(text))
    assert {
        r["commName"]: (r["ranks"], r.get("description")) for r in select_records(records, "Group")
    } == {
        "0": ([0, 1, 2, 3], "default_pg"),
        "1": ([3, 2], None),
        "4": ([0, 2], "mesh_pp"),
    }
    assert [r.get("peer") for r in select_records(records, "Communication")] == [None, 0, 0, None]


def test_each_category_becomes_its_kind(rig, write):
    group = {"Collective name": "allreduce", "dtype": "BFloat16", "In msg nelems": 4096}
    group |= {"Process Group Name": "3", "Seq": 17}
    shapes = {"Input type": ["long int"], "Input Dims": [[3, 5]]}
    events = [
        note("ProfilerStep#12", 0, 900),
        event("cpu_op", "aten::mm", 1, 9),
        event("cuda_runtime", "cudaLaunchKernel", 2, 3, correlation=5),
        event("cuda_driver", "cuLaunchKernel", 4, 5, correlation=6),
        on_device("kernel", GEMM, 10, 20, correlation=5),
        on_device("kernel", NCCL, 20, 30, 9, correlation=6, **group),
        on_device("gpu_memset", "Memset", 30, 31),
        on_device("cuda_sync", "Context Sync", 32, 33, -1),
        event("gpu_user_annotation", "ProfilerStep#12", 10, 31, 1, 7),
        note("gloo:all_gather", 40, 50, tid=99, **shapes),
        note("enumerate(DataLoader)#next", 60, 70),
        event("Kernel", "old kernel", 80, 81, "2", "stream 8"),
        event("Runtime", "old call", 82, 83, str(TID), "71"),
        event("Operator", "old op", 84, 85, TID, str(TID)),
        event("novel", "new", 86, 87),
        '{"ph": "M", "name": "process_name", "pid": "", "args": {"name": "python"}}',
    ]
    records = rig.records(write(events, rank=1))
    device = {"deviceId": 1, "streamId": 7}
    wanted = {
        "step": dict(kind="Marker", domain="step", id=12, pid=TID, tid=TID),
        "aten::mm": dict(kind="Marker", domain="operator"),
        "cudaLaunchKernel": dict(kind="API", correlationId=5, layer="runtime", tid=TID),
        "cuLaunchKernel": dict(kind="API", correlationId=6, layer="driver"),
        GEMM: dict(kind="Kernel", correlationId=5, **device),
        "allreduce": dict(kind="Communication", count=4096, dataType="BFP16", commName="3", seq=17)
        | dict(streamId=9, correlationId=6, pid=None),
        "Memset": dict(kind="DeviceTask", type="MEMSET", **device),
        "Context Sync": dict(kind="Marker", sourceKind="Device", domain="sync", streamId=0),
        "ProfilerStep#12": dict(kind="Marker", sourceKind="Device", domain="annotation", **device),
        "all_gather": dict(count=15, dataType="INT64", tid=TID, asynchronous=True),
        "enumerate(DataLoader)#next": dict(domain="dataloader"),
        "old kernel": dict(kind="Kernel", deviceId=2, streamId=8),
        "old call": dict(kind="API", pid=TID, tid=71),
        "old op": dict(kind="Marker", domain="operator", tid=TID),
        "new": dict(kind="Marker", domain="novel"),
        "Record Window End": dict(startNs=EPOCH + 900),
    }
    assert len(records) == len(wanted)
    assert {n: {k: r.get(k) for k in wanted[n]} for n, r in named(records).items()} == wanted
    assert {(r["host"], r["job"], r["rank"]) for r in records} == {("n1", "kineto", 1)}


@pytest.mark.parametrize("form", [{}, {"base_last": True}, {"base": 0}])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_times_are_exact_wherever_the_base_is(rig, write, form, pack):
    text = document([note("a", 123_456_789, 123_456_790)], rank=1, **form)
    record = rig.records(write(pack(text.encode())))[0]
    assert (record["startNs"], length(record), record["rank"]) == (EPOCH + 123_456_789, 1, 1)


def test_numbers_may_be_quoted_or_have_an_exponent(rig, write):
    form = '{"ph":"X","cat":"cpu_op","name":"a","pid":1,"tid":1,"ts":%s,"dur":%s}'
    times = [("1.5e+3", "2E-3"), ('"1600.25"', "7"), ("1700.0019999999999999999999999", "-1")]
    records = rig.records(write([form % pair for pair in times]))[:3]
    got = [(r["startNs"] - BASE, length(r)) for r in records]
    assert got == [(1_500_000, 2), (1_600_250, 7000), (1_700_001, 0)]


def test_names_that_are_not_json_are_kept(rig, write):
    names = {
        b"caf\xe9": "caf\ufffd",
        b"a\tb\nc\x01": "a\tb\nc\x01",
        b'say "hi", "ho"': 'say "hi", "ho"',
        b'{"a": "b", "c": [1]}': '{"a": "b", "c": [1]}',
        b"C:\\x\\": "C:\\x\\",
        rb"\u524d\ud83d\ude00\ud800\u0000\"": '前😀\ufffd\ufffd"',
    }
    text = document([note("?", n, n + 1) for n in range(len(names))], rank=0, base_last=True)
    content = text.encode()
    for raw in names:
        content = content.replace(b"?", raw, 1)
    path = write(content)
    assert [r["name"] for r in rig.records(path)[:-1]] == list(names.values())
    assert not said(rig, path)


def test_events_of_many_sorted_runs_come_in_order(rig):
    path = rig.path(".json")
    count = write_large(path, 30 * 10**6)
    rows = rig.cli("analyze", path, "--tool", "device", "--tool", "summary", "--json").stdout
    device, *summary = map(json.loads, rows.splitlines())
    assert (device["computeNs"], device["idleNs"]) == (count * 8 * US, (count - 1) * 2 * US)
    assert sorted(row["count"] for row in summary) == [1, 1, count, count, count]


@pytest.mark.parametrize(
    "content, cause",
    [
        ('{"a": [1, 2]}', "no member traceEvents"),
        ("[1, 2]", "no member traceEvents"),
        ('{"traceEvents": [{"ph": "X", "cat": "fee", "ts": 1, "dur": 1}]}', "none of its events"),
        ('{"schemaVersion": 1, "traceEvents": [{"ph": "X", "c', "is cut short at byte 51"),
        (('{"traceEvents": [{"a": ', "["), "nested over 64 deep"),
        (('{"traceEvents": [{"name": "', "a"), "a value of over 8 MiB"),
        (("{", " "), "a value of over 8 MiB"),
    ],
)
def test_what_is_no_trace_is_refused(rig, write, content, cause):
    if isinstance(content, tuple):  # 4 GB, which would take minutes to get through
        head, byte = (text.encode() for text in content)
        content = gzip.compress(head) + gzip.compress(byte * 2**20) * 4096
    path = write(content)
    assert f"{path} " in (line := rig.error("why", path)) and cause in line


def test_a_trace_with_no_spans_says_so(rig, write):
    assert "it has no spans" in said(rig, write([]))


def covered_job(write, traces, damage=lambda text: text):
    """Kineto's files, and our own trace of the same processes with kernel events only."""
    ranks = gpu_job(12)
    kernel = [off_cpu(0, US), off_cpu(300 * MS, 301 * MS)]
    ours = traces.write(*(traces.chunk(kernel, rank=n, host=f"n{n}", world_size=2) for n in (0, 1)))
    texts = [document(events, rank=n, host=f"n{n}").encode() for n, events in enumerate(ranks)]
    return ours, write(texts[0]), write(damage(texts[1]))


@pytest.mark.parametrize(
    "damage, words",
    [
        (lambda text: text[:-400], "it is cut short at byte"),
        (lambda text: gzip.compress(text)[:-60], "it is cut short at byte"),
        (lambda text: gzip.compress(text)[:-3], "fails gzip's check"),
        (lambda text: text[:5000] + bytes(600) + text[5600:], "damaged event(s) were left out"),
        (lambda text: text + text, "more text after its end"),
    ],
)
def test_a_damaged_file_gives_the_rest_and_is_never_healthy(rig, write, traces, damage, words):
    paths = covered_job(write, traces, damage)
    verdict = why(rig, *paths)
    assert verdict["verdict"] == "insufficient-data"
    assert any(words in text for text in verdict["notes"]), verdict["notes"]
    records = rig.records(paths[2])
    assert len(records) > 100 and select_records(records, "Gap", source="kineto")


def test_a_base_that_was_cut_off_is_guessed_from_the_date(rig, write):
    path = write(document([note("a", 5, 6), note("b", 7, 8)], base_last=True)[:-90])
    os.utime(path, ns=(EPOCH + 60 * 10**9,) * 2)
    assert named(rig.records(path))["a"]["startNs"] == EPOCH + 5
    assert "guessed from the file's date" in said(rig, path)


def test_files_never_displace_each_other(rig, write):
    def one(start=0, pid=TID, **options):
        return write([note("a", start, start + 9 + rig.files, pid=pid)], **options)

    first = one(rank=0)
    paths = [first, first, one(rank=0, pid=5), one(100, rank=0), one(rank=1, world=4)]
    paths += [one(host=None), one(host=None)]
    found = [(r["job"], r["rank"]) for r in select_records(rig.records(*paths), "Marker", name="a")]
    jobs = [("kineto", 0)] * 2 + [("kineto-2", 0), ("kineto-3", 1)]
    assert found == [*jobs, ("kineto-4", 0), ("kineto-4", 1)]
    assert f"{paths[-1]}: it names no rank, so pid {TID} is shown as rank 1" in said(rig, *paths)


def window(events, start, end):
    """What Kineto keeps: it cuts the host's spans at the end."""
    kept = [e | {"dur": min(e["dur"], end - e["ts"])} for e in events if start <= e["ts"] < end]
    return [*kept, event("Trace", "PyTorch Profiler (0)", start, end, "Spans", "PyTorch Profiler")]


@pytest.mark.parametrize("marks_steps", [True, False])
def test_windows_that_differ_blame_only_the_slow_rank(rig, write, marks_steps):
    def verdict(late):
        ranks = gpu_job(60, late, 3, marks_steps)
        edges = [(3, 1100), (47, 1007), (72, 1192)]
        cut = [window(e, a * MS, b * MS) for e, (a, b) in zip(ranks, edges, strict=True)]
        return why(rig, *write_job(write, cut))

    calm = verdict(lambda step, rank: 0)
    assert (calm["verdict"], calm["named"]) == ("insufficient-data", [])
    assert calm["jobs"][0]["medianStepNs"] == 20 * MS
    slow = verdict(lambda step, rank: 30 * MS * (rank == 1 and step > 15 and step % 3 == 0))
    assert slow["named"] == [(1, "dataloader")]


def test_a_window_that_ends_in_a_long_collective_is_no_hang(rig, write):
    ranks = gpu_job(10, lambda step, rank: 60_000 * MS * (step == 9 and rank == 1))
    verdict = why(rig, *write_job(write, [window(e, 0, 50_000 * MS) for e in ranks]))
    assert (verdict["verdict"], verdict["named"]) == ("insufficient-data", [])
    assert "hang" not in json.dumps(verdict)


def test_counted_steps_end_with_the_last_optimizer_and_agree_across_ranks(rig, write):
    ranks = gpu_job(6, marks_steps=False)
    cut = [window(ranks[0], 38 * MS, 117 * MS), window(ranks[1], 0, 100 * MS)]
    found = select_records(rig.records(*write_job(write, cut)), "Marker", domain="step")
    got = [(r["rank"], r["id"], (r["endNs"] - EPOCH) // MS, length(r)) for r in found]
    assert got == [
        (r, n, 20 * n + 20, 20 * MS) for r, ids in enumerate([(2, 3, 4), (1, 2, 3, 4)]) for n in ids
    ]


def test_kinetos_steps_drive_the_ledger_of_a_process_with_no_agent(rig, write, traces):
    assert why(rig, *covered_job(write, traces))["verdict"] == "healthy"
    stalls = [off_cpu(0, US), off_cpu(25 * MS, 28 * MS, "IO"), off_cpu(41 * MS, 42 * MS)]
    paths = traces.write(traces.chunk(stalls, rank=5)), write(gpu_job(3)[0])
    rows = traces.analyze(*paths, "--tool", "ledger")
    assert {(row["job"], row["rank"]) for row in rows} == {("demo", 5)}
    assert parts(rows[1]) == {"running": 16 * MS, "ioWait": 3 * MS, "dataWait": MS}
    assert parts(rows[2]) == {"unknown": 18 * MS, "sleep": MS, "dataWait": MS}  # ours ends in it


@pytest.mark.parametrize("pid, host", [(TID, "n1"), (TID, None), (7, "pod")])
def test_what_our_hook_has_too_is_given_once(rig, write, traces, pid, host):
    ours = [
        step(40, 0, 20 * MS),
        span("marker", 10, MS, name="next", domain="dataloader", tid=TID, pid=TID),
        span("communication", 2 * MS, 3 * MS, name="all_reduce", tid=TID, pid=TID, seq=8),
    ]
    theirs = [*gpu_job(1)[0], note("gloo:all_reduce", 2 * MS, 3 * MS + 5, tid=99)]
    theirs = [e | {k: pid for k in ("pid", "tid") if e[k] == TID} for e in theirs]
    chunks = [traces.chunk(ours, rank=n, pid=TID - 1 + n, world_size=2) for n in (0, 1)]
    paths = write(theirs, rank=1, host=host), traces.write(*chunks)
    records = [r for r in rig.records(*paths) if r["rank"] == 1]
    assert {(r["job"], r["host"], r.get("pid") or TID) for r in records} == {("demo", "n1", TID)}
    assert steps(records) == [40]
    assert [r["name"] for r in select_records(records, "Marker", domain="dataloader")] == ["next"]
    assert [r["seq"] for r in select_records(records, "Communication", tid=TID)] == [8]
    assert len(select_records(records, "API", tid=TID)) == 3 and GEMM in named(records)
    assert ("by its rank and time" in said(rig, *paths)) == (pid != TID)


def test_the_same_pid_at_another_time_stands_apart(rig, write, traces):
    paths = traces.of(step(1, 900 * MS, 901 * MS)), write(gpu_job(1)[0], rank=0)
    assert {r["job"] for r in rig.records(*paths)} == {"demo", "kineto"}
    assert "stands apart" in said(rig, *paths)


def test_our_own_export_reads_back(rig, traces):
    job = Job(traces)
    job.run(30, {2: lambda rank: rank.preempted(18)})
    odd = [span("marker", 1, 5, name='a"\\\n前', id=2**64 - 1, unfinished=True, tid=TID)]
    path = traces.write(*job.chunks(), traces.chunk(odd, job='"x"', attempt=3))
    rig.cli("export", path, "--format", "chrome", "-o", "all.json")
    rig.cli("export", path, "--format", "chrome", "-o", "each/")
    wanted = sorted(map(json.dumps, rig.records(path)))
    for paths in (["all.json"], list(rig.folder.glob("each/*/*")), ["all.json", path]):
        assert sorted(map(json.dumps, rig.records(*paths))) == wanted
    assert why(rig, "all.json") == why(rig, path)
    assert why(rig, path)["named"] == [(2, "cpu-contention")]


def test_an_export_of_a_cut_trace_is_still_not_healthy(rig, traces):
    job = Job(traces)
    job.run(30)
    path = job.write()
    assert why(rig, path)["verdict"] == "healthy"
    path.write_bytes(path.read_bytes()[:-1])
    rig.cli("export", path, "--format", "chrome", "-o", "all.json")
    assert why(rig, "all.json")["verdict"] == "insufficient-data"


def test_an_event_of_none_of_an_exports_trainers_is_left_out_and_counts_as_missing(rig, traces):
    job = Job(traces)
    job.run(30)
    rig.cli("export", job.write(), "--format", "chrome", "-o", "all.json")
    exported = json.loads((rig.folder / "all.json").read_text())
    whole = rig.records("all.json")
    a_span = next(e for e in exported["traceEvents"] if e["ph"] == "X")
    exported["traceEvents"].append({**a_span, "pid": 1000})
    (rig.folder / "all.json").write_text(json.dumps(exported))
    verdict = why(rig, "all.json")
    assert verdict["verdict"] == "insufficient-data"
    assert "1 event(s) belong to none" in " ".join(verdict["notes"])
    assert rig.records("all.json") == whole


def test_every_command_takes_them(rig, write):
    paths = write_job(write, gpu_job(6))
    rig.cli("report", *paths, "-o", "page.html")
    assert "kineto" in (rig.folder / "page.html").read_text()
    for name in ("perfetto", "chrome", "sqlite", "csv"):
        rig.cli("export", *paths, "--format", name, "-o", name)
        assert GEMM.encode() in (rig.folder / name).read_bytes()
    source = f"""
        from rankscope import client
        say(sum(r['kind'] == 'Kernel' for r in client.read({str(paths[0])!r})))"""
    assert rig.call(script(source)).stdout == "6\n"


def test_recorded_on_demand_traces(rig):
    paths = sorted(dynolog_wire().glob("kineto-gloo-rank?.json"))
    if not paths:
        pytest.skip("needs the recorded traces in $RANKSCOPE_DYNOLOG_WIRE")
    records = rig.records(*paths)
    reduces = select_records(records, "Communication", name="all_reduce", count=264)
    assert [r["rank"] for r in reduces] == [0, 0, 1, 1]
    assert reduces[0]["startNs"] == 1790857026000000000 + 7342301160388379
    assert steps(records) == [1, 1]


def test_a_host_that_fills_its_queue_is_no_slow_device(rig, write):
    """Each step launches the same 100 ms of kernels. The host waits once it is two steps ahead."""
    events, edges = [], [0, 30, 100, 200, 300, 400]
    for number in range(5):
        start = edges[number] * MS
        events.append(note(f"ProfilerStep#{100 + number}", start, edges[number + 1] * MS))
        for n in range(10 * number, 10 * number + 10):
            events.append(event("cuda_runtime", "launch", start + n, start + n + 1, correlation=n))
            events.append(on_device("kernel", GEMM, 10 * n * MS + US, 10 * (n + 1) * MS))
    assert why(rig, write(events, rank=0, world=1))["named"] == []
