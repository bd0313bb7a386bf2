"""Turns a seed into a scenario of the job `device`, which runs on the simulated accelerator."""

import random
from dataclasses import replace

from .device_faults import LAUNCHED, OVERLAP
from .faults import INJECTORS
from .scenarios import STRONGEST, DeviceSetup, Fault, Scenario, draw_onset, log_uniform

JOB = "device"
STEPS = 40
WEAKEST = 0.15
LAYOUTS, PLACES = tuple(OVERLAP), tuple(LAUNCHED)
HEALTHY = ("quiet", "hidden-loader", "hidden-gc")
FAULTY = (
    "slower-device",
    "slower-transfers",
    "starving-loader",
    "starving-gc",
    "stuck-kernel",
    "absent-rank",
)
NAMES = (*HEALTHY, *FAULTY)
# Where in a step each strikes, if not at its start.
PLACES_OF = {
    "starving-gc": ("start", "forward"),
    "hidden-gc": ("optimizer",),
    "stuck-kernel": PLACES,
    "absent-rank": PLACES,
}


def _name_of(seed):
    turn, place = divmod(seed, 4)
    return FAULTY[(3 * turn + place - 1) % len(FAULTY)] if place else HEALTHY[turn % len(HEALTHY)]


def _draw_setup(rng, name, world):
    # A step is 60 to 150 tasks. Only a queue that holds more can hide a stall.
    depths = (256, 1024) if name.startswith("hidden") else (48, 256, 1024)
    # After an `item()` every host needs a CPU at once. If four that share two did that in each
    # step, they would really starve their devices, for up to a quarter of it.
    if world > 2:
        item_every = rng.choice((10, 12))
    elif name == "hidden-loader" or rng.random() < 0.3:
        item_every = rng.choice((4, 5, 8, 10))
    else:
        item_every = 1
    return DeviceSetup(
        layout=rng.choice(LAYOUTS),
        spin=rng.random() < 0.5,
        queue_depth=rng.choice(depths) if rng.random() < 0.5 else 0,
        item_every=item_every,
        hccl=rng.random() < 0.5,
        workers=rng.choice((0, 1)),
        place=rng.choice(PLACES_OF.get(name, ("start",))),
    )


def scenario(seed, name=None, strength=None, world=None, ending=None, **setup):
    """What is not given comes from the seed. `setup` takes the fields of `DeviceSetup`."""
    name = name or _name_of(seed)
    if name not in NAMES:
        raise ValueError(f"the job {JOB} has no scenario {name}")
    rng = random.Random(f"{seed} {name} {JOB}")
    drawn_world, drawn_ending = rng.choice((2, 2, 4)), rng.choice(("fail", "killed", "hanging"))
    world = world or drawn_world
    plan = Scenario(
        name,
        seed,
        JOB,
        world,
        STEPS,
        step_s=round(rng.uniform(0.04 if world > 2 else 0.03, 0.05), 4),
        work_share=round(rng.uniform(0.88, 0.95), 3),
        lone_rank=rng.randrange(world),
        warm_up=2,
        ending=ending or drawn_ending,
        hang_s=round(rng.uniform(1.6, 2.4), 2),
        device=replace(_draw_setup(rng, name, world), **setup),
    )
    if name == "quiet":
        return plan

    kind = INJECTORS[name]
    onset = draw_onset(rng, [kind], has_clean_peer=True)
    limits = (WEAKEST, STRONGEST) if kind.cause else (0.25, 0.45)
    strength = strength or log_uniform(rng, *limits)
    ranks = [*range(world)] if name == "slower-transfers" else [plan.lone_rank]
    steps = STEPS
    if kind.cause and kind.course == "sustained":  # strong faults take long
        steps = onset + max(18, round((STEPS - onset) / (1 + strength) ** 0.6))
    return replace(plan, steps=steps, faults=[Fault(name, ranks, onset, strength)])
