"""Times `why --clickhouse` on made-up rows of 16,384 ranks and 1,000 steps, in both engines.

PYTHONPATH=tests build/venv/bin/python tests/bench/fleet_why.py
"""

import argparse
import json
import subprocess
import time
from statistics import median

from support.clickhouse import Current, Debian
from support.fleet_rows import MadeUpJob
from support.needs import ROOT

STEPS_AT_ONCE = 50


def measure(server, ranks, steps):
    job, straggler = MadeUpJob(server, ranks), ranks * 2 // 3
    while job.step < steps:
        job.run(STEPS_AT_ONCE, f"r = {straggler}", ms=180 * (2 * job.step >= steps))
    while server.query("SELECT count() FROM system.merges") != "0":
        time.sleep(1)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        argv = [ROOT / "build/bin/rankscope", "why", "--json", *job.arguments()]
        verdict = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=False).stdout)
        seconds.append(time.perf_counter() - began)
        named = [(finding["rank"], finding["cause"]) for finding in verdict["findings"]]
        assert named == [(straggler, "cpu-contention")], verdict
    rows, version = job.query("SELECT count() FROM steps"), server.query("SELECT version()")
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(f"ClickHouse {version}: {rows} rows, {median(seconds):.2f} s ({spread})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    for engine in (Debian, Current):
        with engine() as server:
            server.start()
            server.load_schema()
            measure(server, options.ranks, options.steps)


if __name__ == "__main__":
    main()
