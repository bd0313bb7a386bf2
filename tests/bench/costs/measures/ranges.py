"""The CPU time of a range, begin and end together, while a monitor with its defaults reads them."""

from bench.costs.harness import Figure, differences
from bench.costs.producer import FIRST_CPU, LAST_CPU, Producer, serve_with_defaults

PYTHON_RANGES = """
say(rankscope.register(timeout=10))
while hear():
    before = time.thread_time_ns()
    for _ in range(10000):
        with rankscope.range("forward", domain="model"):
            pass
    say((time.thread_time_ns() - before) / 10000)
"""


def python_variant(rig, finds_monitor, **options):
    trainer = rig.trainer(PYTHON_RANGES, wrapper=FIRST_CPU, **options)
    assert trainer.hear() == finds_monitor

    def run():
        trainer.tell()
        return trainer.hear()

    return run


def measure(bench):
    with bench.rig() as rig:
        serve_with_defaults(rig, wrapper=LAST_CPU)
        nowhere = {"env": {"RANKSCOPE_SOCKET": str(rig.path(".sock"))}, "finds_monitor": False}
        producer, alone, bursts = Producer(rig), Producer(rig, **nowhere), bench.size(20, 2)
        crowded = Producer(rig)
        crowded.ask("hold", 1000)
        variants = {
            "one": lambda: producer.ask("ranges", 1, bursts),
            "two": lambda: producer.ask("ranges", 2, bursts),
            "crowded": lambda: crowded.ask("ranges", 1, bursts),
            "clocks": lambda: producer.ask("clocks"),
            "idle": lambda: alone.ask("idle"),
            "python": python_variant(rig, True),
            "python idle": python_variant(rig, **nowhere),
        }
        ns = bench.interleave(variants, 15)
        assert not any(trainer["lost"] for trainer in rig.ps()), "a dropped range costs less"
    yield Figure("a range in C", ns["one"], "ns", at_most=80)
    yield Figure("  its two clock reads", ns["clocks"], "ns")
    yield Figure("  the rest", differences(ns["one"], ns["clocks"]), "ns")
    yield Figure("a range in C, two threads at once", ns["two"], "ns")
    yield Figure("a range in C, beside 1,000 open ones", ns["crowded"], "ns", at_most=80)
    yield Figure("a range in C, with no monitor", ns["idle"], "ns", at_most=1.5)
    yield Figure("a range in Python", ns["python"], "ns")
    yield Figure("a range in Python, with no monitor", ns["python idle"], "ns")
