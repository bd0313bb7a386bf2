"""A fork server for one kind of job, so that PyTorch is imported once.

For each request on standard input it forks a launcher, which leads a process group, runs the
scenario and reports the job's clock. The next line, or the end of the input, kills that group.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from support.cgroups import Cgroup

from . import device_scenarios, network
from .faults import INJECTORS
from .parallel_scenarios import JOBS as PARALLEL_JOBS
from .scenarios import Scenario
from .stage import FORK, Rank, Stage

MODULES = {"synthetic": ".synthetic", "torch": ".ddp", "guest": ".synthetic"}
MODULES |= dict.fromkeys(PARALLEL_JOBS, ".parallel")
MODULES[device_scenarios.JOB] = ".device"
LIMIT_S, LIMIT_A_STEP_S = 60, 0.05


def say(value):
    print(json.dumps(value), flush=True)


def run_rank(job, stage, number):
    rank = Rank(stage, number)
    rank.enter()
    job.train(rank)


def supervise(stage, ranks):
    """Returns when the ranks have ended, or a fatal fault has had its time, or on SIGTERM."""
    scenario = stage.scenario
    limit_s = LIMIT_S + (LIMIT_A_STEP_S + scenario.step_s) * scenario.steps
    deadline = time.monotonic() + limit_s
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    while any(rank.is_alive() for rank in ranks):
        if signal.sigtimedwait({signal.SIGTERM}, 0.05):
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"the job still ran after {limit_s:.0f} s")
        began = scenario.is_fatal and stage.injectors[0].began.value
        if began and time.monotonic() > began + scenario.hang_s + 0.4:
            if scenario.ending != "hanging":
                for rank in ranks:
                    rank.kill()
                time.sleep(0.05)
            return
    if not scenario.is_fatal and any(rank.exitcode for rank in ranks):
        raise RuntimeError(f"the ranks exited with {[rank.exitcode for rank in ranks]}")


def launch(job, request):
    scenario = Scenario.from_json(request["scenario"])
    os.environ["RANKSCOPE_SOCKET"] = request["socket"]
    cgroups = {
        name: Cgroup(Path(path), is_v2) for name, (path, is_v2) in request["cgroups"].items()
    }
    stage = Stage(scenario, request["folder"], cgroups, request["calibrated_s"])
    if any(INJECTORS[fault.injector].needs_network for fault in scenario.faults):
        network.isolate()
    for fault in scenario.faults:
        stage.injectors.append(INJECTORS[fault.injector](stage, fault))

    job.prepare(stage)
    ranks = [FORK.Process(target=run_rank, args=(job, stage, n)) for n in range(scenario.world)]
    for rank in ranks:
        rank.start()
    job.launched(stage)
    supervise(stage, ranks)
    for neighbour in stage.neighbours:
        if neighbour.exitcode:
            raise RuntimeError(f"a neighbour exited with {neighbour.exitcode}")
        neighbour.kill()
    return {
        "clocks": [[at for at in clock if at] for clock in stage.clocks],
        "device_work_ns": [[ns for ns in steps if ns] for steps in stage.device_work_ns],
        "began": [injector.began.value for injector in stage.injectors],
        "culprits": [[pid for pid in injector.culprits if pid] for injector in stage.injectors],
    }


def lead(job, request):
    """In the launcher. It stays until it is killed, as a hung job must outlast its trace."""
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(Path(request["folder"]) / "log", os.O_CREAT | os.O_WRONLY | os.O_APPEND), 2)
        say(os.getpid())
        try:
            say(launch(job, request))
        except Exception:
            traceback.print_exc()
            say(None)
        signal.pause()
    finally:
        os._exit(1)


def main():
    job = importlib.import_module(MODULES[sys.argv[1]], __package__).Job()
    gc.collect()
    gc.freeze()  # or a rank's first full collection would copy the whole of this heap
    while line := sys.stdin.readline():
        pid = os.fork()
        if pid == 0:
            lead(job, json.loads(line))
        os.setpgid(pid, pid)
        try:
            sys.stdin.readline()
        finally:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        say("ended")


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):
        main()
