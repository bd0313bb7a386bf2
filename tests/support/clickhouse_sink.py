"""A monitor that sends its rows to ClickHouse, with its database and its spool."""

import gzip
import re
import struct
from itertools import product

import pytest

from support.rig import until

TIMEOUT_S = 60
DAY_NS = 86_400 * 10**9
JOB = "it's a \\ job é"
STEPS_WHEN_TOLD = """
    say(rankscope.register(timeout=30))
    real_time()
    while hear():
        for _ in range(10):
            time.sleep(0.002)
            rankscope.step()
        say()
"""


class Sink:
    """A database in which a doubled row stays, and the monitors that feed it."""

    def __init__(self, rig, server, database=None):
        self.rig, self.server = rig, server
        self.database = database or server.new_database(merges=False)
        self.spool = rig.state_folder() / "spool"
        self.files = 0

    def serve(self, *arguments, url=None, **options):
        fast = ["--interval", "100ms", "--clickhouse-flush", "100ms"]
        where = ["--clickhouse", url or self.server.url, "--clickhouse-database", self.database]
        return self.rig.serve(*fast, *where, *arguments, **options)

    def trainer(self):
        trainer = self.rig.trainer(STEPS_WHEN_TOLD, env={"RANKSCOPE_JOB": JOB})
        assert trainer.hear()
        return trainer

    def query(self, sql):
        return self.server.query(sql, database=self.database)

    def steps(self):
        return [int(n) for n in self.query("SELECT step FROM steps ORDER BY step").split()]

    def findings(self):
        rows = self.server.rows("SELECT verdict, rank, cause FROM findings", database=self.database)
        return [
            {"verdict": verdict, "rank": None if rank == "-1" else int(rank), "cause": cause}
            for verdict, rank, cause in rows
        ]

    def status(self):
        return re.search(r"(\w+ +ClickHouse: .*)", self.rig.cli("doctor").stdout)[1]

    def wait_for(self, words):
        try:
            return until(lambda: re.search(words, self.status()), TIMEOUT_S).string
        except AssertionError:
            pytest.fail(self.status())

    def expect(self, count):
        until(lambda: len(set(self.steps())) >= count, TIMEOUT_S)
        assert self.steps() == list(range(count))

    def leave_in_spool(self, numbers, cut=0, spoil=b"", jobs="j", calls=False):
        """As an earlier version would have, with fewer columns. Each day has two steps."""
        columns = b"job, step, start_ns" + b", calls" * calls
        raw = struct.pack("4I3q", 0, 0, 0, len(columns), 0, 0, -1) + columns
        for job, step in product(jobs, numbers):
            start = (20_000 + step // 2 % 2) * DAY_NS + step
            row = spoil + struct.pack("<BcQq", 1, job.encode(), step, start) + b"\7\0\0\0" * calls
            raw += struct.pack("4I3q", 0, 0, 0, len(row), 0, start, 0) + row
        self.files += 1
        self.spool.mkdir(parents=True, exist_ok=True)
        path = self.spool / f"{self.files:016}-0-{len(numbers) * len(jobs)}-{len(raw)}.rows"
        path.write_bytes(gzip.compress(raw)[: -cut or None])
        return path
