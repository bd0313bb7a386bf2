"""The injectors. Each causes one real stall, and none tells rankscope anything."""

import contextlib
import ctypes
import gc
import itertools
import math
import mmap
import os
import random
import signal
import socket
import statistics
import threading
import time
from pathlib import Path

from . import network
from .stage import FORK, compute, rounds_a_second, set_idle_priority, shared

MIB = 1 << 20
UDP_SEGMENT = 103
LOOPBACK_BROADCAST = ("127.255.255.255", 9000)  # in the job's own network namespace
INJECTORS = {}


def spin_for(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        compute(500)


def spin():
    spin_for(math.inf)


class Injector:
    """Made in the launcher, before the ranks fork. Its hooks run in the rank unless they say."""

    cause = None
    course = "sustained"  # or "once", or "fatal"
    controller = None  # of the cgroup that its ranks run in
    burns_cpu = True
    needs_peers = False
    needs_network = False
    needs_guest = False

    def __init_subclass__(cls, name=None):
        if name:
            INJECTORS[name] = cls

    def __init__(self, stage, fault):
        self.stage = stage
        self.fault = fault
        self.rng = random.Random(stage.scenario.seed)
        self.work_s = stage.scenario.step_s * stage.scenario.work_share
        self.began = ctypes.c_double.from_buffer(shared(ctypes.c_double, 1))
        self.culprits = shared(ctypes.c_int, 16)
        self.cue = FORK.Semaphore(0)
        self.cgroup = stage.cgroups.get(self.controller)
        self.prepare()

    @staticmethod
    def shows_from_start(has_clean_peer):
        return True

    @property
    def extra_s(self):
        """What each step is to lose."""
        return self.fault.strength * self.stage.clean_step_s(self.fault.onset)

    @property
    def stall_s(self):
        """What a single stall is to last: its share of the whole run, within reason."""
        return min(self.extra_s * self.stage.scenario.steps, self.rng.uniform(0.8, 1.5))

    def on_cue(self, action):
        def wait_and_act():
            self.cue.acquire()
            action()

        return wait_and_act

    def visit(self, step):
        if step < self.fault.onset:
            return 0
        if step == self.fault.onset:
            self.began.value = time.monotonic()
            self.strike()
        return self.each_step(step - self.fault.onset) or 0

    def prepare(self):
        """In the launcher."""

    def enter(self):
        """Before the rank registers."""
        if self.cgroup:
            (self.cgroup.path / "cgroup.procs").write_text(f"{os.getpid()}")

    def start(self):
        """After the rank has registered."""

    def strike(self):
        """At the onset."""
        self.cue.release()

    def each_step(self, age):
        """From the onset on. It may return seconds of work to add to the step."""

    def load(self):
        """In the loader's worker, for each batch from the onset on."""

    def load_factor(self, rank, step):
        """In every rank, the fault's or not."""
        return 1


class RepeatedWork(Injector):
    """Repeats `work_once` in the training thread, for as long as the strength allows."""

    remaining_s = 0

    def each_step(self, age):
        if age % self.fault.every == 0:
            self.remaining_s += self.extra_s * self.fault.every
            self.remaining_s -= self.repeat_for(self.remaining_s)

    def repeat_for(self, seconds):
        began = time.monotonic()
        while time.monotonic() < began + seconds:
            self.work_once()
        return time.monotonic() - began


class Neighbour(Injector):
    """Harmful and harmless neighbours draw their names from the same list."""

    def prepare(self):
        name = self.rng.choice(("indexer", "shipper", "exporter", "updater"))
        self.cpu = self.stage.cpu_of(self.fault.ranks[0])

        def live():
            Path("/proc/self/comm").write_text(name)
            self.set_up()
            self.on_cue(self.act)()

        self.pid = self.stage.start_neighbour(live)

    def set_up(self):
        """In the neighbour, before the onset."""

    def act(self):
        """In the neighbour, at the onset."""
        spin()

    def free_cpus(self):
        taken = {self.stage.cpu_of(rank) for rank in range(self.stage.scenario.world)}
        return set(self.stage.cpus) - taken


class HarmlessNeighbour(Neighbour, name="neighbour"):
    def set_up(self):
        if self.free_cpus():
            os.sched_setaffinity(0, self.free_cpus())
        else:
            os.sched_setaffinity(0, {self.cpu})
            set_idle_priority()


class Spinner(Neighbour, name="spinner"):
    cause = "cpu-contention"
    duty = 1

    def set_up(self):
        self.culprits[0] = os.getpid()
        os.sched_setaffinity(0, {self.cpu})
        # Each step of niceness is a factor of 1.25. A rank that wakes is served a little early.
        wanted_s = self.fault.strength * self.stage.scenario.step_s / self.duty + 0.002
        os.nice(-round(math.log(wanted_s / self.work_s, 1.25)))


class BurstySpinner(Spinner, name="bursty-spinner"):
    duty = 0.4  # of the steps, as those that it slows are longer

    def act(self):
        while True:
            spin_for(self.rng.uniform(0.05, 0.2))
            time.sleep(self.rng.uniform(0.05, 0.2))


class BusyWorkers(Injector, name="busy-workers"):
    """The rank's own children, which inherit its one CPU."""

    cause = "cpu-contention"

    def start(self):
        self.count = min(6, math.ceil(self.fault.strength / self.stage.scenario.work_share))
        for at in range(self.count):
            worker = FORK.Process(target=self.on_cue(spin), daemon=True)
            worker.start()
            self.culprits[at] = worker.pid

    def strike(self):
        for _ in range(self.count):
            self.cue.release()


class Quota(Injector, name="quota"):
    cause = "cpu-throttled"
    controller = "cpu"
    burns_cpu = False

    def start(self):
        self.cpu_times = []

    def visit(self, step):
        self.cpu_times.append(time.process_time())
        return super().visit(step)

    def strike(self):
        used = [after - before for before, after in zip(self.cpu_times, self.cpu_times[1:])]
        used_s = statistics.median(used) if used else self.work_s
        clean_s = self.stage.clean_step_s(self.fault.onset)
        cpus = len(self.fault.ranks) * used_s / (clean_s + self.extra_s)
        period_us = self.rng.choice((50_000, 100_000))
        self.cgroup.limit_cpu(max(1000, round(cpus * period_us)), period_us)  # Linux's least


class PacketFlood(Neighbour, name="packet-flood"):
    """Paced datagrams to sockets of its own, whose receive work falls on the rank's CPU.

    One send is split into many segments for each of many sockets, so it costs the sender little.
    """

    cause = "irq"
    needs_network = True
    datagrams = bytes(32 * 64)

    def prepare(self):
        self.sinks = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(24)]
        for sink in self.sinks:
            sink.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sink.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)
            sink.bind(LOOPBACK_BROADCAST)
        self.source = socket.socket(type=socket.SOCK_DGRAM)
        self.source.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        self.source.setsockopt(socket.SOL_UDP, UDP_SEGMENT, 32)
        self.source.connect(LOOPBACK_BROADCAST)
        # Until it is steered, the receive work happens inside the send.
        self.send_s = 1 / rounds_a_second(lambda _: self.source.send(self.datagrams), 1)
        super().prepare()
        network.steer_to(self.cpu, self.stage.folder)

    def set_up(self):
        os.sched_setaffinity(0, set(self.stage.cpus) - {self.cpu} or {self.cpu})

    def act(self):
        wanted_s = 1.5 * self.extra_s  # the sender's own delays thin the flood
        cpu_share = min(0.65, wanted_s / (wanted_s + self.work_s))
        while True:
            self.source.send(self.datagrams)
            time.sleep(self.send_s / cpu_share)


class ColdMapping(RepeatedWork, name="cold-mapping"):
    cause = "page-faults"
    size = 16 * MIB

    def prepare(self):
        self.file = os.open(self.stage.folder / "rows", os.O_CREAT | os.O_RDWR)
        os.write(self.file, b"\1" * self.size)
        os.fsync(self.file)
        self.mapping = mmap.mmap(self.file, self.size, prot=mmap.PROT_READ)
        self.mapping.madvise(mmap.MADV_RANDOM)
        self.offsets = list(range(0, self.size, mmap.PAGESIZE))
        self.rng.shuffle(self.offsets)
        self.evict()

    def evict(self):
        self.mapping.madvise(mmap.MADV_DONTNEED)
        os.posix_fadvise(self.file, 0, 0, os.POSIX_FADV_DONTNEED)
        self.cold = iter(self.offsets)

    def work_once(self):
        if not sum(self.mapping[offset] for offset in itertools.islice(self.cold, 8)):
            self.evict()


class ColdMappingInWorker(ColdMapping, name="cold-mapping-in-worker"):
    def each_step(self, age):
        pass

    def lower_priority(self):
        set_idle_priority()

    def load(self):
        self.lower_priority()  # or it would also take the rank's CPU
        self.repeat_for(0.8 * self.stage.clean_step_s(self.fault.onset) + self.extra_s)


class ColdMappingInNiceWorker(ColdMappingInWorker, name="cold-mapping-in-nice-worker"):
    """For a busy machine, where an idle-priority worker waits for a CPU after each read."""

    def lower_priority(self):
        os.setpriority(os.PRIO_PROCESS, 0, 19)


class SmallMemory(RepeatedWork, name="small-memory"):
    """Writes to a file, in a cgroup with little room for its pages."""

    cause = "reclaim"
    controller = "memory"
    room = 512 << 10
    block = bytes(64 << 10)

    def strike(self):
        self.file = os.open(self.stage.folder / "cache", os.O_CREAT | os.O_RDWR)

    def each_step(self, age):
        self.cgroup.limit_memory(self.cgroup.unreclaimable_bytes() + self.room)
        super().each_step(age)
        self.cgroup.limit_memory(1 << 40)

    def work_once(self):
        os.write(self.file, self.block)


class SwappedHeap(RepeatedWork, name="swapped-heap"):
    """Reads a heap that its cgroup has pushed out. There is room for it to come back."""

    cause = "swap"
    controller = "memory"
    needs_guest = True
    size = 24 * MIB

    def enter(self):
        super().enter()
        self.heap = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
        self.heap.madvise(mmap.MADV_NOHUGEPAGE)
        self.heap.write(b"\1" * self.size)
        self.offsets = itertools.cycle(range(0, self.size, mmap.PAGESIZE))
        # The rest of the process was charged elsewhere, and stays.
        while int((self.cgroup.path / "memory.current").read_text()) > 2 * MIB:
            with contextlib.suppress(BlockingIOError):
                (self.cgroup.path / "memory.reclaim").write_text(f"{self.size}")

    def work_once(self):
        return self.heap[next(self.offsets)]


class Compactor(RepeatedWork, name="compactor"):
    cause = "compaction"
    needs_guest = True

    def enter(self):
        self.switch = os.open("/proc/sys/vm/compact_memory", os.O_WRONLY)

    def work_once(self):
        os.pwrite(self.switch, b"1", 0)


class Fsync(RepeatedWork, name="fsync"):
    cause = "io-wait"
    burns_cpu = False
    block = b"\1" * (64 << 10)

    def enter(self):
        self.file = os.open(self.stage.folder / f"log{os.getpid()}", os.O_CREAT | os.O_RDWR)
        self.work_once()

    def work_once(self):
        os.pwrite(self.file, self.block, 0)
        os.fsync(self.file)


class LongSave(Fsync, name="long-save"):
    """One rank saves while the others wait, which is a pause and no fault."""

    cause = None
    course = "once"
    needs_peers = True
    block = b"\1" * MIB

    def each_step(self, age):
        if age == 0:
            self.stage.in_checkpoint(lambda: self.repeat_for(self.stall_s))


class LargeHeap(RepeatedWork, name="large-heap"):
    cause = "gc"
    lists = 200_000

    def enter(self):
        gc.disable()
        self.heap = [[] for _ in range(self.lists)]
        gc.enable()
        gc.collect()

    def work_once(self):
        gc.collect()


class BusyThread(Injector, name="busy-thread"):
    """Runs Python all the time, or makes one long call a step, as pickling a checkpoint does."""

    cause = "gil"

    def prepare(self):
        self.speed = rounds_a_second(lambda count: sum(range(count)), 100_000)

    def start(self):
        threading.Thread(target=self.work, daemon=True).start()

    def work(self):
        set_idle_priority()  # so that it takes the GIL from the training thread, and not the CPU
        if self.fault.every > 1:
            self.on_cue(spin)()
        device_s = self.stage.scenario.step_s - self.work_s
        while self.cue.acquire():
            sum(range(round(self.speed * (device_s + self.extra_s))))

    def strike(self):
        pass

    def each_step(self, age):
        self.cue.release()


class SlowWorker(Injector, name="slow-worker"):
    cause = "dataloader"
    burns_cpu = False

    def load(self):
        time.sleep(0.8 * self.stage.clean_step_s(self.fault.onset) + self.extra_s)


class LongerBatches(Injector, name="longer-batches"):
    cause = "more-work"

    @staticmethod
    def shows_from_start(has_clean_peer):
        return has_clean_peer

    def each_step(self, age):
        return self.extra_s * self.fault.every if age % self.fault.every == 0 else 0


class SlowLink(Neighbour, name="slow-link"):
    cause = "slow-communication"
    needs_peers = True
    needs_network = True

    @staticmethod
    def shows_from_start(has_clean_peer):
        return False

    def act(self):
        bytes_a_step = network.bytes_sent() / self.fault.onset
        network.limit_rate(bytes_a_step / (self.extra_s * 1.1))


class Signaller(Neighbour):
    def send(self, number):
        os.kill(self.stage.pids[self.fault.ranks[0]], number)

    def act(self):
        time.sleep(self.rng.uniform(0, self.stage.scenario.step_s))
        self.send(self.signal)


class StoppedForGood(Signaller, name="stopped-for-good"):
    cause = "stopped"
    course = "fatal"
    signal = signal.SIGSTOP


class StoppedAWhile(StoppedForGood, name="stopped-a-while"):
    course = "once"

    def act(self):
        super().act()
        time.sleep(self.stall_s)
        self.send(signal.SIGCONT)


class HeldLock(Injector, name="held-lock"):
    cause = "blocked"
    course = "once"

    def strike(self):
        lock = threading.Lock()
        lock.acquire()
        threading.Timer(self.stall_s, lock.release).start()
        lock.acquire()


class Deadlock(Injector, name="deadlock"):
    cause = "blocked"
    course = "fatal"

    def strike(self):
        lock = threading.Lock()
        with lock:
            lock.acquire()


class InheritedLock(Injector, name="inherited-lock"):
    cause = "blocked"
    course = "fatal"

    def start(self):
        self.lock = threading.Lock()
        os.register_at_fork(before=self.lock.acquire, after_in_parent=self.lock.release)

    def load(self):
        self.culprits[0] = os.getpid()
        self.lock.acquire()


class Killed(Signaller, name="killed"):
    cause = "died"
    course = "fatal"
    signal = signal.SIGKILL


class Raises(Injector, name="exception"):
    cause = "died"
    course = "fatal"

    def strike(self):
        raise FloatingPointError("the loss is not finite")


class OutOfMemory(Injector, name="out-of-memory"):
    cause = "died"
    course = "fatal"
    controller = "memory"

    def strike(self):
        Path("/proc/self/oom_score_adj").write_text("1000")  # rather than its worker
        self.cgroup.limit_memory(self.cgroup.unreclaimable_bytes() + 32 * MIB)
        self.heap = [b"\1" * MIB for _ in range(512)]
