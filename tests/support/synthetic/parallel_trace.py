"""Writes a simulated parallel job as the trace files that its monitors would give.

Stock protobuf serializes each distinct record once, with placeholders for its times and its number.
Those are then filled in for all steps at once, as varints of a fixed width.
"""

import functools
from collections import defaultdict

import numpy as np

from support.synthetic.traces import EPOCH, TEXTS

WIDTH = 7
START, LENGTH, NUMBER = (0x1_2345_6789_ABC0 + n for n in range(3))  # each takes WIDTH bytes
CHUNK_RECORDS = 8192
SWITCH_INTERVAL_NS = 5_060_000
CULPRIT_PID = 9
BACKEND = "pt_gloo_runloop"  # a thread of the rank's own


def _asleep(**fields):
    return "off_cpu", {"state": "SLEEPING", **fields}


def _stall(kind):
    return kind, {"own_ns": LENGTH}


# The records of the training thread that cover a stall. Plain work has none.
STALLS = {
    "cpu-contention": [_asleep(state="PREEMPTED", run_delay_ns=LENGTH, holders="indexer")],
    "own-threads": [_asleep(state="PREEMPTED", run_delay_ns=LENGTH, holders=BACKEND)],
    "cpu-throttled": [_asleep(state="THROTTLED", throttled_ns=LENGTH)],
    "irq": [_stall("irq")],
    "page-faults": [_asleep(state="IO", nested=True), _stall("page_fault")],
    "swap": [_asleep(state="IO", nested=True), _stall("swap")],
    "reclaim": [_stall("reclaim")],
    "compaction": [_stall("compaction")],
    "io-wait": [_asleep(state="IO")],
    "stopped": [_asleep(state="STOPPED")],
    "gc": [("marker", {"name": "generation 2", "domain": "gc"})],
    "gil": [],  # see `_add_gil_waits`
    "dataloader": [_asleep()],
    "blocked": [_asleep(on_lock=True, waker_pid=CULPRIT_PID, waker_tid=CULPRIT_PID)],
    "checkpoint": [_asleep(state="IO"), ("marker", {"name": "save", "domain": "checkpoint"})],
}


def _varints(values):
    groups = (np.asarray(values)[..., None] >> 7 * np.arange(WIDTH)).astype(np.uint8)
    groups[..., :-1] |= 0x80
    return groups


@functools.cache
def _placeholder(value):
    return _varints(value).tobytes()


def _embedded(number, data):
    """A field of a message, which may be appended to that message's bytes."""
    return bytes([number << 3 | 2]) + _varints(len(data)).tobytes() + data


class _Records:
    """One rank's records, as arrays over the steps."""

    def __init__(self, pb, pid):
        self.pb, self.pid = pb, pid
        self.spans = defaultdict(list)
        self.strings = {"": 0}

    def add(self, kind, starts, ends, numbers=None, **fields):
        self.spans[kind, tuple(fields.items())].append(
            (starts, ends, starts if numbers is None else numbers)
        )

    def on_thread(self, kind, starts, ends, numbers=None, **fields):
        self.add(kind, starts, ends, numbers, **{"pid": self.pid, "tid": self.pid, **fields})

    def intern(self, text):
        return self.strings.setdefault(text, len(self.strings))

    def template(self, kind, fields):
        fields = {key: self.intern(value) if key in TEXTS else value for key, value in fields}
        if "holders" in fields:
            comm = fields["holders"]
            pid = self.pid if comm == BACKEND else CULPRIT_PID
            fields["holders"] = [{"pid": pid, "comm": self.intern(comm), "held_ns": LENGTH}]
        activity = {"start_ns": START, "duration_ns": LENGTH, kind: fields}
        return self.pb.Chunk(activities=[activity]).SerializeToString()

    def chunks(self, trainer, origin_ns):
        templates = [self.template(*key) for key in self.spans]
        columns = [np.concatenate(spans, axis=1) for spans in self.spans.values()]
        which = np.repeat(np.arange(len(columns)), [c.shape[1] for c in columns])
        starts, ends, numbers = np.concatenate(columns, axis=1)
        order = np.argsort(ends, kind="stable")
        is_instant = np.array([kind == "group" for kind, _ in self.spans])[which]
        order = order[((ends > starts) | is_instant)[order]]
        which, starts, ends, numbers = which[order], starts[order], ends[order], numbers[order]

        firsts = np.arange(0, len(order), CHUNK_RECORDS)
        anchors = np.minimum.reduceat(starts, firsts)
        offsets = starts - np.repeat(anchors, CHUNK_RECORDS)[: len(order)]
        values = {START: offsets, LENGTH: ends - starts, NUMBER: numbers}
        sizes = np.array([len(template) for template in templates])
        rows = np.zeros((len(order), sizes.max()), np.uint8)
        for index, template in enumerate(templates):
            chosen = np.flatnonzero(which == index)
            block = np.tile(np.frombuffer(template, np.uint8), (len(chosen), 1))
            for placeholder, value in values.items():
                at = -1
                while (at := template.find(_placeholder(placeholder), at + 1)) >= 0:
                    block[:, at : at + WIDTH] = _varints(value[chosen])
            rows[chosen, : len(template)] = block
        is_used = (np.arange(sizes.max()) < sizes[:, None])[which]

        for first, anchor in zip(firsts, anchors):
            part = slice(first, first + CHUNK_RECORDS)
            head = self.pb.Chunk(
                trainer=trainer, anchor={"unix_ns": origin_ns + int(anchor)}, strings=self.strings
            )
            yield head.SerializeToString() + rows[part][is_used[part]].tobytes()


def _add_gil_waits(records, starts, ends):
    """Another thread wakes and runs, while the rank's waits time out at each switch interval."""
    other = {"tid": records.pid + 1, "comm": "saver"}
    records.on_thread("off_cpu", starts - 1000, starts, state="SLEEPING", **other)
    waits = [np.arange(start, end, SWITCH_INTERVAL_NS) for start, end in zip(starts, ends)]
    begins = np.concatenate(waits)
    limits = np.repeat(ends, [len(wait) for wait in waits])
    wakes = np.minimum(begins + SWITCH_INTERVAL_NS, limits)
    records.on_thread("off_cpu", begins, wakes, state="SLEEPING", on_lock=True)


def _add_stalls(records, run, rank):
    """Stalls lie at the end of the event that they lengthen. Returns where each event's begin."""
    begins = {}
    for cause, event, lengths in run.stalls[rank]:
        ends = begins.get(event, run.times[event])
        begins[event] = starts = ends - lengths
        if cause == "gil":
            _add_gil_waits(records, starts[lengths > 0], ends[lengths > 0])
        for kind, fields in STALLS[cause]:
            margin = lengths // 16 if "nested" in fields else 0  # the stall runs, then blocks
            records.on_thread(kind, starts + margin, ends - margin, **fields)
    return begins


def _records(pb, run, rank, numbering):
    job, times = run.job, run.times
    program = run.graph.programs[rank]
    records = _Records(pb, 100 * (rank + 1))
    steps = np.arange(job.steps)
    if job.names_groups:
        for group in program.groups:
            ranks, now = tuple(numbering[r] for r in group.ranks), times[program.start, :1]
            records.add(
                "group", now, now, comm_name=group.name, ranks=ranks, description=group.kind
            )
    stalls_begin = _add_stalls(records, run, rank)

    for call in program.calls:
        fields = {"name": call.name, "comm_name": call.comm_name, "seq": NUMBER}
        if job.names_groups and call.peer is not None:
            fields["peer"] = numbering[call.peer]
        seqs = steps * program.counts[call.comm_name] + call.index
        span = ("communication", times[call.begun], times[call.ended], seqs)
        if job.on_device:
            records.add(*span, stream_id=2 + list(program.counts).index(call.comm_name), **fields)
        else:
            records.on_thread(*span, asynchronous=call.is_async, **fields)
    if job.on_device:  # the host spins while it waits
        for begun, ended in program.work:
            ends = stalls_begin.get(ended, times[ended])
            records.add("kernel", times[begun], ends, name="gemm", stream_id=1)
    else:
        for begun, ended in program.waits:
            records.on_thread("off_cpu", times[begun], times[ended], state="SLEEPING")
    for name, domain, begun, ended in program.ranges:
        records.on_thread("marker", times[begun], times[ended], name=name, domain=domain)
    span = ("marker", times[program.start], times[program.now], steps)
    records.on_thread(*span, name="step", domain="step", id=NUMBER)
    return records


def write(pb, run, path, numbering=None, skews_ns=None, by_host=False):
    """Writes one file, or one for each host beside `path`, and returns their paths.

    `pb` is trace.proto's module. `numbering` has each rank's number in the trace, and `skews_ns`
    each host's clock's lead.
    """
    world = run.job.layout.world
    numbering = numbering or range(world)
    files = defaultdict(list)
    for rank in sorted(range(world), key=numbering.__getitem__):
        host = run.job.host_of(rank)
        origin_ns = EPOCH + (skews_ns[host] if skews_ns else 0)
        records = _records(pb, run, rank, numbering)
        trainer = {
            "host": f"n{host}",
            "job": "demo",
            "rank": numbering[rank],
            "world_size": world,
            "pid": records.pid,
            "scheduler_since_unix_ns": origin_ns,
            "memory_since_unix_ns": origin_ns,
        }
        name = path.with_name(f"{path.stem}-n{host}.pb") if by_host else path
        files[name] += (
            _embedded(pb.Trace.CHUNKS_FIELD_NUMBER, chunk)
            for chunk in records.chunks(trainer, origin_ns)
        )
    head, tail = pb.Trace(format_version=1), pb.Trace(end={})
    for name, chunks in files.items():
        name.write_bytes(b"".join([head.SerializeToString(), *chunks, tail.SerializeToString()]))
    return list(files)
