"""Writes traces in the form of PyTorch's profiler. Run as a program, it measures reading them."""

import gzip
import json
import random
import re
import sys
import tempfile
from pathlib import Path

from support.synthetic.traces import EPOCH, TID

US, MS = 10**3, 10**6
BASE = EPOCH - EPOCH % (7_889_238 * 10**9)
GEMM = "void cutlass::Kernel<cutlass_80_tensorop_s1688gemm_128x128_32x3_tn_align4>(Params)"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def event(category, name, start, end, pid=TID, tid=TID, **args):
    """Times are nanoseconds from EPOCH."""
    return dict(ph="X", cat=category, name=name, pid=pid, tid=tid, ts=start, dur=end - start) | {
        "args": args
    }


def note(name, start, end, **more):
    return event("user_annotation", name, start, end, **more)


def on_device(category, name, start, end, stream=7, **args):
    return event(category, name, start, end, 1, stream, device=1, stream=stream, **args)


def text_of(event, base=BASE):
    """With exact decimals, which Python's floats would round."""
    times = {"ts": event["ts"] + EPOCH - base, "dur": event["dur"]}
    exact = {key: f"@{ns // US}.{ns % US:03}@" for key, ns in times.items()}
    return re.sub(r'"@([0-9.]+)@"', r"\1", json.dumps(event | exact))


def document(events, rank=None, world=2, host="n1", base=BASE, base_last=False):
    members = {"host_name": host} if host else {}
    members |= {"baseTimeNanoseconds": base} if base else {}
    members |= {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": world}}
    lines = ",\n".join(e if isinstance(e, str) else text_of(e, base) for e in events)
    parts = [f'"traceEvents": [\n{lines}\n]', json.dumps(members)[1:-1] or '"traceName": ""']
    return '{"schemaVersion": 1, ' + ", ".join(parts if base_last else parts[::-1]) + "}"


def gpu_job(count, late=lambda step, rank: 0, world=2, marks_steps=True):
    """Each rank's events. A step takes 20 ms, and as much more as a rank's loader is late."""
    ranks, now = [[] for _ in range(world)], 0
    for step in range(count):
        met = now + 15 * MS + max(late(step, rank) for rank in range(world))
        for rank, events in enumerate(ranks):
            at, link = now + MS + late(step, rank), 10 * step
            collective = {"Collective name": "allreduce", "Process Group Name": "0", "Seq": step}
            events += [note(f"ProfilerStep#{step}", now, met + 5 * MS)] if marks_steps else []
            events += [
                note("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", now, at),
                event("cpu_op", "autograd::engine::evaluate_function: Mm", at, at + MS, tid=71),
                *(
                    event("cuda_runtime", "launch", at + n, at + n + 1, correlation=link + n)
                    for n in (1, 2, 3)
                ),
                on_device("gpu_memcpy", "Memcpy HtoD", at + 9, at + MS, correlation=link + 1),
                on_device("kernel", GEMM, at + MS, at + 14 * MS, correlation=link + 2),
                on_device(
                    "kernel", NCCL, at + 13 * MS, met + MS, 9, correlation=link + 3, **collective
                ),
                note("Optimizer.step#SGD.step", met + MS, met + 2 * MS),
                note("Optimizer.step#EMA.step", met + 3 * MS, met + 5 * MS),
            ]
        now = met + 5 * MS
    for events in ranks:
        random.Random(1).shuffle(events)
    return ranks


def write_large(path, size):
    """Like Kineto, it puts all the host's events before the device's."""
    shapes = {"External id": 1, "Input Dims": [[64, 512], [512, 512], []], "Input type": ["float"]}
    launch = {"grid": [128, 1, 1], "block": [256, 1, 1], "registers per thread": 96, "queued": 0}
    kinds = [
        event("cpu_op", "aten::addmm", 0, 9 * US, **shapes),
        event("cuda_runtime", "cudaLaunchKernel", 0, 4 * US, correlation="#", cbid=211),
        on_device("kernel", GEMM, 0, 8 * US, correlation="#", **launch),
    ]
    forms = [
        json.dumps(e | {"ts": "#", "dur": e["dur"] / US}).replace('"#"', "%(n)d0") + ",\n"
        for e in kinds
    ]
    count = size // sum(len(form) + 2 for form in forms)
    head, tail = document(["?"], rank=0).split("?")
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as out:
        out.write(head)
        for form in forms:
            out.writelines(form % {"n": n} for n in range(1, count + 1))
        out.write(text_of(note("last", 0, 1)) + tail)
    return count


if __name__ == "__main__":
    from support.synthetic.scale import measure

    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or ["100.json", "1000.json", "1000.json.gz"]:
            path = Path(folder, name)
            spans = 3 * write_large(path, int(name.split(".")[0]) * 10**6)
            print(name, spans, "spans:", measure("analyze", path, "--tool", "device"), flush=True)
            path.unlink()
