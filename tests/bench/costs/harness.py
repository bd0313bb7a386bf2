"""What the measures share: a rig on the build, variants that take turns, and their figures."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles
from typing import Optional

from support.needs import ROOT
from support.rig import Rig

BUILD = ROOT / "build"


@dataclass
class Figure:
    """One sample a round. A ratio is taken within each round, and the median meets the target."""

    name: str
    samples: list
    unit: str = ""
    at_most: Optional[float] = None
    at_least: Optional[float] = None

    @property
    def value(self):
        return median(self.samples)

    @property
    def spread(self):
        """The first and third quartiles."""
        if len(self.samples) < 2:
            return self.value, self.value
        low, _, high = quantiles(self.samples, method="inclusive")
        return low, high

    @property
    def is_missed(self):
        is_over = self.at_most is not None and self.value > self.at_most
        return is_over or (self.at_least is not None and self.value < self.at_least)


class Bench:
    def __init__(self, quick):
        self.quick = quick

    def size(self, full, quick):
        return quick if self.quick else full

    @contextlib.contextmanager
    def rig(self):
        with tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp") as folder:
            rig = Rig(BUILD, Path(folder))
            rig.env["PYTHONPATH"] = str(BUILD / "python")
            try:
                yield rig
            finally:
                rig.close()

    def interleave(self, variants, rounds):
        """Calls each of {name: function} once a round, each round starting one further on."""
        names, results = list(variants), {name: [] for name in variants}
        for turn in range(self.size(rounds, 1)):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                results[name].append(variants[name]())
        return results


def differences(these, those):
    return [this - that for this, that in zip(these, those)]


def ratios(these, those):
    return [this / that for this, that in zip(these, those)]


def cpu_ns(pid):
    """Of the process's living threads."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads)


def resident_mb(pid, field="VmRSS"):
    """In millions of bytes."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6
