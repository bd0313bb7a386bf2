"""Has ClickHouse make up a job's rows, which is far quicker than sending them."""

import time
from typing import NamedTuple

MS = 1_000_000
SHARES = 22
WORK, SLEEP, FOREIGN_CPU, GC, DATA, PEERS = 0, 2, 6, 17, 19, 21
CAUSES = {WORK: "", FOREIGN_CPU: "cpu-contention", GC: "gc", DATA: "dataloader"}
HELD_CPU = 22
TRAINER = "job, attempt, rank, world_size, host, pid, tid"


def shares(values):
    return "[" + ", ".join(f"toFloat32({values.get(i, 0)})" for i in range(SHARES)) + "]"


NO_PEER = 2**32 - 1
COLLECTIVE, SEND, RECEIVE = range(3)


class Segment(NamedTuple):
    """Of one operation. Any but its kind may be SQL."""

    group: int  # from 1
    start: str
    end: str
    share: str  # of the rank's busy time, that comes before it
    kind: int = COLLECTIVE
    peer: str = NO_PEER
    place: int = 0


def segment_columns(groups, segments):
    """SQL by column. Each group is SQL for its name and for its members."""
    values = {
        "group_names": [name for name, _ in groups],
        "group_members": [members for _, members in groups],
        "group_descriptions": ["''"] * len(groups),
        "segment_groups": [s.group for s in segments],
        "segment_kinds": [s.kind for s in segments],
        "segment_peers": [f"toUInt32({s.peer})" for s in segments],
        "segment_places": [s.place for s in segments],
        "segment_counts": [1] * len(segments),
        "segment_hashes": [7] * len(segments),
        "collectives_ns": [f"toFloat32(({s.end}) - ({s.start}))" for s in segments],
        "segment_start_ns": [f"toFloat32({s.start})" for s in segments],
        "segment_end_ns": [f"toFloat32({s.end})" for s in segments],
        "segment_start_shares": [f"toFloat32({s.share})" for s in segments],
        "segment_end_shares": [f"toFloat32({s.share})" for s in segments],
    }
    return {name: f"[{', '.join(map(str, items))}]" for name, items in values.items()}


class MadeUpJob:
    """Eight ranks a node. A step is 990 ms of work, give or take 2, and an all-reduce."""

    def __init__(self, server, world, name="big", database=None):
        self.server, self.world, self.name = server, world, name
        self.database = database or server.new_database()
        self.now = time.time_ns() - 300_000 * MS
        self.step = self.attempt = 0
        self.pid = 1000
        self.hosts = "n"
        self.skew = "0"
        self.waits_in = PEERS
        self.states_size = True
        self.has_segments = True  # or else its rows are those of schema 1

    def query(self, sql):
        return self.server.query(sql, database=self.database)

    def trainer(self):
        name = self.name.replace("\\", "\\\\").replace("'", "\\'")
        host = f"concat('{self.hosts}', toString(intDiv(r, 8)))"
        size = self.world * self.states_size
        return f"'{name}', {self.attempt}, r, {size}, {host}, {self.pid} + r, {self.pid} + r"

    def run(self, steps, hit="0", share=FOREIGN_CPU, ms=0, transfer_ms=10, where="1"):
        """`hit` and `where` are SQL, of the rank `r` and the step `s`. Each step has a rank hit."""
        wall = (990 + ms + transfer_ms) * MS
        lost = f"(({hit}) ? {ms * MS} : 0)"
        work = f"(toInt64({988 * MS}) + intHash32(r * 100003 + s) % {2 * MS})"
        if share == WORK:
            work, lost = f"({work} + {lost})", "0"
        peers = f"({wall} - {work} - {lost})"
        marked = peers if self.waits_in == PEERS else "0"
        leads = f"({hit}) AND {int(share == FOREIGN_CPU and ms > 0)}"

        def lead(value):
            return f"arraySlice([{value}], 1, ({leads}) ? 1 : 0)"

        segments = {"collectives_ns": f"[toFloat32({marked}){', 0' * 7}]"}
        if self.has_segments and self.waits_in == PEERS:
            group = "'dp'", f"'0-{self.world - 1}'"
            segments = segment_columns([group], [Segment(1, f"{wall} - {peers}", wall, 1)])
        self.query(f"""
            INSERT INTO steps ({TRAINER}, step, start_ns, wall_ns, running_ns, peer_wait_ns,
                busy_ns, stall_ns, stall_cause, shares_ns, {", ".join(segments)}, lead_types,
                lead_ns, lead_counts, lead_pids, lead_tids, lead_cpus, lead_domains, lead_names)
            SELECT {self.trainer()}, s, {self.now} + (s - {self.step}) * {wall} + {self.skew},
                {wall}, {work}, {marked}, {wall} - {marked}, {lost},
                {lost} > 0 ? '{CAUSES[share]}' : '',
                {shares({share: lost, WORK: work, self.waits_in: peers})},
                {", ".join(segments.values())},
                {lead(HELD_CPU)}, {lead(f"toFloat32({ms * MS})")}, {lead(1)}, {lead(77)},
                {lead(77)}, {lead(12)}, {lead("''")}, {lead("'fluent-bit'")}
            FROM (SELECT toInt64(intDiv(number, {steps})) AS r,
                    toInt64({self.step} + number % {steps}) AS s FROM numbers({self.world * steps}))
            WHERE {where}""")
        self.now += steps * wall
        self.step += steps
        return self

    def stand(self, where, state, share, seconds=60, signal=0):
        """Those that do not wait for their peers have not entered the step's collective."""
        wall, waits = round(seconds * 1000) * MS, int(share == PEERS)
        start = f"toInt64({self.now} + {self.skew})"
        self.query(f"""
            INSERT INTO standstills ({TRAINER}, step, start_ns, wall_ns, flags, shares_ns, state,
                began_ns, exit_ns, exit_signal, communicators, collective_names, collective_seqs,
                collective_last_seqs, collective_since_ns, collective_until_ns, collective_flags)
            SELECT {self.trainer()}, {self.step}, {start}, {wall}, 32, {shares({share: wall})},
                '{state}', {start} + 1, {f"{start} + {wall}" if signal else 0}, {signal}, ['dp'],
                ['all_reduce'], [{self.step - 1 + waits}], [{self.step - 1 + waits}],
                [{start} + {waits}], [{start} + {wall * waits}], [{8 + waits}]
            FROM (SELECT toInt64(number) AS r FROM numbers({self.world})) WHERE {where}""")
        return self

    def arguments(self):
        url = ["--clickhouse", self.server.url, "--clickhouse-database", self.database]
        return ["--job", self.name, *url]


class GridJob(MadeUpJob):
    """Tensor groups of 8 ranks, pipelines of 4 stages, and as many replicas as fit.

    A step is one batch forward and back, with an all-reduce in the tensor group after each pass,
    then one among the replicas, and one along the pipeline.
    """

    SHARDS, STAGES = 8, 4
    PASS_NS, NOISE_NS, TRANSFER_NS = 120 * MS, MS, 2 * MS

    def run(self, steps, straggler=0, ms=0):
        """The straggler waits for its CPU for so long in each forward pass."""
        wall = 2 * self.STAGES * (self.PASS_NS + 2 * self.TRANSFER_NS) + 2 * self.TRANSFER_NS
        for stage in range(self.STAGES):
            self.insert_stage(stage, steps, wall + ms * MS, straggler, ms * MS)
        self.now += steps * (wall + ms * MS)
        self.step += steps
        return self

    def groups(self):
        shards, replica = self.SHARDS, self.SHARDS * self.STAGES

        def group(name, first, count, stride):
            last = f"toString({first} + {(count - 1) * stride})"
            members = f"concat(toString({first}), '-', {last}, '/{stride}')"
            return f"concat('{name}', toString({first}))", members

        return [
            group("dp", f"r % {replica}", self.world // replica, replica),
            group("pp", f"r - r % {replica} + r % {shards}", self.STAGES, shards),
            group("tp", f"r - r % {shards}", shards, 1),
        ]

    def insert_stage(self, stage, steps, wall, straggler, lost_ns):
        shards, stages, transfer = self.SHARDS, self.STAGES, self.TRANSFER_NS
        replica, turn = shards * stages, self.PASS_NS + 2 * transfer
        slow_stage = straggler // shards % stages
        began = f"{stage * turn} + late * {int(stage > slow_stage)}"
        passed = f"{(stage + 1) * turn} + late * {int(stage >= slow_stage)}"
        back_ns, share = (2 * stages - 1 - stage) * turn, "forward / (forward + backward)"
        returned, reduced = f"{back_ns + turn} + late", back_ns + turn + lost_ns + transfer
        segments = [
            Segment(1, returned, reduced, 1),
            Segment(2, reduced, wall, 1),
            Segment(3, f"{began} + forward", f"{passed} - {transfer}", share),
            Segment(3, f"{back_ns} + late + backward", f"{returned} - {transfer}", 1, place=1),
        ]
        if stage > 0:
            segments += [
                Segment(2, 0, began, 0, RECEIVE, f"r - {shards}"),
                Segment(2, f"{returned} - {transfer}", returned, 1, SEND, f"r - {shards}"),
            ]
        if stage < stages - 1:
            segments += [
                Segment(2, f"{passed} - {transfer}", passed, share, SEND, f"r + {shards}"),
                Segment(2, passed, f"{back_ns} + late", share, RECEIVE, f"r + {shards}"),
            ]
        busy = f"forward + backward + {transfer * (stage in (0, stages - 1))}"
        columns = {
            "step": "s",
            "start_ns": f"{self.now} + (s - {self.step}) * {wall} + {self.skew}",
            "wall_ns": wall,
            "running_ns": f"{busy} - lost",
            "run_queue_ns": "lost",
            "peer_wait_ns": f"{wall} - ({busy})",
            "busy_ns": busy,
            "stall_ns": "lost",
            "stall_cause": "lost > 0 ? 'cpu-contention' : ''",
            "shares_ns": shares(
                {WORK: f"{busy} - lost", FOREIGN_CPU: "lost", PEERS: f"{wall} - ({busy})"}
            ),
            **segment_columns(self.groups(), segments),
        }
        index = f"toInt64(intDiv(number, {steps}))"
        self.query(f"""
            INSERT INTO steps ({TRAINER}, {", ".join(columns)})
            SELECT {self.trainer()}, {", ".join(map(str, columns.values()))}
            FROM (SELECT intDiv({index}, {shards}) * {replica} + {stage * shards}
                    + {index} % {shards} AS r,
                toInt64({self.step} + number % {steps}) AS s,
                toInt64(r = {straggler}) * {lost_ns} AS lost,
                toInt64(intDiv(r, {replica}) = {straggler // replica}) * {lost_ns} AS late,
                lost + {self.PASS_NS} - intHash32(r * 100003 + s) % {self.NOISE_NS} AS forward,
                toInt64({self.PASS_NS}) - intHash32(r * 200003 + s) % {self.NOISE_NS} AS backward
                FROM numbers({self.world // stages * steps}))""")
