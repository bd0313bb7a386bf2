"""A training loop on the simulated device, which knows nothing of rankscope or of the benchmark.

Call `train()` in a rank that has joined a "simccl" group. Or, with tests and tests/standins on
PYTHONPATH, run it so that each rank prints its `Result` as a line of JSON:

    torchrun --nproc-per-node 2 -m bench.accuracy.device_training --layout fsdp
"""

import argparse
import dataclasses
import json
import os

import simdevice  # noqa: F401 (it adds the device)
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, Dataset

ROWS, WIDTH, HIDDEN, BLOCKS = 16, 32, 64, 4
# Each layout's collectives in a step.
COLLECTIVES = {
    "ddp": BLOCKS,
    "fsdp": 3 * BLOCKS,
    "dtensor": 2 * BLOCKS - 1,
    "megatron": 2 * BLOCKS - 1,
}


@dataclasses.dataclass(frozen=True)
class Options:
    layout: str = "ddp"
    steps: int = 20
    work_ms: float = 36.0  # of a step's matrix products
    transfer_ms: float = 3.0  # of a step's collectives together
    item_every: int = 1  # steps between calls of `loss.item()`, which end a step
    workers: int = 0  # of the loader


@dataclasses.dataclass
class Result:
    losses: list  # of every step
    work_ns: list  # the kernel time that each step launched, up to the end of its optimizer step
    counters: dict  # the device's, at the end


class Hooks:
    """Where a test or an injector gets its turn."""

    def load(self, step):
        """For each batch, in the loader's worker if it has one."""

    def visit(self, step, place):
        """At "start", in the middle of "forward" and of "backward", and before the "optimizer".

        In backward it runs on the autograd thread.
        """

    def end_step(self, step, work_ns):
        """After the optimizer's step, and before any `loss.item()`."""


class Batches(Dataset):
    def __init__(self, count, hooks):
        self.rows = torch.randn(count, ROWS, WIDTH)
        self.hooks = hooks

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, step):
        self.hooks.load(step)
        return self.rows[step].clone()


class ReduceInForward(torch.autograd.Function):
    @staticmethod
    def forward(context, rows):
        dist.all_reduce(rows)
        return rows

    @staticmethod
    def backward(context, gradient):
        return gradient


class ReduceInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, rows):
        return rows

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient)
        return gradient


class Block(nn.Module):
    def __init__(self, hidden=HIDDEN):
        super().__init__()
        self.up = nn.Linear(WIDTH, hidden, bias=False)
        self.down = nn.Linear(hidden, WIDTH, bias=False)

    def branch(self, rows):
        return self.down(self.up(rows).relu())

    def forward(self, rows):
        return rows + self.branch(rows)


class MegatronBlock(Block):
    def __init__(self):
        super().__init__(HIDDEN // dist.get_world_size())

    def branch(self, rows):
        return ReduceInForward.apply(super().branch(ReduceInBackward.apply(rows)))


class Model(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(BLOCKS))

    def forward(self, rows, visit):
        for number, block in enumerate(self.blocks):
            if number == BLOCKS // 2:
                visit("forward")
                rows.register_hook(lambda _: visit("backward"))
            rows = block(rows)
        return rows.square().mean()


def build(layout):
    model = Model(MegatronBlock if layout == "megatron" else Block).to("sim")
    if layout == "ddp":
        block_mib = 2 * WIDTH * HIDDEN * 4 / 2**20
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=block_mib)
    if layout == "fsdp":
        mesh = init_device_mesh("sim", (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    elif layout == "dtensor":
        mesh = init_device_mesh("sim", (dist.get_world_size(),))
        for block in model.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh, plan, src_data_rank=None)
    return model


def set_speeds(options):
    shards = dist.get_world_size() if options.layout in ("dtensor", "megatron") else 1
    products = 6 * BLOCKS - 1  # the batch needs no gradient
    flops = products * 2 * ROWS * WIDTH * HIDDEN / shards
    torch.sim.configure(
        ns_per_flop=options.work_ms * 1e6 / flops,
        link_latency_us=options.transfer_ms * 1e3 / COLLECTIVES[options.layout],
    )


def train(options, hooks=None):
    """It sets the device's `ns_per_flop` and `link_latency_us`, and leaves its other switches."""
    hooks = hooks or Hooks()
    torch.manual_seed(0)
    set_speeds(options)
    model = build(options.layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    batches = Batches(options.steps, hooks)
    context = "fork" if options.workers else None
    loader = DataLoader(batches, None, num_workers=options.workers, multiprocessing_context=context)

    losses, work_ns, launched_ns = [], [], torch.sim.kernel_ns()
    for step, rows in enumerate(loader):
        hooks.visit(step, "start")
        rows = rows.to("sim", non_blocking=True)
        loss = model(rows, lambda place, step=step: hooks.visit(step, place))
        loss.backward()
        hooks.visit(step, "optimizer")
        optimizer.step()
        work_ns.append(torch.sim.kernel_ns() - launched_ns)
        launched_ns += work_ns[-1]
        hooks.end_step(step, work_ns[-1])
        optimizer.zero_grad()
        losses.append(loss.detach())
        if (step + 1) % options.item_every == 0:
            loss.item()
    return Result(torch.stack(losses).tolist(), work_ns, torch.sim.counters())


def main(hooks=None):
    parser = argparse.ArgumentParser()
    for field in dataclasses.fields(Options):
        flag = "--" + field.name.replace("_", "-")
        choices = COLLECTIVES if field.name == "layout" else None
        parser.add_argument(flag, type=field.type, default=field.default, choices=choices)
    options = Options(**vars(parser.parse_args()))
    torch.sim.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("simccl")
    result = {"rank": dist.get_rank(), **dataclasses.asdict(train(options, hooks))}
    os.write(1, f"{json.dumps(result)}\n".encode())  # in one piece, as the ranks share the output
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
