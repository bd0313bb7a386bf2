"""The size of a trace file as a share of Kineto's JSON for the same events.

Kineto's files are made on the spot, or lie in $RANKSCOPE_DYNOLOG_WIRE and $RANKSCOPE_HTA_TRACES.
They also hold arrows, metadata and args that we drop, so each is compared twice: whole, and with
only its spans and the args that we read. Last, a trace of our own is compared with its export.
"""

import gzip
import json
import os
import subprocess
from pathlib import Path

from bench.costs.harness import Figure
from bench.costs.measures.analysis import record_job, write_trace

from support.needs import ROOT, dynolog_wire, need_torch

TARGET = 10
# Of a span, and of a collective's besides.
READ_ARGS = {"correlation", "device", "stream", "finished"}
COLLECTIVE_ARGS = {"Collective name", "dtype", "In msg nelems", "Process Group Name", "Seq"}
GPU_TRACES = (
    "trace_filter/sampled_rank-0",
    "trace_diff/control/control",
    "nccl_parser_config/nccl_data",
)


def profile(rig):
    """Without shapes, as the profiler is by default."""
    argv = [need_torch(), ROOT / "tests/torch/profiled.py", "--no-shapes"]
    ranks = [
        rig.start(argv, env={"RANK": str(rank), "WORLD_SIZE": "2"}, stderr=subprocess.DEVNULL)
        for rank in (0, 1)
    ]
    if any([rank.wait() for rank in ranks]):
        raise RuntimeError("the profiled job failed")
    return rig.folder / "kineto-0.json.gz"


def kineto_files(bench, rig):
    if not bench.quick:
        yield "DDP on CPUs", profile(rig)
    yield "DDP with shapes", dynolog_wire() / "kineto-gloo-rank0.json"
    folder = os.environ.get("RANKSCOPE_HTA_TRACES")
    for name in GPU_TRACES if folder and not bench.quick else ():
        yield f"GPU, {name.split('/')[0]}", Path(folder, f"{name}.json.gz")


def size_as_kineto_writes(span):
    """A line for each member, and one for all the args."""
    lines = [f'    "{key}": {json.dumps(value)}' for key, value in span.items() if key != "args"]
    if span.get("args"):
        lines.append(f'    "args": {{\n      {json.dumps(span["args"])[1:-1]}\n    }}')
    return len("  {\n" + ",\n".join(lines) + "\n  },\n")


def spans_of(text):
    return [event for event in json.loads(text, strict=False)["traceEvents"] if event["ph"] == "X"]


def without_dropped_args(span):
    args = span.get("args", {})
    return {
        **span,
        "args": {key: args[key] for key in args.keys() & READ_ARGS | args.keys() & COLLECTIVE_ARGS},
    }


def share(name, path, json_bytes, at_most=None):
    return Figure(name, [100 * path.stat().st_size / json_bytes], "%", at_most=at_most)


def measure(bench):
    with bench.rig() as rig:
        for name, path in kineto_files(bench, rig):
            if not path.exists():
                continue
            text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            # Kineto does not escape the quotes in the name of profiled.py's annotation.
            ours, spans = rig.folder / "ours.pb", spans_of(text.replace(b'"nap""', b"'nap'\""))
            write_trace("convert", path, ours)
            yield share(f"{name}: of Kineto's {len(text) / 1e6:.2g} MB", ours, len(text), TARGET)
            kept = sum(size_as_kineto_writes(without_dropped_args(span)) for span in spans)
            yield share(f"{name}: of only what we keep of that", ours, kept)
        real = record_job(bench, rig.folder)
        text = rig.cli("export", real, "--format", "chrome").stdout
        laid_out = sum(map(size_as_kineto_writes, spans_of(text)))
        yield share("our trace: of its events in Kineto's layout", real, laid_out, TARGET)
        yield share("our trace: of its chrome export, which has no spaces", real, len(text))
