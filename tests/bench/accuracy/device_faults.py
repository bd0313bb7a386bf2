"""Injectors for the job `device`. The scenario names the place in a step where each is visited."""

import math
import time

from .faults import Injector, LargeHeap

# About how much of a step's kernels a layout's transfers can overlap.
OVERLAP = {"ddp": 0.45, "fsdp": 0.6, "dtensor": 0, "megatron": 0}
# How much of a step's kernels have been launched at each place.
LAUNCHED = {"start": 0, "forward": 0.17, "backward": 0.7, "optimizer": 1}


def sim():
    import torch

    return torch.sim


class DeviceInjector(Injector):
    burns_cpu = False

    @property
    def setup(self):
        return self.stage.scenario.device

    @property
    def step_s(self):
        return self.stage.scenario.step_s

    @property
    def extra_s(self):
        return self.fault.strength * self.step_s

    @property
    def starving_s(self):
        """A stall of the host in each step that leaves the device idle for about `extra_s`."""
        queued = LAUNCHED[self.setup.place] if self.setup.item_every == 1 else 0.9
        return self.extra_s + queued * self.step_s

    def load_batch(self, step):
        """In the loader's worker, if it has one."""


class SlowerDevice(DeviceInjector, name="slower-device"):
    cause = "slow-device"

    @staticmethod
    def shows_from_start(has_clean_peer):
        return has_clean_peer

    def strike(self):
        sim().configure(scale=1 + self.extra_s / self.work_s)


class SlowerTransfers(DeviceInjector, name="slower-transfers"):
    cause = "slow-communication"

    @staticmethod
    def shows_from_start(has_clean_peer):
        return False

    def strike(self):
        added_s = self.extra_s + OVERLAP[self.setup.layout] * self.work_s
        sim().set_link_scale(1 + added_s / (self.step_s - self.work_s))


class StarvingLoader(DeviceInjector, name="starving-loader"):
    cause = "dataloader"

    def load_batch(self, step):
        if step >= self.fault.onset:  # a worker has a whole step for a batch, and uses a fifth
            time.sleep(self.extra_s + 0.8 * self.step_s if self.setup.workers else self.starving_s)


class HiddenLoader(DeviceInjector, name="hidden-loader"):
    """The host waits for batches while the device has earlier steps to run."""

    def load_batch(self, step):
        follows_item = step % self.setup.item_every == 0
        if step >= self.fault.onset and (self.setup.workers or not follows_item):
            time.sleep(self.extra_s)


class StarvingCollection(DeviceInjector, LargeHeap, name="starving-gc"):
    burns_cpu = True
    lists = 50_000

    def each_step(self, age):
        self.repeat_for(self.starving_s)


class HiddenCollection(StarvingCollection, name="hidden-gc"):
    """It comes when the step's kernels have been launched, and ends before they do."""

    cause = None

    def each_step(self, age):
        self.repeat_for(self.extra_s)


class StuckKernel(DeviceInjector, name="stuck-kernel"):
    cause = "slow-device"
    course = "fatal"

    def strike(self):
        sim().kernel(math.inf)


class AbsentRank(DeviceInjector, name="absent-rank"):
    cause = "blocked"
    course = "fatal"

    def strike(self):
        time.sleep(1e6)
