"""Checks the hook on a GPU. Exits 1 if a check fails, and 2 if the checks cannot run here."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from .checks import CHECKS
from .runner import RANKSCOPE, ROOT, CheckError, Runner, UnavailableError


def parse_names(text):
    names = text.split(",")
    for name in names:
        if name not in CHECKS:
            raise argparse.ArgumentTypeError(f"no check {name!r}; there are {', '.join(CHECKS)}")
    return names


def parse_options():
    parser = argparse.ArgumentParser(prog="check-gpu", description=__doc__)
    parser.add_argument(
        "--device", choices=("cuda", "sim"), default="cuda", help="sim is the simulated device"
    )
    parser.add_argument(
        "--only", type=parse_names, default=CHECKS, metavar="NAME,...", help=", ".join(CHECKS)
    )
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the jobs' logs and traces under it"
    )
    return parser.parse_args()


def give_up(reason):
    print(f"check-gpu: {reason}", file=sys.stderr)
    sys.exit(2)


def run_check(runner, name):
    try:
        return "PASS", CHECKS[name](runner)
    except UnavailableError as reason:
        return "SKIP", reason
    except CheckError as reason:
        return "FAIL", reason


def run_checks(options, folder):
    began_s = time.monotonic()
    python = sys.executable
    if options.device == "sim" and not os.environ.get("PYTHON"):
        python = str(ROOT / "build/torch/bin/python")
    runner = Runner(python, options.device, folder)
    try:
        print(runner.probe(), flush=True)
    except (CheckError, UnavailableError) as reason:
        give_up(f"no usable {'GPU' if options.device == 'cuda' else 'simulated device'}: {reason}")
    counts = Counter()
    for name in options.only:
        outcome, text = run_check(runner, name)
        counts[outcome] += 1
        print(f"{outcome}  {name:<24} {text}", flush=True)
    totals = f"{counts['PASS']} passed, {counts['FAIL']} failed, {counts['SKIP']} skipped"
    print(f"{totals} in {time.monotonic() - began_s:.0f} s")
    return 1 if counts["FAIL"] else 0


def main():
    options = parse_options()
    if not RANKSCOPE.exists():
        give_up(f"{RANKSCOPE} is missing; run `make`")
    # As an exception, so that the job in progress is ended too.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    if not options.keep:
        with tempfile.TemporaryDirectory(prefix="check-gpu-") as folder:
            return run_checks(options, Path(folder))
    try:
        options.keep.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="check-gpu-", dir=options.keep)).resolve()
    except OSError as error:
        give_up(f"cannot write to {options.keep}: {error.strerror}")
    print(f"logs and traces are in {folder}")
    return run_checks(options, folder)


if __name__ == "__main__":
    sys.exit(main())
