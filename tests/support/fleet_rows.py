"""Has ClickHouse make up a job's rows, which is far quicker than sending them."""

import time

MS = 1_000_000
SHARES = 22
WORK, SLEEP, FOREIGN_CPU, GC, DATA, PEERS = 0, 2, 6, 17, 19, 21
CAUSES = {WORK: "", FOREIGN_CPU: "cpu-contention", GC: "gc", DATA: "dataloader"}
HELD_CPU = 22
TRAINER = "job, attempt, rank, world_size, host, pid, tid"


def shares(values):
    return "[" + ", ".join(f"toFloat32({values.get(i, 0)})" for i in range(SHARES)) + "]"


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

        self.query(f"""
            INSERT INTO steps ({TRAINER}, step, start_ns, wall_ns, running_ns, peer_wait_ns,
                busy_ns, stall_ns, stall_cause, shares_ns, collectives_ns, lead_types, lead_ns,
                lead_counts, lead_pids, lead_tids, lead_cpus, lead_domains, lead_names)
            SELECT {self.trainer()}, s, {self.now} + (s - {self.step}) * {wall} + {self.skew},
                {wall}, {work}, {marked}, {wall} - {marked}, {lost},
                {lost} > 0 ? '{CAUSES[share]}' : '',
                {shares({share: lost, WORK: work, self.waits_in: peers})}, [toFloat32({marked})],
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
