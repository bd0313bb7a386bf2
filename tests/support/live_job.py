"""A real two-rank job that takes faults on request, and the incidents that a monitor saves."""

import re
from pathlib import Path

from support.rig import until

ALL_TRIGGERS = ("--triggers", "all")
# Two ranks that mostly sleep. Each line on standard input is a fault for rank 1, as Python.
JOB = """
    import multiprocessing, socket
    fault = multiprocessing.Array("c", 200)
    def train(rank, link):
        rankscope.register(rank=rank, world_size=2, job=os.environ.get("NAME", "j"))
        real_time()
        for step in range(int(os.environ.get("STEPS", 10**6))):
            time.sleep(0.05)
            if rank == 1:
                exec(fault.value)
            with rankscope.collective("all_reduce", comm_name="dp"):
                link.send(b"x"), link.recv(1)
            rankscope.step()
    def slow_loader():
        with rankscope.range("next", domain="dataloader"): time.sleep(0.1)
    def deadlock():
        threading.Event().wait()
    fault.value = os.environ.get("FAULT", "").encode()
    ranks = [multiprocessing.Process(target=train, args=a) for a in enumerate(socket.socketpair())]
    for rank in ranks: rank.start()
    while line := hear(): fault.value = line.encode()
    for rank in ranks: rank.join()
"""


def start_job(rig, name="j"):
    job = rig.trainer(JOB, env={"NAME": name})
    until(lambda: [t["step"] > 15 for t in rig.ps() if t["job"] == name] == [True] * 2, 30)
    return job


def await_incident(monitor, outcome):
    found = until(lambda: re.search(rf"saved as (\S+-{outcome}-\S+)", monitor.log()), 40)
    return Path(found[1])
