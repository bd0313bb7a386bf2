"""Turns a seed into a scenario of the `parallel` job: its groups, and a fault or a bug."""

import random
from dataclasses import replace

from . import bugs, scenarios  # noqa: F401 (`bugs` adds its injectors)
from .faults import INJECTORS
from .scenarios import (
    IN_PAIRS,
    STRONGEST,
    WEAKEST,
    Fault,
    Scenario,
    draw_onset,
    draw_pauses,
    log_uniform,
)

FIRST_SEED = 100_000  # lower seeds have the other jobs, unless a job or a scenario is asked for
# Each job's layouts, as (ranks, tensor shards, stages).
JOBS = {
    "data": ((2, 1, 1), (4, 1, 1)),
    "tensor": ((2, 2, 1), (4, 4, 1), (4, 2, 1)),
    "pipeline": ((2, 1, 2), (4, 1, 4), (4, 1, 2), (4, 2, 2)),
    "fsdp": ((2, 1, 1), (4, 1, 1)),
}

# How many of every 50 seeds each scenario gets.
HEALTHY = {"quiet": 4, "routine": 3, "neighbour": 1, "long": 4}
BUGS = {
    "extra-collective": 3,
    "uneven-inputs": 2,
    "crossed-sends": 2,
    "early-exit": 2,
    "long-stage": 3,
    "unequal-lengths": 3,
    "periodic-logger": 2,
    "growing-list": 2,
}
FAULTS = {
    **dict.fromkeys(IN_PAIRS, 1),
    "spinner": 2,
    "longer-batches": 2,
    "stopped-a-while": 1,
    "stopped-for-good": 1,
    "deadlock": 1,
    "killed": 1,
    "exception": 1,
    "two-faults": 4,
}
DECK = [name for name, count in {**HEALTHY, **BUGS, **FAULTS}.items() for _ in range(count)]
random.Random(0).shuffle(DECK)
NAMES = (*scenarios.NAMES, "long", *BUGS)


def _has_one_group(plan):
    return plan.stages == 1 and plan.shards in (1, plan.world)


# The layouts in which a scenario is possible, where that is not all of them. What burns the CPU
# time of several ranks needs a CPU for each.
NEEDS = {
    "long": lambda plan: plan.world == 2,
    "two-faults": lambda plan: plan.world == 2,
    "growing-list": lambda plan: plan.world == 2,
    "extra-collective": _has_one_group,
    "uneven-inputs": _has_one_group,
    "crossed-sends": lambda plan: plan.stages > 1,
    "long-stage": lambda plan: plan.stages > 1,
    "unequal-lengths": lambda plan: plan.replicas > 1,
}


def _possible_jobs(seed, name, job):
    plans = [
        Scenario(name, seed, kind, world, 0, 0, 0, 0, 0, shards=shards, stages=stages)
        for kind, layouts in JOBS.items()
        for world, shards, stages in layouts
        if job in (None, kind)
    ]
    return list(filter(NEEDS.get(name, bool), plans))


def _draw_job(rng, seed, name, job):
    possible = _possible_jobs(seed, name, job)
    if not possible:
        raise ValueError(f"the job {job} cannot have the scenario {name}")
    plan = rng.choice(possible)
    # Three of four ranks may share a CPU. With more work they would really hold each other up.
    is_crowded = plan.world == 4
    # Sleep stands for the device's work, and counts as waiting while one of 1F1B's sends is open.
    is_sleep_compared = is_crowded and name in ("long-stage", "unequal-lengths")
    return replace(
        plan,
        steps=30 if is_crowded else 40,
        step_s=round(rng.uniform(0.07, 0.09) if is_crowded else rng.uniform(0.035, 0.045), 4),
        work_share=round(rng.uniform(0.02, 0.03) if is_crowded else rng.uniform(0.3, 0.5), 3),
        lone_rank=rng.randrange(plan.world),
        warm_up=rng.randint(0, 3),
        ending=rng.choice(("fail", "killed", "hanging")),
        hang_s=round(rng.uniform(1.6, 2.4), 2),
        schedule="gpipe" if is_sleep_compared else rng.choice(("gpipe", "1f1b")),
    )


def _ranks(plan, injector, rank):
    everyone = range(plan.world)
    if injector in ("unequal-lengths", "growing-list"):
        return [*everyone]
    if injector == "long-stage":
        return [other for other in everyone if plan.stage_of(other) == plan.stage_of(rank)]
    if injector == "crossed-sends":
        stride = plan.world // plan.stages
        return [rank - stride, rank] if rank >= stride else [rank, rank + stride]
    return [rank]


def _draw_faults(rng, plan):
    if plan.name == "two-faults":
        injectors = rng.sample(IN_PAIRS, 2)
    else:
        injectors = [plan.name] if plan.name in INJECTORS else []
    kinds = [INJECTORS[injector] for injector in injectors]
    onset = draw_onset(rng, kinds, plan.world // plan.stages > len(kinds))
    if plan.name in ("long-stage", "growing-list"):
        onset = 0
    strength = log_uniform(rng, WEAKEST, STRONGEST)
    every = rng.randint(4, 8) if plan.name == "periodic-logger" else 1
    victims = (plan.lone_rank, (plan.lone_rank + 1) % plan.world)
    return [
        Fault(injector, _ranks(plan, injector, rank), onset, strength, every)
        for injector, rank in zip(injectors, victims)
    ]


def scenario(seed, name=None, job=None):
    """Any seed's scenario. It raises ValueError if the job cannot have the one that is named."""
    is_asked_for = job in JOBS or (name and name not in scenarios.NAMES)
    if not is_asked_for and (job or seed < FIRST_SEED):
        return scenarios.scenario(seed, name, job)
    if name and name not in DECK:
        raise ValueError(f"the jobs with groups have no scenario {name}")
    if not name:
        deck = [name for name in DECK if _possible_jobs(seed, name, job)]
        name = deck[seed % len(deck)]
    rng = random.Random(f"{seed} {name} parallel")
    plan = _draw_job(rng, seed, name, job)
    if name == "long":
        step_s = round(rng.uniform(0.001, 0.003), 4)
        return replace(plan, steps=rng.randint(2000, 2500), step_s=step_s, work_share=1)

    faults = _draw_faults(rng, plan)
    steps = plan.steps
    is_lasting = name in (*IN_PAIRS, "two-faults", "long-stage", "growing-list")
    if name in ("periodic-logger", "unequal-lengths"):  # a pattern takes longer to show
        steps = faults[0].onset + 36
    elif is_lasting:  # its steps may be long
        steps = max(24, faults[0].onset + 18)
    pauses = draw_pauses(rng, name, plan.job, steps)
    return replace(plan, steps=steps, faults=faults, **pauses)
