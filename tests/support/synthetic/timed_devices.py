"""Simulates a job whose devices are known only by timing events, as the PyTorch hook gives them."""

from support.synthetic.jobs import MS, Job
from support.synthetic.traces import span

AUTOGRAD, LAUNCH_THREAD = 1, 2  # their thread ids, after the rank's pid


class Stream:
    """The work's stream of one rank."""

    def __init__(self, rank):
        self.rank = rank
        self.free = self.marked = rank.now
        self.untimed = 0
        self.has_kernel_records = False

    def launch(self, ms, launch_ms=0.1):
        self.rank.work(launch_ms)
        start = max(self.free, self.rank.now)
        self.free = start + round(ms * MS)
        if self.has_kernel_records:
            self.rank.records.append(span("kernel", start, self.free, name="MatMul"))

    def add(self, name, end, **fields):
        fields = {"name": name, "domain": "stream", "source_kind": "DEVICE", **fields}
        self.rank.records.append(span("marker", self.marked, end, **fields))

    def mark(self, name, count=0):
        self.free = max(self.free, self.rank.now, self.marked + 1)
        self.add(name, self.free, queued_ns=self.free - self.rank.now, count=count + self.untimed)
        self.marked, self.untimed = self.free, 0

    def stand(self, name, until, **fields):
        """The hook last found the span unfinished at `until`."""
        queued_ns = until - max(self.marked, self.rank.now)
        self.add(name, until, unfinished=True, queued_ns=queued_ns, count=self.untimed, **fields)


class TimedJob(Job):
    """A step is a batch, 4 layers of 20 ms that each end in an all-reduce of 1 ms, and an optimizer
    of 4 ms. Hosts spin for their devices after each step, or else stay `ahead` by so many."""

    def __init__(self, traces, world=4, ahead=0, times_collectives=True):
        super().__init__(traces, world)
        self.streams = [Stream(rank) for rank in self.ranks]
        self.ahead, self.times_collectives = ahead, times_collectives
        self.speeds, self.transfer_ms = {}, 1
        self.ends = []

    def call(self, stream, start, end, **fields):
        rank = stream.rank
        call = {"name": "all_reduce", "comm_name": "tp", "seq": self.seq}
        rank.spend("communication", 0.02, **call)
        if self.times_collectives and start:
            rank.records.append(
                span("communication", start, end, asynchronous=True, **call, **fields)
            )

    def reduce(self):
        for stream in self.streams if self.times_collectives else ():
            stream.mark("forward")
        end = max(max(s.free, s.rank.now) for s in self.streams) + round(self.transfer_ms * MS)
        for stream in self.streams:
            self.call(stream, stream.free, end)
            stream.free = end
            if self.times_collectives:
                stream.mark("wait")
            else:
                stream.untimed += 1
        self.seq += 1

    def launch_layer(self, faults, place):
        for stream in self.streams:
            stream.launch(10 * self.speeds.get(stream.rank.number, 1))
            faults.get((stream.rank.number, place), lambda rank: None)(stream.rank)
            stream.launch(10 * self.speeds.get(stream.rank.number, 1))

    def begin_step(self, faults):
        for stream in self.streams:
            stream.mark("other")
            with stream.rank.range("next", "dataloader"):
                stream.rank.work(0.1)
                faults.get((stream.rank.number, "loader"), lambda rank: None)(stream.rank)
            stream.mark("other")

    def run(self, count, faults=None):
        """`faults` are by rank and place, which is "loader" or the number of a layer."""
        for _ in range(count):
            self.begin_step(faults or {})
            began = [rank.now for rank in self.ranks]
            for layer in range(4):
                self.launch_layer(faults or {}, layer)
                self.reduce()
            for stream, start in zip(self.streams, began):
                stream.rank.add("marker", start, stream.rank.now, name="forward", domain="phase")
                stream.mark("forward")
                stream.launch(4 * self.speeds.get(stream.rank.number, 1))
                stream.mark("optimizer")
                stream.rank.work(0.01)
            self.end_step()
            self.ends.append([stream.free for stream in self.streams])
            if len(self.ends) > self.ahead:
                for rank, end in zip(self.ranks, self.ends[-1 - self.ahead]):
                    rank.now = max(rank.now, end)
        return self

    def hang(self, stuck=(), absent=(), queued=3):
        """The hosts queue so many all-reduces, or fewer if `stuck`, and spin for five seconds."""
        self.begin_step({})
        until = max(stream.free for stream in self.streams) + 5000 * MS
        first = self.seq
        for stream in self.streams:
            rank = stream.rank
            stream.launch(20)
            if rank.number in absent:
                rank.off((until - rank.now) / MS, unfinished=True, on_timer=True)
                stream.add("forward", until, unfinished=True)
                rank.end_step(self.step, unfinished=True)
                continue
            waits = self.times_collectives and rank.number not in stuck
            if waits:
                stream.mark("forward")
            # Rank 0's queue fills first, so its host is the one that is behind.
            for self.seq in range(first, first + (queued if rank.number else 1)):
                self.call(
                    stream, waits and self.seq == first and stream.free, until, unfinished=True
                )
                stream.untimed += not self.times_collectives
            stream.stand("wait" if waits else "forward", until)
            rank.now = until
            rank.end_step(self.step, unfinished=True)
        return self

    def evaluate(self, number, ms):
        stream = self.streams[number]
        stream.mark("other")
        with stream.rank.range("evaluate"):
            stream.launch(ms)
        stream.mark("evaluate")
        return self

    def drain(self, left_ms):
        """The hosts spin, and the trace ends so long before their devices do."""
        until = max(stream.free for stream in self.streams) - left_ms * MS
        for rank in self.ranks:
            rank.records = [record for record in rank.records if record[2] <= until]
            rank.now = until
            rank.end_step(self.step, unfinished=True)
        return self

    def unwatch(self, numbers=None):
        """As when the hook has had to stop at once."""
        for rank in self.ranks:
            if numbers and rank.number not in numbers:
                continue
            rank.records = [
                r for r in rank.records if r[3].get("domain") != "stream" and "pid" in r[3]
            ]
            stream = Stream(rank)
            stream.marked = MS
            stream.add("unwatched", rank.now, unfinished=True)
        return self
