"""Times the live monitor's verdict, from the start of a sustained slowdown."""

import contextlib
import json
import os
import re
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.needs import ROOT

from .recorder import RANKSCOPE, BenchmarkError, Recorder
from .scenarios import live_scenario
from .score import describe, share
from .truth import truth

TARGET_S = 2
KEPT = ROOT / "build/latency"


class Log:
    """The monitor's standard error, line by line as it comes."""

    def __init__(self, stream):
        self.descriptor = stream.fileno()
        self.unread = b""
        self.last = ""

    def wait_for(self, word, timeout_s, unless=None):
        """The next line with the word; None after the time, or once `unless` can be read."""
        deadline = time.monotonic() + timeout_s
        while True:
            while b"\n" in self.unread:
                line, self.unread = self.unread.split(b"\n", 1)
                self.last = line.decode(errors="replace")
                if word in self.last:
                    return self.last
            watched = [self.descriptor, *([unless] if unless else [])]
            ready = select.select(watched, [], [], max(0, deadline - time.monotonic()))[0]
            if self.descriptor not in ready:
                return None
            if not (data := os.read(self.descriptor, 1 << 16)):
                raise BenchmarkError(f"the monitor ended: {self.last}")
            self.unread += data


@contextlib.contextmanager
def serving(incidents):
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder) / "monitor.sock"
        argv = [RANKSCOPE, "serve", "--socket", socket, "--bpf", "required"]
        argv += ["--incident-dir", incidents]
        with subprocess.Popen(argv, stderr=subprocess.PIPE) as monitor:
            try:
                log = Log(monitor.stderr)
                if not log.wait_for("listening on", 30):
                    raise BenchmarkError("the monitor did not start")
                yield socket, log
            finally:
                monitor.terminate()
                monitor.communicate()


def measure(recorder, scenario, folder):
    """The truth, the delay (negative for an alarm before the fault), and the rank named.

    The folder gets the truth and the trace that the monitor saved, to explain a surprise.
    """
    with serving(folder) as (socket, log), recorder.running(scenario, socket, folder) as run:
        slow = log.wait_for("SLOW", 60, unless=run.server.stdout)
        logged = time.monotonic()
        who = slow and log.wait_for("WHO", 1)
        if slow:  # a few more steps make the job's own measure of the slowdown a fair one
            select.select([run.server.stdout], [], [], 1)
        report = run.report(now=True)
    began = report["began"][0]
    delay_s = None if not slow else logged - began if began else -1
    named = re.search(r"rank (\d+)", who or "")
    known = truth(scenario, report)
    (folder / "truth.json").write_text(json.dumps(known) + "\n")
    return known, delay_s, int(named[1]) if named else None


def latency(seeds):
    """Prints each run and the totals, and returns whether the target was met."""
    counted, failed = [], []
    with Recorder() as recorder:
        for seed in seeds:
            folder = KEPT / str(seed)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            try:
                known, delay_s, rank = measure(recorder, live_scenario(seed), folder)
            except BenchmarkError as error:
                print(f"seed {seed}: {error}", file=sys.stderr)
                failed.append(seed)
                continue
            result = "no verdict" if delay_s is None else f"{delay_s:.2f} s, rank {rank}"
            if delay_s is not None and delay_s < 0:
                result = "a verdict before the fault"
                counted.append((None, False))
            elif known["standing"] == "faulty":
                counted.append((delay_s, [rank] == known["faults"][0]["ranks"]))
            else:
                result += " (under 10%, not counted)"
            print(f"- {describe(known)}: {result}", flush=True)

    delays = [delay_s for delay_s, _ in counted if delay_s is not None]
    in_time = [delay_s is not None and delay_s <= TARGET_S for delay_s, _ in counted]
    right = [is_right for _, is_right in counted]
    print(f"\nWithin {TARGET_S} s: {share(in_time)}. The right rank: {share(right)}.")
    if delays:
        print(f"Median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s.")
    print(f"Each run's truth and saved trace are in {KEPT}.")
    if failed:
        raise BenchmarkError(f"seeds {failed} were not measured")
    return bool(counted) and all(in_time) and all(right)
