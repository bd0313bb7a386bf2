"""Two-rank DDP whose step is 100 ms of CPU, one batch and one all-reduce.

For each line of orders it forks two ranks, so that all runs have the same layout in memory and
none waits for PyTorch to load. The step's bulk is matrix products, which empty the caches and time
themselves. What is left of a step is small enough to show what the hook adds to it.
"""

import importlib
import json
import os
import sys
import time

import torch
import torch._dynamo  # or each run's optimizer would import it
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEP_NS, BLOCKS, BATCH, WIDTH, SIDE = 100e6, 2, 8, 64, 2048


class Bulk(torch.autograd.Function):
    spent_ns = 0

    @classmethod
    def prepare(cls, rows):
        cls.left, cls.right = torch.rand(rows, SIDE), torch.rand(SIDE, SIDE)

    @classmethod
    def work(cls):
        began_ns = time.thread_time_ns()
        cls.left @ cls.right
        took_ns = time.thread_time_ns() - began_ns
        Bulk.spent_ns += took_ns
        return took_ns

    @staticmethod
    def forward(context, values):
        Bulk.work()
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        Bulk.work()
        return gradient


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(WIDTH, WIDTH), nn.ReLU()

    def forward(self, values):
        return self.activation(Bulk.apply(self.linear(values)))


def calibrate():
    rows = 256
    for _ in range(3):
        Bulk.prepare(rows)
        rows = round(rows * STEP_NS / (2 * BLOCKS) / sorted(Bulk.work() for _ in range(5))[2])
    return rows


def train(job, rank, rows, socket, store, stretches, turns):
    """After each stretch it prints what its steps took. `turns` are pipes: in, and out."""
    if socket:
        os.environ.update(RANKSCOPE_HOOK="1", RANKSCOPE_SOCKET=socket)
        importlib.reload(sys.modules["_rankscope_hook"])  # as if Python had started so
    dist.init_process_group("gloo", f"file://{store}{job}", rank=rank, world_size=2)
    Bulk.prepare(rows)
    data = torch.rand(2, sum(stretches) * BATCH, WIDTH)
    batches = iter(DataLoader(TensorDataset(*data), BATCH))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(Block() for _ in range(BLOCKS))))
    optimizer, criterion = torch.optim.SGD(model.parameters(), 0.01), nn.MSELoss()
    for steps in stretches:
        clocks = [(time.monotonic_ns(), time.process_time_ns(), Bulk.spent_ns)]
        for _ in range(steps):
            os.read(turns[0], 1)
            inputs, targets = next(batches)
            criterion(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            os.write(turns[1], b".")
            clocks.append((time.monotonic_ns(), time.process_time_ns(), Bulk.spent_ns))
        wall, cpu, bulk = ([b - a for a, b in zip(c, c[1:])] for c in zip(*clocks))
        rests = [all_ns - bulk_ns for all_ns, bulk_ns in zip(cpu, bulk)]
        said = {"job": job, "wall": sum(wall), "cpu": sum(cpu), "rests": rests}
        os.write(1, json.dumps(said).encode() + b"\n")
    dist.barrier()


def run(rows, sockets, store, stretches):
    """A job for each socket, or None. They take turns, step by step."""
    pipes = []
    for rank in (0, 1):
        ring = [os.pipe() for _ in sockets]
        os.write(ring[0][1], b".")
        for job, socket in enumerate(sockets):
            if not os.fork():
                turns = ring[job][0], ring[(job + 1) % len(ring)][1]
                train(job, rank, rows, socket, store, stretches, turns)
                os._exit(0)
        pipes += [end for pipe in ring for end in pipe]
    for end in pipes:
        os.close(end)
    return not any([os.wait()[1] for _ in range(2 * len(sockets))])


def main():
    rows = calibrate()
    for line in sys.stdin:
        print(json.dumps(run(rows, **json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
