"""Asks a monitor as msMonitor's dyno does, byte for byte, and has trainers that do as told."""

import json
import re
import socket
import struct
import sys

ASK = """
import socket, sys
link = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
link.sendall(bytes.fromhex(sys.argv[2]))
sys.stdout.buffer.write(link.makefile("rb").read()[4:])
"""
MONITOR = {
    "start": ("NPU_MONITOR_START", "false"),
    "stop": ("NPU_MONITOR_STOP", "false"),
    "interval": ("REPORT_INTERVAL_S", 60),
    "duration": ("DURATION", 0),
    "kinds": ("MSPTI_ACTIVITY_KIND", "Marker"),
    "log_file": ("NPU_MONITOR_LOG_FILE", ""),
    "export_type": ("NPU_MONITOR_EXPORT_TYPE", "DB"),
    "lines": ("JSONL_ROTATE_LOG_LINES", ""),
    "files": ("JSONL_ROTATE_LOG_FILES", ""),
    "filter": ("NPU_MONITOR_FILTER", ""),
}
TRACE = dict(
    pair.split("=")
    for pair in """
        record_shapes=false profile_memory=false with_stack=false with_flops=false
        with_modules=false activities=CPU,NPU analyse=false async_mode=false profiler_level=Level0
        aic_metrics=AiCoreNone l2_cache=false op_attr=false msprof_tx=false
        gc_detect_threshold=None data_simplification=true export_type=Text host_sys=None
        sys_io=false sys_interconnection=false mstx_domain_include=None mstx_domain_exclude=None
        is_rank=false rank_list=None
    """.split()  # noqa: SIM905 - it reads better than 23 lines
)
OBEY = """
    def mark(name, count=1):
        for _ in range(count):
            with rankscope.range(name, domain="test"): pass
    def step(count=1):
        for _ in range(count): rankscope.step()
    say(rankscope.register(timeout=30))
    while line := hear():
        value = eval(line)
        rankscope.flush(30)
        say(value)
"""


class Dyno:
    """Starts a monitor, whose requests may name files under `folder`."""

    def __init__(self, rig, folder=None, more=(), **options):
        self.rig = rig
        self.folder = folder or rig.folder / "out"
        if not folder:
            self.folder.mkdir()
            self.folder.chmod(0o1777)
        places = "--dynolog-dir", self.folder, "--dynolog-sockets", rig.folder
        self.monitor = rig.serve("--dynolog=0", *places, *more, **options)
        self.port = int(re.search(r"answered on port (\d+)", self.monitor.log())[1])

    def ask(self, text, **user):
        frame = struct.pack("=i", len(text.encode())) + text.encode()
        if user:
            argv = ["/usr/bin/python3", "-S", "-c", ASK, self.port, frame.hex()]
            return json.loads(self.rig.call(argv, **user).stdout)
        with socket.create_connection(("127.0.0.1", self.port), timeout=90) as link:
            link.sendall(frame)
            with link.makefile("rb") as stream:
                return json.loads(stream.read(int.from_bytes(stream.read(4), sys.byteorder)))

    def send(self, lines, job_id=0, pids=0, limit=3, user=None):
        config = "\\n".join(f"{key}={value}" for key, value in lines)
        members = ['"fn": "setKinetOnDemandRequest"', f'"config": "{config}"']
        members += [f'"job_id": {job_id}', f'"pids": [{pids}]', f'"process_limit": {limit}']
        return self.ask("\n{\n    " + ",\n    ".join(members) + "\n}", **(user or {}))

    def status(self, user=None):
        return self.ask('{"fn":"getStatus"}', **(user or {}))

    def npu_monitor(self, user=None, **flags):
        assert flags.keys() <= MONITOR.keys()
        lines = [(key, flags.get(flag, default)) for flag, (key, default) in MONITOR.items()]
        return self.send(lines, user=user)

    def start(self, **flags):
        return self.npu_monitor(start="true", **{"log_file": self.folder, **flags})

    def stop(self, **flags):
        return self.npu_monitor(stop="true", **flags)

    def nputrace(self, start_step=-1, iterations=2, log_file=None, **flags):
        selection = {k: flags.pop(k) for k in ("job_id", "pids", "limit", "user") if k in flags}
        assert flags.keys() <= TRACE.keys()
        flags["is_rank"] = str("rank_list" in flags).lower()
        lines = [
            ("ACTIVITIES_LOG_FILE", log_file or self.folder),
            ("PROFILE_START_ITERATION", 0),
            ("PROFILE_START_STEP", start_step),
            ("ACTIVITIES_ITERATIONS", iterations),
            *((f"PROFILE_{flag.upper()}", value) for flag, value in (TRACE | flags).items()),
        ]
        return self.send(lines, **selection)

    def outcomes(self):
        """By rank, of the latest recording."""
        return {r["rank"]: r["outcome"] for r in self.status().get("npuRanks", [])}


class Trainer:
    """Evaluates what the test tells it to, and returns once the monitor has the records."""

    def __init__(self, rig, rank=0, setup="pass", env=None, **options):
        environment = {"RANK": str(rank), **(env or {})}
        self.process = rig.trainer(f"\n    {setup}{OBEY}", env=environment, **options)
        self.pid = self.process.pid
        assert self.process.hear()

    def __call__(self, expression):
        self.process.stdin.write(expression.encode() + b"\n")
        return self.process.hear(60)
