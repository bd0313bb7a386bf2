"""The benchmark's commands. They exit 1 if a target is missed, and 2 on an error."""

import argparse
import signal
import sys
import time
from pathlib import Path

from .guest import record_in_guest
from .latency import latency
from .recorder import IN_GUEST, RANKSCOPE, BenchmarkError, Recorder
from .scenarios import JOBS, NAMES, scenario
from .score import describe, score


def seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def record(options):
    options.folder.mkdir(parents=True, exist_ok=True)
    seeds = [seed for seed in options.seeds if not (options.folder / f"{seed}.json").exists()]
    if seeds and options.job == "guest" and not IN_GUEST:
        record_in_guest(options.folder, seeds, options.only)
        return True
    failed = []
    with Recorder() as recorder:
        for seed in seeds:
            began = time.monotonic()
            plan = scenario(seed, options.only, options.job)
            try:
                truth, _ = recorder.record(plan, options.folder)
            except BenchmarkError as error:
                print(f"seed {seed}, {plan.name}: {error}", file=sys.stderr)
                failed.append(seed)
                continue
            took_s = time.monotonic() - began
            print(f"{describe(truth)}: {truth['standing']} ({took_s:.1f} s)", flush=True)
    if failed:
        raise BenchmarkError(f"seeds {failed} were not recorded; the same command tries them again")
    return True


def parse():
    parser = argparse.ArgumentParser(prog="scripts/accuracy", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")

    command = commands.add_parser("record", help="run each seed's scenario, and keep its trace")
    command.add_argument("folder", type=Path, help="on a disk, as some faults wait for it")
    command.add_argument("--seeds", type=seed_range, required=True, metavar="A-B")
    command.add_argument("--only", choices=NAMES, help="give every seed this scenario")
    command.add_argument("--job", choices=JOBS, help="give every seed this job")
    command.set_defaults(action=record)

    command = commands.add_parser("score", help="compare the verdicts with the truth")
    command.add_argument("folder", type=Path)
    command.set_defaults(action=lambda options: score(options.folder))

    command = commands.add_parser("latency", help="time the live monitor's verdict")
    command.add_argument("--runs", type=int, default=10)
    command.add_argument("--seed", type=int, default=0, help="of the first run")
    command.set_defaults(action=lambda o: latency(range(o.seed, o.seed + o.runs)))
    return parser.parse_args()


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not RANKSCOPE.exists():
            raise BenchmarkError("rankscope is not built; run make")
        return 0 if options.action(options) else 1
    except BenchmarkError as error:
        print(f"accuracy: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


sys.exit(main())
