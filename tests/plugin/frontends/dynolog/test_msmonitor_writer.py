"""msMonitor's files stay readable whenever their writer is killed, or its disk fills."""

import contextlib
import json
import resource
import sqlite3
import subprocess
from pathlib import Path

import pytest

from support.msmonitor import Dyno, Trainer
from support.needs import need_program
from support.rig import until

pytestmark = pytest.mark.unsanitized
MARKS = "SELECT count(*) FROM MSTX_EVENTS JOIN STRING_IDS ON id = message WHERE value LIKE '{}%'"


def writer_of(dyno):
    tasks = Path(f"/proc/{dyno.monitor.pid}/task")
    [pid] = " ".join(path.read_text() for path in tasks.glob("*/children")).split()
    return int(pid)


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchone()[0]


def start_with_one_commit(dyno, trainer):
    path = Path(dyno.start(interval=1)["ranks"][0]["path"])
    trainer("[mark(f'early {i}') for i in range(1000)] and 0")

    def is_committed():
        with contextlib.suppress(sqlite3.DatabaseError):  # in the middle of the commit
            return query(path, MARKS.format("early")) == 1000

    until(is_committed, 30)
    return path


def interrupt_commit(dyno, trainer, path, action):
    """Has strace act on the writer at the third page that the next commit writes to the file."""
    dyno.npu_monitor(interval=3600)
    trainer("[mark(f'late {i}') for i in range(1000)] and 0")
    argv = [need_program("strace"), "-p", writer_of(dyno), "-P", path, "-e", "trace=pwrite64"]
    strace = dyno.rig.start([*argv, f"-einject=pwrite64:{action}:when=3"], stderr=subprocess.PIPE)
    assert b"attached" in strace.stderr.readline()
    dyno.npu_monitor(interval=1)
    return strace


def test_a_kill_in_a_commit_leaves_what_was_committed(rig):
    dyno, trainer = Dyno(rig), Trainer(rig, umask=0o027)
    path = start_with_one_commit(dyno, trainer)
    path.chmod(0o660)
    interrupt_commit(dyno, trainer, path, "signal=KILL")
    until(lambda: dyno.outcomes() == {0: "writer-killed"}, 30)
    assert {file.stat().st_mode & 0o777 for file in dyno.folder.iterdir()} == {0o660}
    assert query(path, "PRAGMA integrity_check") == "ok"
    assert (query(path, MARKS.format("early")), query(path, MARKS.format("late"))) == (1000, 0)


def test_a_reader_neither_undoes_a_commit_nor_holds_it_up(rig):
    dyno, trainer = Dyno(rig), Trainer(rig)
    path = start_with_one_commit(dyno, trainer)
    strace = interrupt_commit(dyno, trainer, path, "delay_enter=600s")
    assert b"pwrite64" in strace.stderr.readline() + strace.stderr.readline()
    with contextlib.closing(sqlite3.connect(path)) as reader:
        with contextlib.suppress(sqlite3.DatabaseError):
            reader.executescript("BEGIN; SELECT count(*) FROM STRING_IDS")
        strace.kill()
        assert dyno.stop()["ranks"][0]["outcome"] == "done"
    assert list(dyno.folder.iterdir()) == [path]
    assert query(path, "PRAGMA integrity_check") == "ok"
    assert query(path, MARKS.format("late")) == 1000


def test_jsonl_ends_with_a_whole_line_after_a_kill(rig):
    dyno, trainer = Dyno(rig), Trainer(rig)
    dyno.start(export_type="Jsonl")
    [path] = dyno.folder.iterdir()
    argv = [need_program("strace"), "-p", writer_of(dyno), "-P", path, "-e", "trace=write"]
    strace = rig.start([*argv, "-einject=write:signal=KILL:when=2"], stderr=subprocess.PIPE)
    assert b"attached" in strace.stderr.readline()
    trainer("mark('a line', 2000)")
    until(lambda: dyno.outcomes() == {0: "writer-killed"}, 30)
    assert [json.loads(line) for line in path.read_text().splitlines()]


def test_jsonl_ends_with_a_whole_line_when_no_more_fits(rig):
    dyno, trainer = Dyno(rig), Trainer(rig)
    dyno.start(export_type="Jsonl")
    resource.prlimit(writer_of(dyno), resource.RLIMIT_FSIZE, (10_000, 10_000))
    trainer("mark('a line', 2000)")
    until(lambda: dyno.outcomes()[0] != "recording", 30)
    [path] = dyno.folder.iterdir()
    assert 9_700 < path.stat().st_size <= 10_000
    assert [json.loads(line) for line in path.read_text().splitlines()]
