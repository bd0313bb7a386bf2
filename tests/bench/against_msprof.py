"""Times `decode` plus a CSV export against the vendor's `export summary` of the same capture.

    RANKSCOPE_MSPROF=CHECKOUT python3 tests/bench/against_msprof.py PROF_FOLDER

They take turns, each on a fresh copy, since the vendor's parser keeps its results in the folder.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[2]
OURS_A_ROUND = 10


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(*commands):
    """Seconds on the wall clock and on the CPU."""
    cpu, wall = cpu_seconds(), time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - wall, cpu_seconds() - cpu


def fresh_copy(capture, top):
    copy = top / "PROF_copy"
    shutil.rmtree(copy, ignore_errors=True)
    for side in [*capture.glob("host"), *capture.glob("device_*")]:
        ignore = shutil.ignore_patterns("sqlite", "*.complete")
        shutil.copytree(side, copy / side.name, copy_function=shutil.copyfile, ignore=ignore)
    for folder in copy.rglob("*/"):
        folder.chmod(0o755)
    return copy


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capture", type=Path, help="a PROF_ folder")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--command", default=ROOT / "build/bin/rankscope")
    options = parser.parse_args()
    script = Path(os.environ.get("RANKSCOPE_MSPROF", "")) / "analysis/msprof/msprof.py"
    if not script.is_file():
        parser.error("set RANKSCOPE_MSPROF to a checkout of Ascend/msprof")
    if not (options.capture / "host").is_dir():
        parser.error(f"{options.capture} is no PROF_ folder with a host folder")

    times = {"msprof": [], "rankscope": []}
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        # As on a second use, the vendor's Python is already compiled.
        python = [sys.executable, "-X", f"pycache_prefix={top / 'compiled'}"]
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        for _ in range(options.rounds + 1):
            copy = fresh_copy(options.capture, top)
            times["msprof"].append(timed([*python, script, "export", "summary", "-dir", copy]))
            if not list(copy.glob("mindstudio_profiler_output/task_time_*.csv")):
                sys.exit("the vendor's parser exported no tasks")
            for _ in range(OURS_A_ROUND):
                copy = fresh_copy(options.capture, top)
                decode = [options.command, "decode", copy, "-o", copy / "t.pb"]
                export = [
                    options.command,
                    "export",
                    copy / "t.pb",
                    "-f",
                    "csv",
                    "-o",
                    copy / "t.csv",
                ]
                times["rankscope"].append(timed(decode, export))
        rows = len((copy / "t.csv").read_text().splitlines()) - 1

    medians = {}
    for tool, samples in times.items():
        warm = samples[len(samples) // (options.rounds + 1) :]
        wall, cpu = medians[tool] = [median(column) for column in zip(*warm, strict=True)]
        print(f"{tool:10} {wall * 1e3:8.1f} ms, {cpu * 1e3:8.1f} ms of CPU (median of {len(warm)})")
    wall, cpu = (a / b for a, b in zip(medians["msprof"], medians["rankscope"], strict=True))
    print(f"{wall:.0f} times as fast, {cpu:.0f} times by CPU, for {rows} records")


if __name__ == "__main__":
    main()
