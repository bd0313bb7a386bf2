"""Every kind of collective once, on ranks that mp.spawn starts, with no RANK in the environment."""

import datetime
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
import torch.multiprocessing as mp


def ones(count, dtype=torch.float32):
    return torch.ones(count, dtype=dtype)


def pair(count):
    return [ones(count), ones(count)]


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    side = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=60))
    total = ones(3, torch.bfloat16)
    dist.all_reduce(total)
    assert total.tolist() == [2, 2, 2]
    dist.broadcast(ones(4, torch.int64), 0)
    dist.all_gather(pair(5), ones(5))
    dist.all_gather_into_tensor(ones(12), ones(6))
    dist.reduce_scatter_tensor(ones(7), ones(14))
    dist.all_to_all_single(ones(8), ones(8))
    dist.reduce(ones(9, torch.float64), 0)
    dist.gather(ones(10), pair(10) if rank == 0 else None)
    dist.scatter(ones(11), pair(11) if rank == 0 else None)
    dist.monitored_barrier()
    assert functional.all_reduce(ones(12), "sum", dist.group.WORLD).sum() == 24
    dist.barrier()

    # Rank 1 joins only after a message that rank 0 sends once its own call has returned.
    if rank == 0:
        work = dist.all_reduce(ones(13), group=side, async_op=True)
        dist.send(ones(14), 1)
        work.wait()
    else:
        dist.recv(ones(14), 0)
        time.sleep(0.3)
        dist.all_reduce(ones(13), group=side)
    (dist.irecv(ones(15), 1, tag=7) if rank == 0 else dist.isend(ones(15), 0, tag=7)).wait()

    # This one ends long before anybody waits for it.
    work = dist.all_reduce(ones(16), group=side, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    time.sleep(0.5)
    work.wait()

    try:
        dist.broadcast(ones(17), group=side, group_src=5)
        raise AssertionError("rank 5 has broadcast")
    except (RuntimeError, ValueError) as error:
        assert "root rank" in str(error)
    for _ in range(3):
        assert functional.reduce_scatter_tensor(ones(36), "sum", 0, side).sum() == 36
    checkpoint.save({"weight": ones(2)}, checkpoint_id=f"{folder}/saved")
    dist.barrier()  # and no destroy_process_group


if __name__ == "__main__":
    mp.spawn(run, (sys.argv[1],), nprocs=2)
