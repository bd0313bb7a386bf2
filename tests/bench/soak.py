#!/usr/bin/env python3
"""Runs the monitor under a light, varied load. Exits 1 if it grows, or a record is unaccounted for.

Needs root and `make`. It runs a copy of the build, which may so be rebuilt meanwhile.
"""

# ruff: noqa: E402 - the path comes before the imports

import argparse
import itertools
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

sys.path[0] = str(Path(__file__).resolve().parents[1])

from bench.costs.harness import BUILD, resident_mb

from support import metrics
from support.process_resources import held_ids, threads
from support.rig import Rig, descriptors, until

ROUND_S = 4
# The store, exited trainers and incidents are full in a minute or two, the step table in five.
SETTINGS = ["--store-size", "2MiB", "--keep-exited", "1m", "--incident-quota", "1MiB"]
SETTINGS += ["--triggers", "all", "--incident-interval", "20s", "--metrics", "127.0.0.1:0"]
FILLED_S = 360
ALLOWED_MB = 1

# Each trainer numbers its marks in the domain "soak", and says at its end how many it made.
STEADY = """
    import multiprocessing, socket
    slow, stop = multiprocessing.Value("b"), multiprocessing.Value("b")
    def train(rank, link):
        rankscope.register(rank=rank, world_size=2, job="steady")
        if rank == 0: say()
        started.wait()
        made = 0
        while True:
            with rankscope.range("next", domain="dataloader"):
                time.sleep(0.15 if rank and slow.value else 0.002)
            with rankscope.range("forward", domain="model"):
                bytearray(1 << 17), time.sleep(0.1)
            for made in range(made + 1, made + 21):
                rankscope.mark(str(made), domain="soak")
            with rankscope.collective("all_reduce", comm_name="dp"):
                link.send(own := bytes([stop.value]))
                if link.recv(1) + own != bytes(2): return os.write(1, b"%d\\n" % made)
            rankscope.step()
    started = multiprocessing.Event()
    ranks = [multiprocessing.Process(target=train, args=a) for a in enumerate(socket.socketpair())]
    for rank in ranks: rank.start()
    hear(), started.set()
    while hear(): slow.value ^= 1
    stop.value = 1
    for rank in ranks: rank.join()
"""
VISITOR = """
    def work(first):
        for made in range(first, first + 40):
            rankscope.mark(str(made), domain="soak")
            with rankscope.range(f"{os.getpid()} {made}"): time.sleep(0.002)
            if first == 1: rankscope.step()
    assert rankscope.register(timeout=30)
    if not os.fork():
        while not rankscope.flush(30): time.sleep(0.01)
        work(41)
        os.kill(os.getpid(), signal.SIGKILL)
    worker = threading.Thread(target=work, args=[1])
    worker.start(), worker.join(), os.wait()
    say(80)
    hear()
"""
TRACES = [
    ["--last", "10s"],
    ["--duration", "300ms", "--detail", "full"],
    ["--steps", "2", "--job", "steady"],
    ["--last", "1h", "--kinds", "OffCpu,Marker", "--filter", "Marker:forward"],
]


class Soak:
    def __init__(self, rig):
        self.rig, self.faults, self.samples, self.totals = rig, [], [], Counter()
        self.monitor = rig.serve(*SETTINGS, bpf=True)
        self.port = metrics.port_of(self.monitor)
        self.steady = rig.trainer(STEADY)
        self.steady.hear()
        until(lambda: len(rig.ps()) == 2)
        self.whole = rig.start_trace("--duration", "24h", "--job", "steady", "--kinds", "Marker")
        self.steady.tell()

    def account(self, who, records, made):
        """A Gap counts records of every kind, so it may cover more than the marks that are gone."""
        marks = [r["name"] for r in records if r.get("domain") == "soak"]
        lost = sum(r["lost"] for r in records if r["kind"] == "Gap")
        self.totals.update(made=made, kept=len(marks), lost=lost)
        if not len(set(marks)) == len(marks) <= made <= len(marks) + lost:
            self.faults.append(f"{who} made {made} marks; {len(marks)} are kept, and {lost} lost")

    def visit(self, turn):
        job = f"visitor-{turn}"
        visitor = self.rig.trainer(VISITOR, env={"RANKSCOPE_JOB": job})
        made = visitor.hear()
        if turn % 2:
            visitor.kill()
        visitor.communicate()
        self.account(job, self.rig.trace("--last", "1m", "--job", job), made)

    def ask(self, turn):
        stacks = ["--duration", "300ms", "--stacks"]
        window = TRACES[turn % len(TRACES)] if turn % 25 else stacks
        self.rig.cli("trace", *window, "-o", self.rig.folder / "asked.pb")
        self.rig.ps()
        assert metrics.fetch(self.port).status == 200
        if turn % 3 == 0:
            assert self.rig.cli("why", "--job", "steady", status=None).returncode in (0, 1, 3)

    def abort(self):
        trace = self.rig.start_trace("--duration", "1m", "--detail", "full")
        trace.send_signal(signal.SIGKILL)
        trace.communicate()
        greeting = b"\0SP\0\0\x30\0\0"
        for sent in (b"", greeting[:3], greeting, greeting + b"\1\0\0\0\0\0\0\1\0half"):
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(self.rig.socket)
                client.send(sent)
        with socket.create_connection(("127.0.0.1", self.port)) as client:
            client.send(b"GET /met")

    def sample(self):
        monitor = self.monitor
        objects = sum(len(held_ids(monitor, key)) for key in ("map_id", "prog_id", "link_id"))
        self.samples.append(
            {
                "resident MB": round(resident_mb(monitor.pid), 2),
                "descriptors": descriptors(monitor),
                "threads": threads(monitor),
                "BPF objects": objects,
            }
        )

    def round(self, turn):
        self.sample()
        self.visit(turn)
        self.ask(turn)
        self.abort()
        if turn % 20 in (10, 12):
            self.steady.tell()
        self.rig.processes = [p for p in self.rig.processes if p.poll() is None]
        for path in set(self.rig.folder.glob("*.pb")) - {self.whole.path}:
            path.unlink()

    def finish(self):
        self.steady.stdin.close()
        made = self.steady.hear()
        self.steady.wait()
        records = self.whole.finish(interrupt=True)
        for rank in (0, 1):
            self.account(f"steady rank {rank}", [r for r in records if r["rank"] == rank], made)
        until(lambda: not held_ids(self.monitor, "link_id"))

    def judge(self, samples):
        """A verdict that is under way holds a thread and descriptors, so the least counts."""
        third = max(1, len(samples) // 3)
        for name in samples[0]:
            typical, allowed = (median, ALLOWED_MB) if name == "resident MB" else (min, 0)
            early, late = (typical(s[name] for s in p) for p in (samples[:third], samples[-third:]))
            print(f"{name}: {early:g}, then {late:g}; at most {max(s[name] for s in samples):g}")
            if late > early + allowed:
                self.faults.append(f"{name} grew from {early:g} to {late:g}")


def run(rig, seconds):
    soak, began = Soak(rig), time.monotonic()
    for turn in itertools.takewhile(
        lambda _: time.monotonic() < began + seconds, itertools.count()
    ):
        soak.round(turn)
        if turn % 15 == 0:
            print(f"{time.monotonic() - began:5.0f} s", json.dumps(soak.samples[-1]), flush=True)
        time.sleep(ROUND_S - (time.monotonic() - began) % ROUND_S)
    soak.finish()
    if seconds < 2 * FILLED_S:
        print("the stores have hardly filled, so this run says little of memory")
    soak.judge(soak.samples[int(len(soak.samples) * min(0.5, FILLED_S / seconds)) :])
    print("{made} marks made, {kept} kept, {lost} records counted lost".format_map(soak.totals))
    print(f"{len(soak.samples)} visitors; {soak.monitor.log().count('saved as')} incidents saved")
    return soak.faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    seconds = parser.parse_args().minutes * 60
    if not seconds > 0:
        parser.error("--minutes must be more than 0")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the monitor is ended too
    with tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp") as name:
        folder = Path(name)
        for part in ("bin", "lib", "python"):
            shutil.copytree(BUILD / part, folder / part, symlinks=True)
        rig = Rig(folder, folder)
        rig.env.update(PYTHONPATH=str(folder / "python"), PYTHONDONTWRITEBYTECODE="")
        try:
            faults = run(rig, seconds)
        finally:
            rig.close()
    print(f"all of it took {sum(os.times()[:4]) / seconds:.1%} of a core")
    print("\n".join(f"FAILED: {fault}" for fault in faults) or "passed")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
