"""Where saved traces and the spool are, who may list them, and the move from their old place."""

import os
import re
import signal
import stat
from pathlib import Path

import pytest

from support.clickhouse_sink import Sink
from support.findings import (
    await_finding,
    logged,
)
from support.live_job import ALL_TRIGGERS, await_incident
from support.needs import ROOT, need_root
from support.rig import ALICE, BOB, as_user, script

ONCALL = 61050
NAMES = [f"incident-2026010{day}T000000.000Z-hung-secret.uid7.pb" for day in (1, 2, 3)]
DIES = """
    rankscope.register(job="secret", timeout=30)
    real_time()
    for _ in range(8): time.sleep(0.01); rankscope.step()
    with rankscope.range("work"): os.kill(os.getpid(), signal.SIGKILL)
"""


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def leave_incidents(folder, sizes=(10, 10, 10)):
    """As version 0.1.0 did."""
    folder.mkdir()
    folder.chmod(0o755)
    for name, size in zip(NAMES, sizes):
        (folder / name).write_bytes(os.urandom(size))
        (folder / name).chmod(0o600)
    return folder


def stop(monitor):
    monitor.terminate()
    assert monitor.wait(30) == 0


def with_mounts(*commands):
    """A wrapper, whose mounts only its own program sees."""
    return ["unshare", "--mount", "sh", "-c", " && ".join([*commands, 'exec "$@"']), "sh"]


@pytest.mark.slow
def test_a_trace_is_saved_outside_the_sockets_folder_where_only_the_group_may_list_it(rig):
    need_root()
    rig.state_home().mkdir()
    monitor = rig.serve(*ALL_TRIGGERS, "--group", ONCALL, bpf=True, umask=0o077)
    assert rig.trainer(DIES).wait() == -signal.SIGKILL
    await_finding(lambda: logged(monitor), "failed", 0, "died")
    path = await_incident(monitor, "failed")
    assert rig.folder not in path.parents
    assert (mode(path.parent), path.parent.stat().st_gid) == (0o750, ONCALL)
    assert "denied" in rig.call(["ls", path.parent], status=2, **as_user(ALICE)).stderr
    assert rig.call(["ls", path.parent], **as_user(BOB, ONCALL)).stdout == path.name + "\n"
    rig.cli("why", path, status=1, **as_user(BOB, ONCALL))


def test_an_existing_folder_is_closed_to_others_at_the_start(rig):
    folder = leave_incidents(rig.folder / "kept")
    (folder / "notes.txt").touch()
    rig.serve("--incident-dir", folder)
    assert (mode(folder), sorted(contents(folder))) == (0o700, [*NAMES, "notes.txt"])


def test_a_folder_that_others_need_stays_open_and_the_traces_go_into_one_of_their_own(rig):
    folder = leave_incidents(rig.folder / "run")
    before = contents(folder)
    for _ in range(2):
        stop(rig.serve("--incident-dir", folder, "--socket", folder / "monitor.sock"))
        assert (mode(folder), os.listdir(folder)) == (0o755, ["incidents"])
        assert (mode(folder / "incidents"), contents(folder / "incidents")) == (0o700, before)


def test_the_shipped_settings_move_the_usual_sockets_traces_to_var_lib(rig):
    need_root()
    run, lib = rig.folder / "run", rig.folder / "lib"
    (run / "rankscope").mkdir(parents=True)
    lib.mkdir()
    before = contents(leave_incidents(run / "rankscope/monitor.sock.incidents"))
    os.utime(run / "rankscope/monitor.sock.incidents" / NAMES[0], (1, 1))
    wrapper = with_mounts(f"mount --bind {run} /run", f"mount --bind {lib} /var/lib")
    del rig.env["RANKSCOPE_SOCKET"]
    stop(rig.serve("--config", ROOT / "scripts/packaging/rankscope.json", wrapper=wrapper))
    new = lib / "rankscope/incidents"
    assert os.listdir(run / "rankscope") == []
    assert (mode(new), contents(new)) == (0o700, before)
    assert (mode(new / NAMES[0]), (new / NAMES[0]).stat().st_mtime) == (0o600, 1)


@pytest.mark.parametrize(
    ("user", "root"),
    [(0, "var/lib/rankscope"), (ALICE, "home/.local/state/rankscope"), (BOB, "var/tmp/*-61002")],
)
def test_each_other_socket_has_a_folder_of_its_own(rig, user, root):
    """Bob has no home of his own."""
    need_root()
    for name in ("var/lib", "var/tmp", "home"):
        (rig.folder / name).mkdir(parents=True)
    (rig.folder / "var/tmp").chmod(0o1777)
    os.chown(rig.folder / "home", ALICE, ALICE)
    wrapper = with_mounts(f"mount --bind {rig.folder}/var /var")
    wrapper += ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    env = {"XDG_STATE_HOME": "", "HOME": str(rig.folder / "home")}
    expected = []
    for sockets in (rig.folder / "a", rig.folder / "b"):
        sockets.mkdir()
        expected.append(contents(leave_incidents(sockets / "m.sock.incidents")))
        rig.call(["chown", "-R", user, sockets])
        stop(rig.serve("--socket", sockets / "m.sock", wrapper=wrapper, env=env))
        assert os.listdir(sockets) == []
    found = list(rig.folder.glob(f"{root}/m.sock-*/incidents"))
    assert [mode(folder) for folder in found] == [0o700] * 2
    assert [contents(folder) for folder in found] in (expected, expected[::-1])


def test_a_move_that_fails_half_way_loses_nothing_and_the_next_start_ends_it(rig):
    need_root()
    old = leave_incidents(Path(f"{rig.socket}.incidents"), sizes=(100, 300_000, 100))
    before = contents(old)
    holder = rig.trainer("say(); hear()", with_mounts(f"mount -t tmpfs -o size=64k x {rig.state}"))
    holder.hear()
    inside = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt"]
    new = Path(f"/proc/{holder.pid}/root{rig.state_folder()}/incidents")

    monitor = rig.serve(wrapper=inside)
    assert (mode(old), list(contents(old))) == (0o700, [NAMES[1]])
    assert {**contents(new), **contents(old)} == before and len(contents(new)) == 2
    assert re.search(r"saved traces stay in .*: No space left on device", monitor.log())
    stop(monitor)

    # As if it had been killed: once during a copy, and once before it removed the original.
    (new / ".moving").write_bytes(b"half")
    (old / NAMES[0]).write_bytes(before[NAMES[0]])
    rig.call([*inside, "mount", "-o", "remount,size=1m", rig.state])
    rig.serve(wrapper=inside)
    assert contents(new) == before and not old.exists()


def test_only_the_monitors_own_plain_files_are_moved_and_none_is_replaced(rig):
    need_root()
    old = leave_incidents(Path(f"{rig.socket}.incidents"))
    (old / "incident-link.pb").symlink_to(old / NAMES[1])
    os.mkfifo(old / "incident-pipe.pb")
    os.chown(old / NAMES[1], ALICE, ALICE)
    new = rig.state_folder() / "incidents"
    new.mkdir(parents=True)
    (new / NAMES[2]).write_bytes(b"another")
    rig.serve()
    assert sorted(os.listdir(old)) == [*NAMES[1:], "incident-link.pb", "incident-pipe.pb"]
    assert sorted(contents(new)) == [NAMES[0], NAMES[2]] and contents(new)[NAMES[2]] == b"another"


@pytest.mark.parametrize("planted", ["link", "folder"])
def test_an_old_folder_that_is_not_the_monitors_is_left_alone(rig, planted):
    need_root()
    old = Path(f"{rig.socket}.incidents")
    if planted == "link":
        old.symlink_to(leave_incidents(rig.folder / "elsewhere"))
    else:
        os.chown(leave_incidents(old), ALICE, ALICE)
    assert "no saved traces are moved" in rig.serve().log()
    assert (mode(old), sorted(contents(old)), os.listdir(rig.state)) == (0o755, NAMES, [])


@pytest.mark.unsanitized
def test_a_spool_beside_the_socket_is_moved_and_sent(rig, clickhouse):
    sink = Sink(rig, clickhouse)
    sink.spool = Path(f"{rig.socket}.spool")
    sink.leave_in_spool([4, 5])
    sink.serve()
    assert not sink.spool.exists()
    assert mode(rig.state_folder() / "spool") == 0o700
    sink.wait_for("2 rows sent, 0 spooled")
    assert sink.steps() == [4, 5]


@pytest.mark.unsanitized
def test_a_jobs_own_monitor_leaves_nothing_behind(rig, clickhouse):
    sink = Sink(rig, clickhouse)
    config = rig.path(".json")
    config.write_text(
        f'{{"clickhouse": "{clickhouse.url}", "clickhouse_database": "{sink.database}"}}'
    )
    temporary = rig.folder / "tmp"
    temporary.mkdir()
    rig.state_home().mkdir()
    env = {"TMPDIR": str(temporary)}
    rig.run(script("rankscope.step(); rankscope.step()"), "--config", config, env=env)
    assert sink.steps() == [0, 1]
    rig.call(script("rankscope.Monitor().start(['Marker']); rankscope.step()"), env=env)
    assert os.listdir(temporary) == os.listdir(rig.state_home()) == []
