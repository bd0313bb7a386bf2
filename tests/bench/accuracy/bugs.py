"""Injectors for bugs in a job's own code. Those that communicate need a `parallel` job."""

import random
import time

from .faults import Injector
from .stage import EndOfData, rounds_a_second


class ExtraCollective(Injector, name="extra-collective"):
    """One rank gathers or reduces a metric that the others do not."""

    cause = "collective-mismatch"
    course = "fatal"

    def strike(self):
        import torch
        import torch.distributed as dist

        metric = torch.zeros(3)
        if self.rng.random() < 0.5:
            dist.all_reduce(metric)
        else:
            dist.all_gather([metric.clone() for _ in range(dist.get_world_size())], metric)


class UnevenInputs(Injector, name="uneven-inputs"):
    """One rank runs out of batches, and goes on to the barrier after the loop."""

    cause = "collective-mismatch"
    course = "fatal"

    def strike(self):
        raise EndOfData


class EarlyExit(Injector, name="early-exit"):
    cause = "died"
    course = "fatal"

    def strike(self):
        raise SystemExit(0)


class CrossedSends(Injector, name="crossed-sends"):
    """Two neighbouring stages each send to the other, and neither receives."""

    cause = "deadlock"
    course = "fatal"

    def strike(self):
        import torch
        import torch.distributed as dist

        [peer] = set(self.fault.ranks) - {dist.get_rank()}
        dist.send(torch.zeros(1024), peer, group=self.stage.pipeline_group)


class LongStage(Injector, name="long-stage"):
    """Layers move to one stage from the others."""

    cause = "stage-imbalance"

    def load_factor(self, rank, step):
        others = self.stage.scenario.stages - 1
        moved = min(0.3 + 2 * self.fault.strength, 0.7 * others)
        return 1 + (moved if rank in self.fault.ranks else -moved / others)


class UnequalLengths(Injector, name="unequal-lengths"):
    """Each replica draws its own share of a step's tokens."""

    cause = "load-imbalance"

    def load_factor(self, rank, step):
        scenario = self.stage.scenario
        if step < self.fault.onset:
            return 1
        rng = random.Random(f"{scenario.seed} lengths {step}")
        spread = min(0.25 + self.fault.strength, 1.2)
        lengths = [rng.lognormvariate(0, spread) for _ in range(scenario.replicas)]
        return scenario.replicas * lengths[scenario.replica_of(rank)] / sum(lengths)


class PeriodicLogger(Injector, name="periodic-logger"):
    """Waits for a server's reply in every few steps."""

    cause = "blocked"
    burns_cpu = False

    def each_step(self, age):
        if age % self.fault.every == 0:
            time.sleep(min(self.extra_s * self.fault.every, 0.25))


class GrowingList(Injector, name="growing-list"):
    """Averages all the losses so far in each step."""

    cause = "more-work"
    passes = 50  # or the list would have to be so long that its page faults were the cause

    def prepare(self):
        self.losses = []
        sample = [0.5] * 100_000
        self.speed = rounds_a_second(lambda _: sum(sample), len(sample))

    def each_step(self, age):
        steps = self.stage.scenario.steps - self.fault.onset
        self.losses += [0.5] * round(2 * self.speed * self.extra_s / steps / self.passes)
        self.mean = sum(sum(self.losses) for _ in range(self.passes)) / len(self.losses)
