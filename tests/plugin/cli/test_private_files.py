"""Who may read the traces, exports and reports that the commands and the Python package write."""

import os
import stat
import struct
import sys

import pytest

from support.needs import need, need_root
from support.prof_job import write_job
from support.rig import ALICE, BOB, as_user, script
from support.synthetic.traces import step

WRITERS = [
    *(["export", "--format", name] for name in ("jsonl", "perfetto", "chrome", "sqlite", "csv")),
    ["report"],
]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def trace_with(traces, permissions, rank=0):
    path = traces.write(traces.chunk([step(0, 0, 9)], rank=rank))
    path.chmod(permissions)
    return path


@pytest.mark.slow
def test_every_new_trace_is_private_even_in_place_of_a_public_file(rig):
    rig.serve()
    capture = write_job(rig.path(""), ranks=1, steps=1, chip=5)[0].folder
    call = "from rankscope import client; client.trace(sys.argv[1], last=1)"
    save = "m = rankscope.Monitor(); m.start(['Marker']); m.stop(); m.save(sys.argv[1])"
    for argv in (
        lambda out: [rig.command, "run", "-o", out, "true"],
        lambda out: [rig.command, "trace", "--last", "1s", "-o", out],
        lambda out: [rig.command, "decode", capture, "-o", out],
        lambda out: [*script(call), out],
        lambda out: [*script(save, sys.executable), out],
    ):
        new, old, link = (rig.path(".xlsx") for _ in range(3))
        rig.call(argv(new), umask=0)
        assert mode(new) == 0o600
        old.write_text("older")
        old.chmod(0o666)
        link.symlink_to(old)
        with old.open() as opened_before:
            rig.call(argv(link), umask=0)
            assert opened_before.read() == "older"
        assert link.is_symlink()
        assert mode(old) == 0o600
        assert old.read_bytes()[:2] == new.read_bytes()[:2]


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer[-1])
def test_an_export_is_no_more_readable_than_its_inputs(rig, traces, writer):
    def written(*permissions, umask=0o022, out=None):
        inputs = [trace_with(traces, each) for each in permissions]
        out = out or rig.path()
        rig.cli(*writer, *inputs, "-o", out, umask=umask)
        return mode(out)

    assert written(0o600) == 0o600
    assert written(0o644) == 0o644
    assert written(0o644, 0o640) == 0o640
    assert written(0o666, umask=0o027) == 0o640
    old, link = rig.path(), rig.path()
    old.write_text("older")
    old.chmod(0o666)
    assert written(0o600, out=old) == 0o600
    assert written(0o644, out=old) == 0o600
    link.symlink_to(rig.path())
    assert written(0o600, out=link) == 0o600


def test_a_folder_and_its_files_follow_the_inputs(rig, traces):
    for permissions, folder in ((0o600, 0o700), (0o640, 0o750)):
        path = traces.write(*(traces.chunk([step(0, 0, 9)], job=job) for job in "ab"))
        path.chmod(permissions)
        out = rig.path("")
        rig.cli("export", path, "-f", "sqlite", "-o", f"{out}/", umask=0o022)
        made = [out, *out.rglob("*")]
        assert sorted(map(mode, made)) == [permissions] * 2 + [folder] * 3


def test_another_group_or_owner_gains_nothing(rig, traces):
    need_root()
    path, out = trace_with(traces, 0o640), rig.path()
    os.chown(path, -1, BOB)
    rig.cli("report", path, "-o", out, umask=0o022)
    assert mode(out) == 0o600
    for arguments in (["report", path, "-o", out], ["run", "-o", out, "true"]):
        os.chown(out, ALICE, ALICE)
        rig.folder.chmod(0o755)  # fs.protected_regular would refuse a sticky one
        rig.cli(*arguments)
        assert (out.stat().st_uid, mode(out)) == (0, 0o600)


def test_an_access_control_list_gives_the_owning_group_nothing(rig, traces):
    path, out = trace_with(traces, 0o600), rig.path()
    # Tag, permissions and id: the owner, Alice, the group, the mask and others.
    entries = [(1, 6, -1), (2, 4, ALICE), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        need(False, "a /tmp with access control lists")
    assert mode(path) == 0o640
    rig.cli("report", path, "-o", out, umask=0o022)
    assert mode(out) == 0o600


@pytest.mark.slow
def test_standard_output_and_a_pipe_keep_their_modes(rig, traces):
    path, out, fifo = trace_with(traces, 0o600), rig.path(), rig.path()
    os.mkfifo(fifo)
    fifo.chmod(0o666)
    for before, after in ((["run"], ["true"]), (["report", path], [])):
        with out.open("wb") as stream:
            out.chmod(0o644)
            argv = [rig.command, *before, "-o", "/dev/stdout", *after]
            assert rig.start(argv, stdout=stream).wait() == 0
        assert out.stat().st_size
        assert mode(out) == 0o644
        process = rig.start([rig.command, *before, "-o", fifo, *after])
        assert fifo.read_bytes()
        assert process.wait() == 0
        assert mode(fifo) == 0o666


def test_a_trace_that_root_wrote_is_refused_with_the_cause_and_the_remedy(rig):
    need_root()
    rig.cli("run", "-o", "t.pb", "true")
    for arguments in (["report", "-o", "t.html"], ["why"], ["export", "-f", "jsonl"]):
        said = rig.error(*arguments, "t.pb", **as_user(ALICE))
        assert "belongs to user 0 (root), and traces are private" in said
        assert f"sudo chown {ALICE} t.pb" in said
    os.chown(rig.folder / "t.pb", ALICE, -1)
    rig.cli("report", "t.pb", "-o", "t.html", **as_user(ALICE))
