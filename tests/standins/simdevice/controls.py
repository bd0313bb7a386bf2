"""The switches and counters, which no real device has. All are for the calling process."""

import os

from .native import native

# Each can also be set by a variable: SIM_QUEUE_DEPTH=64. A change holds for later launches.
DEFAULTS = {
    "scale": 1,  # multiplies every kernel's length: a slower device
    "ns_per_flop": 1,  # of matrix products
    "small_kernel_us": 3,  # what every kernel takes besides
    "jitter": 0.01,  # the most by which a kernel or a transfer differs from its length
    "link_scale": 1,  # multiplies this rank's transfers; the slowest member's length counts
    "link_latency_us": 30,
    "link_ns_per_byte": 1,
    "spin": 0,  # host waits burn the CPU
    "queue_depth": 0,  # the most kernels, records and waits that a stream holds; 0 is any number
    "hccl": 0,  # a collective always has a Work, and runs on the group's stream
    "slow_elapsed_time": 0,  # it first waits for the device, and keeps the GIL
    "fail_events_after": -1,  # this many more calls on timing events succeed; -1 is all
    "clock_offset_s": 12345.678,
    "drift_ppm": 0,
    "seed": 0,  # of the jitter; RANK is added to the variable's
}


def configure(**switches):
    for name, value in switches.items():
        if name not in DEFAULTS:
            raise TypeError(f"sim has no switch {name}")
        if name == "seed":
            native.seed_jitter(int(value))
        else:
            setattr(native.settings, name, float(value))


def counters():
    """SIM_COUNTERS in timeline.h lists them. `syncs` is the sum of the host's waits of all kinds.

    Events include PyTorch's own, of which none has timing. `elapsed_time` queries both its events.
    """
    values = native.counters()
    return {**values, "syncs": sum(n for name, n in values.items() if name.endswith("_syncs"))}


def kernel(ms):
    """Launches a kernel on the current stream. With `math.inf` it is stuck."""
    if not ms >= 0:
        raise ValueError(f"a kernel cannot take {ms} ms")
    native.kernel(ms)


def kernel_ns():
    """The length of all kernels and copies launched so far, on any stream, without collectives."""
    return native.kernel_ns()


def last_task():
    """What was last launched on the current stream, or None. It launches and counts nothing.

    Its `end_ns` is None until it is complete, and then a time on the host's monotonic clock.
    """
    return native.last_task()


def clock_ns():
    """The device's own clock."""
    return native.clock_ns()


def _configure_from_environment():
    values = {n: float(os.environ.get(f"SIM_{n.upper()}", value)) for n, value in DEFAULTS.items()}
    values["seed"] += int(os.environ.get("RANK", 0))
    configure(**values)


_configure_from_environment()
