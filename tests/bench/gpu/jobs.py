"""The training jobs. One runs in each process, and leaves result.json in the current folder."""

import contextlib
import faulthandler
import json
import os
import signal
import statistics
import sys
import threading
import time
from pathlib import Path

from .runner import UnavailableError

try:
    # Not `torch` alone, which without PyTorch is the folder tests/torch.
    import torch.distributed as dist
except ModuleNotFoundError:
    sys.exit(f"{sys.executable} has no PyTorch; set PYTHON to an interpreter that has")

import torch
from torch import nn

from .devices import DEVICES, LAYERS, STEP_MS

STEPS = 20
WARM_UP_STEPS = 3
# The kernel outlasts the hang limit and the job, but ends by itself if the kill does not stop it.
STUCK_KERNEL_S, KILL_AFTER_S = 7, 4


def has_hook():
    return "rankscope._torch" in sys.modules


def write_result(result):
    Path("result.json").write_text(json.dumps({**result, "has_hook": has_hook()}))


class Model(nn.Module):
    def __init__(self, width, layers, dropout):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.dropout = dropout

    def forward(self, rows):
        for layer in self.layers:
            rows = nn.functional.dropout(layer(rows).tanh(), self.dropout)
        return (rows - 0.5).square().mean()


class Trainer:
    def __init__(self, device, rows, width, layers, dropout=0.0, wrap=None):
        torch.manual_seed(0)
        self.batch = torch.randn(rows, width).to(device.name)
        model = Model(width, layers, dropout).to(device.name)
        self.model = wrap(model) if wrap else model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def step(self):
        """It does not wait for the device, and launches nothing after the optimizer."""
        self.optimizer.zero_grad(set_to_none=True)
        loss = self.model(self.batch)
        kept = loss.detach().clone()  # a graph writes each step's loss to the same memory
        loss.backward()
        self.optimizer.step()
        return kept

    def train(self, steps=STEPS):
        return [self.step() for _ in range(steps)]


def small_trainer(device, wrap=None):
    """With dropout, so that the losses also show whether the hook used a random number."""
    torch.use_deterministic_algorithms(True)
    return Trainer(device, 32, 64, 4, dropout=0.1, wrap=wrap)


def device_bound_trainer(device):
    return Trainer(device, device.prepare_device_bound(), device.width, LAYERS)


def launch_bound_trainer(device):
    device.prepare_launch_bound()
    return Trainer(device, 8, 32, 8)


def exact(losses):
    return {"losses": [loss.item().hex() for loss in losses]}


def probe(device):
    description = f"{device.describe()}, PyTorch {torch.__version__}"
    return {"description": description, "speeds": device.measure_speeds()}


def eager(device):
    return exact(small_trainer(device).train())


def whole_graph(device, kernel_ms, capture_s=0):
    api, trainer = device.api, small_trainer(device)
    side = api.Stream()
    side.wait_stream(api.current_stream())
    with api.stream(side):
        device.kernel(0.1)  # loads it before the capture
        losses = trainer.train(WARM_UP_STEPS)
    api.current_stream().wait_stream(side)
    if capture_s:
        time.sleep(1.5)  # so that the hook's thread is already looking at events

    graph = device.new_graph()
    trainer.optimizer.zero_grad(set_to_none=True)
    with api.graph(graph):
        device.kernel(kernel_ms)
        loss = trainer.step()
        time.sleep(capture_s)
    for _ in range(STEPS):
        graph.replay()
        losses.append(loss.clone())
        if has_hook():
            import rankscope

            rankscope.step()
    return exact(losses)


def graphed_callables(device):
    trainer = small_trainer(device)
    trainer.model = device.graphed(trainer.model, trainer.batch)
    return exact(trainer.train())


def probe_compiler(device):
    try:
        torch.compile(lambda x: x + 1, backend=device.compiler)(torch.ones(8).to(device.name))
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise UnavailableError(f"torch.compile fails without the hook too: {reason}") from None
    return {}


def compiled(device, mode):
    from torch._dynamo.utils import counters

    def wrap(model):
        return torch.compile(model, backend=device.compiler, mode=mode)

    trainer, losses = small_trainer(device, wrap), []
    for _ in range(STEPS):
        torch.compiler.cudagraph_mark_step_begin()
        losses.append(trainer.step())
    counts = {
        "graphs": counters["stats"]["unique_graphs"],
        "graph breaks": sum(counters["graph_break"].values()),
        "skipped CUDA graphs": counters["inductor"]["cudagraph_skips"],
    }
    return {**exact(losses), "counts": counts}


@contextlib.contextmanager
def process_group(device):
    if not dist.is_available() or (device.backend == "nccl" and not dist.is_nccl_available()):
        raise UnavailableError(f"this PyTorch was built without {device.backend}")
    dist.init_process_group(device.backend, store=dist.FileStore("store", 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def ddp(device):
    with process_group(device):
        return exact(small_trainer(device, nn.parallel.DistributedDataParallel).train())


def fsdp(device):
    try:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
    except ImportError as error:
        raise UnavailableError(f"FSDP2 needs PyTorch 2.6 or later: {error}") from None

    def wrap(model):
        mesh = init_device_mesh(device.name, (1,))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    with process_group(device):
        return exact(small_trainer(device, wrap).train())


def all_reduce(device, counts):
    """The two kinds of call differ in their counts of elements, which the trace has."""
    with process_group(device):
        trainer, is_right = small_trainer(device), True
        for step in range(STEPS):
            trainer.step()
            blocking = torch.full((counts["blocking"],), float(step)).to(device.name)
            dist.all_reduce(blocking)
            later = torch.full((counts["async"],), float(step)).to(device.name)
            dist.all_reduce(later, async_op=True).wait()
            is_right &= all(bool((each.cpu() == step).all()) for each in (blocking, later))
        trainer.step().item()
        return {"is_right": is_right}


def profiled(device):
    trainer = device_bound_trainer(device)
    trainer.train(WARM_UP_STEPS)
    numbers = range(WARM_UP_STEPS, WARM_UP_STEPS + WARM_UP_STEPS + STEPS)
    work_ns = device.profile(trainer.step, numbers)
    trainer.step().item()  # the hook reads the earlier steps' events here
    # As the profiler starts, the host is not yet ahead, and the device idles between kernels.
    return {"work_ns": [(number, work_ns.get(number, 0)) for number in numbers[WARM_UP_STEPS:]]}


class Batches(torch.utils.data.Dataset):
    """The data stays on the device, as a copy from the host would wait for it."""

    def __init__(self, length, onset, delay_s):
        self.length, self.onset, self.delay_s = length, onset, delay_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index >= self.onset and self.delay_s:
            time.sleep(self.delay_s)
        return index


def faulty(device, steps, onset, loader_share=0, kernel_share=0):
    """The shares are of STEP_MS. A batch is fetched while the device runs the step before it."""
    trainer, loss = device_bound_trainer(device), None
    batches = Batches(steps, onset, loader_share * STEP_MS / 1000)
    for step in torch.utils.data.DataLoader(batches, batch_size=None):
        if loss is not None:
            loss.item()
        extra_ms = kernel_share * STEP_MS if step >= onset else 0
        with trainer.model.register_forward_hook(lambda *_, ms=extra_ms: device.kernel(0.1 + ms)):
            loss = trainer.step()
    loss.item()
    return {}


def stuck(device):
    trainer = device_bound_trainer(device)
    for _ in range(STEPS):
        trainer.step().item()
    write_result({})
    threading.Timer(KILL_AFTER_S, os.kill, (os.getpid(), signal.SIGKILL)).start()
    device.kernel(1000 * STUCK_KERNEL_S)
    trainer.step()
    device.api.synchronize()
    sys.exit("the stuck kernel ended before the job was killed")


def median_step_us(device, trainer, steps):
    """Of several blocks of steps, after one that warms up."""
    times_us = []
    for _ in range(8):
        began_s = time.perf_counter()
        trainer.train(steps)
        device.api.synchronize()
        times_us.append((time.perf_counter() - began_s) * 1e6 / steps)
    return statistics.median(times_us[1:])


def timed(device):
    return {
        "launch-bound": median_step_us(device, launch_bound_trainer(device), 100),
        "device-bound": median_step_us(device, device_bound_trainer(device), 5),
    }


def main():
    request = json.loads(sys.argv[1])
    faulthandler.dump_traceback_later(request["timeout_s"], exit=True)
    try:
        device = DEVICES[request["device"]](request["speeds"])
        write_result(globals()[request["job"]](device, **request["arguments"]))
    except UnavailableError as reason:
        write_result({"unavailable": str(reason)})


if __name__ == "__main__":
    main()
