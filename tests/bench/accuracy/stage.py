"""What the processes of one run share: the scenario, the CPUs, and the job's own clock."""

import ctypes
import math
import mmap
import multiprocessing
import os
import random
import statistics
import time
from pathlib import Path

FORK = multiprocessing.get_context("fork")


class EndOfData(Exception):  # noqa: N818 (it is no error)
    """Makes a rank leave its training loop."""


def shared(item, count):
    return (item * count).from_buffer(mmap.mmap(-1, ctypes.sizeof(item) * max(count, 1)))


def compute(rounds):
    total = 0
    for number in range(rounds):
        total += number * number % 7
    return total


def rounds_a_second(work, rounds):
    """Measured once, so that a step is a fixed amount of work however slowly it then runs."""
    times = []
    for _ in range(15):
        began = time.thread_time()
        work(rounds)
        times.append(time.thread_time() - began)
    return rounds / statistics.median(times)


def set_idle_priority():
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


class Stage:
    def __init__(self, scenario, folder, cgroups, calibrated_s):
        self.scenario = scenario
        self.folder = Path(folder)
        self.cgroups = cgroups
        self.calibrated_s = calibrated_s
        self.cpus = sorted(os.sched_getaffinity(0))
        self.pids = shared(ctypes.c_int, scenario.world)
        # For each rank, when it began step 0 and then when it ended each step.
        self.clocks = [shared(ctypes.c_double, scenario.steps + 1) for _ in range(scenario.world)]
        # For each rank, the kernel time of each step that its simulated device has completed.
        self.device_work_ns = [shared(ctypes.c_int64, scenario.steps) for _ in self.clocks]
        self.start_line = FORK.Barrier(scenario.world)
        self.injectors = []
        self.neighbours = []
        # Each job puts here its way to call a function from inside a save.
        self.in_checkpoint = None
        self.pipeline_group = None  # in a rank of a job that has one

    def cpu_of(self, rank):
        scenario = self.scenario
        cpus = random.Random(scenario.seed).sample(self.cpus, len(self.cpus))
        if rank == scenario.lone_rank or len(cpus) == 1:
            return cpus[0]
        others = [r for r in range(scenario.world) if r != scenario.lone_rank]
        return cpus[1 + others.index(rank) % (len(cpus) - 1)]

    def turn_of(self, rank):
        """Ranks that share a CPU use it at different times of the step."""
        return sum(self.cpu_of(other) == self.cpu_of(rank) for other in range(rank))

    def injectors_of(self, rank):
        return [injector for injector in self.injectors if rank in injector.fault.ranks]

    def start_neighbour(self, action):
        """A process that belongs to no rank."""
        process = FORK.Process(target=action)
        process.start()
        self.neighbours.append(process)
        return process.pid

    def clean_step_s(self, onset):
        if self.calibrated_s:
            return self.calibrated_s
        clock = self.clocks[0]
        return statistics.median(clock[s + 1] - clock[s] for s in range(1, min(onset, 12) - 1))


class Rank:
    """One rank's part in the scenario, which is the same for every job."""

    def __init__(self, stage, number):
        self.stage = stage
        self.scenario = stage.scenario
        self.number = number
        self.injectors = stage.injectors_of(number)
        self.rng = random.Random(f"{self.scenario.seed} {number}")
        self.work_s = self.scenario.step_s * self.scenario.work_share
        self.device_s = self.scenario.step_s - self.work_s

    def enter(self):
        """Before the rank registers."""
        self.stage.pids[self.number] = os.getpid()
        os.sched_setaffinity(0, {self.stage.cpu_of(self.number)})
        for injector in self.injectors:
            injector.enter()
        self.stage.start_line.wait()

    def start(self):
        """After the rank has registered, and before its loader forks."""
        for injector in self.injectors:
            injector.start()
        self.stage.clocks[self.number][0] = time.monotonic()

    def begin_work(self, step):
        """Lets the faults strike, and returns how many seconds' worth of work the step has."""
        work_s = self.work_s * self.rng.gauss(1, 0.04)
        if step < self.scenario.warm_up:
            work_s *= 1 + 3 / (step + 1)
        return work_s + sum(injector.visit(step) for injector in self.injectors)

    def load_factor(self, step):
        """The rank's share of the step's work and device time, where 1 is an even one."""
        return math.prod(each.load_factor(self.number, step) for each in self.stage.injectors)

    def device_time_s(self):
        return self.device_s * self.rng.gauss(1, 0.015)

    def load(self):
        """In the loader's worker, for each batch."""
        time.sleep(self.scenario.step_s * random.uniform(0.1, 0.3))
        for injector in self.injectors:
            if injector.began.value:
                injector.load()

    def pause_steps(self, step):
        """How many steps long a pause is, alike on every rank."""
        return random.Random(f"{self.scenario.seed} pause {step}").randint(2, 7)

    def end_step(self, step):
        self.stage.clocks[self.number][step + 1] = time.monotonic()

    @property
    def timeout_s(self):
        times_out = self.scenario.is_fatal and self.scenario.ending == "fail"
        return self.scenario.hang_s if times_out else 120
