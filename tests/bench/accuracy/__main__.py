"""The benchmark's commands. They exit 1 if a target is missed, and 2 on an error."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from . import device_scenarios, seed_range
from .guest import record_in_guest
from .latency import latency
from .parallel_scenarios import JOBS as PARALLEL_JOBS
from .parallel_scenarios import NAMES, scenario
from .recorder import IN_GUEST, RANKSCOPE, BenchmarkError, Recorder
from .scenarios import JOBS
from .score import describe, score
from .watch import watch


def plan_of(seed, name, job):
    is_only_on_device = name in device_scenarios.NAMES and name not in NAMES
    if job == device_scenarios.JOB or (is_only_on_device and not job):
        return device_scenarios.scenario(seed, name)
    if is_only_on_device:
        raise ValueError(f"the job {job} cannot have the scenario {name}")
    return scenario(seed, name, job)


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
            try:
                plan = plan_of(seed, options.only, options.job)
            except ValueError as error:
                raise BenchmarkError(error) from None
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


def simulator():
    """Only its commands need NumPy and protobuf."""
    from . import simulate

    return simulate


def add_rankscope(command):
    command.add_argument(
        "--rankscope",
        type=Path,
        default=os.environ.get("RANKSCOPE_SCORED", RANKSCOPE),
        metavar="PATH",
        help="the program to score (default: $RANKSCOPE_SCORED, or this build's)",
    )


def parse():
    parser = argparse.ArgumentParser(prog="scripts/accuracy", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")

    command = commands.add_parser("record", help="run each seed's scenario, and keep its trace")
    command.add_argument("folder", type=Path, help="on a disk, as some faults wait for it")
    command.add_argument("--seeds", type=seed_range, required=True, metavar="A-B")
    names = dict.fromkeys((*NAMES, *device_scenarios.NAMES))
    jobs = [*JOBS, *PARALLEL_JOBS, device_scenarios.JOB]
    command.add_argument("--only", choices=names, help="give every seed this scenario")
    command.add_argument("--job", choices=jobs, help="give every seed this job")
    command.set_defaults(action=record)

    command = commands.add_parser("score", help="compare the verdicts with the truth")
    command.add_argument("folder", type=Path)
    add_rankscope(command)
    command.set_defaults(action=lambda options: score(options.folder, options.rankscope))

    command = commands.add_parser("simulate", help="score the verdict on simulated parallel jobs")
    command.add_argument("--seeds", type=seed_range, required=True, metavar="A-B")
    command.add_argument("--only", default="all", help="`healthy`, `faulty`, or one scenario")
    command.add_argument("--keep", type=Path, metavar="DIR", help="keep traces and truths there")
    command.add_argument("--drift", type=float, help="of a CPU's speed, for the measured one")
    command.add_argument("--processes", type=int, help="default: one for each CPU")
    add_rankscope(command)
    command.set_defaults(action=lambda options: simulator().simulate(options))

    command = commands.add_parser("noise", help="print the simulator's table of noise")
    command.add_argument("traces", type=Path, nargs="+", help="of long healthy data-parallel jobs")
    command.set_defaults(action=lambda options: simulator().noise(options))

    command = commands.add_parser("latency", help="time the live monitor's verdict")
    command.add_argument("--runs", type=int, default=10)
    command.add_argument("--seed", type=int, default=0, help="of the first run")
    command.set_defaults(action=lambda o: latency(range(o.seed, o.seed + o.runs)))

    command = commands.add_parser("watch", help="count a live monitor's findings on a healthy job")
    command.add_argument("--minutes", type=float, default=30)
    command.add_argument("--seed", type=int, default=0)
    command.set_defaults(action=lambda options: watch(options.seed, 60 * options.minutes))
    return parser.parse_args()


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        program = getattr(options, "rankscope", RANKSCOPE)
        if not program.exists():
            raise BenchmarkError(f"{program} is missing; run make")
        return 0 if options.action(options) else 1
    except BenchmarkError as error:
        print(f"accuracy: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


sys.exit(main())
