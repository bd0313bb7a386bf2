"""Times `why --clickhouse` on made-up rows of 100,000 ranks in tensor, pipeline and data groups.

PYTHONPATH=tests build/venv/bin/python tests/bench/fleet_why.py

Most ranks wait for the straggler only through its tensor group or pipeline, and their data group.
"""

import argparse
import json
import subprocess
import time
from statistics import median

from support.clickhouse import Current, Debian
from support.fleet_rows import GridJob
from support.needs import ROOT

ENGINES = {"old": Debian, "current": Current}


def measure(server, ranks, steps):
    job, straggler = GridJob(server, ranks), ranks * 2 // 3
    job.run(steps // 2).run(steps - steps // 2, straggler, ms=180)
    while server.query("SELECT count() FROM system.merges") != "0":
        time.sleep(1)
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        argv = [ROOT / "build/bin/rankscope", "why", "--json", *job.arguments()]
        verdict = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=False).stdout)
        seconds.append(time.perf_counter() - began)
        named = [(finding["rank"], finding["cause"]) for finding in verdict["findings"]]
        assert named == [(straggler, "cpu-contention")], verdict
    print(verdict["findings"][0]["who"])
    rows, version = job.query("SELECT count() FROM steps"), server.query("SELECT version()")
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(f"ClickHouse {version}: {rows} rows, {median(seconds):.2f} s ({spread})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=100_000, help="a multiple of 32")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--engine", choices=ENGINES, action="append", help="default: both")
    options = parser.parse_args()
    for engine in options.engine or ENGINES:
        with ENGINES[engine]() as server:
            server.start()
            server.load_schema()
            measure(server, options.ranks, options.steps)


if __name__ == "__main__":
    main()
