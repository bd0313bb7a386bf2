"""msMonitor's `dyno npu-monitor`, `nputrace` and `status`, and the files that they give."""

import contextlib
import json
import re
import sqlite3

import pytest

from support.msmonitor import Dyno, Trainer
from support.needs import ROOT
from support.rig import select_records, steps, until

STANDINS = {"LD_LIBRARY_PATH": str(ROOT / "build/tests/standins")}
WITH_MSPTI = (
    f"sys.path.append({str(ROOT / 'tests/support')!r}); import npu; "
    "npu.open_device(); m = npu.Mspti()"
)
ACL, NODE, RUNTIME = 10, 11, 12


def lines_of(folder):
    texts = [path.read_text() for path in sorted(folder.glob("*.jsonl"))]
    return [json.loads(line) for text in texts for line in text.splitlines()]


def marks(folder):
    return [r["name"] for r in select_records(lines_of(folder), "Marker", domain="test")]


def query(path, sql):
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
        return database.execute(sql).fetchall()


def play_device(rig, dyno, **flags):
    """Records one of each kind. Returns the trainer's pid and the time of the records."""
    trainer = Trainer(rig, 5, WITH_MSPTI, env=STANDINS)
    assert dyno.start(**flags)["commandStatus"] == "effective"
    t = trainer("npu.wait_for(m.is_on) or time.time_ns()")
    calls = [
        f"kernel('Add', {t})",
        f"collective('dp', {t})",
        f"call({ACL}, 'aclnnAdd', {t})",
        f"call({NODE}, 'launch', {t})",
        f"call({RUNTIME}, 'KernelLaunch', {t})",
        f"marker(16, 0, {t}, 2, 'it\\'s \"both\"', 'model')",
        f"marker(32, 0, {t + 10}, 2)",
        f"marker(16, 1, {t + 30}, 2)",
        f"marker(32, 1, {t + 50}, 2)",
        "record('<I44x', 100)",
    ]
    trainer("[" + ", ".join(f"m.{call}" for call in calls) + "]")
    assert dyno.stop()["ranks"][0]["outcome"] == "done"
    return trainer.pid, t


def test_jsonl_has_msmonitors_name_and_members(rig):
    dyno = Dyno(rig)
    kinds = "Marker,Kernel,Hccl,AclAPI,RuntimeAPI"
    pid, t = play_device(rig, dyno, kinds=kinds, export_type="Jsonl")
    [path] = dyno.folder.iterdir()
    assert re.fullmatch(rf"msmonitor_{pid}_20\d{{15}}_5\.jsonl", path.name)
    lines = [r for r in lines_of(dyno.folder) if r.get("domain") != "gc"]
    assert [gap["lost"] for gap in select_records(lines, "Gap")] == [1]
    assert lines[-1] == {"kind": "rank_device_map", "rank": 5, "device": [2]}

    def span(kind, name, start, end, **members):
        return {"kind": kind, "name": name, "startNs": t + start, "endNs": t + end, **members}

    host = {"processId": pid, "threadId": 42}
    marker = {"domain": "model", "id": 2}
    device = {"deviceId": 2, "streamId": 5}
    collective = {"dataType": "BFP16", "count": 4096, "commName": "dp", "algType": "MESH"}
    collective |= {"deviceId": 2, "streamId": 6, "correlationId": 78}
    expected = [
        span("Kernel", "Add", 0, 900, **device, type="KERNEL_AIVEC", correlationId=77),
        span("Communication", "hcom_allReduce_", 0, 700, **collective),
        span("AclAPI", "aclnnAdd", 0, 300, **host, correlationId=77),
        span("RuntimeAPI", "KernelLaunch", 0, 300, **host, correlationId=77),
        span("Marker", 'it\'s "both"', 0, 10, sourceKind="Host", **marker, **host),
        span("Marker", 'it\'s "both"', 30, 50, sourceKind="Device", **marker, **device),
    ]
    found = [r for r in lines if "name" in r and r["kind"] != "Gap"]
    assert sorted(sorted(r.items()) for r in found) == sorted(sorted(r.items()) for r in expected)


def test_the_database_has_msmonitors_tables(rig):
    dyno = Dyno(rig)
    pid, t = play_device(rig, dyno, kinds="Marker,Kernel,Communication,API")
    [path] = dyno.folder.iterdir()
    assert re.fullmatch(rf"msmonitor_{pid}_20\d{{15}}_5\.db", path.name)
    texts = dict(query(path, "SELECT id, value FROM STRING_IDS"))
    ids = {value: key for key, value in texts.items()}

    def rows(table, where="1"):
        return sorted(query(path, f"SELECT * FROM {table} WHERE {where}"))

    tid, none, absent = pid << 32 | 42, 2**32 - 1, ids["N/A"]
    assert rows("CANN_API") == [
        (t, t + 300, level, tid, 77, ids[name])
        for level, name in [(5000, "KernelLaunch"), (10000, "launch"), (20000, "aclnnAdd")]
    ]
    assert rows("TASK") == [
        (t, t + 900, 2, 77, 0, pid, ids["KERNEL_AIVEC"], none, 5, 0, none),
        (t + 30, t + 50, 2, 4_000_000_002, 1, pid, ids["MsTx"], none, 5, none, none),
    ]
    assert rows("COMPUTE_TASK_INFO") == [
        (ids["Add"], 0, none, none, ids["KERNEL_AIVEC"], *[absent] * 10)
    ]
    name, kind = ids["hcom_allReduce__764_0_1"], ids["hcom_allReduce_"]
    assert rows("COMMUNICATION_OP") == [
        (name, t, t + 700, 78, ids["dp"], 0, 0, 0, 11, ids["MESH"], 4096, kind, 2)
    ]
    assert rows("MSTX_EVENTS", f"domainId = {ids['model']}") == [
        (t, t + 10, 2, none, none, ids['it\'s "both"'], tid, tid, ids["model"], 4_000_000_002)
    ]
    assert [gap[3] for gap in rows("RANKSCOPE_GAPS")] == [1]
    assert (rows("RANK_DEVICE_MAP"), rows("NPU_INFO")) == ([(5, 2)], [(2, "UNKNOWN")])
    assert dict(rows("META_DATA"))["SCHEMA_VERSION"] == "1.2.0"
    [(start, end)] = rows("SESSION_TIME_INFO")
    assert start < t < end


@pytest.mark.unsanitized
def test_all_eight_ranks_start_and_stop_although_dyno_says_three(rig):
    dyno = Dyno(rig)
    assert dyno.status()["npumonitor"] == "Uninitialized"
    assert "no running trainer" in dyno.start()["reason"]
    trainers = [Trainer(rig, rank) for rank in range(8)]
    pids = [trainer.pid for trainer in trainers]
    idle = {"status": 1, "nputrace": "Idle", "npumonitor": "Idle", "current_step": 0}
    assert idle.items() <= dyno.status().items()
    assert "--npu-monitor-start" in dyno.stop()["reason"]
    folder = dyno.folder / "new" / "deeper"
    reply = dyno.start(log_file=folder)
    assert reply["commandStatus"] == "effective"
    assert sorted(reply["processesMatched"]) == sorted(reply["activityProfilersTriggered"])
    assert sorted(reply["processesMatched"]) == sorted(pids)
    assert dyno.status()["npumonitor"] == "Running"
    for rank, trainer in enumerate(trainers):
        trainer(f"mark('of {rank}')")
    assert sorted(dyno.stop()["processesMatched"]) == sorted(pids)
    assert dyno.status()["npumonitor"] == "Idle"
    for rank in range(8):
        [path] = folder.glob(f"msmonitor_{pids[rank]}_*_{rank}.db")
        assert query(path, "SELECT value FROM STRING_IDS WHERE value LIKE 'of %'") == [
            (f"of {rank}",)
        ]


def test_kinds_and_filter_change_while_it_runs_and_the_file_does_not(rig):
    dyno, trainer = Dyno(rig), Trainer(rig)
    trainer("mark('too early')")
    dyno.start(export_type="Jsonl")
    trainer("mark('first')")
    reply = dyno.npu_monitor(kinds="Marker,API", filter="Marker:keep, also;")
    assert reply["ranks"][0]["outcome"] == "changed"
    call = "(span := rankscope.api({!r})).__enter__(), span.__exit__(None, None, None)"
    trainer(f"bool([mark('to keep'), mark('dropped'), mark('also'), {call.format('unnamed')}])")
    dyno.npu_monitor(kinds="API")
    trainer(f"bool([mark('no longer'), {call.format('call')}])")
    for flags, flag in [
        ({"log_file": dyno.folder / "other"}, "--log-file"),
        ({"export_type": "DB"}, "--export-type"),
        ({"duration": 5}, "--duration"),
        ({"lines": 200}, "--json-rotate-log-lines"),
        ({"files": 2}, "--json-rotate-log-files"),
    ]:
        assert f"{flag} cannot change" in dyno.start(**{"export_type": "Jsonl", **flags})["reason"]
    dyno.stop()
    assert marks(dyno.folder) == ["first", "to keep", "also"]
    assert [r["name"] for r in select_records(lines_of(dyno.folder), "API")] == ["call"]


def test_jsonl_rotates_and_keeps_the_latest_files(rig):
    dyno, trainer = Dyno(rig), Trainer(rig)
    dyno.start(export_type="Jsonl", lines=100, files=3, filter="Marker:line")
    trainer("[mark(f'line {i}') for i in range(550)] and mark('other')")
    assert "550 records, 0 lost" in dyno.stop()["ranks"][0]["detail"]
    assert marks(dyno.folder) == [f"line {i}" for i in range(300, 550)]
    sizes = [len(path.read_text().splitlines()) for path in sorted(dyno.folder.iterdir())]
    assert sizes[:2] == [100, 100] and len(sizes) == 3


@pytest.mark.unsanitized
def test_a_duration_ends_it_and_the_interval_commits_meanwhile(rig):
    dyno, trainer = Dyno(rig), Trainer(rig)
    dyno.start(duration=0.05)
    until(lambda: dyno.outcomes() == {0: "done"}, 30)
    path = dyno.start(interval=3600)["ranks"][0]["path"]
    trainer("mark('waits')")
    count = "SELECT count(*) FROM STRING_IDS WHERE value = 'waits'"
    assert query(path, count) == [(0,)]
    dyno.npu_monitor(interval=1)

    def is_committed():
        with contextlib.suppress(sqlite3.DatabaseError):  # in the middle of the commit
            return query(path, count) == [(1,)]

    until(is_committed, 30)
    assert dyno.outcomes() == {0: "recording"}


def test_nputrace_gives_the_same_steps_of_each_listed_rank(rig):
    dyno = Dyno(rig)
    trainers = [Trainer(rig, rank) for rank in range(3)]
    trainers[2]("step(2)")
    reply = dyno.nputrace(rank_list="0,2,9")
    assert sorted(reply["processesMatched"]) == sorted([trainers[0].pid, trainers[2].pid])
    assert [r["start_step"] for r in reply["ranks"]] == [3, 3]
    assert dyno.nputrace(rank_list="0")["ranks"][0]["outcome"] == "busy"
    window = {"nputrace": "Ready", "start_step": 3, "stop_step": 5}
    assert window.items() <= dyno.status().items()
    trainers[2]("step()")
    assert {"nputrace": "Running", "current_step": 3}.items() <= dyno.status().items()
    assert not list(dyno.folder.glob("*.pb"))
    for trainer in trainers:
        trainer("step(8)")
    until(lambda: dyno.outcomes() == {0: "done", 2: "done"}, 30)
    assert dyno.status()["nputrace"] == "Idle"
    assert sorted(map(str, dyno.folder.iterdir())) == sorted(r["path"] for r in reply["ranks"])
    for entry in reply["ranks"]:
        records = rig.records(entry["path"])
        assert {r["rank"] for r in records} == {entry["rank"]}
        assert steps(records) == [3, 4]
    markers = select_records(rig.trace("--last", "1m"), "Marker", domain="profiler")
    assert sorted((r["rank"], r["name"], "unfinished" in r) for r in markers) == [
        (0, "nputrace", False),
        (2, "nputrace", False),
    ]


def test_nputrace_waits_for_its_start_step_and_selects_by_job_and_pid(rig):
    dyno = Dyno(rig)
    trainer = Trainer(rig, env={"SLURM_JOB_ID": "4711", "SLURM_STEP_ID": "0"})
    other = Trainer(rig, 1)
    trainer("step(5)")
    assert "--start-step 5 has begun" in dyno.nputrace(5, job_id=4711)["reason"]
    assert "no running trainer" in dyno.nputrace(job_id=4711, pids=other.pid)["reason"]
    assert [r["outcome"] for r in dyno.nputrace(limit=0)["ranks"]] == ["over-limit"] * 2
    [entry] = dyno.nputrace(8, 3, pids=trainer.pid, log_file="out/./relative")["ranks"]
    trainer("step(9)")
    until(lambda: dyno.outcomes() == {0: "done"}, 30)
    assert entry["path"].startswith(f"{dyno.folder}/relative/rankscope_{trainer.pid}_")
    assert steps(rig.records(entry["path"])) == [8, 9, 10]


@pytest.mark.unsanitized
def test_the_device_is_left_alone_until_the_start_step_is_near(rig):
    dyno, trainer = Dyno(rig), Trainer(rig, 0, WITH_MSPTI, env=STANDINS)
    trainer("time.sleep(0.01) or step()")
    path = dyno.nputrace(10**6)["ranks"][0]["path"]
    assert not trainer("m.is_on()")
    trainer("rankscope.step(10**6 - 2)")
    trainer("npu.wait_for(m.is_on)")

    def has_ended():
        trainer("time.sleep(0.02) or step()")
        return dyno.status()["nputrace"] == "Idle"

    until(has_ended, 30)
    first, second = steps(rig.records(path))
    assert second == first + 1
    assert dyno.outcomes() == {0: "done" if first == 10**6 else "short"}


def test_what_cannot_be_honoured_is_refused_by_name(rig):
    dyno = Dyno(rig)
    Trainer(rig)
    for ask, flags, words in [
        (dyno.start, {"kinds": "Kernel,MemCpy"}, 'cannot record "MemCpy"'),
        (dyno.start, {"log_file": ""}, "--log-file is empty"),
        (dyno.start, {"log_file": dyno.folder / "run#1"}, "cannot hold #"),
        (dyno.start, {"filter": "Kernel"}, "--filter must be"),
        (dyno.start, {"filter": "Kernel:,"}, "--filter must be"),
        (dyno.start, {"filter": "Memory:x"}, '--filter: rankscope cannot record "Memory"'),
        (dyno.start, {"filter": "Kernel:" + "a," * 65}, "--filter may have 64 words"),
        (dyno.start, {"export_type": "Csv"}, "--export-type must be"),
        (dyno.start, {"lines": 99}, "--json-rotate-log-lines"),
        (dyno.start, {"files": 1}, "--json-rotate-log-files"),
        (dyno.start, {"duration": "NaN"}, "--duration must be"),
        (dyno.nputrace, {"aic_metrics": "Memory"}, "cannot honour --aic-metrics;"),
        (dyno.nputrace, {"record_shapes": "true", "sys_io": "true"}, "--record-shapes, --sys-io"),
        (dyno.nputrace, {"rank_list": "0,-1"}, '--rank-list: "-1"'),
        (dyno.nputrace, {"start_step": 2**62}, "a step's number may be at most"),
        (dyno.nputrace, {"pids": '"1"'}, '"pids" must be'),
    ]:
        reply = ask(**flags)
        assert reply["commandStatus"] == "ineffective" and words in reply["reason"], reply
        assert "processesMatched" not in reply, "dyno would promise files"
        assert words in dyno.monitor.log()
    assert not list(dyno.folder.iterdir())
