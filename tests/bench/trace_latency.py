"""Times a 500 ms trace from the request to the finished file, beside dynolog with Kineto.

    python3 tests/bench/trace_latency.py
    RANKSCOPE_DYNOLOG=FOLDER unshare -n python3 tests/bench/trace_latency.py

FOLDER has `dynolog` and `dyno`. dynolog listens on every address, hence the network namespace.
Each time runs from before the command's process starts. Exits 1 if a trace of ours is late.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.needs import ROOT
from support.rig import Rig, select_records, steps, until

LIMIT_S = 0.6
STEPPING = """
    say(rankscope.register(timeout=30))
    while True:
        with rankscope.range("forward"): time.sleep(0.01)
        rankscope.step()
"""
WITH_DEVICE = f"""
    sys.path.append({str(ROOT / "scripts")!r})
    from demo_job import SimulatedDevice
    say(rankscope.register(timeout=30))
    npu = SimulatedDevice(0)
    while True:
        for _ in range(10): npu.launch("MatMul", 1_000_000)
        npu.synchronize()
        rankscope.step()
"""
TORCH = """
import time, torch
model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
print("true", flush=True)
while True:
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()
    time.sleep(0.01)
"""


def report(name, seconds):
    low, middle, high = (1e3 * f(seconds) for f in (min, median, max))
    print(f"{name:32} {middle:6.0f} ms ({low:.0f} to {high:.0f}, {len(seconds)} requests)")


def time_ours(rig, source, rounds):
    trainers = [rig.trainer(source, env={"RANK": str(rank)}) for rank in range(2)]
    assert all(trainer.hear() for trainer in trainers)
    seconds = []
    for _ in range(rounds):
        time.sleep(random.uniform(0.1, 0.2))  # so as not to keep in step with the monitor's timers
        path, began = rig.path(), time.perf_counter()
        rig.cli("trace", "--duration", "500ms", "-o", path)
        seconds.append(time.perf_counter() - began)
        records = rig.records(path)
        assert steps(records) and not select_records(records, "DeviceTask")
        assert bool(select_records(records, "Kernel", name="MatMul")) == (source is WITH_DEVICE)
    for trainer in trainers:
        trainer.kill()
    return seconds


def time_theirs(rig, folder, rounds):
    rig.call(["ip", "link", "set", "lo", "up"])
    log = rig.path(".log")
    with log.open("wb") as stream:
        rig.start([folder / "dynolog", "--enable_ipc_monitor"], stderr=stream)
    trainer = rig.start(
        [ROOT / "build/torch/bin/python", "-c", TORCH],
        env={"KINETO_USE_DAEMON": "1"},
        stderr=subprocess.DEVNULL,
    )
    trainer.hear(120)
    until(lambda: f"pids = {trainer.pid}" in log.read_text(), 60)
    seconds = []
    for _ in range(rounds):
        time.sleep(random.uniform(1, 6))  # anywhere between two of Kineto's polls
        path, began = rig.path(".json"), time.perf_counter()
        rig.call([folder / "dyno", "gputrace", "--duration-ms", "500", "--log-file", path])
        until(path.with_stem(f"{path.stem}_{trainer.pid}").exists, 120)
        seconds.append(time.perf_counter() - began)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--dynolog-rounds", type=int, default=5)
    options = parser.parse_args()
    dynolog = os.environ.get("RANKSCOPE_DYNOLOG")
    if dynolog and [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run this under `unshare -n`, since dynolog listens on every address")

    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        rig = Rig(ROOT / "build", Path(name))
        rig.env["PYTHONPATH"] = str(ROOT / "build/python")
        try:
            monitor = rig.serve("--bpf", "auto")
            print("kernel events:", "off" if "no kernel events" in monitor.log() else "on")
            plain = time_ours(rig, STEPPING, options.rounds)
            report("rankscope", plain)
            with_device = time_ours(rig, WITH_DEVICE, options.rounds)
            report("rankscope, with device records", with_device)
            if dynolog:
                theirs = time_theirs(rig, Path(dynolog).resolve(), options.dynolog_rounds)
                report("dynolog with Kineto", theirs)
        finally:
            rig.close()
    late = sum(seconds > LIMIT_S for seconds in plain + with_device)
    sys.exit(f"{late} of our traces took over {LIMIT_S * 1e3:.0f} ms" if late else 0)


if __name__ == "__main__":
    main()
