"""Measures the time and memory of export on growing traces. It asserts nothing.

PYTHONPATH=tests build/venv/bin/python tests/bench/export_scale.py FORMAT...
"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from support.needs import ROOT
from support.synthetic.traces import TID, Traces, off_cpu, span, step

MS = 1_000_000
RANKS = 16


def one_second():
    for number in range(10):
        at = number * 100 * MS
        yield step(number, at, at + 100 * MS)
        yield span("communication", at + 90 * MS, at + 99 * MS, name="all_reduce", tid=TID)
        for n in range(166):
            start = at + n * 500_000
            yield span("api", start, start + 9000 + n, name="launch", tid=TID)
            yield span("kernel", start, start + 1000 * n, name=f"op {n}", type="KERNEL_AICORE")
            yield off_cpu(start + 20_000, start + 150_000, run_delay_ns=100 * n)


def peak_kib(pid):
    """Not from wait4, whose figure includes the Python process that was forked."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("VmHWM")), 0)


def measure(*arguments):
    argv = [ROOT / "build/bin/rankscope", *arguments]
    began, cpu_before, peak = time.monotonic(), sum(os.times()[2:4]), 0
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, peak_kib(process.pid))
        time.sleep(0.005)
    if process.returncode:
        sys.exit(f"rankscope exited with {process.returncode}")
    cpu = sum(os.times()[2:4]) - cpu_before
    return f"{time.monotonic() - began:.2f} s ({cpu:.2f} s of CPU), {peak / 1024:.1f} MiB"


def export(path, name):
    out = path.with_name("out")
    cost, size = measure("export", path, "--format", name, "-o", out), out.stat().st_size
    out.unlink()
    return f"{name} {cost}, writes {size >> 20} MiB"


def main(folder):
    subprocess.run(
        ["protoc", f"-I{ROOT}/proto", f"--python_out={folder}", "trace.proto"], check=True
    )
    sys.path.insert(0, folder)
    traces = Traces(None, SimpleNamespace(trace=importlib.import_module("trace_pb2")))
    chunk = traces.chunk(list(one_second()))
    trace, path = traces.pb.Trace(chunks=[chunk]), Path(folder) / "trace.pb"
    for seconds in (10, 40, 160):
        with path.open("wb") as file:
            file.write(traces.pb.Trace(format_version=1).SerializeToString())
            for second in range(seconds):
                for rank in range(RANKS):
                    trace.chunks[0].trainer.rank = rank
                    trace.chunks[0].anchor.unix_ns = chunk.anchor.unix_ns + second * 1000 * MS
                    file.write(trace.SerializeToString())
            file.write(traces.pb.Trace(end={}).SerializeToString())
        records = seconds * RANKS * len(chunk.activities)
        size = f"{records} records, {path.stat().st_size >> 20} MiB"
        costs = [export(path, name) for name in sys.argv[1:]]
        print(size, *costs, sep="; ", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
