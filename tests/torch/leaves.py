"""Rank 0 is done with its group while rank 1 has yet to join an all-reduce."""

import ctypes
import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def run(rank, folder, ending):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    holder = dist.Reducer([torch.ones(1, requires_grad=True)], [[0]], [4], dist.group.WORLD)
    dist.barrier()
    time.sleep(rank)
    work = dist.all_reduce(torch.ones(19), async_op=True)
    if ending == "exits":
        # PyTorch aborts by itself if gloo's thread frees the tensors while Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(work))
    del work
    if ending == "destroys its group":
        dist.destroy_process_group()
        del holder


if __name__ == "__main__":
    mp.spawn(run, tuple(sys.argv[1:]), nprocs=2)
