"""A DDP job that knows nothing of rankscope. Each rank prints its losses, exactly."""

import argparse
import json
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH = 4


class Rows(Dataset):
    def __init__(self, batches, delay):
        self.rows = torch.randn(batches * BATCH, 17)
        self.delay = delay
        self.transform = nn.Sequential(nn.Identity())

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        time.sleep(self.delay)
        return self.transform(self.rows[index, :16]), self.rows[index, 16:]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--start", default="fork")
    parser.add_argument("--compile", default="")
    parser.add_argument("--slow-rank", type=int, default=-1)
    parser.add_argument("--save")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    rows = Rows(options.steps * options.accumulate, 0.025 if rank == options.slow_rank else 0)
    loader = DataLoader(rows, BATCH, num_workers=1, multiprocessing_context=options.start)
    net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
    model = nn.parallel.DistributedDataParallel(net)
    run = torch.compile(model, backend=options.compile) if options.compile else model
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    criterion = nn.MSELoss()
    losses = []
    for batch, (inputs, targets) in enumerate(loader, 1):
        model.require_backward_grad_sync = batch % options.accumulate == 0
        loss = criterion(run(inputs), targets)
        loss.backward()
        losses.append(loss.item().hex())
        if batch % options.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    if options.save and rank == 0:
        torch.save(net, options.save)
    os.write(1, json.dumps({"rank": rank, "losses": losses}).encode() + b"\n")


if __name__ == "__main__":
    main()
    # After the model is gone. If DDP frees the group, it holds the GIL while it waits for gloo's
    # threads, and PyTorch deadlocks when one of them still has a work to free.
    dist.destroy_process_group()
