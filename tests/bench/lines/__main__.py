"""scripts/accuracy lines where|diff FOLDER. A run that the folder has is only scored again."""

import argparse
import json
import os
import random
import subprocess
from pathlib import Path

from bench.accuracy import seed_range
from bench.accuracy.recorder import RANKSCOPE

from . import plant


def ask(*arguments):
    result = subprocess.run([RANKSCOPE, *arguments, "--json"], capture_output=True, check=False)
    return json.loads(result.stdout)


def record(options, name, job, fault, steps):
    trace = options.folder / f"{name}.pb"
    if trace.exists():
        return trace
    script = options.folder / "train.py"
    plant.write(job, fault, script)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with trace.with_suffix(".log").open("w") as log:
        subprocess.run(
            [RANKSCOPE, "run", "-o", trace, "--", options.python, *launcher, script],
            env={**os.environ, "STEPS": str(steps), "GLOO_SOCKET_IFNAME": "lo"},
            cwd=options.folder,
            stdout=log,
            stderr=log,
            check=True,
        )
    return trace


def function_of(found):
    return (found[0].get("where") or {}).get("function") if found else None


def draw_fault(draw, job, step_seconds):
    function, kind = draw.choice(list(plant.calls_of(job))), draw.choice(list(plant.KINDS))
    fault = plant.Fault(function, kind, step_seconds, rank=draw.choice([0, 1, 1, None]))
    # A worker has a whole step for its batch, so only what goes beyond that slows the job.
    fault.is_in_worker = job == "plain" and function in ("__getitem__", "augment")
    return fault


def score_where(options):
    right = 0
    for seed in options.seeds:
        draw, job = random.Random(seed), list(plant.JOBS)[seed % len(plant.JOBS)]
        fault = draw_fault(draw, job, draw.uniform(0.015, 0.04))
        fault.step_seconds += 0.03 * fault.is_in_worker
        # What every rank has always done is a hint, and no finding.
        fault.first_step = draw.choice([25, 35] if fault.rank is None else [0, 25, 35])
        verdict = ask("why", record(options, f"where-{seed}", job, fault, 70))
        named = function_of(verdict["findings"])
        right += named == fault.function
        if named != fault.function:
            print(f"seed {seed}: {job}, {fault}: {verdict['verdict']}, in {named}", flush=True)
    print(f"`where` is the planted function in {right} of {len(options.seeds)}")


def score_diff(options):
    same = right = healthy = 0
    shares = []
    for seed in options.seeds:
        draw, job = random.Random(seed), list(plant.JOBS)[seed % len(plant.JOBS)]
        earlier, base = (
            record(options, f"base-{number}", job, None, 200)
            for number in (seed - len(plant.JOBS), seed)
        )
        equal = ask("diff", earlier, base)
        verdict = ask("why", base)
        healthy += verdict["verdict"] == "healthy"
        shares += [hint["share"] for hint in verdict["hints"] if "share" in hint]
        fault = None
        while not fault or fault.is_in_worker:
            fault = draw_fault(draw, job, 0.1 * equal["after"]["step"]["lengthNs"] / 1e9)
        slower = ask("diff", base, record(options, f"slower-{seed}", job, fault, 200))
        named = function_of(slower["changes"])
        same += equal["verdict"] == "same"
        right += slower["verdict"] == "slower" and named == fault.function
        if equal["verdict"] != "same":
            print(f"seed {seed}: {job}, equal runs: {equal['verdict']}", flush=True)
        if slower["verdict"] != "slower" or named != fault.function:
            print(f"seed {seed}: {job}, {fault}: {slower['verdict']}, in {named}", flush=True)
    count = len(options.seeds)
    print(f"equal runs are `same` in {same} of {count}, and {healthy} are `healthy`")
    print(f"they have {len(shares)} hints, of which {sum(s < 0.05 for s in shares)} are under 5%")
    print(f"a regression of 10% is `slower`, in the planted function, in {right} of {count}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["where", "diff"])
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--python", required=True, help="one with transformers and lightning")
    parser.add_argument("--seeds", type=seed_range, default=range(20), help="such as 0-99")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    (score_where if options.what == "where" else score_diff)(options)


if __name__ == "__main__":
    main()
