"""Runs scenarios under `rankscope run`, and keeps each one's trace and truth."""

import contextlib
import dataclasses
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from support.cgroups import cgroup, own_cgroup
from support.needs import ROOT

from .faults import INJECTORS
from .truth import plain_steps, truth

RANKSCOPE = ROOT / "build/bin/rankscope"
TORCH_PYTHON = ROOT / "build/torch/bin/python"
SIMDEVICE = ROOT / "build/tests/standins/_simdevice.so"
IN_GUEST = "RANKSCOPE_TEST_GUEST" in os.environ
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


class BenchmarkError(Exception):
    pass


class Run:
    """A scenario that is running."""

    def __init__(self, server, folder):
        self.server = server
        self.folder = folder
        self.pid = self.hear()

    def hear(self):
        value = json.loads(self.server.stdout.readline() or "null")
        if value is None:
            log = self.folder / "log"
            raise BenchmarkError(f"the job failed\n{log.read_text() if log.exists() else ''}")
        return value

    def report(self, now=False):
        if now:
            os.kill(self.pid, signal.SIGTERM)
        return self.hear()


class Recorder(contextlib.AbstractContextManager):
    """Keeps a fork server for each kind of job. With `cpu_group`, the jobs run in that cgroup."""

    def __init__(self, cpu_group=None):
        self.cpu_group = cpu_group
        self.servers = {}

    def __exit__(self, *_):
        for job in list(self.servers):
            self.end_server(job)

    def server(self, job):
        python = Path(sys.executable) if job in ("synthetic", "guest") else TORCH_PYTHON
        if not python.exists():
            raise BenchmarkError("PyTorch is missing; run scripts/install-torch")
        if job == "device" and not SIMDEVICE.exists():
            raise BenchmarkError("the simulated device is missing; run make simdevice")
        if job not in self.servers:
            env = {
                "PATH": "/usr/bin:/bin:/usr/sbin:/sbin",
                "PYTHONPATH": f"{ROOT}/build/python:{ROOT}/tests:{ROOT}/tests/standins",
                "RANKSCOPE_HOOK": "1",
                "RANKSCOPE_JOB": "train",
                "RANKSCOPE_SOCKET": os.devnull,  # until a run names its monitor
                "GLOO_SOCKET_IFNAME": "lo",
                "OMP_NUM_THREADS": "1",
            }
            argv = [python, "-m", f"{__package__}.launcher", job]
            if self.cpu_group:
                # A cgroup's weight is split among CPUs by its threads' weights. With the ranks'
                # lowered, a CPU that has only an injector's idle-priority thread keeps enough.
                argv = [*self.cpu_group.wrapper, "nice", "-n15", *argv]
            self.servers[job] = subprocess.Popen(argv, env=env, start_new_session=True, **PIPES)
        return self.servers[job]

    def end_server(self, job):
        self.servers.pop(job).communicate()

    @contextlib.contextmanager
    def running(self, scenario, socket, folder, calibrated_s=None):
        """Its processes, cgroups and files are gone when the block is left."""
        if not IN_GUEST and any(INJECTORS[f.injector].needs_guest for f in scenario.faults):
            raise BenchmarkError(f"{scenario.name} affects the whole machine; use --job guest")
        with contextlib.ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder))).resolve()
            cgroups = {}
            for name in {INJECTORS[fault.injector].controller for fault in scenario.faults} - {
                None
            }:
                parent, _ = own_cgroup(name)
                if not (parent and os.access(parent, os.W_OK)):
                    raise BenchmarkError(f"{scenario.name} needs a {name} cgroup; run it as root")
                group = stack.enter_context(cgroup(name))
                if name == "cpu" and self.cpu_group:  # its ranks leave `cpu_group` for this one
                    group.set_highest_cpu_weight()
                cgroups[name] = (str(group.path), group.is_v2)
            request = {
                "scenario": dataclasses.asdict(scenario),
                "socket": str(socket),
                "folder": str(scratch),
                "cgroups": cgroups,
                "calibrated_s": calibrated_s,
            }
            server = self.server(scenario.job)
            try:
                print(json.dumps(request), file=server.stdin, flush=True)
                run = Run(server, scratch)
                yield run
                print(file=server.stdin, flush=True)
                run.hear()
            except BaseException:
                self.end_server(scenario.job)
                raise

    def calibrate(self, scenario, folder):
        """The clean step's length, for a fault that leaves the run itself no clean steps."""
        if all(fault.onset for fault in scenario.faults):
            return None
        clean = scenario.calibration()
        with self.running(clean, os.devnull, folder) as run:
            return statistics.median(plain_steps(clean, run.report()).values())

    def record(self, scenario, folder):
        """Writes SEED.pb and then SEED.json. Returns the truth and the trace's path."""
        trace = Path(folder) / f"{scenario.seed}.pb"
        calibrated_s = self.calibrate(scenario, folder)
        # The ranks come from the fork server. The command only lends them its monitor.
        command = ["sh", "-c", 'echo "$RANKSCOPE_SOCKET"; read -r _; true']
        argv = [RANKSCOPE, "run", "-o", trace, "--", *command]
        with subprocess.Popen(argv, stderr=subprocess.PIPE, **PIPES) as monitor:
            socket = monitor.stdout.readline().strip()
            if not socket:
                raise BenchmarkError(monitor.stderr.read().strip())
            with self.running(scenario, socket, folder, calibrated_s) as run:
                report = run.report()
                said = monitor.communicate()[1]
        if monitor.returncode or "no kernel events" in said:
            raise BenchmarkError(said.strip())
        known = truth(scenario, report, calibrated_s)
        trace.with_suffix(".json").write_text(json.dumps(known) + "\n")
        return known, trace


def record(scenario, folder):
    """One scenario, as for a test: `record(scenario(1, "quota", "synthetic", strength=1), path)`.

    The job gets the CPUs before all else on the machine, which would otherwise be a real fault too,
    and perhaps the costlier one. The folder must be on a disk, as some faults wait for it.
    """
    with cgroup("cpu", "job") as group, Recorder(group) as recorder:
        group.set_highest_cpu_weight()
        return recorder.record(scenario, folder)
