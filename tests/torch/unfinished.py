"""Rank 0 starts more collectives than the hook can follow, and rank 1 joins them only later."""

import datetime
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.multiprocessing as mp


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    store = dist.FileStore(f"{folder}/signals", 2)
    optimizer = torch.optim.SGD([torch.ones(1)])

    def rank_0_goes_first(key, start):
        if rank == 1:
            store.wait([key])
            torch.save(0, "/dev/null")  # its range shows in the trace when this rank joined
        started = start()
        store.set(key, "")
        return started

    def start_many():
        return [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(600)]

    def time_out():
        work = dist.all_reduce(torch.ones(2), async_op=True)
        if rank == 0:
            try:
                work.wait(datetime.timedelta(milliseconds=10))
            except RuntimeError:
                return work
            raise AssertionError("the wait did not time out")
        return work

    for work in rank_0_goes_first("many", start_many):
        work.wait()
    rank_0_goes_first("timeout", time_out).wait()

    results = [
        functional.reduce_scatter_tensor(torch.ones(6), "sum", 0, dist.group.WORLD)
        for _ in range(20)
    ]
    assert sum(result.sum() for result in results) == 120

    # Nobody sends these, and nobody waits for them.
    for tag in range(20 if rank == 0 else 0):
        dist.irecv(torch.ones(4), 1, tag=tag)
    for _ in range(30):
        time.sleep(0.02)
        dist.all_reduce(torch.ones(5))
        optimizer.step()


if __name__ == "__main__":
    mp.spawn(run, (sys.argv[1],), nprocs=2)
