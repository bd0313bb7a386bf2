"""Simulates a job with data, tensor, pipeline and expert groups, with real noise and known faults.

`parallel_cases` draws a job and its faults from a seed, `parallel_graph` orders a step's events,
`parallel_noise` varies their lengths, and `parallel_trace` writes the records. The noise depends on
the seed alone, so a run without a fault gives that fault's true cost.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from support.synthetic.parallel_graph import Graph, Layout
from support.synthetic.parallel_noise import Noise
from support.synthetic.parallel_trace import STALLS

# These strike once, at the start of a step. The other causes are spread over its work.
BETWEEN_PASSES = ("io-wait", "stopped", "gc", "gil", "blocked", "checkpoint")


@dataclass(frozen=True)
class Job:
    layout: Layout
    steps: int
    work_ns: int  # of one rank in one step
    noise: Noise
    seed: int = 0
    ranks_per_host: int = 8
    on_device: bool = False  # work and transfers are a device's records
    names_groups: bool = False  # the trace has Group records, and peers
    warm_up: int = 1  # slow steps at the start

    def host_of(self, rank):
        return rank // self.ranks_per_host


@dataclass(frozen=True)
class Fault:
    """Takes `size` times a rank's work from each of `ranks`, in the mean step from `onset` on.

    For `stage-imbalance` that work moves to `ranks` from the others. For `load-imbalance`, `size`
    is the standard deviation of the logarithm of each replica's share of a step's work.
    """

    cause: str
    ranks: tuple
    size: float
    onset: int = 0
    period: int = 1  # it saves its cost up for this many steps
    rises: bool = False  # in a straight line from nothing
    subject: object = None  # of `slow-communication`: a key of `Graph.transfers`

    def course(self, steps):
        ages = np.arange(steps) - self.onset
        sizes = self.size * self.period * ((ages >= 0) & (ages % self.period == 0))
        return sizes * 2 * ages / (steps - self.onset) if self.rises else sizes


@dataclass
class Run:
    job: Job
    graph: Graph
    times: np.ndarray  # by event and step
    stalls: list  # by rank: (cause, event, its length in each step)

    def elapsed_ns(self, first_step=0):
        """From the start of that step to the end of the job."""
        ends = self.times[[program.now for program in self.graph.programs]].max(axis=0)
        return int(ends[-1] - (ends[first_step - 1] if first_step else 0))


class Simulator:
    def __init__(self, job, graph=None):
        self.job = job
        self.graph = graph or Graph(job.layout)
        self.work = [[ended for _, ended in program.work] for program in self.graph.programs]
        self.shares = np.array(self.graph.shares)
        self.queueing = defaultdict(list)  # stalls, as in `Run`
        self.healthy = self._healthy_lengths()

    def _healthy_lengths(self):
        job = self.job
        rng = np.random.default_rng([job.seed, 1])
        lengths = np.repeat(self.shares[:, None] * job.work_ns, job.steps, axis=1)
        speeds = job.noise.work(rng, job.layout.world, job.steps, job.work_ns / 1e9)
        speeds[:, : job.warm_up] *= 1 + 3 / np.arange(1, job.warm_up + 1)
        for events, speed in zip(self.work, speeds):
            lengths[events] *= speed
        for events in self.graph.transfers.values():
            lengths[events] *= job.noise.transfers(rng, job.steps, job.work_ns / 1e9)
        if not job.on_device:  # the backend's threads take the rank's CPU late in backward
            waits = job.noise.queueing(rng, job.layout.world, job.steps, job.work_ns / 1e9)
            for rank, wait in enumerate((waits * job.work_ns).astype(np.int64)):
                lengths[self.work[rank][-2]] += wait
                self.queueing[rank].append(("own-threads", self.work[rank][-2], wait))
        return lengths

    def _spread(self, events, lengths):
        shares = self.shares[events] if events[1:] else np.ones(1)
        return np.outer(shares / shares.sum(), lengths)

    def _scale_passes(self, lengths, rank, factors):
        """The optimizer's work and the waits for a CPU stay as they are."""
        lengths[self.work[rank][:-1]] *= factors
        for _, event, wait in self.queueing[rank]:
            lengths[event] += wait * (1 - factors)

    def _unbalance_load(self, lengths, fault):
        layout, steps = self.job.layout, self.job.steps
        rng = np.random.default_rng([self.job.seed, 2])
        loads = rng.lognormal(0, fault.size, (layout.replicas, steps))
        loads /= loads.mean(axis=0)
        loads[:, : fault.onset] = 1
        for rank in range(layout.world):
            self._scale_passes(lengths, rank, loads[rank // layout.shards % layout.replicas])

    def _unbalance_stages(self, lengths, fault):
        given = fault.size * len(fault.ranks) / (self.job.layout.world - len(fault.ranks))
        for rank in range(self.job.layout.world):
            self._scale_passes(lengths, rank, 1 + (fault.size if rank in fault.ranks else -given))

    def _delay(self, lengths, stalls, fault):
        extra = fault.course(self.job.steps) * self.job.work_ns
        if fault.subject:
            events = self.graph.transfers[fault.subject]
            lengths[events] += self._spread(events, extra)
            return
        for rank in fault.ranks:
            program = self.graph.programs[rank]
            if fault.cause == "dataloader":
                events = [program.loading]
            else:
                events = [program.between] if fault.cause in BETWEEN_PASSES else self.work[rank]
            parts = self._spread(events, extra).astype(np.int64)
            lengths[events] += parts
            if fault.cause in STALLS:
                stalls[rank] += ((fault.cause, *pair) for pair in zip(events, parts))

    def run(self, faults=()):
        lengths = self.healthy.copy()
        stalls = [list(self.queueing[rank]) for rank in range(self.job.layout.world)]
        for fault in faults:
            if fault.cause == "load-imbalance":
                self._unbalance_load(lengths, fault)
            elif fault.cause == "stage-imbalance":
                self._unbalance_stages(lengths, fault)
            else:
                self._delay(lengths, stalls, fault)
        return Run(self.job, self.graph, self.graph.run(lengths.astype(np.int64)), stalls)
