"""Jobs with a bug in step 12, each named after its function. They run at once, until they time out.

The ranks are forked, so that PyTorch is imported only once.
"""

import datetime
import gc
import os
import signal
import sys
import time

import torch
import torch._dynamo  # an optimizer would import it in each rank
import torch.distributed as dist

BAD_STEP = 12
TIMEOUT = datetime.timedelta(seconds=2.5)
JOBS = {}


def job(world_size, *groups):
    """The function makes one step's calls. It gets the rank's groups, in the order given."""

    def add(step):
        JOBS[step.__name__] = step, world_size, groups

    return add


@job(3)
def lone_gather(rank, groups, is_bad):
    if is_bad and rank == 1:
        dist.all_gather([torch.ones(1) for _ in range(3)], torch.ones(1))
    dist.all_reduce(torch.ones(64))


@job(2)
def other_size(rank, groups, is_bad):
    dist.all_reduce(torch.ones(128 if is_bad and rank == 1 else 64))


@job(2)
def crossed_sends(rank, groups, is_bad):
    calls = [dist.isend, dist.irecv]
    for call in calls if rank == 0 or is_bad else reversed(calls):
        call(torch.ones(8), 1 - rank).wait(TIMEOUT if is_bad else 20 * TIMEOUT)


@job(4, [0, 1], [2, 3], [0, 2], [1, 3])
def stuck_in_mesh(rank, groups, is_bad):
    if is_bad and rank == 3:
        time.sleep(60)
    for group in groups:
        dist.all_reduce(torch.ones(64), group=group)


def train(name, rank, folder):
    step, world_size, memberships = JOBS[name]
    os.environ["RANKSCOPE_JOB"] = name
    dist.init_process_group("gloo", f"file://{folder}/{name}", rank=rank, world_size=world_size)
    made = [(members, dist.new_group(members)) for members in memberships]
    groups = [group for members, group in made if rank in members]
    optimizer = torch.optim.SGD([torch.ones(1)])
    for number in range(2 * BAD_STEP):
        # Not from the start, when the other jobs' ranks take the CPUs.
        if number == BAD_STEP - 1:
            for group in (None, *groups):
                dist.distributed_c10d._set_pg_timeout(TIMEOUT, group)
        time.sleep(0.01)
        step(rank, groups, number == BAD_STEP)
        optimizer.step()


def launch(name, folder):
    """Like torchrun, it ends the other ranks soon after one has failed."""
    pids = set()
    for rank in range(JOBS[name][1]):
        pid = os.fork()
        if not pid:
            return train(name, rank, folder)
        pids.add(pid)
    while pids:
        pid, status = os.wait()
        pids.remove(pid)
        if status:
            time.sleep(0.1)
            for other in pids:
                os.kill(other, signal.SIGTERM)
    return None


def main(folder, *names):
    torch.set_num_threads(1)
    gc.freeze()  # which makes each exit quick
    for name in names or JOBS:
        if not os.fork():
            return launch(name, folder)
    for _ in names or JOBS:
        os.wait()
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
