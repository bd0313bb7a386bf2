"""Pairs of ranks exit right after a collective, while gloo's threads have yet to free its tensors.

Prints each rank's exit code. The ranks are forked, so that PyTorch is imported only once.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # an optimizer would import it in each rank
import torch.distributed as dist

import rankscope


def delay_gloo_threads(cpu):
    """They then run only while the main thread sleeps, as may happen on any busy host."""
    time.sleep(0.01)  # they name themselves once they run
    delayed = 0
    for task in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(task.name), {cpu})
        if (task / "comm").read_text() == "pt_gloo_runloop\n":
            os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
            delayed += 1
    assert delayed


def run(rank, store, last_call):
    # The first pair could otherwise end before a busy monitor has loaded its probes.
    assert rankscope.register(rank, world_size=2, timeout=30)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    cpus = sorted(os.sched_getaffinity(0))
    delay_gloo_threads(cpus[rank % len(cpus)])
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        time.sleep(0.01)
        if last_call == "backward":
            model(torch.ones(4)).sum().backward()
        else:
            dist.all_reduce(torch.ones(5))
        optimizer.step()


def main(folder, last_call, pairs):
    torch.set_num_threads(1)
    gc.freeze()  # which makes each exit quick
    codes = []
    for pair in range(int(pairs)):
        pids = []
        for rank in range(2):
            pids.append(os.fork())
            if not pids[-1]:
                run(rank, f"{folder}/store{pair}", last_call)
                return
        codes += [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    print(json.dumps(codes))


if __name__ == "__main__":
    main(*sys.argv[1:])
