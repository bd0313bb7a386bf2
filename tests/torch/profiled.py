"""A DDP job under PyTorch's own profiler, which writes kineto-RANK.json.gz."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

rank = int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with torch.profiler.profile(
    schedule=torch.profiler.schedule(wait=1, warmup=1, active=5, repeat=1),
    record_shapes="--no-shapes" not in sys.argv,
    on_trace_ready=lambda done: done.export_chrome_trace(f"kineto-{rank}.json.gz"),
) as profiler:
    for batch in DataLoader(torch.randn(32, 16), 4):
        model(batch).sum().backward()
        with torch.profiler.record_function('a "nap"'):
            time.sleep(0.02)
        optimizer.step()
        profiler.step()
dist.destroy_process_group()
