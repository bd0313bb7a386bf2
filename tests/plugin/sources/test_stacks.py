"""Stacks of long off-CPU spans, and who reads the files that name them."""

import re

import pytest

from support.needs import need_program
from support.rig import ALICE, MS, as_user, length, until
from support.stacks import PROGRAM, attached, helpers_of, sleeps

pytestmark = pytest.mark.slow


@pytest.fixture
def program(rig):
    (rig.folder / "job.cc").write_text(PROGRAM)
    rig.call([need_program("g++"), "-O0", "-fno-omit-frame-pointer", "job.cc", "-o", "job"])
    return rig.folder / "job"


def test_long_spans_get_named_stacks_only_in_the_trace_that_asks(rig, program):
    monitor = rig.serve(bpf=True)
    attached(rig, [program], **as_user(ALICE))
    plain = rig.start_trace("--duration", "60s")
    asking = rig.start_trace("--duration", "60s", "--stacks", **as_user(ALICE))
    until(lambda: [h["Uid"].split() for h in helpers_of(monitor)] == [[str(ALICE)] * 4])
    assert [int(h["CapPrm"], 16) for h in helpers_of(monitor)] == [0]
    rig.trace("--duration", "1500ms")
    records = asking.finish(interrupt=True)

    last = [r for r in sleeps(records) if length(r) > 10 * MS][-1]
    assert last["userStack"].endswith("main;train_step(long);loader::wait_for_batch(long)")
    assert re.search("do_nanosleep;.*schedule$", last["kernelStack"])
    assert not [r for r in sleeps(records) if length(r) < MS and "kernelStack" in r]
    assert b"ffff" not in asking.path.read_bytes()
    assert not [r for r in plain.finish(interrupt=True) if "kernelStack" in r]
    until(lambda: not helpers_of(monitor))


def test_a_file_that_its_user_may_not_read_gives_offsets_and_no_names(rig, program):
    rig.serve(bpf=True)
    process = attached(rig, [program], **as_user(ALICE))
    program.chmod(0o700)
    last = sleeps(rig.trace("--duration", "1500ms", "--stacks"), pid=process.pid)
    last = [r for r in last if length(r) > 10 * MS][-1]
    assert re.search(r"job\+0x[0-9a-f]+$", last["userStack"])


def test_a_thread_that_hung_before_the_request_shows_where(rig, program):
    rig.serve(bpf=True)
    process = attached(rig, [program, "hang"])
    until(lambda: rig.ps()[0]["state"] == "waiting")

    def named():
        [span] = rig.trace("--duration", "10ms", "--stacks", "--kinds", "OffCpu")
        assert (span["tid"], span["unfinished"]) == (process.pid, True)
        assert "nanosleep" in span["kernelStack"]
        return span["userStack"] == "loader::wait_for_batch(long)"

    until(named)


def test_a_containers_own_files_name_its_stacks(rig, program):
    rig.serve(bpf=True)
    inside = "mount -t tmpfs none /mnt && cp job /mnt/private && exec /mnt/private"
    attached(rig, ["unshare", "--mount", "sh", "-c", inside])
    spans = sleeps(rig.trace("--duration", "1500ms", "--stacks"), comm="private")
    assert [r for r in spans if length(r) > 10 * MS][-1]["userStack"].endswith("batch(long)")
    assert "nor stacks" in rig.error("trace", "--last", "1s", "--stacks", "-o", "t.pb")
