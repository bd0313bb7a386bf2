"""A small synchronous job for the demo. Half way, a neighbour takes one rank's CPU.

The fault is real. The device is simulated, and writes real Ascend records.
"""

from __future__ import annotations

import multiprocessing
import os
import struct
import sys
import threading
import time
import zlib
from multiprocessing.synchronize import Barrier, Event

import rankscope
from rankscope import device
from rankscope.device import Channel

RANKS = 4
STEPS = 80
SLOW_RANK = 2
OPS = {"MatMul": 1, "Softmax": 2, "AdamW": 3}


class SimulatedDevice:
    """Reports each kernel as a 910B and its runtime do: a launch, a task track and a STARS pair."""

    TICK_NS = 20
    STREAM = 5
    KERNEL_AICORE = 0

    def __init__(self, device_id: int) -> None:
        self.device_id = device_id
        self.zero_ns = time.time_ns()
        self.idle_at_ns = 0
        self.tasks = 0
        device.set_clock(device.HOST, 10**9, 0, self.zero_ns)
        device.set_clock(device_id, 10**9 // self.TICK_NS, 0, self.zero_ns)
        device.send(Channel.HASH_NAMES, "".join(f"{n}:{op}\n" for op, n in OPS.items()).encode())

    def now_ns(self) -> int:
        return time.time_ns() - self.zero_ns

    def launch(self, op: str, duration_ns: int) -> None:
        tid, begin_ns = threading.get_native_id(), self.now_ns()
        head = struct.pack("<HHII4xQ", 0x5A5A, 5000, 802, tid, begin_ns)
        task = struct.pack(
            "<HHH2xQ24x", self.device_id, self.STREAM, self.tasks, self.KERNEL_AICORE
        )
        device.send(Channel.COMPACT, head + task)
        call = struct.pack("<HHII4xQQQ", 0x5A5A, 10000, 5, tid, begin_ns, self.now_ns(), OPS[op])
        device.send(Channel.API, call)

        start_ns = max(self.now_ns(), self.idle_at_ns)
        self.idle_at_ns = start_ns + duration_ns
        for edge, at_ns in enumerate((start_ns, self.idle_at_ns)):
            counter = (2 * self.tasks + edge) % 16
            fields = (edge | counter << 6, 0x6BD3, self.STREAM, self.tasks, at_ns // self.TICK_NS)
            device.send(Channel.STARS, struct.pack("<HHHHQ48x", *fields), self.device_id)
        self.tasks += 1

    def synchronize(self) -> None:
        time.sleep(max(0, self.idle_at_ns - self.now_ns()) / 1e9)


def pin(is_victim: bool) -> None:
    """Gives the victim a CPU to itself, if there are several."""
    *others, last = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others if others and not is_victim else [last])


def compress() -> None:
    logs = os.urandom(1 << 20)
    while True:
        zlib.compress(logs)


def disturb(half_way: Event) -> None:
    with open("/proc/self/comm", "w") as name:
        name.write("log-shipper")
    pin(is_victim=True)
    half_way.wait()
    for _ in range(6):
        threading.Thread(target=compress).start()


def train(rank: int, barrier: Barrier, half_way: Event) -> None:
    pin(rank == SLOW_RANK)
    barrier.wait()
    rankscope.register(rank=rank, world_size=RANKS)
    npu = SimulatedDevice(rank)
    for step in range(STEPS):
        if step == STEPS // 2:
            half_way.set()
        with rankscope.range("next batch", domain="dataloader"):
            time.sleep(0.002)
        for phase in ("forward", "backward"):
            with rankscope.range(phase, domain="model"):
                npu.launch("MatMul", 12_000_000)
                npu.launch("Softmax", 1_000_000)
                sum(n * n for n in range(30_000))
                npu.synchronize()
        with rankscope.collective("all_reduce", count=1 << 20, data_type="FP32", comm_name="dp"):
            barrier.wait()
        npu.launch("AdamW", 2_000_000)
        npu.synchronize()
        rankscope.step()


def main() -> None:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(RANKS, timeout=30)
    half_way = context.Event()
    context.Process(target=disturb, args=(half_way,), daemon=True).start()
    ranks = [context.Process(target=train, args=(rank, barrier, half_way)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
