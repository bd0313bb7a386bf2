"""The monitor at its defaults with no trainer: as it starts, and after jobs have come and gone."""

import time

from bench.costs.harness import Figure, resident_mb

from support.process_resources import held_ids, wake_ups_a_second
from support.rig import script, until

# Its rank 0 dies, so that the triggers make a verdict and save a trace.
TRAINER = """
    assert rankscope.register(timeout=30)
    for _ in range(int(sys.argv[1])):
        for _ in range(20):
            with rankscope.range("forward"): pass
        time.sleep(0.005)
        rankscope.step()
    if os.environ["RANK"] == "0": os.kill(os.getpid(), signal.SIGKILL)
"""


def look(monitor, seconds):
    wake_ups = wake_ups_a_second(monitor, seconds)
    return len(held_ids(monitor, "link_id")), wake_ups, resident_mb(monitor.pid)


def one_round(bench):
    """Only `keep_exited` is shorter than by default, so that the records can be seen to go."""
    seconds = bench.size(2, 0.1)
    with bench.rig() as rig:
        monitor = rig.serve("--triggers", "all", "--keep-exited", "5s", bpf=True)
        time.sleep(seconds / 4)
        fresh = look(monitor, seconds)
        argv = [*script(TRAINER), bench.size(200, 5)]
        for trainer in [rig.start(argv, env={"RANK": str(rank)}) for rank in range(8)]:
            trainer.wait()
        until(lambda: not held_ids(monitor, "link_id"))
        time.sleep(seconds)
        kept = look(monitor, seconds)
        time.sleep(2 * seconds)
        return fresh, kept, look(monitor, seconds)


def measure(bench):
    rounds = [one_round(bench) for _ in range(bench.size(3, 1))]
    limits_mb = {
        "at its start": 8,
        "with 8 exited trainers' records": None,
        "once those are gone": 8,
    }
    for (when, limit_mb), looks in zip(limits_mb.items(), zip(*rounds)):
        links, wake_ups, resident = map(list, zip(*looks))
        yield Figure(f"probes attached {when}", links, at_most=0)
        yield Figure(f"wake-ups {when}", wake_ups, "a second", at_most=1)
        yield Figure(f"resident {when}", resident, "MB", at_most=limit_mb)
