"""A disk that is really full: a small tmpfs, in a mount namespace of the test's own."""

import json
import re
from pathlib import Path

import pytest

from support.faults import PATIENCE, Unruly, Watched, tally
from support.needs import need_program, need_root
from support.rig import script, until

FULL = "No space left on device"


class Disk:
    """It is at `path` for commands under `wrapper`, and at `view` for the test."""

    def __init__(self, rig):
        self.rig, self.path = rig, rig.folder / "disk"
        self.path.mkdir()
        mount = f"mount -t tmpfs -o size=1m,mode=755 none {self.path} && echo true && exec cat"
        holder = rig.start([need_program("unshare"), "--mount", "sh", "-c", mount])
        assert holder.hear()
        self.wrapper = [need_program("nsenter"), f"--target={holder.pid}", "--mount"]
        self.view = Path(f"/proc/{holder.pid}/root{self.path}")

    def leave_free(self, size):
        with (self.view / "ballast").open("wb", buffering=0) as ballast:
            ballast.write(bytes(2 << 20))
            ballast.truncate(ballast.tell() - size)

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


def test_trace_says_what_became_of_its_file_and_the_monitor_keeps_the_records(rig, disk):
    monitor = Watched(rig)
    trainer = Unruly(rig, 0)
    trainer.do("marks", 40_000)
    trainer.leave()
    last = ["trace", "--last", "1h", "-o"]
    (disk.view / "old.pb").write_text("an older trace")
    disk.leave_free(0)
    assert re.search(f"{FULL}; .*new.pb is not written", disk.error(*last, disk.path / "new.pb"))
    assert re.search(f"{FULL}; .*old.pb is cut short", disk.error(*last, disk.path / "old.pb"))
    assert disk.names() == {"old.pb"}
    assert "cut short" in rig.cli("export", disk.view / "old.pb", "--format", "jsonl").stderr
    limited = ["prlimit", "--fsize=4096", rig.command, *last, rig.path()]
    assert re.search("File too large; .* is cut short", rig.call(limited, status=2).stderr)
    assert tally(rig.trace("--last", "1h")) == ({0: 40_000}, {})
    monitor.assert_leaks_nothing()


def test_run_ends_its_trace_and_lets_the_job_run_on_unwatched(rig, disk):
    job = script("""
        import glob
        def is_sampled():
            try: return any("-stack" in open(f).read() for f in glob.glob("/proc/self/task/*/comm"))
            except OSError: return is_sampled()
        assert rankscope.register(timeout=60)
        while not is_sampled(): time.sleep(0.01)
        for n in range(20_000): rankscope.mark(f"mark {n}")
        while is_sampled(): time.sleep(0.01)
        say("done")
        sys.exit(7)
    """)
    config = rig.path(".json")
    config.write_text('{"bpf": "off"}')
    disk.leave_free(16 << 10)
    arguments = ["run", "--stacks", "-c", config, "-o", disk.path / "t.pb", "--", *job]
    result = disk.cli(*arguments, status=7, timeout=PATIENCE)
    assert json.loads(result.stdout) == "done"
    assert f"{FULL}; the trace ends here" in result.stderr
    assert "cut short" in rig.cli("export", disk.view / "t.pb", "--format", "jsonl").stderr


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
            for _ in range(20): rankscope.step()
            os.kill(os.getpid(), 9)
        """
        rig.call(script(source), status=-9, env={"RANKSCOPE_ATTEMPT": str(attempt)})

    disk.leave_free(0)
    die(0)
    until(lambda: re.search(f"not saved: .*{FULL}", monitor.process.log()), PATIENCE)
    assert "was killed by signal 9" in monitor.process.log()
    assert not disk.names()
    disk.leave_free(512 << 10)
    die(1)
    until(lambda: re.search("saved as", monitor.process.log()), PATIENCE)
    [name] = disk.names()
    assert "died" in rig.cli("why", "--json", disk.view / name, status=1).stdout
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
    until(lambda: rig.cli("ps", status=None).returncode == 0, PATIENCE)
    trainer = Unruly(rig, 0)
    trainer.do("marks", 100)
    assert monitor.log() == ""
    disk.leave_free(16 << 10)
    trainer.leave()
    until(lambda: "has ended" in monitor.log(), PATIENCE)
    # That there are no kernel events, where it listens, and that the trainer has registered.
    assert "3 log lines could not be written" in monitor.log()
    assert tally(rig.trace("--last", "1h")) == ({0: 100}, {})
