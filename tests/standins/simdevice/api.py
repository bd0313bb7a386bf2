"""The module `torch.sim`, which is shaped like `torch.cuda`."""

import contextlib

import torch

from .collectives import set_link_scale  # noqa: F401
from .controls import clock_ns, configure, counters, kernel, kernel_ns, last_task  # noqa: F401
from .native import native

_is_initialized = False


def _lazy_init():
    """PyTorch calls it on the first use of the device."""
    global _is_initialized
    _is_initialized = True


init = _lazy_init


def is_initialized():
    return _is_initialized


def is_available():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return native.DEVICE_COUNT


def current_device():
    return torch.accelerator.current_device_index()


def set_device(device):
    torch.accelerator.set_device_index(device)


def device(where):
    index = where if where is None or isinstance(where, int) else torch.device(where).index
    return torch.accelerator.device_index(index)


def synchronize(device=None):
    torch.accelerator.synchronize(device)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        device = torch.device("sim", device) if isinstance(device, int) else device
        return super().__new__(cls, device or "sim", priority=priority)


Event = torch.Event  # its `elapsed_time` refuses an instance of a subclass


def current_stream(device=None):
    return torch.accelerator.current_stream(device)


def set_stream(stream):
    torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def stream(wanted):
    previous = current_stream()
    set_stream(wanted or previous)
    try:
        yield
    finally:
        set_stream(previous)


def is_current_stream_capturing():
    return native.is_capturing()


class Graph:
    """A replay takes the time of the captured kernels and collectives, and computes nothing."""

    captured = None

    def replay(self):
        self.captured.replay()


@contextlib.contextmanager
def graph(into=None):
    """Like `torch.cuda.graph`, it synchronizes and then captures on a side stream.

    It yields the graph, and raises at its end if any thread queried, timed or synchronized.
    """
    into = into or Graph()
    synchronize()
    with stream(Stream()):
        native.begin_capture()
        try:
            yield into
        finally:
            into.captured = native.end_capture()


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


# Random values come from the CPU's generator.
def manual_seed_all(seed):
    pass


def get_rng_state(device=None):
    return torch.get_rng_state()


def set_rng_state(state, device=None):
    torch.set_rng_state(state)
