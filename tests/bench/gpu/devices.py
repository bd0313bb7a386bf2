"""All that differs between a GPU and the simulated device. `api` is shaped like `torch.cuda`."""

import json
import sys
import time
from pathlib import Path

import torch

from . import kineto
from .runner import UnavailableError

STEP_MS = 50  # of the device-bound model
LAYERS = 3
PRODUCTS = 3 * LAYERS - 1  # in its step, as the batch needs no gradient


class Cuda:
    name, backend, compiler, width = "cuda", "nccl", "inductor", 4096

    def __init__(self, speeds):
        if not torch.cuda.is_available():
            built = "sees no CUDA device" if torch.version.cuda else "was built without CUDA"
            raise UnavailableError(f"PyTorch {torch.__version__} in {sys.executable} {built}")
        self.api, self.speeds = torch.cuda, speeds
        torch.cuda.set_device(0)

    def describe(self):
        return f"{torch.cuda.get_device_name(0)}, CUDA {torch.version.cuda}"

    def _time_ms(self, launch):
        """The second of two runs, as the first loads the kernels and raises the clock."""
        for _ in range(2):
            torch.cuda.synchronize()
            began_s = time.perf_counter()
            for _ in range(10):
                launch()
            torch.cuda.synchronize()
        return (time.perf_counter() - began_s) * 1000 / 10

    def measure_speeds(self):
        square, cycles = torch.randn(self.width, self.width, device="cuda"), 20_000_000
        product_ms = self._time_ms(lambda: square @ square)
        rows = self.width * STEP_MS / PRODUCTS / product_ms
        return {
            "rows": 128 * max(1, round(rows / 128)),
            "cycles_per_ms": cycles / self._time_ms(lambda: torch.cuda._sleep(cycles)),
        }

    def prepare_device_bound(self):
        """Returns the rows of a batch with which a step takes about STEP_MS."""
        return self.speeds["rows"]

    def prepare_launch_bound(self):
        pass

    def kernel(self, ms):
        torch.cuda._sleep(int(ms * self.speeds["cycles_per_ms"]))

    def new_graph(self):
        return torch.cuda.CUDAGraph()

    def graphed(self, model, batch):
        return torch.cuda.make_graphed_callables(model, (batch,))

    def profile(self, step, numbers):
        """Runs a step for each number, and returns how long its kernels took."""
        activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities) as profile:
            for number in numbers:
                with torch.profiler.record_function(f"{kineto.STEP_PREFIX}{number}"):
                    step()
            torch.cuda.synchronize()
        profile.export_chrome_trace("kineto.json")
        trace = json.loads(Path("kineto.json").read_text(errors="replace"), strict=False)
        if not any(event.get("cat") == "kernel" for event in trace["traceEvents"]):
            raise UnavailableError("torch.profiler recorded no kernel; CUPTI may be unavailable")
        return kineto.work_ns_by_step(trace["traceEvents"])


class Sim:
    name, backend, compiler, width = "sim", "simccl", "aot_eager", 64
    _ROWS = 32

    def __init__(self, speeds):
        import simdevice  # noqa: F401

        self.api = torch.sim
        torch.sim.set_device(0)
        torch.sim.configure(spin=1, queue_depth=1000)  # as CUDA does

    def describe(self):
        return "the simulated device"

    def measure_speeds(self):
        return {}

    def prepare_device_bound(self):
        flops = PRODUCTS * 2 * self._ROWS * self.width**2
        torch.sim.configure(ns_per_flop=STEP_MS * 1e6 / flops)
        return self._ROWS

    def prepare_launch_bound(self):
        torch.sim.configure(ns_per_flop=0)

    def kernel(self, ms):
        torch.sim.kernel(ms)

    def new_graph(self):
        return torch.sim.Graph()

    def profile(self, step, numbers):
        """The profiler sees no kernel here. It runs since the hook and the verdict notice it."""
        work_ns = {}
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
            for number in numbers:
                before_ns = torch.sim.kernel_ns()
                with torch.profiler.record_function(f"{kineto.STEP_PREFIX}{number}"):
                    step()
                work_ns[number] = torch.sim.kernel_ns() - before_ns
            torch.sim.synchronize()
        return work_ns


DEVICES = {"cuda": Cuda, "sim": Sim}
