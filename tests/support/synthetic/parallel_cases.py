"""Turns a seed into a simulated parallel job, its faults, and the truth about what they cost."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np

from support.synthetic.parallel import Fault, Job, Run, Simulator
from support.synthetic.parallel_graph import Graph, Group, Layout
from support.synthetic.parallel_noise import recorded

MS = 10**6
FEWEST_STEPS, MOST_STEPS = 30, 2000
MOST_EVENTS = 100_000  # in all steps together, unless the job has the fewest
WEAKEST, STRONGEST = 0.15, 1.5
QUALIFYING, HARMLESS = 0.10, 0.02

OF_A_HOST = ("cpu-contention", "cpu-throttled", "irq", "page-faults", "swap", "reclaim")
STALLS = (*OF_A_HOST, "compaction", "io-wait", "stopped", "gc", "gil", "dataloader", "blocked")
HEALTHY = ("quiet", "checkpoints", "hidden-stall")
FAULTY = (
    "stall",
    "more-work",
    "host",
    "periodic",
    "rise",
    "two-faults",
    "slow-group",
    "slow-link",
    "long-stage",
    "load-imbalance",
)
# The layouts in which a scenario is possible, where that is not all of them.
NEEDS = {
    "hidden-stall": lambda layout: layout.stages > 2 and layout.micro_batches <= 4,
    "two-faults": lambda layout: layout.world > 2,
    "slow-group": lambda layout: layout.replicas * layout.shards > 1,
    "slow-link": lambda layout: layout.stages > 1,
    "long-stage": lambda layout: layout.micro_batches >= 4 and layout.world > layout.stages,
    "load-imbalance": lambda layout: layout.replicas > 1,
}


def _log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _draw_layout(rng, is_possible, most_ranks):
    while True:
        replicas, stages = rng.choice((1, 2, 2, 3, 4, 4, 8, 16)), rng.choice((1, 1, 1, 2, 4, 4))
        layout = Layout(
            replicas=replicas,
            shards=rng.choice((1, 1, 1, 2, 2, 4)),
            stages=stages,
            experts=rng.choice([1, 1, 1, *(size for size in (2, 4) if replicas % size == 0)]),
            layers=rng.randint(1, 2 if stages > 1 else 6),
            micro_batches=stages * rng.randint(1, 2) if stages > 1 else rng.choice((1, 1, 2)),
            schedule=rng.choice(("gpipe", "1f1b", "1f1b", "interleaved")) if stages > 1 else "1f1b",
            eager_sends=rng.random() < 0.5,
            gradients=rng.choice(("buckets", "buckets", "all-reduce", "sharded")),
            clips=rng.random() < 0.4,
            transfer_share=_log_uniform(rng, 0.02, 0.15),
        )
        if layout.schedule == "interleaved":  # in this order, blocking sends would deadlock
            layout = replace(layout, eager_sends=True)
        if 2 <= layout.world <= most_ranks and is_possible(layout):
            return layout


def _draw_simulator(rng, seed, name, most_ranks, drift):
    layout = _draw_layout(rng, NEEDS.get(name, bool), most_ranks)
    graph = Graph(layout)
    most_steps = min(MOST_STEPS, max(FEWEST_STEPS, MOST_EVENTS // len(graph.shares)))
    on_device = rng.random() < 0.25
    noise = rng.choice(recorded())
    job = Job(
        layout,
        steps=min(most_steps, round(_log_uniform(rng, FEWEST_STEPS, 2 * MOST_STEPS))),
        work_ns=round(_log_uniform(rng, *((100, 5000) if on_device else (5, 1000))) * MS),
        noise=noise if drift is None else replace(noise, drift=drift),
        seed=seed,
        ranks_per_host=rng.choice([size for size in (1, 2, 4, 8) if size < layout.world]),
        on_device=on_device,
        names_groups=rng.random() < 0.5,
        warm_up=rng.randint(1, 3),
    )
    return Simulator(job, graph)


class _Faults:
    """A method for each scenario, which gives its faults before their size is settled."""

    def __init__(self, rng, simulator):
        self.rng, self.job, self.graph = rng, simulator.job, simulator.graph
        self.layout = self.job.layout
        self.later = rng.randint(self.job.steps * 2 // 5, self.job.steps // 2)
        self.onset = rng.choice((0, self.later, self.later))
        self.work = "slow-device" if self.job.on_device else "more-work"
        is_long = self.job.steps * self.job.work_ns > 300_000 * MS  # for a GIL wait every 5 ms
        self.stalls = [cause for cause in STALLS if cause != "gil" or not is_long]

    def on_one_rank(self, cause, spared=(), **more):
        layout = self.layout
        ranks = layout.ranks_of(0) if cause == "dataloader" else range(layout.world)
        rank = self.rng.choice([rank for rank in ranks if rank not in spared])
        # With no equal and no past, work and sleep have nothing to be compared with.
        is_alone = layout.replicas * layout.shards <= 1 + len(spared)
        needs_past = is_alone and cause in (self.work, "blocked")
        return Fault(cause, (rank,), 1, self.later if needs_past else self.onset, **more)

    def quiet(self):
        return []

    def checkpoints(self):
        ranks = self.rng.choice(((0,), tuple(range(self.layout.world))))
        period = self.rng.randint(12, max(12, self.job.steps // 3))
        return [Fault("checkpoint", ranks, self.rng.uniform(3, 10) / period, period, period)]

    def hidden_stall(self):
        """The last stage loses half the time for which it would wait for its first input."""
        layout = self.layout
        size = 0.15 * (layout.stages - 1) / (layout.micro_batches * layout.chunks)
        rank = self.rng.choice(layout.ranks_of(layout.stages - 1))
        return [Fault(self.rng.choice(("blocked", "gc", "io-wait")), (rank,), size, self.onset)]

    def stall(self):
        return [self.on_one_rank(self.rng.choice(self.stalls))]

    def more_work(self):
        return [self.on_one_rank(self.work)]

    def host(self):
        host = self.job.host_of(self.rng.randrange(self.layout.world))
        ranks = tuple(r for r in range(self.layout.world) if self.job.host_of(r) == host)
        return [Fault(self.rng.choice(OF_A_HOST), ranks, 1, self.onset)]

    def periodic(self):
        period = self.rng.randint(3, min(10, self.job.steps // 10))
        return [self.on_one_rank(self.rng.choice(("blocked", "gc", "dataloader")), period=period)]

    def rise(self):
        fault = self.on_one_rank(self.rng.choice((self.work, "gc")), rises=True)
        return [self.rng.choice((fault, replace(fault, ranks=tuple(range(self.layout.world)))))]

    def two_faults(self):
        causes = sorted(self.rng.sample((*self.stalls, self.work), 2), key="dataloader".__ne__)
        first = self.on_one_rank(causes[0])
        return [first, self.on_one_rank(causes[1], first.ranks)]

    def slow_group(self):
        groups = [g for g in self.graph.transfers if isinstance(g, Group) and g.kind != "world"]
        group = self.rng.choice(groups)
        return [Fault("slow-communication", group.ranks, 1, self.later, subject=group)]

    def slow_link(self):
        link = self.rng.choice([key for key in self.graph.transfers if isinstance(key, tuple)])
        return [Fault("slow-communication", link[1:], 1, self.later, subject=link)]

    def long_stage(self):
        ranks = self.layout.ranks_of(self.rng.randrange(self.layout.stages))
        return [Fault("stage-imbalance", tuple(ranks), 1)]

    def load_imbalance(self):
        return [Fault("load-imbalance", tuple(range(self.layout.world)), 1, self.onset)]


def _slowdown(run, clean, faults):
    onset = min(fault.onset for fault in faults)
    return run.elapsed_ns(onset) / clean.elapsed_ns(onset) - 1


def _sized(simulator, clean, fault, strength):
    """The fault, at about the size at which it alone slows the job by `strength`."""
    largest = {"stage-imbalance": 0.6 * (simulator.job.layout.stages - 1), "load-imbalance": 1.5}
    sizes, slowdowns = [0], [0]
    while slowdowns[-1] < strength and sizes[-1] < largest.get(fault.cause, math.inf):
        sizes.append(min(2 * sizes[-1] or strength, largest.get(fault.cause, math.inf)))
        trial = [replace(fault, size=sizes[-1])]
        slowdowns.append(_slowdown(simulator.run(trial), clean, trial))
    return replace(fault, size=float(np.interp(strength, slowdowns, sizes)))


@dataclass
class Case:
    name: str
    faults: list
    run: Run
    clean: Run  # the same job and noise, with no fault

    def truth(self):
        """In the form of a recorded run's. `costNs` is what the job would gain with no fault."""
        job = self.run.job
        slowdown = _slowdown(self.run, self.clean, self.faults) if self.faults else None
        if self.name in FAULTY:
            standing = "faulty" if slowdown >= QUALIFYING else "weak"
        else:
            shows = self.name == "hidden-stall" and slowdown >= HARMLESS
            standing = "disturbed" if shows else "healthy"
        fields = ("cause", "ranks", "onset", "period")
        return {
            "seed": job.seed,
            "scenario": self.name,
            "job": "simulated device" if job.on_device else "simulated host",
            "world": job.layout.world,
            "details": f"{job.layout}, {job.steps} steps with {job.work_ns // MS} ms of work",
            "steps": job.steps,
            "standing": standing,
            "faults": [
                {name: getattr(fault, name) for name in fields} | {"culprits": []}
                for fault in self.faults
                if self.name in FAULTY
            ],
            "slowdown": slowdown,
            "costNs": self.run.elapsed_ns() - self.clean.elapsed_ns(),
        }


def case(seed, names=HEALTHY + FAULTY, strength=None, most_ranks=64, drift=None):
    """The seeds take the scenarios of `names` in turn. `drift` replaces the measured one."""
    name = names[seed % len(names)]
    rng = random.Random(f"{seed} {name}")
    simulator = _draw_simulator(rng, seed, name, most_ranks, drift)
    clean = simulator.run()
    faults = getattr(_Faults(rng, simulator), name.replace("-", "_"))()
    if name in FAULTY:
        strength = strength or _log_uniform(rng, WEAKEST, STRONGEST)
        # A stall of five steps' length would be a hang.
        faults = [_sized(simulator, clean, f, min(strength, 3.5 / f.period)) for f in faults]
    return Case(name, faults, simulator.run(faults) if faults else clean, clean)
