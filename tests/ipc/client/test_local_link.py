"""One client of the C library, across a monitor that restarts or answers late."""

import signal

import pytest

from support.faults import pause
from support.needs import ROOT
from support.rig import script

CLIENT = """
    import ctypes, errno
    library = ctypes.CDLL({library!r})
    client, error = ctypes.c_void_p(), ctypes.create_string_buffer(4096)
    options = (ctypes.c_size_t * 3)(24, 0, 2000)  # size, socket, timeout_ms
    ignore = ctypes.CFUNCTYPE(None)(lambda: None)
    say(library.rankscope_client_open(ctypes.byref(client), options, error))
    for line in sys.stdin:
        result = getattr(library, "rankscope_client_" + line.strip())(client, ignore, None, error)
        say(errno.errorcode.get(-result, "ok"))
"""

pytestmark = pytest.mark.unsanitized


def open_client(rig):
    library = str(ROOT / "build/lib/librankscope-client.so")
    client = rig.start(script(CLIENT.format(library=library)))
    assert client.hear() == 0

    def call(name):
        client.stdin.write(f"{name}\n".encode())
        client.stdin.flush()
        return client.hear()

    return call


def test_a_call_after_a_restart_reaches_the_new_monitor(rig):
    monitor = rig.serve()
    call = open_client(rig)
    assert call("list") == "ok"
    monitor.kill()
    monitor.wait()
    monitor = rig.serve()
    assert call("list") == "ok"
    monitor.kill()
    monitor.wait()
    assert call("list") == "ETIMEDOUT"
    rig.serve()
    assert call("list") == "ok"


def test_a_late_reply_is_not_taken_for_that_of_the_next_call(rig):
    monitor = rig.serve()
    call = open_client(rig)
    assert call("list") == "ok"
    pause(monitor)
    assert call("features") == "ETIMEDOUT"
    monitor.send_signal(signal.SIGCONT)
    assert call("list") == "ok"
