"""SQLite and CSV, read by sqlite3 and pandas; and how every format treats its output."""

import csv
import json
import os
import pty
import resource
import signal
import sqlite3
import stat
import subprocess
from contextlib import closing

import pandas as pd
import pytest

from support.rig import until
from support.synthetic.traces import EPOCH, off_cpu, span, step

FORMATS = ["jsonl", "perfetto", "chrome", "sqlite", "csv"]
NASTY = '=cmd|"a",b;\r\n\x1b[2J<i>\'); DROP TABLE notes; -- 前向'
HUGE = 2**64 - 1


@pytest.fixture
def everything(traces):
    """A record of each kind in trace.proto, with every field set; and one with none set."""
    chunk = traces.chunk([], job=NASTY, rank=3)
    chunk.strings.append(NASTY)
    for number, kind in enumerate(traces.pb.Activity.DESCRIPTOR.oneofs_by_name["kind"].fields):
        values = {}
        for field in kind.message_type.fields:
            if field.message_type:
                values[field.name] = [{"pid": 9, "comm": 1, "held_ns": 2**53 + 1}]
            elif field.name == "ranks":
                values[field.name] = [2, 0, 2**32 - 1]
            else:
                values[field.name] = HUGE if field.type == field.TYPE_UINT64 else 1
        start = 2 * number + 1
        chunk.activities.add(start_ns=start, duration_ns=7, unfinished=True, **{kind.name: values})
        chunk.activities.add(start_ns=start + 1, **{kind.name: {}})
    return traces.write(chunk, notes=[NASTY])


def query(path, sql):
    with closing(sqlite3.connect(path)) as database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(sql)]


def without_blanks(record):
    return {key: value for key, value in record.items() if value not in (None, "", 0)}


def test_sqlite_holds_every_field_of_every_kind_exactly(rig, everything):
    out, expected = rig.path(".db"), rig.records(everything)
    rig.cli("export", everything, "--format", "sqlite", "-o", out)
    found = []
    for kind in dict.fromkeys(record["kind"] for record in expected):
        join = "JOIN trainers USING (trainer) ORDER BY startNs"
        for row in query(out, f"SELECT k.*, host, job, attempt FROM [{kind}] AS k {join}"):
            row = {key: HUGE if value == str(HUGE) else value for key, value in row.items()}
            lists = {key: json.loads(row.get(key) or "null") for key in ("holders", "ranks")}
            found.append(without_blanks({**row, "kind": kind, "trainer": 0, **lists}))
    assert found == [without_blanks(record) for record in expected]
    assert query(out, "SELECT count(*) AS n FROM records") == [{"n": len(expected)}]
    assert query(out, "SELECT DISTINCT comm, heldNs FROM holders") == [
        {"comm": NASTY, "heldNs": 2**53 + 1}
    ]
    assert query(out, "SELECT * FROM notes") == [{"note": f"{everything}: {NASTY}"}]
    assert query(out, "PRAGMA integrity_check") == [{"integrity_check": "ok"}]


def test_sqlite_answers_which_step_waited_and_counts_overlapping_traces_once(rig, traces):
    records = [step(0, 0, 100), step(1, 100, 300), off_cpu(120, 200, run_delay_ns=60)]
    out = rig.path(".db")
    rig.cli("export", traces.of(*records), traces.of(*records[1:]), "-f", "sqlite", "-o", out)
    sql = """
        SELECT step, durationNs, sum(runDelayNs + throttledNs) AS waitNs FROM steps AS s
        JOIN OffCpu AS o ON o.trainer = s.trainer AND o.tid = s.tid
            AND o.startNs >= s.startNs AND o.startNs < s.endNs GROUP BY s.trainer, step"""
    assert query(out, sql) == [{"step": 1, "durationNs": 200, "waitNs": 60}]


def test_csv_holds_every_field_of_every_kind_exactly(rig, everything):
    def cell(value):
        if isinstance(value, (bool, list)):
            return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        return f"'{value}" if value == NASTY else str(value)

    out = rig.path(".csv")
    rig.cli("export", everything, "--format", "csv", "-o", out)
    with out.open(encoding="utf-8-sig", newline="") as file:
        *rows, note = csv.DictReader(file, strict=True)
    expected = rig.records(everything)
    assert len(rows) == len(expected)
    for row, record in zip(rows, expected):
        record = {"unfinished": False, "durationNs": record["endNs"] - record["startNs"], **record}
        del row["startUtc"]
        assert row == {**dict.fromkeys(row, ""), **{k: cell(v) for k, v in record.items()}}
    assert (note["kind"], note["name"]) == ("Note", f"{everything}: {NASTY}")

    frame = pd.read_csv(out, parse_dates=["startUtc"])
    starts = [record["startNs"] for record in expected] + [EPOCH + 1]
    assert frame.startNs.tolist() == [time.value for time in frame.startUtc] == starts


def test_a_peer_of_0_and_a_large_group_are_kept_and_read_back_from_chrome(rig, traces):
    ranks = list(range(99_999, -1, -1))
    path = traces.of(
        span("communication", 1, 2, name="send", peer=0),
        span("communication", 3, 4, name="all_reduce"),
        span("group", 5, 5, comm_name="dp", ranks=ranks, description="mesh_dp"),
    )
    send, reduce, group = records = rig.records(path)
    assert (send["peer"], "peer" in reduce) == (0, False)
    assert (group["commName"], group["ranks"], group["description"]) == ("dp", ranks, "mesh_dp")
    database, chrome = rig.path(".db"), rig.path(".json")
    rig.cli("export", path, "--format", "sqlite", "-o", database)
    assert query(database, "SELECT peer FROM Communication") == [{"peer": 0}, {"peer": None}]
    rig.cli("export", path, "--format", "chrome", "-o", chrome)
    assert rig.records(chrome) == records


def test_no_csv_cell_is_a_formula(rig, traces):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "'quoted", "a;=1", "a-b"]
    path = traces.of(*(span("marker", n, n, name=name) for n, name in enumerate(names)))
    text = rig.cli("export", path, "--format", "csv").stdout
    cells = [row["name"] for row in csv.DictReader(text.splitlines())]
    assert cells == [f"'{name}" for name in names[:-2]] + names[-2:]
    assert '"a;=1"' in text


@pytest.mark.parametrize("name", FORMATS)
def test_losses_show_and_standard_output_gets_the_same_bytes(rig, traces, everything, name):
    cut = traces.of(span("gap", 0, 5, source="the-ring", lost=7))
    cut.write_bytes(cut.read_bytes() + b"\x12\x7f")
    out, scratch = rig.path(), rig.path("")
    scratch.mkdir()
    said = rig.cli("export", cut, everything, "--format", name, "-o", out).stderr
    assert "cut short" in said
    assert b"the-ring" in out.read_bytes()
    assert (b"cut short" in out.read_bytes()) == (name != "jsonl")
    argv = [rig.command, "export", cut, everything, "--format", name]
    process = rig.start(argv, env={"TMPDIR": str(scratch)}, stderr=subprocess.DEVNULL)
    assert process.communicate()[0] == out.read_bytes()
    assert process.returncode == 0
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("name", FORMATS)
def test_a_trace_without_records_exports(rig, traces, name):
    out = rig.path()
    rig.cli("export", traces.write(notes=["nobody came"]), "--format", name, "-o", out)
    assert (b"nobody came" in out.read_bytes()) == (name != "jsonl")


@pytest.mark.parametrize("name", FORMATS)
def test_a_failed_export_leaves_the_older_file(rig, traces, name):
    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    path = traces.of(*(step(n, n, n + 1) for n in range(2000)))
    out = rig.path()
    out.write_text("older")
    error = rig.error("export", path, "--format", name, "-o", out, preexec_fn=little_room)
    assert f"cannot write {out}" in error
    assert out.read_text() == "older"
    assert set(rig.folder.iterdir()) == {path, out}
    assert "No space" in rig.error("export", path, "--format", name, "-o", "/dev/full")


def test_an_interrupted_export_leaves_nothing(rig):
    process = rig.start([rig.command, "export", "/dev/stdin", "--format", "csv", "-o", "t.csv"])
    until(lambda: list(rig.folder.iterdir()))
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    assert not list(rig.folder.iterdir())


def test_a_replaced_file_keeps_its_mode_and_its_link(rig, everything):
    out, link = rig.path(), rig.path()
    out.write_text("older")
    out.chmod(0o640)
    link.symlink_to(out)
    rig.cli("export", everything, "--format", "sqlite", "-o", link)
    assert link.is_symlink()
    assert stat.S_IMODE(out.stat().st_mode) == 0o640
    assert query(out, "SELECT rank FROM trainers") == [{"rank": 3}]


def test_a_terminal_gets_no_binary_and_no_escape_code(rig, traces):
    path = traces.of(span("marker", 0, 1, name="\x1b[2J"))
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "rb", 0) as screen, os.fdopen(theirs, "wb", 0) as terminal:
        for name in ("perfetto", "sqlite"):
            argv = [rig.command, "export", path, "--format", name]
            process = rig.start(argv, stdout=terminal, stderr=subprocess.PIPE)
            assert b"is a terminal; name a file with -o" in process.communicate()[1]
            assert process.returncode == 2
        assert rig.start([*argv[:-1], "csv"], stdout=terminal).wait() == 0
        screen.readline()
        assert b",\\x1b[2J," in screen.readline()


def test_a_folder_gets_a_file_for_each_trainer(rig, traces):
    def export(*trainers):
        path = traces.write(*(traces.chunk([step(0, 0, 9)], **trainer) for trainer in trainers))
        return rig.cli("export", path, "--format", "chrome", "-o", "out/").stderr

    def files():
        return sorted(str(p.relative_to(out)) for p in out.rglob("*") if p.is_file())

    out = rig.folder / "out"
    assert not export({"rank": 0}, {"rank": 1})
    assert files() == ["rank-0.json", "rank-1.json"]
    assert "also holds 1 .json file(s) from before" in export({"rank": 0})
    said = export({"job": "../a"}, {"job": "../a", "attempt": 1}, {"job": "../a", "pid": 5})
    assert "2 jobs or attempts" in said
    assert "another trainer also has rank 0" in said
    assert files()[:3] == [
        "1-.._a-attempt-0/rank-0-2.json",
        "1-.._a-attempt-0/rank-0.json",
        "2-.._a-attempt-1/rank-0.json",
    ]
    assert "no trainer" in rig.error("export", traces.write(), "-f", "chrome", "-o", "out")
