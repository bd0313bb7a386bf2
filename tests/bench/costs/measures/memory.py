"""All the memory that a monitor with its defaults costs, with 16 busy trainers and then a hang."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

from bench.costs.harness import Figure
from bench.costs.producer import Producer, serve_with_defaults

TRAINERS = 16
RANGES_IN_STEP = 10_000
MB = 1e6


def sum_of(key, text):
    return sum(map(int, re.findall(rf"^{key}:\s+(\d+)", text, re.MULTILINE)))


def own_bytes(pid):
    """Resident pages, libraries in full, and page tables. Rings are counted where they live."""
    maps = Path(f"/proc/{pid}/smaps").read_text()
    # By address, as a mapping comes twice if the list changes while it is read.
    files = dict(re.findall(r"^(\w+)-.* /(?!memfd:).*\n(?:.*\n)*?Rss: +(\d+)", maps, re.MULTILINE))
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * (sum(map(int, files.values())) + sum_of("(?:RssAnon|VmPTE)", status))


def memfd_bytes(pid):
    sizes = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "/memfd:" in os.readlink(path):
                status = path.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def bpf_bytes(pid):
    sizes = {}
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            text = path.read_text()
            if "memlock:" in text:
                sizes[re.search(r"(map|prog)_id:\s+\d+", text)[0]] = sum_of("memlock", text)
    return sum(sizes.values())


def helper_bytes(pid):
    total = 0
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            total += 1024 * sum_of("Pss", Path(f"/proc/{child}/smaps_rollup").read_text())
    return total


def watch(monitor, producers, seconds, is_over=lambda: False):
    """Each sample is megabytes by part."""
    samples, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline and not is_over():
        parts = {
            "the monitor, with its store and verdicts": own_bytes(monitor.pid),
            "the triggers' copy": memfd_bytes(monitor.pid),
            "the agents' rings": sum(memfd_bytes(each.process.pid) for each in producers),
            "BPF rings, maps and programs": bpf_bytes(monitor.pid),
            "helpers": helper_bytes(monitor.pid),
        }
        samples.append({name: size / MB for name, size in parts.items()})
        time.sleep(0.05)
    return samples


def total(sample):
    return sum(sample.values())


def run(bench):
    with bench.rig() as rig:
        monitor = serve_with_defaults(rig)
        count = bench.size(TRAINERS, 2)
        producers = [
            Producer(rig, env={"RANK": str(rank), "WORLD_SIZE": str(count)})
            for rank in range(count)
        ]
        for producer in producers:
            producer.tell("train", RANGES_IN_STEP, 1000)
        filling, early, late = (watch(monitor, producers, bench.size(s, 0.2)) for s in (8, 4, 4))
        for producer in producers:
            producer.process.send_signal(signal.SIGSTOP)
        hang = watch(
            monitor, producers, bench.size(30, 0.2), lambda: "-hung-default.pb" in monitor.log()
        )
        assert bench.quick or "-hung-default.pb" in monitor.log(), monitor.log()
        peak = max(filling + early + late + hang, key=total)
        return peak, min(map(total, early)), min(map(total, late))


def measure(bench):
    peaks, early, late = zip(*bench.interleave({"": lambda: run(bench)}, 3)[""])
    yield Figure("at its peak", [total(peak) for peak in peaks], "MB", at_most=256)
    for part in peaks[0]:
        yield Figure(f"  {part}", [peak[part] for peak in peaks], "MB")
    yield Figure("between verdicts, with the store full", list(late), "MB")
    growth = [after - before for before, after in zip(early, late)]
    yield Figure("  its growth in 6 million more records", growth, "MB", at_most=1)
