"""Lets a live monitor watch a healthy PyTorch job, and counts what it says."""

import collections
import json
import select
import shutil
import subprocess
import time
from dataclasses import replace

from support.needs import ROOT

from .latency import serving
from .parallel_scenarios import scenario
from .recorder import RANKSCOPE, Recorder

KEPT = ROOT / "build/watch"
HEALTHY_SHARE = 0.98
STEP_S, ASK_EVERY_S = 0.05, 10
EVALUATE_EVERY, SAVE_EVERY = 500, 1200


def healthy_job(seed, seconds):
    """Two ranks, with more steps than fit in the time."""
    steps = int(2 * seconds / STEP_S)
    return replace(
        scenario(seed, "long"),
        steps=steps,
        step_s=STEP_S,
        work_share=0.6,
        evaluations=[*range(EVALUATE_EVERY, steps, EVALUATE_EVERY)],
        checkpoints=[*range(SAVE_EVERY, steps, SAVE_EVERY)],
    )


def watch(seed, seconds):
    """Prints each finding and the totals, and returns whether the job was called healthy."""
    shutil.rmtree(KEPT, ignore_errors=True)
    KEPT.mkdir(parents=True)
    plan, verdicts = healthy_job(seed, seconds), collections.Counter()
    with (
        Recorder() as recorder,
        serving(KEPT) as (socket, log),
        recorder.running(plan, socket, KEPT) as run,
    ):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not select.select([run.server.stdout], [], [], 0)[0]:
            while line := log.wait_for("warning", ASK_EVERY_S):
                print(line, flush=True)
            argv = [RANKSCOPE, "why", "--socket", socket, "--json"]
            verdict = json.loads(subprocess.run(argv, stdout=subprocess.PIPE, check=False).stdout)
            verdicts[verdict["verdict"]] += 1
            for finding in verdict["findings"]:
                print(f"{finding['cause']}: {finding['summary']}; {finding['who']}", flush=True)
        incidents = len(list(KEPT.glob("incident-*")))
        run.report(now=True)
    answers = ", ".join(f"{count} {name}" for name, count in verdicts.most_common())
    print(f"Seed {seed}, a {plan.job} job: `why` said {answers}. {KEPT} has {incidents} incidents.")
    is_sure = verdicts["healthy"] >= max(1, HEALTHY_SHARE * sum(verdicts.values()))
    return not incidents and is_sure and set(verdicts) <= {"healthy", "insufficient-data"}
