"""A two-rank DDP job with loader workers, which knows nothing of rankscope."""

import datetime
import itertools
import time

import torch
import torch._dynamo  # an optimizer would import it in every rank, which takes seconds
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

from .stage import FORK, rounds_a_second

WIDTH = 96


class ActsWhenPickled:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return dict, ()


class Batches(Dataset):
    def __init__(self, rank, count):
        self.rank = rank
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.rank.load()
        return torch.randn(128, WIDTH)


class Net(nn.Module):
    """Its work grows with a sequence's length. It also waits, as if for a device."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(WIDTH, WIDTH)

    def forward(self, rows, length, device_s):
        loss = 0
        for _ in range(length):
            loss = loss + self.cell(rows).square().mean()
        time.sleep(device_s)
        return loss / length


class Job:
    backend = "gloo"

    def __init__(self):
        torch.set_num_threads(1)
        # In a child, as the hook makes a trainer of any process that trains.
        with FORK.Pool(1) as pool:
            self.speed = pool.apply(measure_speed)

    def prepare(self, stage):
        pass

    def launched(self, stage):
        pass

    def length(self, work_s):
        return max(1, round(self.speed * work_s))

    def evaluate(self, rank, step, net):
        with torch.no_grad():
            rows = torch.randn(128, WIDTH)
            batches = range(2 * rank.pause_steps(step))
            loss = sum(net(rows, self.length(rank.work_s), rank.device_s / 2) for _ in batches)
        dist.all_reduce(loss)

    def save(self, rank, step, net):
        shard = torch.empty(rank.pause_steps(step) << 21)
        torch.save([net.state_dict(), shard], rank.stage.folder / f"state{rank.number}")
        dist.barrier()

    def init_process_group(self, rank):
        dist.init_process_group(
            self.backend,
            init_method=f"file://{rank.stage.folder}/group",
            rank=rank.number,
            world_size=rank.scenario.world,
            timeout=datetime.timedelta(seconds=rank.timeout_s),
        )

    def train(self, rank):
        scenario = rank.scenario
        self.init_process_group(rank)
        net = Net()
        model = nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        path = rank.stage.folder / f"lone{rank.number}"
        rank.stage.in_checkpoint = lambda action: torch.save(ActsWhenPickled(action), path)
        rank.start()

        for first, end in itertools.pairwise([0, *scenario.epochs, scenario.steps]):
            batches = Batches(rank, end - first)
            loader = DataLoader(
                batches, None, num_workers=1, prefetch_factor=1, multiprocessing_context="fork"
            )
            for step, rows in enumerate(loader, first):
                if step in scenario.evaluations:
                    self.evaluate(rank, step, net)
                if step in scenario.checkpoints:
                    self.save(rank, step, net)
                model(rows, self.length(rank.begin_work(step)), rank.device_time_s()).backward()
                optimizer.step()
                optimizer.zero_grad()
                rank.end_step(step)
        dist.destroy_process_group()


def measure_speed():
    net, rows = Net(), torch.randn(128, WIDTH)
    return rounds_a_second(lambda length: net(rows, length, 0).backward(), 40)
