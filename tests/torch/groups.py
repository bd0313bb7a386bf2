"""Three ranks with no variables make groups in several ways, and send messages inside one."""

import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store?rank={rank}&world_size=3")
    ends = dist.new_group([0, 2], group_desc="ends")
    init_device_mesh("cpu", (3, 1), mesh_dim_names=("dp", "tp"))
    if rank != 1:
        dist.barrier(dist.new_group([0, 2], use_local_synchronization=True, group_desc="local"))
    if rank == 0:
        dist.send(torch.ones(1), 2, ends, tag=5)
    elif rank == 2:
        dist.recv(torch.ones(1), 0, ends, tag=5)
    ring = [
        dist.P2POp(dist.isend, torch.ones(2), (rank + 1) % 3),
        dist.P2POp(dist.irecv, torch.ones(2), (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    if rank == 0:
        dist.recv(torch.ones(3))
    elif rank == 1:
        dist.send(torch.ones(3), 0)
    dist.barrier()

    # The names of the groups start again from "0".
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/again", rank=rank, world_size=3)
    pair = dist.new_group([1, 2])
    if rank > 0:
        (dist.send if rank == 1 else dist.recv)(torch.ones(4), 3 - rank, pair)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    mp.start_processes(run, (sys.argv[1],), nprocs=3, start_method="fork")
