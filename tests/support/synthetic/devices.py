"""Simulates a job whose hosts launch kernels and run ahead of their devices."""

from support.synthetic.jobs import MS, Job
from support.synthetic.traces import span


class DeviceJob(Job):
    """A step is ten kernels of 9 ms, each launched in 3 ms, an all-reduce of 5 ms, and a wait."""

    def __init__(self, traces, world=4, spins=False, launch_ms=3):
        super().__init__(traces, world)
        self.spins, self.launch_ms = spins, launch_ms
        self.free = [0] * world
        self.is_watched = True
        self.tasks = 0
        self.ends = []
        self.transfer_ms = 5

    def on_device(self, rank, kind, end, **fields):
        start = max(rank.now, self.free[rank.number])
        if self.is_watched:
            rank.records.append(span(kind, start, end(start), stream_id=2, **fields))
        self.free[rank.number] = end(start)

    def launch(self, rank, ms, **fields):
        rank.work(self.launch_ms)
        self.tasks += 1
        fields = {"name": "MatMul", "task_id": self.tasks, **fields}
        self.on_device(rank, "kernel", lambda start: start + round(ms * MS), **fields)

    def reduce(self, ranks, until=None, **fields):
        until = until or max(*self.free, *(rank.now for rank in ranks)) + self.transfer_ms * MS
        fields = {"name": "hcom_allReduce_", "comm_name": "group", **fields}
        for rank in ranks:
            seq = self.seq + 3 * rank.number  # each began to count at another time
            self.on_device(rank, "communication", lambda _: until, seq=seq, **fields)
        self.seq += 1

    def synchronize(self, rank):
        until = max(rank.now, self.free[rank.number]) + 20_000
        if self.is_watched:
            rank.add("api", rank.now, until, name="aclrtSynchronizeStream")
        if not self.spins:
            rank.add("off_cpu", rank.now, until, state="SLEEPING")
        rank.now = until

    def run_ahead(self, count, depth, faults=None, every=1, kernel_ms=None):
        """Nothing synchronises. A host only waits while `depth` steps are in its queue."""
        for step in range(count):
            for rank in self.ranks:
                if step % every == 0:
                    (faults or {}).get(rank.number, lambda rank: None)(rank)
                if len(self.ends) >= depth and self.ends[-depth] > rank.now:
                    rank.off((self.ends[-depth] - rank.now) / MS)
                for _ in range(10):
                    rank.add("api", rank.now, rank.now + 20_000, name="aclrtLaunchKernel")
                    self.launch(rank, (kernel_ms or {}).get(rank.number, 9))
            self.reduce(self.ranks)
            self.ends.append(self.free[0])
            self.end_step()
        return self

    def unwatch(self, number, until=None):
        rank = self.ranks[number]
        rank.records = [
            record
            for record in rank.records
            if record[0] not in ("kernel", "communication", "api") or (until and record[1] >= until)
        ]
        return self

    def run(self, count, faults=None, after=0, kernel_ms=None):
        """A rank's fault comes after so many of its launches."""
        for _ in range(count):
            for rank in self.ranks:
                for launched in range(10):
                    if launched == after:
                        (faults or {}).get(rank.number, lambda rank: None)(rank)
                    self.launch(rank, (kernel_ms or {}).get(rank.number, 9))
            self.reduce(self.ranks)
            for rank in self.ranks:
                self.synchronize(rank)
            self.end_step()
        return self
