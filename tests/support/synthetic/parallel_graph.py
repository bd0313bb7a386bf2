"""One step of a parallel job as a graph of events, and the records that each rank makes of them.

An event happens when all that it depends on have, plus its own length. Every step has the same
graph, so all steps are simulated at once, as the columns of one array.
"""

import contextlib
import graphlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

# Lengths, as shares of the work that one rank does in a step.
FORWARD, BACKWARD, OPTIMIZER, LOADING, CALL = 0.3, 0.6, 0.09, 0.01, 0.0002


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered as in Megatron: first by tensor shard, then by replica, then by stage."""

    replicas: int = 2
    shards: int = 1
    stages: int = 1
    experts: int = 1  # the replicas in one expert group
    layers: int = 2
    micro_batches: int = 1
    schedule: str = "1f1b"  # or "gpipe", or "interleaved" with two model chunks a stage
    eager_sends: bool = False  # a send waits for its transfer, but not for its receive
    gradients: str = "buckets"  # overlapped with backward; or "all-reduce", or "sharded"
    clips: bool = False  # all ranks reduce the gradients' norm
    transfer_share: float = 0.05  # of a rank's work, for each kind of group

    @property
    def world(self):
        return self.replicas * self.shards * self.stages

    @property
    def chunks(self):
        return 2 if self.schedule == "interleaved" else 1

    def stage_of(self, rank):
        return rank // (self.replicas * self.shards)

    def ranks_of(self, stage):
        return [rank for rank in range(self.world) if self.stage_of(rank) == stage]

    def passes(self, stage):
        """A stage's passes in order, each as (is_forward, micro-batch, chunk)."""
        count, later = self.micro_batches, self.stages - stage - 1
        if self.schedule == "interleaved":
            order = [
                (first + batch, chunk)
                for first in range(0, count, self.stages)
                for chunk in (0, 1)
                for batch in range(self.stages)
            ]
            ahead = 2 * later + self.stages
        else:
            order = [(batch, 0) for batch in range(count)]
            ahead = count if self.schedule == "gpipe" else later
        forward = [(True, batch, chunk) for batch, chunk in order]
        backward = [(False, batch, self.chunks - 1 - chunk) for batch, chunk in order]
        steady = [one for pair in zip(forward[ahead:], backward) for one in pair]
        return forward[:ahead] + steady + backward[len(steady) // 2 :]

    def __str__(self):
        sizes = {"dp": self.replicas, "tp": self.shards, "pp": self.stages, "ep": self.experts}
        words = [f"{name}{size}" for name, size in sizes.items() if size > 1]
        if self.stages > 1:
            words += [self.schedule, "eager" if self.eager_sends else "blocking"]
        return " ".join(words + [self.gradients] * (self.replicas > 1))


@dataclass(frozen=True)
class Group:
    kind: str  # "dp", "tp", "pp", "ep" or "world"
    name: str
    ranks: tuple


@dataclass
class Call:
    """A rank's part in a collective, or its end of a message."""

    name: str
    comm_name: str
    index: int  # among the step's calls of that communicator
    begun: int
    transfer: int
    ended: int = 0
    is_async: bool = False
    peer: object = None


@dataclass
class Program:
    """The events of one rank's step. Pairs are the events at which something begins and ends."""

    start: int
    now: int
    loading: int = 0  # the event that ends the wait for a batch
    between: int = 0  # the one after it, which is outside every range
    work: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    ranges: list = field(default_factory=list)  # (name, domain, begun, ended)
    calls: list = field(default_factory=list)
    groups: list = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)  # its calls in a step, by communicator


class Graph:
    def __init__(self, layout):
        self.layout = layout
        self.after, self.shares = [], []  # for each event
        self.groups = {}
        self.transfers = defaultdict(list)  # events, by a group or by a link's (group, low, high)
        self._shared = {}
        self.programs = [_Builder(self, rank).build() for rank in range(layout.world)]
        order = graphlib.TopologicalSorter(dict(enumerate(self.after))).static_order()
        self._order = [(event, *self.after[event]) for event in order if self.after[event]]

    def event(self, share, *after):
        self.after.append(list(after))
        self.shares.append(share)
        return len(self.after) - 1

    def transfer(self, comm_name, index, share, subject):
        """The event that ends an operation, which its members share."""
        if (comm_name, index) not in self._shared:
            earlier = [self._shared[comm_name, index - 1]] if index else []
            self._shared[comm_name, index] = self.event(share, *earlier)
            self.transfers[subject].append(self._shared[comm_name, index])
        return self._shared[comm_name, index]

    def group(self, kind, ranks):
        ranks = tuple(ranks)
        return self.groups.setdefault(
            (kind, ranks), Group(kind, f"{kind}{len(self.groups)}", ranks)
        )

    def run(self, lengths):
        """When each event happens in each step, given the lengths as an array of that shape.

        A rank begins a step where it ended the one before, so the steps are run again from the
        previous round's ends until those no longer change. That takes a few rounds, as ranks that
        have met forget where they began.
        """
        starts, ends = ([getattr(p, at) for p in self.programs] for at in ("start", "now"))
        times = np.zeros_like(lengths)
        rows, length_rows = list(times), list(lengths)
        while True:
            for event, first, *others in self._order:
                ready = rows[first]
                for other in others:
                    ready = np.maximum(ready, rows[other])
                np.add(ready, length_rows[event], rows[event])
            earliest = times[ends].min(axis=0)
            carried = (times[ends] - earliest)[:, :-1]
            if np.array_equal(carried, times[starts, 1:]):
                return times + (np.cumsum(earliest) - earliest)
            times[starts, 1:] = carried


class _Builder:
    """Adds one rank's step to the graph."""

    def __init__(self, graph, rank):
        self.graph, self.layout, self.rank = graph, graph.layout, rank
        layout = graph.layout
        start = graph.event(0)
        self.program = Program(start, start)
        self.stage = layout.stage_of(rank)
        self.tensor = self.join("tp", 1, layout.shards)
        self.data = self.join("dp", layout.shards, layout.replicas)
        self.expert = self.join("ep", layout.shards, layout.experts)
        self.pipeline = self.join("pp", layout.shards * layout.replicas, layout.stages)
        self.everyone = self.join("world", 1, layout.world if layout.clips else 1)
        self.pass_count = layout.micro_batches * layout.chunks  # in each direction
        self.buckets = []

    def join(self, kind, stride, size):
        if size == 1:
            return None
        first = self.rank - self.rank // stride % size * stride
        group = self.graph.group(kind, range(first, first + size * stride, stride))
        self.program.groups.append(group)
        return group

    def advance(self, share, *after):
        self.program.now = self.graph.event(share, self.program.now, *after)
        return self.program.now

    def work(self, share):
        self.program.work.append((self.program.now, self.advance(share)))

    @contextlib.contextmanager
    def range(self, name, domain="phase"):
        begun = self.program.now
        yield
        self.program.ranges.append((name, domain, begun, self.program.now))

    def post(self, name, comm_name, share, subject, **more):
        program = self.program
        index = program.counts[comm_name]
        program.counts[comm_name] += 1
        transfer = self.graph.transfer(comm_name, index, share, subject)
        program.calls.append(Call(name, comm_name, index, program.now, transfer, **more))
        return program.calls[-1]

    def arrive(self, call):
        self.graph.after[call.transfer].append(call.begun)

    def wait(self, calls):
        if calls:
            begun = self.program.now
            self.program.waits.append((begun, self.advance(CALL, *(c.transfer for c in calls))))

    def collective(self, name, group, parts, is_async=False):
        """It is one of so many parts of what a step transfers in that group."""
        if not group:
            return
        share = self.layout.transfer_share / parts
        call = self.post(name, group.name, share, group, is_async=is_async)
        self.arrive(call)
        if is_async:
            call.ended = call.transfer
            self.buckets.append(call)
        else:
            self.wait([call])
            call.ended = self.program.now

    def message(self, name, is_forward, chunk):
        """A pass's input or output. None at the ends of the model."""
        layout = self.layout
        place = chunk * layout.stages + self.stage + (1 if is_forward == (name == "send") else -1)
        if not self.pipeline or not 0 <= place < layout.chunks * layout.stages:
            return None
        other = place % layout.stages
        ends = (self.stage, other) if name == "send" else (other, self.stage)
        # In an interleaved pipeline of two, both kinds of message go both ways.
        tag = "#1" if layout.chunks > 1 and not is_forward else ""
        comm_name = "{}:{}>{}{}".format(self.pipeline.name, *ends, tag)
        peer = self.pipeline.ranks[other]
        link = (self.pipeline, *sorted((self.rank, peer)))
        share = layout.transfer_share / (2 * self.pass_count)
        call = self.post(name, comm_name, share, link, is_async=True, peer=peer)
        if name == "send" or not layout.eager_sends:
            self.arrive(call)
        return call

    def exchange(self, done, following):
        """Sends one pass's output and receives the next one's input, as one batch."""
        send = done and self.message("send", done[0], done[2])
        if send and self.layout.eager_sends:
            self.wait([send])
            send.ended, send = self.program.now, None
        receive = following and self.message("recv", following[0], following[2])
        calls = [call for call in (send, receive) if call]
        self.wait(calls)
        for call in calls:
            call.ended = self.program.now

    def run_pass(self, is_forward, fills_buckets):
        layout = self.layout
        layers = self.pass_count * layout.layers
        share = (FORWARD if is_forward else BACKWARD) / layers
        with self.range("forward" if is_forward else "backward"):
            for layer in range(layout.layers):
                if self.expert and layer == 0:
                    self.work(share / 2)
                    self.collective("all_to_all", self.expert, 4 * self.pass_count)
                    self.work(share / 2)
                    self.collective("all_to_all", self.expert, 4 * self.pass_count)
                else:
                    self.work(share)
                self.collective("all_reduce", self.tensor, 2 * layers)
                if fills_buckets:
                    self.collective("all_reduce", self.data, layout.layers, is_async=True)
            if not self.pipeline:  # as DDP does; a stage first sends its gradient on
                self.wait(self.buckets)

    def build(self):
        layout, program = self.layout, self.program
        with self.range("next", "dataloader"):
            program.loading = self.advance(LOADING)
        program.between = self.advance(CALL)
        if layout.gradients == "sharded":
            self.collective("all_gather", self.data, 2)
        passes = layout.passes(self.stage)
        for done, one in zip([None, *passes], passes):
            self.exchange(done, one)
            self.run_pass(one[0], one is passes[-1] and layout.gradients == "buckets")
        self.exchange(passes[-1], None)
        if self.pipeline:
            self.wait(self.buckets)
        if layout.gradients == "sharded":
            self.collective("reduce_scatter", self.data, 2)
        elif layout.gradients == "all-reduce":
            self.collective("all_reduce", self.data, 1)
        self.collective("all_reduce", self.everyone, 20)
        with self.range("optimizer"):
            self.work(OPTIMIZER)
        return program
