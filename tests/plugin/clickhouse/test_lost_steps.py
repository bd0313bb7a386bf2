"""Each step that ends has a row in ClickHouse, or is counted as lost in the metrics."""

import re
import signal

import pytest

from support.clickhouse import OPENER
from support.msmonitor import Trainer
from support.rig import until

TIMEOUT_S = 60
NEVER = ["--interval", "10m"]


class Node:
    """One monitor after another, with the same database and spool."""

    def __init__(self, rig, server):
        self.rig, self.server = rig, server
        self.database = server.new_database(merges=False)

    def serve(self, *arguments):
        where = ["--clickhouse", self.server.url, "--clickhouse-database", self.database]
        fast = ["--interval", "100ms", "--clickhouse-flush", "100ms"]
        self.monitor = self.rig.serve("--metrics", "127.0.0.1:0", *where, *fast, *arguments)

    def end(self, number):
        self.monitor.send_signal(number)
        self.monitor.wait(TIMEOUT_S)

    def steps(self):
        rows = self.server.query("SELECT step FROM steps ORDER BY step", database=self.database)
        return [int(number) for number in rows.split()]

    def counts(self):
        """Steps, lost steps and dropped rows."""
        address = re.findall(r"127\.0\.0\.1:\d+", self.monitor.log())[0]
        with OPENER.open(f"http://{address}/metrics") as reply:
            page = reply.read().decode()
        return tuple(
            sum(
                int(value) for value in re.findall(rf"(?m)^rankscope_{name}_total\b.* (\d+)$", page)
            )
            for name in ("steps", "lost_steps", "clickhouse_dropped_rows")
        )

    def wait_for_step(self, number):
        """Returns the counts once that step is in them."""
        until(lambda: number in self.steps(), TIMEOUT_S)
        return self.counts()


@pytest.fixture
def node(rig, clickhouse):
    return Node(rig, clickhouse)


def test_the_next_monitor_counts_what_a_killed_one_had_not_stored(rig, node):
    node.serve()
    trainer = Trainer(rig)
    trainer("step(10)")
    node.wait_for_step(9)
    node.end(signal.SIGKILL)

    # This one reads seven steps, with a jump among them, and stores none.
    node.serve(*NEVER)
    until(rig.ps, TIMEOUT_S)
    trainer("step(3), rankscope.step(100), step(4)")
    node.end(signal.SIGKILL)

    node.serve()
    until(rig.ps, TIMEOUT_S)
    trainer("step(2)")
    assert node.wait_for_step(105) == (2, 7, 7)
    assert node.steps() == [*range(10), 104, 105]
    marked = "SELECT step FROM steps WHERE bitAnd(flags, 2) != 0"
    assert node.server.query(marked, database=node.database) == "104"


@pytest.mark.unsanitized
def test_rows_that_were_only_in_memory_are_counted_after_a_kill(rig, node):
    node.serve("--clickhouse-database", "missing")
    (rig.state_folder() / "spool").rmdir()
    trainer = Trainer(rig)
    trainer("step(5)")
    until(lambda: node.counts()[0] == 5, TIMEOUT_S)
    node.end(signal.SIGKILL)
    node.serve()
    until(rig.ps, TIMEOUT_S)
    trainer("step(1)")
    assert node.wait_for_step(5) == (1, 5, 5)


@pytest.mark.unsanitized
def test_a_stop_and_a_start_lose_no_step_of_a_job_that_runs_on(rig, node):
    node.serve(*NEVER)
    trainer = rig.trainer("""
        import select
        say(rankscope.register(timeout=30))
        # So many records make the last round long.
        for _ in range(30):
            for _ in range(10_000): rankscope.mark("x")
            rankscope.flush(30)
        count = 0
        while not select.select([sys.stdin], [], [], 0.0005)[0]:
            rankscope.step()
            count += 1
        say(count)
        time.sleep(100)
    """)
    assert trainer.hear()
    until(lambda: rig.ps()[0].get("step", 0) > 300, TIMEOUT_S)
    node.end(signal.SIGTERM)
    node.serve()
    trainer.tell()
    count = trainer.hear()
    assert node.wait_for_step(count - 1)[1:] == (0, 0)
    assert node.steps() == list(range(count))


def test_steps_that_the_store_evicts_have_rows(rig, node):
    node.serve("--store-size", "1MiB", *NEVER)
    trainer = Trainer(rig)
    trainer("[(step(), mark('x', 3000), rankscope.flush(30)) for _ in range(100)] and 0")
    node.end(signal.SIGTERM)
    node.serve()  # for what a busy machine has left in the spool
    node.wait_for_step(99)
    assert node.steps() == list(range(100))


def test_steps_that_the_step_table_has_no_room_for_are_counted(rig, node):
    node.serve("--step-table-size", "1MiB", *NEVER)
    trainer = Trainer(rig)
    trainer("[(step(), n % 500 or (rankscope.flush(30), time.sleep(0.1))) for n in range(9000)][0]")
    node.end(signal.SIGTERM)
    summary = re.search(r"(\d+) dropped: their steps were lost", node.monitor.log())
    assert summary, node.monitor.log()
    node.serve()  # for what a busy machine has left in the spool
    node.wait_for_step(8999)
    assert len(set(node.steps())) == len(node.steps()) == 9000 - int(summary[1])


@pytest.mark.unsanitized
def test_steps_of_a_trainer_that_is_forgotten_first_are_counted(rig, node):
    node.serve("--keep-exited", "0s", "--interval", "2s")
    assert (
        rig.trainer("rankscope.register(timeout=30)\nfor _ in range(6): rankscope.step()").wait()
        == 0
    )
    until(lambda: not rig.ps(), TIMEOUT_S)
    until(lambda: node.counts() == (0, 6, 6), 10)


@pytest.mark.parametrize("exits", [False, True])
def test_steps_that_a_full_ring_drops_are_counted_and_a_jump_is_not(rig, node, exits):
    node.serve()
    trainer = rig.trainer("""
        say(rankscope.register(timeout=30))
        rankscope.step(); rankscope.step(50); rankscope.step()
        say(rankscope.flush(30))
        hear()
        for _ in range(400_000): rankscope.mark("x")
        for _ in range(5): rankscope.step()
        rankscope.step(1000)
        for _ in range(3): rankscope.step()
        say()
        hear()
    """)
    assert trainer.hear() and trainer.hear()
    assert node.wait_for_step(50) == (2, 0, 0)
    node.monitor.send_signal(signal.SIGSTOP)
    trainer.tell()
    assert trainer.hear()
    if exits:
        trainer.tell()
        assert trainer.wait() == 0
    node.monitor.send_signal(signal.SIGCONT)
    until(lambda: node.counts() == (2, 8, 8), 10)
    assert node.steps() == [0, 50]
