"""The tables and spool files of schema 1, which `schema-1/` has as released, lose nothing."""

import gzip
import re
import struct

import pytest

from support.clickhouse import FIRST_SCHEMA, SCHEMA, UPGRADE, Debian, statements
from support.clickhouse_sink import Sink
from support.fleet_rows import DATA, PEERS, MadeUpJob
from support.synthetic.traces import why

pytestmark = pytest.mark.unsanitized
TABLES = "steps", "standstills", "findings"


def describe(server, database):
    return {t: sorted(server.rows(f"DESCRIBE {t}", database=database)) for t in TABLES}


def old_job(server, world, database=None):
    job = MadeUpJob(server, world, database=database or server.new_database(False, FIRST_SCHEMA))
    job.has_segments = False
    return job


def move_to_spool(job, sink, table):
    """Writes the job's rows of that table as a spool file with the columns of schema 1."""
    described = job.server.rows(f"DESCRIBE {table}", database=job.database)
    columns = ", ".join(row[0] for row in described if row[0] != "day").encode()
    raw = struct.pack("4I3q", 0, 0, 0, len(columns), 0, 0, -1) + columns
    keys = job.server.rows(f"SELECT pid, rank, start_ns FROM {table}", database=job.database)
    for pid, rank, start in keys:
        one = f"SELECT * FROM {table} WHERE rank = {rank} AND start_ns = {start} FORMAT RowBinary"
        row = job.server.request(one, database=job.database)
        raw += struct.pack("4I3q", 0, 0, int(pid), len(row), int(rank), int(start), 0) + row
    sink.files += 1
    sink.spool.mkdir(parents=True, exist_ok=True)
    name = f"{sink.files:016}-{TABLES.index(table)}-{len(keys)}-{len(raw)}.rows"
    (sink.spool / name).write_bytes(gzip.compress(raw))


def test_old_rows_are_judged_beside_new_ones(rig, any_clickhouse):
    job = old_job(any_clickhouse, 96).run(20).run(20, "r = 70", ms=180)
    before = job.query("SELECT * FROM steps ORDER BY rank, step")
    columns = ", ".join(
        row[0] for row in any_clickhouse.rows("DESCRIBE steps", database=job.database)[:-1]
    )
    assert "upgrade.sql" in rig.error("why", *job.arguments())

    any_clickhouse.load_schema(job.database, path=UPGRADE)
    current = describe(any_clickhouse, any_clickhouse.new_database())
    assert describe(any_clickhouse, job.database) == current
    assert job.query(f"SELECT {columns} FROM steps ORDER BY rank, step") == before
    [finding] = why(rig, *job.arguments())["findings"]
    assert (finding["rank"], finding["cause"]) == (70, "cpu-contention")
    assert (finding["culprit"]["comm"], finding["steps"]) == ("fluent-bit", [20, 39])

    job.has_segments = True
    [finding] = why(rig, *job.run(10, "r = 70", ms=180).arguments())["findings"]
    assert (finding["rank"], finding["steps"]) == (70, [20, 49])


def test_a_monitor_keeps_its_rows_until_the_upgrade_and_sends_an_old_spool(rig, clickhouse):
    job = old_job(clickhouse, 2).run(6)
    job.stand("r = 0", "collective", PEERS).stand("r = 1", "dataloader", DATA)
    sink = Sink(rig, clickhouse, clickhouse.new_database(False, FIRST_SCHEMA))
    monitor = sink.serve()
    trainer = sink.trainer()
    trainer.tell()
    assert trainer.hear()
    sink.wait_for(r"MISSING.* 0 rows sent, \d\d+ spooled \(0 refused\), 0 dropped.*upgrade.sql")
    trainer.kill()
    monitor.terminate()
    assert monitor.wait(60) == 0

    sink.files = 10**6
    for table in "steps", "standstills":
        move_to_spool(job, sink, table)
    sink.serve()
    sink.wait_for("upgrade.sql")
    clickhouse.load_schema(sink.database, path=UPGRADE)
    sink.wait_for(r"ok .* 0 spooled \(0 refused\), 0 dropped")
    assert sink.steps() == sorted([*range(10), *range(6), *range(6)])
    job.database = sink.database
    verdict = why(rig, *job.arguments())
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(1, "dataloader")])


def load_sharded(servers, folder):
    """Without ZooKeeper, so each shard has one replica and a plain engine."""
    text = re.sub(r"\brankscope\b", "rankscope_template", (folder / "schema.sql").read_text())
    text += re.sub(r"Replicated\w+\(.*\)", "MergeTree", (folder / "schema_sharded.sql").read_text())
    for server in servers:
        server.query("DROP DATABASE IF EXISTS rankscope", database="default")
        for statement in statements(text):
            server.query(statement, database="default")


def test_the_sharded_schema_is_upgraded_and_takes_each_row_once_on_two_servers(rig):
    folder = rig.prefix / "share/rankscope/clickhouse"
    assert (folder / "schema.sql").read_text() == SCHEMA.read_text()
    upgrade = (folder / "upgrade.sql").read_text()
    with Debian() as first, Debian() as second:
        servers = first, second
        shards = "".join(
            f"<shard><replica><host>127.0.0.1</host><port>{s.tcp}</port></replica></shard>"
            for s in servers
        )
        for server in servers:
            server.extra = f"<remote_servers><rankscope>{shards}</rankscope></remote_servers>"
            server.start()
        load_sharded(servers, folder)
        current = describe(first, "rankscope")

        load_sharded(servers, FIRST_SCHEMA.parent)
        sink = Sink(rig, first, "rankscope")

        def send(job):
            for table in "steps", "standstills":
                sql = f"INSERT INTO rankscope.{table} SELECT * FROM {table}"
                first.query(sql, database=job.database, insert_distributed_sync=1)

        job = old_job(first, 96).run(20).run(20, "r = 70", ms=180)
        send(job)
        for text in re.sub(r"(?m)^ALTER TABLE .*", r"\g<0>_local", upgrade), upgrade:
            for server in servers:
                for statement in statements(text):
                    server.query(statement)
        assert describe(first, "rankscope") == current
        job.database = "rankscope"
        assert why(rig, *job.arguments())["named"] == [(70, "cpu-contention")]

        for _ in range(2):
            sink.leave_in_spool([0, 1, 2], jobs="abcdefgh")
            monitor = sink.serve()
            sink.wait_for("ok .* 24 rows sent, 0 spooled")
            monitor.terminate()
            assert monitor.wait(60) == 0
        counts = [
            int(s.query("SELECT count() FROM steps_local WHERE job != 'big'")) for s in servers
        ]
        assert sum(counts) == 24 and all(counts)
