"""Turns a seed into a scenario: a job, and the faults that it will meet."""

import math
import random
from dataclasses import dataclass, field, replace
from typing import Optional

from .faults import INJECTORS

# Each job's shortest and longest step. The guest runs the synthetic job, on an emulated CPU.
JOBS = {"synthetic": (0.03, 0.044), "torch": (0.04, 0.05), "guest": (0.15, 0.2)}
STEPS = 50
WEAKEST, STRONGEST = 0.13, 2.5

# How many of every 70 seeds each scenario gets. Most have the name of their injector.
HEALTHY = {"quiet": 4, "evaluation": 4, "checkpoints": 4, "routine": 4, "neighbour": 6}
FAULTY = {
    "spinner": 2,
    "bursty-spinner": 2,
    "busy-workers": 1,
    "quota": 3,
    "packet-flood": 2,
    "cold-mapping": 2,
    "cold-mapping-in-worker": 2,
    "small-memory": 2,
    "fsync": 2,
    "long-save": 1,  # harmless; moving it would give each seed another scenario
    "large-heap": 3,
    "busy-thread": 3,
    "slow-worker": 2,
    "longer-batches": 3,
    "slow-link": 2,
    "stopped-a-while": 1,
    "stopped-for-good": 1,
    "held-lock": 1,
    "inherited-lock": 1,
    "deadlock": 1,
    "killed": 1,
    "exception": 1,
    "out-of-memory": 1,
    "every-rank": 3,
    "two-faults": 5,
}
GUEST_DECK = ("swapped-heap", "compactor", "swapped-heap", "compactor", "quiet")
NAMES = (*HEALTHY, *FAULTY, "swapped-heap", "compactor")
DECK = [name for name, count in {**HEALTHY, **FAULTY}.items() for _ in range(count)]
random.Random(0).shuffle(DECK)

ON_EVERY_RANK = ("quota", "fsync", "large-heap", "slow-worker", "longer-batches")
IN_PAIRS = (
    "spinner",
    "quota",
    "cold-mapping",
    "fsync",
    "large-heap",
    "busy-thread",
    "slow-worker",
    "longer-batches",
)
SUSTAINED = (*IN_PAIRS, "bursty-spinner", "packet-flood", "small-memory")


@dataclass(frozen=True)
class Fault:
    injector: str
    ranks: list
    onset: int  # a step
    strength: float  # the slowdown that it aims at; the job measures what it got
    every: int = 1  # an injector that works in the rank saves its cost up for this many steps


@dataclass(frozen=True)
class DeviceSetup:
    layout: str
    spin: bool
    queue_depth: int  # 0 is unbounded
    item_every: int  # steps
    hccl: bool
    workers: int  # of the loader
    place: str  # in a step, at which a fault strikes

    def __str__(self):
        words = [self.layout, "hccl" if self.hccl else "nccl", "spin" if self.spin else "sleep"]
        words += [f"queue={self.queue_depth}", f"item={self.item_every}", f"workers={self.workers}"]
        return " ".join([*words, f"at={self.place}"])


@dataclass(frozen=True)
class Scenario:
    name: str
    seed: int
    job: str
    world: int
    steps: int
    step_s: float
    work_share: float  # of a step, on the CPU; the rest is as if on a device
    lone_rank: int  # has a CPU to itself where there are too few for all
    warm_up: int
    evaluations: list = field(default_factory=list)  # the steps that begin with one
    checkpoints: list = field(default_factory=list)
    epochs: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    # How a job that cannot go on ends: its peers "fail" or time out, it is "killed", or it is
    # still "hanging" when the trace does.
    ending: str = "fail"
    hang_s: float = 2.0
    # Of the `parallel` job.
    shards: int = 1
    stages: int = 1
    schedule: str = "gpipe"
    # Of the `device` job, whose `work_share` is that of kernels. The rest is transfers.
    device: Optional[DeviceSetup] = None

    @classmethod
    def from_json(cls, fields):
        faults = [Fault(**f) for f in fields["faults"]]
        device = DeviceSetup(**fields["device"]) if fields.get("device") else None
        return cls(**{**fields, "faults": faults, "device": device})

    @property
    def is_fatal(self):
        return any(INJECTORS[f.injector].course == "fatal" for f in self.faults)

    @property
    def replicas(self):
        return self.world // (self.shards * self.stages)

    def replica_of(self, rank):
        return rank // self.shards % self.replicas

    def stage_of(self, rank):
        return rank // (self.shards * self.replicas)

    def is_plain(self, step):
        pauses = (*self.evaluations, *self.checkpoints, *self.epochs)
        return step > self.warm_up and step not in pauses

    def calibration(self):
        """The same job, short and with nothing wrong."""
        return replace(self, steps=12, warm_up=0, faults=[], **_pauses())


def _pauses(evaluations=(), checkpoints=(), epochs=()):
    return {"evaluations": [*evaluations], "checkpoints": [*checkpoints], "epochs": [*epochs]}


def draw_pauses(rng, name, job, steps):
    def periodic(wanted):
        period = rng.randint(14, 30)
        return range(period, steps - 2, period) if wanted else ()

    def has(scenario):
        return name in (scenario, "routine") or (name not in HEALTHY and rng.random() < 0.15)

    has_epochs = job == "torch" and (name in HEALTHY or rng.random() < 0.3)
    return _pauses(periodic(has("evaluation")), periodic(has("checkpoints")), periodic(has_epochs))


def log_uniform(rng, low, high):
    return round(math.exp(rng.uniform(math.log(low), math.log(high))), 3)


def _draw_injectors(rng, name):
    if name == "two-faults":
        return rng.sample(IN_PAIRS, 2)
    if name == "every-rank":
        return [rng.choice(ON_EVERY_RANK)]
    return [name] if name in INJECTORS else []


def _draw_world(rng, name, job, kinds):
    # A fault that burns CPU time must not share a CPU with an innocent rank, which would then have
    # a true complaint of its own. Only the first victim is sure of that.
    crowded = kinds[1:] if name == "two-faults" else kinds if name == "every-rank" else []
    if job != "synthetic" or any(kind.burns_cpu for kind in crowded):
        return 2
    if crowded or any(kind.needs_peers for kind in kinds):
        return rng.choice((2, 4))
    return rng.choice((1, 2, 2, 4, 4))


def draw_onset(rng, kinds, has_clean_peer):
    """From the start only where the trace then still holds something to compare with."""
    possible = all(
        k.course == "sustained" and k.shows_from_start(has_clean_peer) and k.cause for k in kinds
    )
    return 0 if rng.random() < 0.2 and possible else rng.randint(12, 20)


def scenario(seed, name=None, job=None, strength=None):
    """What is not given comes from the seed. PyTorch's quarter moves on with each round."""
    turn, place = divmod(seed, len(DECK))
    name = name or (GUEST_DECK[seed % len(GUEST_DECK)] if job == "guest" else DECK[place])
    job = job or ("torch" if (place + turn) % 4 == 0 else "synthetic")
    rng = random.Random(f"{seed} {name} {job}")

    injectors = _draw_injectors(rng, name)
    kinds = [INJECTORS[injector] for injector in injectors]
    world = _draw_world(rng, name, job, kinds)
    order = rng.sample(range(world), world)
    strength = strength or log_uniform(rng, WEAKEST, STRONGEST)
    onset = draw_onset(rng, kinds, world > len(kinds) and name != "every-rank")
    faults = [
        Fault(
            injector,
            sorted(order) if name in ("every-rank", "slow-link") else [order[at]],
            onset + at * rng.randint(0, 4),
            round(strength * (rng.uniform(0.8, 1.25) if at else 1), 3),
            rng.choice((1, 1, 1, 2, 4)),
        )
        for at, injector in enumerate(injectors)
    ]

    steps = STEPS
    if kinds and kinds[0].cause and kinds[0].course == "sustained":  # strong faults take long
        steps = onset + max(18, round((STEPS - onset) / (1 + strength) ** 0.6))
    return Scenario(
        name,
        seed,
        job,
        world,
        steps,
        step_s=round(rng.uniform(*JOBS[job]), 4),
        work_share=round(rng.uniform(0.17, 0.22) if world == 4 else rng.uniform(0.3, 0.5), 3),
        lone_rank=order[0],
        warm_up=rng.randint(0, 3),
        faults=faults,
        ending=rng.choice(("fail", "killed", "hanging")),
        hang_s=round(rng.uniform(1.6, 2.4), 2),
        **draw_pauses(rng, name, job, steps),
    )


def live_scenario(seed):
    """100 ms steps, and a slowdown that begins after some seconds and lasts for ten."""
    rng = random.Random(f"{seed} live")
    drawn = scenario(seed, rng.choice(SUSTAINED), "synthetic")
    fault = replace(drawn.faults[0], onset=rng.randint(30, 45), every=1)
    steps = fault.onset + math.ceil(100 / (1 + fault.strength))
    return replace(drawn, step_s=0.1, steps=steps, faults=[fault], **_pauses())
