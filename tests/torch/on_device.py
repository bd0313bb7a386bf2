"""A job on the simulated device, whose kernels have stated lengths. It prints what it counted.

A step has 40 ms of kernels, and 2 ms more in the optimizer. `--fault` strikes `--victim` from step
`--onset` on, at the `--place` that is given.
"""

import argparse
import gc
import json
import math
import os
import time

import simdevice  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--layout", choices=("ddp", "tensor", "posted", "pipeline"), default="ddp")
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--steps", type=int, default=36)
parser.add_argument("--item-every", type=int, default=1)
parser.add_argument("--fault", default="none")
parser.add_argument("--place", default="forward", choices=("loader", "forward", "backward"))
parser.add_argument("--victim", type=int, default=1)
parser.add_argument("--onset", type=int, default=16)
options = parser.parse_args()
rank = int(os.environ["RANK"])
step = 0


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def stick_and_synchronize():
    torch.sim.kernel(math.inf)
    torch.sim.synchronize()


def slow_down_and_then_stick():
    torch.sim.configure(scale=1.5)
    if step == 60:
        stick_and_synchronize()


def collect():
    """Takes 60 ms, whatever the heap."""
    garbage = type("Slow", (), {"__del__": lambda _: spin(0.06)})()
    garbage.itself = garbage
    del garbage
    gc.collect()


FAULTS = {
    "none": lambda: None,
    "slow-device": lambda: torch.sim.configure(scale=1.5),
    "slow-link": lambda: torch.sim.configure(link_scale=10),
    "sleep": lambda: time.sleep(0.06),
    "nap": lambda: time.sleep(0.012),
    "work": lambda: spin(0.06),
    "collect": collect,
    "stuck": lambda: torch.sim.kernel(math.inf),
    "stuck-then-sync": stick_and_synchronize,
    "slow-device-then-stuck": slow_down_and_then_stick,
    "absent": lambda: time.sleep(1000),
    "nan": lambda: None,  # see Batches
}


def visit(place):
    if place == options.place and rank == options.victim and step >= options.onset:
        FAULTS[options.fault]()


class Work(torch.autograd.Function):
    @staticmethod
    def run(rows, ms, place, number):
        if number == options.layers // 2:
            visit(place)
        torch.sim.kernel(ms / options.layers)
        if options.layout == "tensor":
            dist.all_reduce(rows)
        elif options.layout == "posted":
            posted = dist.all_reduce(rows, async_op=True)
            torch.sim.kernel(0.5)
            posted.wait()
        return rows

    @staticmethod
    def forward(context, rows, number):
        context.number = number
        return Work.run(rows.clone(), 14, "forward", number)

    @staticmethod
    def backward(context, gradient):
        return Work.run(gradient.clone(), 26, "backward", context.number), None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, rows):
        rows = rows * self.weight
        for number in range(options.layers):
            rows = Work.apply(rows, number)
        return rows


class Optimizer(torch.optim.SGD):
    def step(self):
        torch.sim.kernel(2)
        super().step()


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in range(options.steps):
            visit("loader")
            is_bad = (options.fault, rank, step) == ("nan", options.victim, options.onset)
            yield torch.full((8,), math.nan) if is_bad else torch.randn(8)


def run_pipeline(model, rows):
    """Two stages, and two micro-batches."""
    outputs = []
    for _ in range(2):
        if rank:
            dist.recv(rows, 0)
        outputs.append(model(rows.clone()))
        if not rank:
            dist.send(outputs[-1].detach(), 1)
    for output in outputs:
        gradient = torch.ones_like(output)
        if not rank:
            dist.recv(gradient, 1)
        output.backward(gradient)
        if rank:
            dist.send(gradient, 0)
    return outputs[0].sum()


def main():
    global step
    torch.manual_seed(0)
    torch.sim.set_device(rank)
    dist.init_process_group("simccl")
    collectives = {"ddp": 1, "pipeline": 4}.get(options.layout, 2 * options.layers)
    torch.sim.configure(link_latency_us=2000 / collectives, small_kernel_us=1)
    model = Model().to("sim")
    if options.layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    # Each all-reduce of a tensor job doubles the values, and the loss must stay finite.
    growth = 4.0**options.layers if options.layout == "tensor" else 1
    optimizer = Optimizer(model.parameters(), lr=0.01 / growth)
    gc.collect()
    gc.freeze()
    losses, launched_ns = [], [torch.sim.kernel_ns()]
    for batch in torch.utils.data.DataLoader(Batches(), batch_size=None):
        rows = batch.to("sim", non_blocking=True)
        if options.layout == "pipeline":
            loss = run_pipeline(model, rows)
        else:
            loss = model(rows).square().sum()
            loss.backward()
        optimizer.step()
        launched_ns.append(torch.sim.kernel_ns())
        losses.append(loss.detach())
        step += 1
        if step % options.item_every == 0:
            loss.item()
    work_ns = [after - before for before, after in zip(launched_ns, launched_ns[1:])]
    result = {"rank": rank, "losses": torch.stack(losses).tolist(), "work_ns": work_ns}
    os.write(1, (json.dumps({**result, **torch.sim.counters()}) + "\n").encode())
    dist.destroy_process_group()


main()
