"""Simulates a synchronous job, so that what it lost, and to whom, is known exactly."""

import contextlib

from support.synthetic.traces import EPOCH, span

MS = 1_000_000


class Rank:
    """Each call adds to the training thread's time. Lengths are in milliseconds."""

    def __init__(self, number):
        self.number = number
        self.pid = 100 * (number + 1)
        self.now = self.step_began = MS
        self.records = []

    def add(self, kind, start, end, **fields):
        ids = {} if kind in ("gap", "kernel") else {"pid": self.pid, "tid": self.pid}
        self.records.append(span(kind, start, end, **{**ids, **fields}))

    def work(self, ms):
        self.now += round(ms * MS)

    def spend(self, kind, ms, **fields):
        start = self.now
        self.work(ms)
        self.add(kind, start, self.now, **fields)

    def off(self, ms, state="SLEEPING", **fields):
        self.spend("off_cpu", ms, state=state, comm="python", **fields)

    def preempted(self, ms, pid=9, comm="spinner"):
        ns = round(ms * MS)
        self.off(ms, "PREEMPTED", run_delay_ns=ns, cpu=12, holders=[(pid, comm, ns)])

    def throttled(self, ms):
        self.off(ms, "THROTTLED", throttled_ns=round(ms * MS))

    def stall(self, kind, ms):
        self.spend(kind, ms, own_ns=round(ms * MS))

    @contextlib.contextmanager
    def range(self, name, domain="phase", **fields):
        start = self.now
        yield
        self.add("marker", start, self.now, name=name, domain=domain, **fields)

    def all_reduce(self, until, seq, spins=False, comm_name="dp", name="all_reduce", **fields):
        self.add(
            "communication",
            self.now,
            until,
            name=name,
            comm_name=comm_name,
            seq=seq,
            **fields,
        )
        if not spins:
            self.add("off_cpu", self.now, until, state="SLEEPING", **fields)
        self.now = until

    def end_step(self, number, **fields):
        self.add(
            "marker", self.step_began, self.now, name="step", domain="step", id=number, **fields
        )
        self.step_began = self.now

    def exit(self, **how):
        self.records.append(span("exit", self.now, self.now, **{"pid": self.pid, **how}))


def collects(ms):
    def fault(rank):
        with rank.range("generation 0", "gc"):
            rank.work(ms)

    return fault


class Job:
    """A step is 99 ms of work and an all-reduce that takes 1 ms once all have come."""

    def __init__(self, traces, world=4):
        self.traces = traces
        self.ranks = [Rank(number) for number in range(world)]
        self.step = self.seq = 0

    def all_reduce(self, transfer_ms=1, **fields):
        until = max(rank.now for rank in self.ranks) + round(transfer_ms * MS)
        for rank in self.ranks:
            rank.all_reduce(until, self.seq, **fields)
        self.seq += 1

    def end_step(self):
        for rank in self.ranks:
            rank.end_step(self.step)
        self.step += 1

    def run(self, count, faults=None, **collective):
        """`faults` has what some ranks do besides their work, by rank."""
        for _ in range(count):
            for rank in self.ranks:
                with rank.range("forward"):
                    rank.work(99)
                (faults or {}).get(rank.number, lambda rank: None)(rank)
            self.all_reduce(**collective)
            self.end_step()
        return self

    def everyone(self, fault):
        return dict.fromkeys(range(len(self.ranks)), fault)

    def chunks(self, skews=None, only=None, **trainer):
        for rank in self.ranks:
            skew = (skews or {}).get(rank.number, 0)
            records = [(kind, a + skew, b + skew, fields) for kind, a, b, fields in rank.records]
            host = f"n{rank.number}" if skews else "n1"
            who = {
                "rank": rank.number,
                "pid": rank.pid,
                "world_size": len(self.ranks),
                "host": host,
            }
            if only is None or rank.number in only:
                yield self.traces.chunk(records, **{**who, **trainer})

    def write(self, **options):
        return self.traces.write(*self.chunks(**options))

    def window(self, start_ms, end_ms, only=None):
        """Writes the trace that a monitor would give of that time."""
        start, end = start_ms * MS, end_ms * MS
        since = dict.fromkeys(("scheduler_since_unix_ns", "memory_since_unix_ns"), EPOCH + start)
        chunks = []
        for rank in self.ranks:
            records = [
                (kind, a, min(b, end), {**fields, "unfinished": b > end})
                for kind, a, b, fields in rank.records
                if b > start and a < end
            ]
            who = {"rank": rank.number, "pid": rank.pid, "world_size": len(self.ranks)}
            if only is None or rank.number in only:
                chunks.append(self.traces.chunk(records, **who, **since))
        return self.traces.write(*chunks)


def waits_for_the_gil(rank):
    for _ in range(4):
        rank.add(
            "off_cpu", rank.now - MS, rank.now, tid=rank.pid + 1, comm="saver", state="SLEEPING"
        )
        rank.off(5, on_lock=True)
