"""A disk that is really full: a small tmpfs, in a mount namespace of the test's own."""

import os
import re
import textwrap
from pathlib import Path

import pytest

from support.faults import TIMEOUT_S, Unruly, Watched, kept_and_lost
from support.findings import (
    await_finding,
    findings_in_text,
    logged,
)
from support.needs import need_program, need_root
from support.rig import script, select_records, until
from support.synthetic.traces import why

pytestmark = pytest.mark.slow

FULL = "No space left on device"


class Disk:
    """It is at `path` for commands under `wrapper`, and at `view` for the test."""

    def __init__(self, rig, options="size=1m"):
        self.rig, self.path = rig, rig.folder / "disk"
        self.path.mkdir()
        mount = f"mount -t tmpfs -o {options},mode=755 none {self.path} && echo true && exec cat"
        holder = rig.start([need_program("unshare"), "--mount", "sh", "-c", mount])
        assert holder.hear()
        self.wrapper = [need_program("nsenter"), f"--target={holder.pid}", "--mount"]
        self.view = Path(f"/proc/{holder.pid}/root{self.path}")

    def leave_free(self, size):
        with (self.view / "ballast").open("wb", buffering=0) as ballast:
            ballast.write(bytes(2 << 20))
            ballast.truncate(ballast.tell() - size)

    def free(self):
        status = os.statvfs(self.view)
        return status.f_bavail * status.f_frsize

    def names(self):
        return {path.name for path in self.view.iterdir()} - {"ballast"}

    def cli(self, *arguments, **options):
        return self.rig.call([*self.wrapper, self.rig.command, *arguments], **options)

    def error(self, *arguments, **options):
        [line] = self.cli(*arguments, status=2, **options).stderr.splitlines()
        return line


@pytest.fixture
def disk(rig):
    need_root()
    return Disk(rig)


def ended_early(rig, path):
    """The records of a trace that must have its end, and one note on why that came early."""
    said = rig.cli("export", path, "--format", "jsonl").stderr
    assert said.count("the trace ends early") == 1
    assert "cut short" not in said
    return rig.records(path)


def flooding(marks, then="", first=""):
    """A job that steps, and makes that many marks of 250 bytes."""
    source = f"""
        assert rankscope.register(timeout=60)
        {first}
        for n in range({marks}):
            rankscope.mark(f"{{n:250}}")
            if n % 500 == 0: rankscope.step(); assert rankscope.flush(60)
    """
    return script(textwrap.dedent(source) + textwrap.dedent(then))


DEATH = "rankscope.flush(60); os.kill(os.getpid(), 9)"


def assert_verdict_has_the_death(result):
    assert result.stderr.count("the trace ends here") == 1
    assert "signal 9" in result.stderr


def test_trace_says_what_became_of_its_file_and_the_monitor_keeps_the_records(rig, disk):
    monitor = Watched(rig)
    trainer = Unruly(rig, 0)
    trainer.do("marks", 40_000)
    trainer.leave()
    last = ["trace", "--last", "1h", "-o"]
    (disk.view / "old.pb").write_text("an older trace")
    disk.leave_free(0)
    assert re.search("0 B free; .*new.pb is not written", disk.error(*last, disk.path / "new.pb"))
    assert re.search("free; .*old.pb ends early", disk.error(*last, disk.path / "old.pb"))
    assert disk.names() == {"old.pb"}
    assert kept_and_lost(ended_early(rig, disk.view / "old.pb")) == ({}, {0: 40_000})
    limited = ["prlimit", "--fsize=4096", rig.command, *last, rig.path()]
    assert re.search("ulimit -f.* ends early", rig.call(limited, status=2).stderr)
    assert kept_and_lost(rig.trace("--last", "1h")) == ({0: 40_000}, {})
    monitor.assert_leaks_nothing()


def test_trace_stops_by_itself_while_the_disk_has_room(rig, disk):
    rig.serve()
    argv = [*disk.wrapper, rig.command, "trace", "--duration", "1h", "-o", disk.path / "t.pb"]
    trace = rig.start(argv)
    until(disk.names)
    rig.call(flooding(6000))
    assert trace.wait(TIMEOUT_S) == 2
    assert disk.free() >= 500 << 10
    assert select_records(ended_early(rig, disk.view / "t.pb"), "Gap", source="disk")


def test_run_leaves_room_counts_the_rest_and_judges_the_end(rig, disk, bpf):
    result = disk.cli("run", "-o", disk.path / "t.pb", "--", *flooding(6000, DEATH), status=137)
    assert disk.free() >= 500 << 10
    assert_verdict_has_the_death(result)
    records = ended_early(rig, disk.view / "t.pb")
    [gap] = select_records(records, "Gap")
    assert gap["source"] == "disk"
    row = result.stderr.partition("JOB\n")[2].splitlines()[0]
    made = int(row.split()[-3])
    assert len(records) - 1 + gap["lost"] == made > 6000


@pytest.mark.unsanitized
def test_the_verdict_has_a_hang_that_began_after_the_writing_stopped(rig, disk, bpf):
    hang = """
        for _ in range(30):
            with rankscope.collective("all_reduce"): time.sleep(0.002)
            rankscope.step()
        with rankscope.collective("all_reduce"): hear()
    """
    log = rig.path(".log")
    argv = [*disk.wrapper, rig.command, "run", "-o", disk.path / "t.pb", "--"]
    with log.open("wb") as stream:
        run = rig.start([*argv, *flooding(3000, hang, first="real_time()")], stderr=stream)
    await_finding(lambda: findings_in_text(log.read_text()), "hung", None, "slow-communication")
    run.terminate()
    assert run.wait(TIMEOUT_S) == 143
    # The lines of the log have a prefix, and the verdict at the end has none.
    assert re.search("the trace ends here.*\nHUNG ", log.read_text(), re.DOTALL)


@pytest.mark.parametrize("options", ["size=1m", "size=1m,nr_inodes=2"])
def test_run_gives_the_verdict_on_a_disk_that_is_full_from_the_start(rig, bpf, options):
    need_root()
    disk = Disk(rig, options)
    disk.leave_free(0)
    arguments = ["run", "-o", disk.path / "t.pb", "--", *flooding(1, DEATH)]
    result = disk.cli(*arguments, status=137, env={"TMPDIR": str(disk.path)})
    assert_verdict_has_the_death(result)
    assert "t.pb is not written" in result.stderr
    assert not disk.names()


def test_a_trace_has_its_end_though_others_fill_the_disk_and_run_is_killed(rig, disk):
    job = flooding(1, "say(); hear(); rankscope.mark('late'); hear()")
    argv = [*disk.wrapper, rig.command, "run", "-o", disk.path / "t.pb", "--", *job]
    run = rig.start(argv, env={"TMPDIR": str(rig.folder)})
    run.hear()
    until(lambda: b"step" in (disk.view / "t.pb").read_bytes())
    disk.leave_free(0)
    run.tell()
    until(lambda: b"ends early" in (disk.view / "t.pb").read_bytes())
    run.kill_group()
    assert select_records(ended_early(rig, disk.view / "t.pb"), "Marker", domain="step")


def test_a_short_job_gets_its_trace_on_a_disk_that_is_well_used(rig):
    need_root()
    disk = Disk(rig, "size=64m")
    with (disk.view / "ballast").open("wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, 60 << 20)
    disk.cli("run", "-o", disk.path / "short.pb", "--", *flooding(20))
    assert not select_records(rig.records(disk.view / "short.pb"), "Gap")
    disk.cli("run", "-o", disk.path / "long.pb", "--", *flooding(2000))
    assert ended_early(rig, disk.view / "long.pb")
    assert disk.free() > 0.97 * (4 << 20)


@pytest.mark.unsanitized
def test_run_gives_the_verdict_under_a_limit_on_file_size(rig, bpf):
    limit = 24 << 20  # the agent's ring must fit
    argv = ["prlimit", f"--fsize={limit}", rig.command, "run", "-o", "t.pb", "--"]
    result = rig.call([*argv, *flooding(100_000, DEATH)], status=137)
    assert_verdict_has_the_death(result)
    assert limit / 2 < (rig.folder / "t.pb").stat().st_size <= limit
    assert "ends early: `ulimit -f`" in rig.cli("why", "t.pb", status=None).stdout


def test_run_gives_the_verdict_without_a_file_to_read(rig, bpf):
    result = rig.cli("run", "-o", "/dev/null", "--", *flooding(1, DEATH), status=137)
    assert "signal 9" in result.stderr


def test_export_leaves_no_part_of_a_file_and_spares_the_old_one(rig, disk):
    rig.serve()
    trainer = Unruly(rig, 0)
    trainer.do("marks", 5000)
    rig.cli("trace", "--last", "1h", "-o", path := rig.path())
    (disk.view / "old").write_text("precious")
    disk.leave_free(8 << 10)
    for form in ("jsonl", "perfetto", "chrome", "sqlite", "csv"):
        for name in ("old", "new"):
            said = disk.error("export", path, "--format", form, "-o", disk.path / name)
            assert FULL in said or "disk is full" in said
            assert disk.names() == {"old"}
    assert (disk.view / "old").read_text() == "precious"


def test_a_trigger_that_cannot_save_its_trace_still_gives_its_verdict(rig, disk):
    saving = ["--triggers", "all", "--incident-dir", disk.path, "--incident-interval", "1h"]
    monitor = Watched(rig, *saving, wrapper=disk.wrapper, bpf=True)

    def die(attempt):
        source = """
            assert rankscope.register(timeout=60)
            real_time()
            for _ in range(20): rankscope.step()
            os.kill(os.getpid(), 9)
        """
        rig.call(script(source), status=-9, env={"RANKSCOPE_ATTEMPT": str(attempt)})

    disk.leave_free(0)
    die(0)
    await_finding(lambda: logged(monitor.process), "failed", 0, "died")
    until(lambda: re.search(f"not saved: .*{FULL}", monitor.process.log()), TIMEOUT_S)
    assert "signal 9" in monitor.process.log()
    assert not disk.names()
    disk.leave_free(512 << 10)
    die(1)
    until(lambda: re.search("saved as", monitor.process.log()), TIMEOUT_S)
    [name] = disk.names()
    assert why(rig, disk.view / name)["named"][0] == (0, "died")
    monitor.assert_leaks_nothing()


def test_a_log_on_a_full_disk_stops_nothing_and_counts_the_lines_that_it_lost(rig, disk):
    disk.leave_free(0)
    log = disk.view / "log"
    with log.open("ab") as stream:
        monitor = rig.start(
            [rig.command, "serve", "--bpf", "off", "--log-level=info"], stderr=stream
        )
    rig.monitors.append(monitor)
    monitor.log = log.read_text
    until(lambda: rig.cli("ps", status=None).returncode == 0, TIMEOUT_S)
    trainer = Unruly(rig, 0)
    trainer.do("marks", 100)
    assert monitor.log() == ""
    disk.leave_free(16 << 10)
    trainer.leave()
    until(lambda: "has ended" in monitor.log(), TIMEOUT_S)
    # That there are no kernel events, where it listens, and that the trainer has registered.
    assert "3 log lines could not be written" in monitor.log()
    assert kept_and_lost(rig.trace("--last", "1h")) == ({0: 100}, {})


def test_pythons_monitor_leaves_room_in_its_temporary_folder_and_warns(rig, disk):
    source = """
        import warnings
        monitor = rankscope.Monitor()
        monitor.start(["Marker"])
        for n in range(6000): rankscope.mark(f"{n:250}")
        with warnings.catch_warnings(record=True) as caught:
            monitor.stop()
        say(str(caught[0].message))
        hear()
    """
    trainer = rig.trainer(source, wrapper=disk.wrapper, env={"TMPDIR": str(disk.path)})
    assert "the recording ended early: the disk has only" in trainer.hear(TIMEOUT_S)
    assert disk.free() >= 400 << 10
