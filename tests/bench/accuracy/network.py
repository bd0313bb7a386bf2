"""A loopback device of the job's own, to slow and steer without touching the host's."""

import ctypes
import os
import subprocess

CLONE_NEWNET = 0x40000000


def isolate():
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "4000"], check=True)


def limit_rate(bytes_a_second):
    bucket = ["tbf", "rate", f"{round(bytes_a_second * 8)}bit", "burst", "4200", "limit", "4m"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *bucket], check=True)


def steer_to(cpu, folder):
    """Has that CPU take the device's receive interrupts. Only a new sysfs shows our device."""
    words = [0] * (cpu // 32 + 1)
    words[0] = 1 << cpu % 32
    mask = ",".join(f"{word:08x}" for word in words)
    script = 'mount -t sysfs none "$0" && echo $1 >"$0/class/net/lo/queues/rx-0/rps_cpus"'
    os.mkdir(folder / "sys")
    subprocess.run(["unshare", "--mount", "sh", "-c", script, folder / "sys", mask], check=True)


def bytes_sent():
    with open("/proc/self/net/dev") as table:
        return next(int(row.split()[9]) for row in table if row.split()[0] == "lo:")
