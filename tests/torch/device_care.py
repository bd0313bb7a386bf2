"""What the hook must never do to a job on the simulated device. It prints what it saw as JSON."""

import _thread
import gc
import json
import math
import os
import signal
import sys
import time
import weakref

import simdevice  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn

gc.disable()  # a full collection has events of its own
dist.init_process_group("simccl", store=dist.HashStore(), rank=0, world_size=1)
model = nn.Linear(4, 4).to("sim")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
rows = torch.ones(2, 4).to("sim")


def train(steps, kernel_ms=1.0, collectives=1):
    """Returns the timing events that a step recorded."""
    before = torch.sim.counters()["timing_events_recorded"]
    for _ in range(steps):
        loss = model(rows).sum()
        torch.sim.kernel(kernel_ms)
        for _ in range(collectives):
            dist.all_reduce(rows)
        loss.backward()
        optimizer.step()
    return (torch.sim.counters()["timing_events_recorded"] - before) / steps


def counted(name, action):
    torch.sim.synchronize()
    before = torch.sim.counters()[name]
    action()
    return torch.sim.counters()[name] - before


def events_of_many_collectives():
    train(2, collectives=500)
    return train(2, collectives=500)


def keeps_a_posted_tensor():
    tensor = torch.ones(4).to("sim")
    posted = dist.all_reduce(tensor, async_op=True)
    storage = weakref.ref(tensor.untyped_storage())
    del posted, tensor
    return storage() is not None or torch.sim.counters()["works_alive"] > 0


def capture():
    """The hook's own thread looks at its events when steps stop, as they do here."""
    for pause_first in (False, True):
        train(3)
        with torch.sim.graph():
            time.sleep(0.9 * pause_first)
            train(1)
            gc.collect()
            time.sleep(0.9 * (not pause_first))


def interrupt_survives_a_collection():
    """The signal's handler runs inside the hook's callback, which is the first Python to run."""
    garbage = type("Garbage", (), {"__del__": staticmethod(_thread.interrupt_main)})()
    garbage.itself = garbage
    del garbage
    try:
        gc.collect()
        time.sleep(0.01)
    except KeyboardInterrupt:
        return True
    return False


def compiled_item():
    torch._dynamo.config.capture_scalar_outputs = True
    double = torch.compile(lambda x: x * x.sum().item(), backend="eager", fullgraph=True)
    return double(torch.ones(2).to("sim")).tolist()


def forked_child_exits():
    if not (pid := os.fork()):
        nn.Linear(1, 1)(torch.ones(1)).item()
        gc.collect()
        os._exit(0)
    return os.waitpid(pid, 0)[1]


def run_far_ahead():
    torch.sim.kernel(math.inf)
    train(600, kernel_ms=0)
    return torch.sim.counters()["events_alive"]


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    item = torch.Tensor.item
    train(3)
    seen = {
        "syncs": counted("syncs", lambda: train(20)),
        "events_of_step": train(5),
        "events_of_many_collectives": events_of_many_collectives(),
        "keeps_a_posted_tensor": keeps_a_posted_tensor(),
        "capture_violations": counted("capture_violations", capture),
        "interrupted": interrupt_survives_a_collection(),
        "item_is_itself": item is torch.Tensor.item,
        "compiled_item": compiled_item(),
        "child_status": forked_child_exits(),
        "events_when_far_ahead": run_far_ahead(),
    }
    print(json.dumps(seen), flush=True)
    os._exit(0)


def train_on_another_stream():
    """DDP goes on launching its all-reduces on the stream that it was built on."""
    global model
    model = nn.parallel.DistributedDataParallel(model)
    torch.sim.configure(link_latency_us=20_000)
    with torch.sim.stream(torch.sim.Stream()):
        train(8, kernel_ms=10, collectives=0)
        torch.sim.synchronize()
    print("{}")


def with_bad_events(**switches):
    train(3)
    torch.sim.configure(**switches)
    train(20, kernel_ms=10)
    print(json.dumps({"events_of_step": train(5)}))


if sys.argv[1:] == ["slow"]:
    with_bad_events(slow_elapsed_time=1)
elif sys.argv[1:] == ["failing"]:
    with_bad_events(fail_events_after=20)
elif sys.argv[1:] == ["stream"]:
    train_on_another_stream()
elif sys.argv[1:] == ["count"]:
    print(json.dumps({"events_of_step": train(5, collectives=20)}))
else:
    main()
