"""Times the answers to Kineto's polls, while trainers are busy and traces are being paged out.

    python3 tests/bench/poll_latency.py [--pollers 300] [--seconds 20] [--realtime]

Each time runs from before the poll is sent until the kernel queues the answer, so it includes the
monitor's wait for a CPU. Half way, `gputrace` asks for 8 ranks. Exits 1 if 1% took over 10 ms.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support import dyno
from support.needs import ROOT
from support.rig import MS, Rig, until

BUSY = """
    say(rankscope.register(timeout=30))
    while True:
        for _ in range(100):
            with rankscope.range("layer"): spin(20e-6)
        time.sleep(0.005)
        rankscope.step()
"""
# Each polls once a second, which is five times as often as Kineto.
POLLERS = (
    Path(dyno.__file__).read_text()
    + """
import random
SO_TIMESTAMPNS = 35
count, seconds = json.loads(hear())
for _ in range(count):
    if os.fork(): continue
    kineto, times = Kineto(), []
    kineto.socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    poll = datagram(b"req", struct.pack("=iiqi", 3, 1, 0, os.getpid()))
    time.sleep(2 + random.random())
    for _ in range(seconds):
        sent = time.time_ns()
        kineto.socket.sendto(poll, kineto.daemon)
        whole, part = struct.unpack("qq", kineto.socket.recvmsg(9000, 64)[1][0][2])
        times.append(whole * 10**9 + part - sent)
        time.sleep(1)
    os.write(1, json.dumps(times).encode() + b"\\n")
    hear()
    os._exit(0)
hear()
"""
)


def report(name, times):
    times = sorted(times)
    median, high = times[len(times) // 2], times[len(times) * 99 // 100]
    late = sum(t > 10 * MS for t in times)
    print(
        f"{name}: {len(times)} polls, median {median / MS:.2f} ms, 99% {high / MS:.2f} ms, "
        f"worst {times[-1] / MS:.1f} ms, {late} over 10 ms"
    )
    return high <= 10 * MS


def measure(rig, options):
    rig.env["KINETO_IPC_SOCKET_DIR"] = str(rig.folder)
    rig.env["PYTHONPATH"] = str(ROOT / "build/python")
    monitor = rig.serve("--dynolog=0", bpf=True)
    tasks = Path(f"/proc/{monitor.pid}/task")
    (thread,) = until(lambda: [t for t in tasks.iterdir() if "polls" in (t / "comm").read_text()])
    if options.realtime:
        os.sched_setscheduler(int(thread.name), os.SCHED_FIFO, os.sched_param(1))
    port = int(re.search(r"answered on port (\d+)", monitor.log())[1])
    for rank in range(4):
        assert rig.trainer(BUSY, env={"RANK": str(rank), "RANKSCOPE_JOB": "busy"}).hear()
    pollers = rig.trainer(POLLERS)
    pollers.stdin.write(f"[{options.pollers}, {options.seconds}]\n".encode())
    began, paged, reply = time.monotonic(), 0, None
    while time.monotonic() < began + options.seconds + 3:
        rig.cli("trace", "--last", "60s", "-o", "paged.pb")
        paged += (rig.folder / "paged.pb").stat().st_size
        if not reply and time.monotonic() > began + options.seconds / 2:
            reply = dyno.gputrace(port, rig.folder / "t.json", process_limit=8)
    times = [pollers.hear(120) for _ in range(options.pollers)]
    triggered = len(reply["processesMatched"])
    print(f"{len(rig.ps())} trainers, {triggered} triggered, {paged >> 20} MiB paged out")
    polls = options.pollers * options.seconds
    ran, waited, _ = (int(n) / polls for n in (thread / "schedstat").read_text().split())
    print(f"a poll ran {ran / MS:.3f} ms and waited {waited / MS:.3f} ms for a CPU")
    first = report("first", [each[0] for each in times])
    return report("later", [t for each in times for t in each[1:]]) and first


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pollers", type=int, default=300)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--realtime", action="store_true", help="the thread never waits for a CPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        rig = Rig(ROOT / "build", Path(folder))
        try:
            return 0 if measure(rig, options) else 1
        finally:
            rig.close()


if __name__ == "__main__":
    sys.exit(main())
