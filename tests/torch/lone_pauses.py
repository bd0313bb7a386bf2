"""DDP in which rank 0 alone saves, evaluates and prepares data, while the other rank waits."""

import mmap
import time

import torch
import torch.distributed as dist


def seconds(count):
    end = time.monotonic() + count
    while time.monotonic() < end:
        yield


class SlowToPickle:
    def __reduce__(self):
        for _ in seconds(2):
            pass
        return dict, ()


def save(model):
    torch.save([model.state_dict(), SlowToPickle()], "model.pt")


def evaluate(model):
    with torch.no_grad():
        for _ in seconds(2):
            model(torch.ones(4096, 64))


def prepare_data(model):
    for _ in seconds(2):
        with mmap.mmap(-1, 1 << 18) as shard:
            shard.write(bytes(len(shard)))
        sum(range(100_000))


def main():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    pauses = {15: save, 25: evaluate, 35: prepare_data}
    for step in range(45):
        time.sleep(0.03)
        model(torch.ones(8, 64)).mean().backward()
        optimizer.step()
        if step in pauses and dist.get_rank() == 0:
            pauses[step](model.module)
        # After the other two, it waits in the next step's all-reduce.
        if pauses.get(step) is save:
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
