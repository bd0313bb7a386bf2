"""A gloo job with data, tensor, pipeline or FSDP groups, which knows nothing of rankscope.

Ranks are numbered first by tensor shard, then by replica, then by stage.
"""

import contextlib
import datetime
import gc
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from . import ddp
from .stage import EndOfData

LAYERS = 2
MICRO_BATCHES = 4  # in a pipeline


class DeviceWait(torch.autograd.Function):
    """Sleeps for a third of the time in forward, and for the rest in backward."""

    @staticmethod
    def forward(context, rows, seconds):
        context.seconds = seconds
        time.sleep(seconds / 3)
        return rows.view_as(rows)

    @staticmethod
    def backward(context, gradient):
        time.sleep(context.seconds * 2 / 3)
        return gradient, None


class MeanOfShards(torch.autograd.Function):
    """Reduces the activations in forward and their gradients in backward, as Megatron does."""

    @staticmethod
    def forward(context, rows, group):
        context.group = group
        rows = rows / group.size()
        dist.all_reduce(rows, group=group)
        return rows

    @staticmethod
    def backward(context, gradient):
        return MeanOfShards.forward(context, gradient, context.group), None


class Model(nn.Module):
    def __init__(self, tensor_group, turn):
        super().__init__()
        self.layers = nn.ModuleList(ddp.Net() for _ in range(LAYERS))
        self.tensor_group = tensor_group
        self.lead = 0.4 * turn  # ranks that share a CPU use it at different times

    def forward(self, rows, length, device_s):
        for layer in self.layers:
            if device_s:
                rows = DeviceWait.apply(rows, self.lead * device_s / LAYERS)
            rows = rows + 1e-6 * layer(rows, max(1, round(length / LAYERS)), 0)
            if device_s:
                rows = DeviceWait.apply(rows, (1 - self.lead) * device_s / LAYERS)
            if self.tensor_group:
                rows = MeanOfShards.apply(rows, self.tensor_group)
        return rows


def join(rank, stride, size):
    """The rank's group of that size, whose members are `stride` apart. Every rank must call it."""
    world = rank.scenario.world
    if size in (1, world):
        return dist.group.WORLD if size > 1 else None
    firsts = [first for first in range(world) if first // stride % size == 0]
    members = [list(range(first, first + size * stride, stride)) for first in firsts]
    timeout = datetime.timedelta(seconds=rank.timeout_s)
    groups = [dist.new_group(ranks, timeout=timeout) for ranks in members]
    return next(group for group, ranks in zip(groups, members) if rank.number in ranks)


class Pipeline:
    """GPipe with blocking sends, or 1F1B with sends that are waited for at the end of the step."""

    def __init__(self, rank, model, group, data_group):
        scenario = rank.scenario
        self.model, self.group, self.data_group = model, group, data_group
        self.is_gpipe = scenario.schedule == "gpipe"
        stride, stage = scenario.world // scenario.stages, scenario.stage_of(rank.number)
        later = scenario.stages - stage - 1
        self.previous = rank.number - stride if stage else None
        self.following = rank.number + stride if later else None
        self.ahead = MICRO_BATCHES if self.is_gpipe else later

    def send(self, rows, peer):
        if self.is_gpipe:
            dist.send(rows, peer, self.group)
        else:
            self.sends.append(dist.isend(rows, peer, self.group))

    def receive(self, like, peer):
        rows = torch.empty_like(like)
        dist.recv(rows, peer, self.group)
        return rows

    def forward(self, rows, length, device_s):
        rows = rows.detach() if self.previous is None else self.receive(rows, self.previous)
        output = self.model(rows.requires_grad_(), length, device_s)
        if self.following is not None:
            self.send(output.detach(), self.following)
        return rows, output

    def backward(self, rows, output):
        if self.following is None:
            output.square().mean().backward()
        else:
            output.backward(self.receive(output, self.following))
        if self.previous is not None:
            self.send(rows.grad, self.previous)

    def __call__(self, rows, length, device_s):
        self.sends, pending = [], []
        for _ in range(MICRO_BATCHES):
            pending.append(self.forward(rows, length / MICRO_BATCHES, device_s / MICRO_BATCHES))
            if len(pending) > self.ahead:
                self.backward(*pending.pop(0))
        for pair in pending:
            self.backward(*pair)
        for send in self.sends:
            send.wait()
        if self.data_group:
            gradients = torch.cat([weights.grad.flatten() for weights in self.model.parameters()])
            dist.all_reduce(gradients, group=self.data_group)


class Job(ddp.Job):
    def evaluate(self, rank, step, net):
        with torch.no_grad():
            rows = torch.randn(128, ddp.WIDTH)
            for _ in range(2 * rank.pause_steps(step)):
                loss = net(rows, self.length(rank.work_s), rank.device_s).mean()
        dist.all_reduce(loss)

    def build(self, rank):
        """The model, and a function that runs a step's passes."""
        scenario = rank.scenario
        tensor_group = join(rank, 1, scenario.shards)
        data_group = join(rank, scenario.shards, scenario.replicas)
        pipeline_group = join(rank, scenario.world // scenario.stages, scenario.stages)
        rank.stage.pipeline_group = pipeline_group
        model = wrapped = Model(tensor_group, min(2, rank.stage.turn_of(rank.number)))
        if pipeline_group:
            return model, Pipeline(rank, model, pipeline_group, data_group)
        if scenario.job == "fsdp":
            mesh = DeviceMesh.from_group(data_group, "cpu")
            for module in (*model.layers, model):
                fully_shard(module, mesh=mesh)
        elif data_group:
            wrapped = nn.parallel.DistributedDataParallel(model, process_group=data_group)

        def run_passes(rows, length, device_s):
            wrapped(rows.detach().requires_grad_(), length, device_s).square().mean().backward()

        return model, run_passes

    def batches(self, rank):
        """A job that keeps its CPU busy has its data in memory, as a worker would get no CPU."""
        if not rank.device_s:
            return [torch.randn(128, ddp.WIDTH)] * rank.scenario.steps
        batches = ddp.Batches(rank, rank.scenario.steps)
        return DataLoader(
            batches, None, num_workers=1, prefetch_factor=1, multiprocessing_context="fork"
        )

    def train(self, rank):
        scenario = rank.scenario
        self.init_process_group(rank)
        model, run_passes = self.build(rank)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        rank.start()

        with contextlib.suppress(EndOfData):
            for step, rows in enumerate(self.batches(rank)):
                if step in scenario.evaluations:
                    self.evaluate(rank, step, model)
                if step in scenario.checkpoints:
                    self.save(rank, step, model)
                load = rank.load_factor(step)
                length = self.length(load * rank.begin_work(step))
                run_passes(rows, length, load * rank.device_time_s())
                optimizer.step()
                optimizer.zero_grad()
                rank.end_step(step)
        del run_passes  # PyTorch can deadlock if DDP is freed after its process group
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()
