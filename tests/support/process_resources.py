"""What a process holds, and how often it wakes, as /proc shows it."""

import time
from pathlib import Path


def _read_if_there(path):
    try:
        return path.read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def _numbers(paths, *keys):
    lines = (line.split() for path in paths for line in _read_if_there(path).splitlines())
    return [int(line[1]) for line in lines if line and line[0].rstrip(":") in keys]


def held_ids(process, key):
    """Its own BPF objects, as another monitor on this host has the same names."""
    return set(_numbers(Path(f"/proc/{process.pid}/fdinfo").iterdir(), key))


def probe_runs(process):
    """Its BPF programs' runs and their nanoseconds, while the kernel kept statistics."""
    infos = list(Path(f"/proc/{process.pid}/fdinfo").iterdir())
    return sum(_numbers(infos, "run_cnt")), sum(_numbers(infos, "run_time_ns"))


def threads(process):
    return len(list(Path(f"/proc/{process.pid}/task").iterdir()))


def _sleeps(process):
    """How often its living threads have gone to sleep, which is how often they have woken."""
    statuses = Path(f"/proc/{process.pid}/task").glob("*/status")
    return sum(_numbers(statuses, "voluntary_ctxt_switches"))


def wake_ups_a_second(process, seconds):
    began, before = time.monotonic(), _sleeps(process)
    time.sleep(seconds)
    return (_sleeps(process) - before) / (time.monotonic() - began)
