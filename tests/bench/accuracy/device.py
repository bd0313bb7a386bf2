"""The job `device`: runs the training loop on the simulated device, with a scenario's faults."""

import collections
import resource
import time

import torch
import torch.distributed as dist

from . import ddp, device_training


class RankHooks(device_training.Hooks):
    """Its clock has the times at which the device ended each step, as the host may be far ahead."""

    def __init__(self, rank):
        self.rank = rank
        self.launched = collections.deque()

    def load(self, step):
        if self.rank.scenario.device.workers:
            time.sleep(self.rank.scenario.step_s * self.rank.rng.uniform(0.1, 0.3))
        for injector in self.rank.injectors:
            injector.load_batch(step)

    def visit(self, step, place):
        if place == self.rank.scenario.device.place:
            for injector in self.rank.injectors:
                injector.visit(step)

    def end_step(self, step, work_ns):
        self.launched.append((step, work_ns, torch.sim.last_task()))
        self.note_completed_steps()

    def note_completed_steps(self):
        stage, number = self.rank.stage, self.rank.number
        while self.launched and self.launched[0][2].end_ns:
            step, work_ns, last_task = self.launched.popleft()
            stage.device_work_ns[number][step] = work_ns
            stage.clocks[number][step + 1] = last_task.end_ns / 1e9


class Job(ddp.Job):
    backend = "simccl"

    def __init__(self):
        torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a watchdog's timeout aborts its rank

    def train(self, rank):
        scenario, setup = rank.scenario, rank.scenario.device
        torch.sim.configure(
            spin=setup.spin,
            queue_depth=setup.queue_depth,
            hccl=setup.hccl,
            drift_ppm=rank.rng.uniform(-50, 50),
            clock_offset_s=rank.rng.uniform(-1e5, 1e5),
            seed=rank.rng.getrandbits(32),
        )
        torch.sim.set_device(rank.number)
        # After a fork, the autograd threads would race to make PyTorch's thread pool anew.
        torch.set_num_threads(1)
        self.init_process_group(rank)
        options = device_training.Options(
            layout=setup.layout,
            steps=scenario.steps,
            work_ms=1e3 * scenario.step_s * scenario.work_share,
            transfer_ms=1e3 * scenario.step_s * (1 - scenario.work_share),
            item_every=setup.item_every,
            workers=setup.workers,
        )
        hooks = RankHooks(rank)
        rank.start()
        device_training.train(options, hooks)
        hooks.note_completed_steps()
        dist.barrier(device_ids=[rank.number])
        dist.destroy_process_group()
