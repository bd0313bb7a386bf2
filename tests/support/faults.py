"""What every test of a fault checks: that records add up, and that the monitor leaks nothing."""

import json
import os
import signal
import subprocess
from collections import Counter
from pathlib import Path

from support.needs import need_program
from support.process_resources import held_ids, threads
from support.rig import descriptors, until

TIMEOUT_S = 60


class Unruly:
    """Drives tests/programs/unruly.c. `made` is its count of records as of its last answer."""

    def __init__(self, rig, rank, job="j", waits=True):
        env = {"RANK": str(rank), "RANKSCOPE_JOB": job}
        self.process = rig.start([rig.prefix / "tests/programs/unruly"], env=env)
        self.rank, self.made, self.unanswered = rank, 0, 0
        if waits:
            self.await_registration()

    def await_registration(self):
        assert self.process.hear(TIMEOUT_S) is True

    def begin(self, order, number):
        self.process.stdin.write(f"{order} {number}\n".encode())
        self.unanswered += 1

    def do(self, order, number):
        """This also ends an order that lasts until the next."""
        self.begin(order, number)
        for _ in range(self.unanswered):
            self.made = self.process.hear(TIMEOUT_S)
        self.unanswered = 0

    def leave(self):
        self.do("marks", 0)
        self.process.stdin.close()
        assert self.process.wait(TIMEOUT_S) == 0


def kept_and_lost(records, kind="Marker"):
    """By rank: the finished records of that kind, and the records that Gaps count."""
    kept, lost = Counter(), Counter()
    for record in records:
        if record["kind"] == "Gap":
            lost[record["rank"]] += record["lost"]
        elif record["kind"] == kind and not record.get("unfinished"):
            kept[record["rank"]] += 1
    return kept, lost


def pause(child):
    """Returns once all of its threads have stopped."""
    child.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED)


def stat_field(process, number):
    """Numbered as in proc(5)."""
    return int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[number - 3])


def bpf_objects(monitor):
    return {(kind, n) for kind in ("map", "prog", "link") for n in held_ids(monitor, f"{kind}_id")}


def loaded(kind):
    """Not its status, which says that it failed if another monitor's object goes as it reads."""
    shown = subprocess.run([need_program("bpftool"), "-j", kind, "show"], capture_output=True)
    return {entry.get("id") for entry in json.loads(shown.stdout)}


class Watched:
    """A monitor, and what it held while it had no trainer and no client."""

    def __init__(self, rig, *arguments, **options):
        self.rig = rig
        self.process = rig.serve(*arguments, **options)
        self.has_probes = options.get("bpf")
        rig.ps()
        self.idle = self.resources()
        self.objects = set()

    def resources(self):
        rings = Path(f"/proc/{self.process.pid}/maps").read_text().count("rankscope-ring")
        return descriptors(self.process), threads(self.process), rings

    def is_idle(self):
        return all(now <= before for now, before in zip(self.resources(), self.idle))

    def note_probes(self):
        """While it has a trainer, and so has them attached."""
        self.objects |= bpf_objects(self.process)
        assert not self.has_probes or "link" in dict(self.objects)

    def end(self, ending=signal.SIGTERM):
        """Under a sanitizer, memory that has leaked makes the status differ."""
        self.objects |= bpf_objects(self.process)
        self.process.send_signal(ending)
        expected = 0 if ending == signal.SIGTERM else -ending
        assert self.process.wait(TIMEOUT_S) == expected, self.process.log()

    def assert_no_probes_remain(self):
        for kind in ("link", "prog", "map"):
            ours = {number for each, number in self.objects if each == kind}
            until(lambda k=kind, o=ours: not (o and o & loaded(k)), TIMEOUT_S)

    def assert_leaks_nothing(self):
        """Its trainers and clients must have gone. This ends it."""
        until(self.is_idle, TIMEOUT_S)
        self.end()
        self.assert_no_probes_remain()
