"""Small jobs with one habit or bug each. PyTorch is imported once, and each job is forked."""

import contextlib
import datetime
import os
import socket
import sys
import time

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn


def set_up(rank, port, width=8):
    timeout = datetime.timedelta(seconds=2)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timeout, 2, rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(width, width))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def update(model, optimizer, batch, label=0):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch), torch.tensor([label])).backward()
    optimizer.step()


def clean_up_hangs(rank, port):
    model, optimizer = set_up(rank, port)
    try:
        for step in range(20):
            update(model, optimizer, torch.ones(1, 8), 8 * (rank == 1 and step == 10))
    finally:
        dist.barrier()


class Samples(torch.utils.data.Dataset):
    def __init__(self, bad_index):
        self.bad_index = bad_index

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {index != self.bad_index: torch.ones(8)}[True]


def worker_raises(rank, port):
    model, optimizer = set_up(rank, port)
    for batch in torch.utils.data.DataLoader(Samples(9 if rank == 0 else -1), num_workers=1):
        update(model, optimizer, batch)


def open_data(worker):
    time.sleep(0.25)


def workers_restart(rank, port):
    model, optimizer = set_up(rank, port)
    loader = torch.utils.data.DataLoader(Samples(-1), num_workers=1, worker_init_fn=open_data)
    for _ in range(4):
        for batch in loader:
            update(model, optimizer, batch)


def diverges(rank, port):
    model, optimizer = set_up(rank, port)
    for step in range(20):
        update(model, optimizer, torch.ones(1, 8) / (rank != 1 or step != 10))


def scaler_skips(rank, port):
    model, optimizer = set_up(rank, port)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(20):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(1, 8) / (step not in (5, 6, 7, 8, 19))).sum()).backward()
        scaler.step(optimizer)
        scaler.update()


def accumulate(rank, port, syncs_each):
    model, optimizer = set_up(rank, port, 512)
    for _ in range(12):
        for micro in range(4):
            with contextlib.nullcontext() if syncs_each or micro == 3 else model.no_sync():
                model(torch.ones(1, 512)).sum().backward()
        optimizer.step()


def extra_syncs(rank, port):
    accumulate(rank, port, True)


def no_sync_with_anomalies(rank, port):
    with torch.autograd.set_detect_anomaly(True):
        accumulate(rank, port, False)


def recompiles(rank, port):
    model, optimizer = set_up(rank, port)
    square = torch.compile(lambda x: x * x, backend="eager", dynamic=False)
    for step in range(40):
        rows = 1 + (step // 4 if rank == 1 and step < 32 else 0)
        update(model, optimizer, square(torch.ones(rows, 8))[:1])


def infers(rank, port):
    encoder, decoder = nn.Linear(8, 8), nn.Linear(8, 8)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank)
    with torch.no_grad():
        for _ in range(150):
            decoder(encoder(torch.ones(8)))


def only_reduces(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank)
    for _ in range(20):
        dist.all_reduce(torch.ones(8))
        dist.all_reduce(torch.ones(1))


def evaluates_first(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank)
    model = nn.Linear(8, 8)
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(torch.ones(10 + 5 * rank, 8)):
            model(batch)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(7):
        update(model, optimizer, torch.ones(1, 8))


def run_rank(name, rank, port):
    os.environ["RANKSCOPE_JOB"] = name
    globals()[name](rank, port)


def main():
    context = torch.multiprocessing.get_context("fork")
    for name in sys.argv[1:]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        ranks = [context.Process(target=run_rank, args=(name, rank, port)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()


if __name__ == "__main__":
    main()
