"""Control groups beneath the test's own, on either version of the hierarchy."""

import contextlib
import os
from pathlib import Path

from support.needs import need
from support.rig import until

MOUNT = Path("/sys/fs/cgroup")


class Cgroup:
    def __init__(self, path, is_v2):
        self.path = path
        self.is_v2 = is_v2
        # Put before a command, it runs the command inside.
        self.wrapper = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', path / "cgroup.procs"]

    def limit_memory(self, size):
        (self.path / ("memory.max" if self.is_v2 else "memory.limit_in_bytes")).write_text(
            f"{size}"
        )

    def limit_cpu(self, quota_us, period_us):
        if self.is_v2:
            (self.path / "cpu.max").write_text(f"{quota_us} {period_us}")
        else:
            (self.path / "cpu.cfs_period_us").write_text(f"{period_us}")
            (self.path / "cpu.cfs_quota_us").write_text(f"{quota_us}")

    def set_highest_cpu_weight(self):
        name, weight = ("cpu.weight", 10_000) if self.is_v2 else ("cpu.shares", 262_144)
        (self.path / name).write_text(f"{weight}")

    def unreclaimable_bytes(self):
        """What it uses, less the file pages that the kernel could drop."""
        used = self.path / ("memory.current" if self.is_v2 else "memory.usage_in_bytes")
        stat = dict(line.split() for line in (self.path / "memory.stat").read_text().splitlines())
        return int(used.read_text()) - int(stat["active_file"]) - int(stat["inactive_file"])

    def throttled_ns(self):
        stat = dict(line.split() for line in (self.path / "cpu.stat").read_text().splitlines())
        return int(stat["throttled_usec"]) * 1000 if self.is_v2 else int(stat["throttled_time"])


def own_cgroup(controller):
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            return MOUNT / controller / path.lstrip("/"), False
        if not controllers:
            unified = MOUNT / path.lstrip("/")
            enabled = unified / "cgroup.subtree_control"
            if enabled.exists() and controller in enabled.read_text().split():
                return unified, True
    return None, False


@contextlib.contextmanager
def cgroup(controller, name="test"):
    """Its processes must have been told to end by the time the block does."""
    parent, is_v2 = own_cgroup(controller)
    need(parent and os.access(parent, os.W_OK), f"a {controller} cgroup to make children in")
    path = parent / f"rankscope-{name}-{os.getpid()}"
    path.mkdir()
    try:
        yield Cgroup(path, is_v2)
    finally:
        members = path / "cgroup.procs"
        for pid in members.read_text().split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), 9)
        until(lambda: not members.read_text())
        path.rmdir()
