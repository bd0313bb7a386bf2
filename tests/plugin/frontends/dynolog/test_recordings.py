"""Files that requests name: whose they are, where they may be, and how writing them can end."""

import os
import signal
import sqlite3
from pathlib import Path

import pytest

from support.msmonitor import Dyno, Trainer
from support.needs import need, need_root
from support.rig import ALICE, BOB, as_user, steps, until

TEAM = 61100


def children(process):
    lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


def outcomes(reply):
    return {r["rank"]: r["outcome"] for r in reply["ranks"]}


def with_own_tmpfs(rig, folder, size):
    """A wrapper for a trainer of Alice's, for whom `folder` is not what it is for the monitor."""
    enter = f'mount -t tmpfs -o size={size} none {folder} && exec "$@"'
    become = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups"]
    wrapper = ["unshare", "--mount", "sh", "-c", enter, "sh", *become]
    need(rig.call([*wrapper, "true"], status=None).returncode == 0, "mount namespaces")
    return wrapper


def test_each_file_is_its_trainers_and_a_user_reaches_only_their_own(rig):
    need_root()
    dyno = Dyno(rig)
    alice = Trainer(rig, 0, umask=0o077, **as_user(ALICE, TEAM))
    bob = Trainer(rig, 1, umask=0o022, **as_user(BOB))
    assert dyno.start(user=as_user(BOB))["processesMatched"] == [bob.pid]
    assert dyno.status(as_user(ALICE))["npumonitor"] == "Idle"
    assert "npuRanks" not in dyno.status(as_user(ALICE))
    assert dyno.stop(user=as_user(ALICE))["commandStatus"] == "ineffective"
    assert outcomes(dyno.start()) == {0: "started", 1: "changed"}
    dyno.stop()
    made = [path.stat() for path in dyno.folder.iterdir()]
    assert sorted((s.st_uid, s.st_gid, s.st_mode & 0o777) for s in made) == [
        (ALICE, ALICE, 0o600),
        (BOB, BOB, 0o600),
    ]

    team = dyno.folder / "team"
    team.mkdir()
    os.chown(team, 0, TEAM)
    team.chmod(0o770)
    reply = dyno.nputrace(log_file=team)
    assert reply["processesMatched"] == [alice.pid]
    assert outcomes(reply) == {0: "started", 1: "refused"}
    assert "Permission denied" in reply["reason"]


def test_a_monitor_without_privileges_serves_its_own_user(rig):
    need_root()
    dyno = Dyno(rig, **as_user(ALICE))
    Trainer(rig, 0, **as_user(ALICE))
    Trainer(rig, 1, **as_user(BOB))
    assert outcomes(dyno.start()) == {0: "started", 1: "refused"}
    assert outcomes(dyno.stop()) == {0: "done"}
    assert [path.stat().st_uid for path in dyno.folder.iterdir()] == [ALICE]


def test_no_path_leads_out_of_the_directory(rig):
    dyno = Dyno(rig)
    Trainer(rig)
    outside = rig.folder / "outside"
    outside.mkdir()
    (dyno.folder / "link").symlink_to(outside)
    (dyno.folder / "file").write_text("mine")
    for path, words in [
        (outside, "is outside"),
        ("outside", "is outside"),
        (f"{dyno.folder}/../outside", 'has ".."'),
        (dyno.folder / "link", "link is a symbolic link"),
        (dyno.folder / "link" / "below", "link is a symbolic link"),
        (dyno.folder / "file", "file is no directory"),
        (dyno.folder / ("x" * 300), "File name too long"),
    ]:
        for reply in dyno.start(log_file=path), dyno.nputrace(log_file=path):
            assert outcomes(reply) == {0: "refused"} and words in reply["reason"], reply
    assert not list(outside.iterdir())
    assert (dyno.folder / "file").read_text() == "mine"
    until(lambda: not children(dyno.monitor), 30)


def test_a_name_that_is_taken_meanwhile_is_not_replaced(rig):
    dyno, trainer = Dyno(rig), Trainer(rig)
    path = Path(dyno.nputrace()["ranks"][0]["path"])
    path.symlink_to(rig.folder / "target")
    trainer("step(3)")
    until(lambda: dyno.outcomes() == {0: "failed"}, 30)
    assert "exists already" in dyno.status()["npuRanks"][0]["detail"]
    assert path.is_symlink() and not (rig.folder / "target").exists()
    assert steps(rig.records(f"{path}.tmp")) == [1, 2]


@pytest.mark.parametrize("export_type", ["DB", "Jsonl"])
def test_the_file_is_in_the_trainers_own_mounts_and_a_full_disk_is_named(rig, export_type):
    need_root()
    dyno = Dyno(rig)
    trainer = Trainer(rig, wrapper=with_own_tmpfs(rig, dyno.folder, "128k"))
    assert outcomes(dyno.start(export_type=export_type)) == {0: "started"}
    [path] = Path(f"/proc/{trainer.pid}/root{dyno.folder}").iterdir()
    assert not list(dyno.folder.iterdir())
    trainer("mark('filler', 4000)")
    dyno.stop()
    assert dyno.outcomes() == {0: "disk-full"}
    assert "No space left on device" in dyno.monitor.log()
    if export_type == "DB":
        copy = rig.path(".db")
        copy.write_bytes(path.read_bytes())
        database = sqlite3.connect(copy)
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        database.close()


@pytest.mark.unsanitized
def test_a_writer_that_is_killed_or_stopped_is_named_and_holds_nothing_up(rig):
    dyno, trainer = Dyno(rig), Trainer(rig)
    for number, outcome in (signal.SIGKILL, "writer-killed"), (signal.SIGSTOP, "writer-stalled"):
        dyno.start()
        [writer] = children(dyno.monitor)
        os.kill(writer, number)
        for _ in range(4):
            trainer("mark('x' * 200 + str(time.time_ns()), 2000)")
        dyno.stop()
        until(lambda: dyno.outcomes() == {0: outcome}, 30)  # noqa: B023 - called at once
        until(lambda: not children(dyno.monitor), 30)


def test_a_trainer_that_dies_leaves_whole_files_and_no_empty_one(rig):
    dyno = Dyno(rig)
    stepping, early = Trainer(rig, 0), Trainer(rig, 1, env={"RANKSCOPE_JOB": "another"})
    path = dyno.nputrace(iterations=9, pids=stepping.pid)["ranks"][0]["path"]
    assert outcomes(dyno.nputrace(10**12, pids=early.pid)) == {1: "started"}
    dyno.start(log_file=dyno.folder / "lines", export_type="Jsonl")
    stepping("step(3)")
    stepping.process.kill()
    early.process.kill()
    until(lambda: [r["outcome"] for r in dyno.status()["npuRanks"]] == ["trainer-gone"] * 4, 30)
    assert steps(rig.records(path)) == [1, 2]
    assert [str(found) for found in dyno.folder.glob("*.pb*")] == [path]


def test_a_monitor_that_stops_finishes_its_files(rig):
    dyno, trainer = Dyno(rig), Trainer(rig)
    trace = dyno.nputrace(iterations=9)["ranks"][0]["path"]
    dyno.start(export_type="Jsonl")
    trainer("step(3)")
    os.killpg(dyno.monitor.pid, signal.SIGTERM)
    assert dyno.monitor.wait(60) == 0
    assert steps(rig.records(trace)) == [1, 2]
    [lines] = dyno.folder.glob("*.jsonl")
    assert lines.read_text().count('"domain":"step"') == 3


@pytest.mark.unsanitized
def test_past_the_limit_a_recording_is_refused(rig):
    dyno = Dyno(rig)
    source = """
        for rank in range(33):
            if not os.fork():
                os.write(1, b"%d\\n" % rankscope.register(rank=rank, timeout=30))
                break
        hear()
    """
    launcher = rig.trainer(source)
    assert all(launcher.hear() for _ in range(33))
    reply = dyno.start(export_type="Jsonl")
    assert sorted(outcomes(reply).values()) == ["started"] * 32 + ["too-many"]
    assert "the limit is 32 for a user" in reply["reason"]
    assert len(reply["processesMatched"]) == len(list(dyno.folder.iterdir())) == 32
