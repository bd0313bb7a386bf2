"""Runs the jobs, with or without the hook, within one deadline."""

import contextlib
import json
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
RANKSCOPE = ROOT / "build/bin/rankscope"

TOTAL_S = 460  # which leaves time to end the last job within 8 minutes
JOB_S = 60
# In this time a job prints its stacks and exits, and the monitor writes its trace.
GRACE_S = 5


class CheckError(Exception):
    """The check fails."""


class UnavailableError(Exception):
    """The check needs something that this host or device lacks."""


@dataclass
class Run:
    result: dict  # what the job returned
    trace: Path
    why: dict  # empty without the hook

    @property
    def watched_steps(self):
        rows = [row for job in self.why["jobs"] for row in job.get("steps", [])]
        return {row["step"]: row for row in rows if "deviceWorkNs" in row}


def last_error(log):
    lines = [line for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if "Error" in line or "Exception" in line]
    return (errors or lines or ["it printed nothing"])[-1].strip()[:300]


def end_group(process):
    """The process leads a group of its own, which has whatever the job started."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_S / 2)


class Runner:
    def __init__(self, python, device, folder):
        self.device = device
        self._python, self._folder = python, folder
        self._deadline_s = time.monotonic() + TOTAL_S
        self._count = 0
        self._speeds = {}
        paths = [ROOT / "tests", ROOT / "tests/standins", os.environ.get("PYTHONPATH")]
        self._env = {
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for deterministic products
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "TRITON_CACHE_DIR": str(folder / "triton"),
            "RANK": "0",
            "LOCAL_RANK": "0",
            "WORLD_SIZE": "1",
        }

    def probe(self):
        """Measures the device, so that every job is sized alike, and describes it."""
        result = self.plain("probe").result
        self._speeds = result["speeds"]
        return result["description"]

    def plain(self, job, **arguments):
        """Without the hook."""
        return self._run(job, False, **arguments)

    def hooked(self, job, **arguments):
        """It fails if the hook warns or times no step, as a hook that is off breaks nothing."""
        run = self._run(job, True, **arguments)
        run.why = json.loads(self._ask("why", "--json", "--steps", run.trace, statuses=(0, 1, 3)))
        if not run.watched_steps:
            raise CheckError(f"no step of the job {job} has device times")
        return run

    def records(self, run):
        lines = self._ask("export", run.trace, "--format", "jsonl").splitlines()
        return [json.loads(line) for line in lines]

    def _allow_s(self, wanted_s):
        left_s = self._deadline_s - time.monotonic()
        if left_s < 1:
            raise CheckError(f"the {TOTAL_S} s for all checks are over; run this one with --only")
        return min(wanted_s, left_s)

    def _ask(self, *arguments, statuses=(0,)):
        command, timeout_s = [RANKSCOPE, *arguments], self._allow_s(JOB_S)
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=timeout_s)
        except subprocess.TimeoutExpired:
            raise CheckError(f"rankscope {arguments[0]} took over {timeout_s:.0f} s") from None
        if done.returncode not in statuses:
            raise CheckError(f"rankscope {arguments[0]} failed: {last_error(done.stderr)}")
        return done.stdout

    def _wait_for(self, command, folder, timeout_s):
        """Returns the exit status, or None after the time-out."""
        with (folder / "output.log").open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            return process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None
        finally:
            end_group(process)

    def _run(self, job, has_hook, timeout_s=JOB_S, status=0, **arguments):
        timeout_s = self._allow_s(timeout_s)
        self._count += 1
        folder = self._folder / f"{self._count:02}-{job}-{'hooked' if has_hook else 'plain'}"
        folder.mkdir()
        request = {"job": job, "arguments": arguments, "timeout_s": timeout_s}
        request.update(device=self.device, speeds=self._speeds)
        # The job's warnings are kept apart from the monitor's, such as of missing kernel events.
        command = ["sh", "-c", 'exec "$@" 2>job.log', "sh", self._python, "-m", "bench.gpu.jobs"]
        if has_hook:
            command = [RANKSCOPE, "run", "-o", "trace.pb", "--", *command]
        began_s = time.monotonic()
        ended = self._wait_for([*command, json.dumps(request)], folder, timeout_s + GRACE_S)

        who = f"the job {job} {'with' if has_hook else 'without'} the hook"
        log_path = folder / "job.log" if (folder / "job.log").exists() else folder / "output.log"
        log, result_path = log_path.read_text(errors="replace"), folder / "result.json"
        for line in log.splitlines():
            if "rankscope: warning" in line:
                raise CheckError(f"{who} printed: {line}")
        if ended != status and time.monotonic() - began_s >= timeout_s:
            raise CheckError(f"{who} took over {timeout_s:.0f} s")
        if ended != status or not result_path.exists():
            raise CheckError(f"{who} ended with status {ended}: {last_error(log)}")
        result = json.loads(result_path.read_text())
        if "unavailable" in result:
            raise UnavailableError(result["unavailable"])
        if result["has_hook"] != has_hook:
            raise CheckError(f"{who} {'did not load' if has_hook else 'loaded'} the hook")
        return Run(result, folder / "trace.pb", {})
