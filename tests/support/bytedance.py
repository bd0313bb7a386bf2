"""Converts the operation tables of ByteDance's StragglerAnalysis into rankscope's records.

It reads the Parquet table and not the timeline, whose transfers leave out the wait for the peer.
The table has one rank of each tensor group, and a sample of the steps. The trace is of a job with
only those ranks and steps, both numbered from 0, with the steps end to end.
"""

import json
from collections import Counter, defaultdict

import pyarrow.parquet

from support.synthetic.traces import span

S = 10**9
WORK = {"forward-compute": "forward", "backward-compute": "backward", "optimizer": "optimizer"}
# The operation, and how many stages away its peer is.
MESSAGES = {
    "forward-send": ("send", 1),
    "forward-recv": ("recv", -1),
    "backward-send": ("send", -1),
    "backward-recv": ("recv", 1),
}
# The operation and its group. The table names no groups, so these are Megatron's.
COLLECTIVES = {
    "params-all-gather": ("all_gather", "dp{stage}"),
    "grads-reduce-scatter": ("reduce_scatter", "dp{stage}"),
    "embedding-grads-all-reduce": ("all_reduce", "embedding{dp_rank}"),
    "layernorm-grads-all-reduce": ("all_reduce", "tp{rank}"),
    "optimizer-clip-main-grad": ("all_reduce", "world"),
}
STREAMS = {"send": 2, "recv": 3}
COLLECTIVE_STREAM = 4


def published_slowdown(folder):
    """The job's step over its ideal step, by the publisher's what-if analysis."""
    [path] = folder.glob("result-*.json")
    return json.loads(path.read_text())["blocking_slowdown"]


class _Rank:
    def __init__(self, number, replicas, on_device):
        self.number, self.replicas, self.on_device = number, replicas, on_device
        self.pid = 100 * (number + 1)
        self.thread = {"pid": self.pid, "tid": self.pid}
        self.seqs = Counter()
        self.step_began = self.asleep_until = 0

    def communication(self, row):
        if row["optype"] in COLLECTIVES:
            name, group = COLLECTIVES[row["optype"]]
            fields = {"name": name, "comm_name": group.format(**row)}
        else:
            name, stages = MESSAGES[row["optype"]]
            peer = self.number + stages * self.replicas
            ends = (self.number, peer) if name == "send" else (peer, self.number)
            fields = {"name": name, "comm_name": "pp:{}>{}".format(*ends)}
        fields["seq"] = self.seqs[fields["comm_name"]]
        self.seqs[fields["comm_name"]] += 1
        return fields

    def operation(self, row, start, end):
        kind = row["optype"]
        if kind == "gc":
            yield span("marker", start, end, name="gc", domain="gc", **self.thread)
        elif kind in WORK and self.on_device:
            yield span("kernel", start, end, name=WORK[kind], stream_id=1)
        elif kind in WORK:
            yield span("marker", start, end, name=WORK[kind], domain="phase", **self.thread)
        elif self.on_device:
            fields = self.communication(row)
            stream = STREAMS.get(fields["name"], COLLECTIVE_STREAM)
            yield span("communication", start, end, stream_id=stream, **fields)
        else:
            yield span("communication", start, end, **self.communication(row), **self.thread)
            start = max(start, self.asleep_until)  # a send and a receive may be one call
            if end > start:
                yield span("off_cpu", start, end, state="SLEEPING", **self.thread)
                self.asleep_until = end

    def step(self, number, rows, origin):
        records = []
        for row in sorted(rows, key=lambda row: row["start_ts"]):
            start = origin + round(row["start_ts"] * S)
            records += self.operation(row, start, start + round(row["duration"] * S))
        records.sort(key=lambda record: record[2])
        began, self.step_began = self.step_began, records[-1][2]
        marker = {"name": "step", "domain": "step", "id": number, **self.thread}
        return [*records, span("marker", began, self.step_began, **marker)]


def chunks(traces, folder, on_device):
    """With `on_device`, work and transfers are a device's. Otherwise the host does them itself."""
    [path] = folder.glob("trace-*.parquet")
    table = pyarrow.parquet.read_table(path).to_pylist()
    replicas = 1 + max(row["dp_rank"] for row in table)
    world = replicas * (1 + max(row["stage"] for row in table))
    steps = defaultdict(lambda: defaultdict(list))
    for row in table:
        steps[row["step"]][row["stage"] * replicas + row["dp_rank"]].append(row)

    ranks = [_Rank(number, replicas, on_device) for number in range(world)]
    for number, step in enumerate(sorted(steps)):
        origin = max(rank.step_began for rank in ranks)
        for rank in ranks:
            records = rank.step(number, steps[step][rank.number], origin)
            who = {"rank": rank.number, "pid": rank.pid, "host": f"n{rank.number}"}
            yield traces.chunk(records, world_size=world, **who)
