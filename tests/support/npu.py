"""For a trainer's script: drives the stand-ins of tests/standins as an Ascend program would."""

import ctypes
import json
import struct
import time
from ctypes import c_int64, c_size_t
from decimal import Decimal
from pathlib import Path

from rankscope import device as rankscope_device

hal = ctypes.CDLL("libascend_hal.so")
runtime = ctypes.CDLL("libprofapi.so")
CHANNELS = {"stars_soc.data": 50, "hwts.data": 45, "ts_track.data": 44}
INIT, START, STOP, FINALIZE = range(4)


def variable(library, name):
    return c_int64.in_dll(library, f"standin_{name}")


def configure(library, **values):
    for name, value in values.items():
        variable(library, name).value = value


def prepare_profiler(is_inited):
    """As aclprofInit and aclprofFinalize, of which the first sends no command."""
    configure(ctypes.CDLL("libprofimpl.so"), is_inited=is_inited)


def hang_in(library, function):
    (ctypes.c_char * 64).in_dll(library, "standin_hangs_in").value = function.encode()
    ctypes.c_bool.in_dll(runtime, "standin_is_hung").value = True


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_on():
    return bool(variable(runtime, "started").value)


def is_off():
    return not (is_on() or hal.standin_open_channels() or runtime.standin_report_slots())


def open_device(number=0):
    configure(hal, devices=1 << number, unix_ns=time.time_ns())
    runtime.standin_set_device(number, True)


def log(channel, data, number=0):
    hal.standin_log(number, channel, data, c_size_t(len(data)))


def report(slot, data, aging=1):
    runtime.standin_report(slot, aging, data, c_size_t(len(data)))


def kernel(task, number=0, edges=(0, 1)):
    """Runs a kernel of 100 µs now, with its track. Returns when it began."""
    runtime.MsprofSysCycleTime.restype = ctypes.c_uint64
    head = struct.pack("<HHIIIQ", 0x5A5A, 5000, 802, 1, 24, runtime.MsprofSysCycleTime())
    report(4, head + struct.pack("<HHHHQQ16x", number, 3, task, 0, 66, 0))
    now = time.time_ns()
    start = (now - variable(hal, "unix_ns").value) // 20 + variable(hal, "ticks").value
    for edge in edges:
        word = edge | (2 * task + edge) % 16 << 6
        log(50, struct.pack("<HHHHQ48x", word, 0x6BD3, 3, task, start + 5000 * edge), number)
    time.sleep(0.001)
    return now


def joined(folder, pattern):
    """The bytes of each name's slices, by name."""
    files = {}
    paths = [path for path in folder.glob(f"data/{pattern}.slice_*") if path.name[-1].isdigit()]
    for path in sorted(paths, key=lambda path: int(path.name.rpartition("_")[2])):
        files[path.stem] = files.get(path.stem, b"") + path.read_bytes()
    return files


class Capture:
    """A PROF_ folder of one device, as if it had been made a minute ago."""

    def __init__(self, folder):
        self.host = Path(folder) / "host"
        (self.side,) = Path(folder).glob("device_*")
        self.number = int(self.side.name.removeprefix("device_"))
        info = json.loads(self.text(self.side, "info.json"))
        self.shift = time.time_ns() - 60 * 10**9 - self.anchor(self.side)[1]
        open_device(self.number)
        configure(
            hal,
            max_counter_reads=5,  # a second anchor would move times that are a minute old
            chip=int(info["platform_version"]),
            khz=round(Decimal(info["DeviceInfo"][0]["hwts_frequency"]) * 1000),
            ticks=self.numbers(self.side, "dev_start.log")["cntvct"],
            unix_ns=self.anchor(self.side)[1] + self.shift,
        )

    @staticmethod
    def text(folder, name):
        return min(folder.glob(f"{name}*")).read_text()

    def numbers(self, folder, name):
        pairs = (line.partition(":") for line in self.text(folder, name).splitlines())
        return {key: int(value) for key, _, value in pairs if value}

    def anchor(self, folder):
        """The host's counter: its ticks, their Unix time, and its frequency."""
        start = json.loads(self.text(folder, "start_info"))
        clocks = self.numbers(folder, "host_start.log")
        megahertz = json.loads(self.text(folder, "info.json"))["CPU"][0]["Frequency"]
        hertz = round(Decimal(megahertz or 0) * 10**6)
        unix_ns = int(start["collectionTimeBegin"]) * 1000 - int(start["clockMonotonicRaw"])
        unix_ns += clocks["clock_monotonic_raw"]
        lead_ns = clocks.get("cntvct_diff", 0) * 10**9 // (hertz or 10**9)
        if not hertz:
            return clocks["clock_monotonic_raw"] + lead_ns, unix_ns + lead_ns, 10**9
        return clocks["cntvct"], unix_ns + lead_ns, hertz

    def reports(self):
        for name, data in joined(self.host, "*").items():
            age, form = name.split(".")[:2]
            slot, size = {"api_event": (9, 40), "compact": (4, 64)}.get(form, (5, 256))
            for at in range(0, 0 if name.endswith("_dic") else len(data), size):
                record = data[at : at + size]
                stamp, end = struct.unpack_from("<QQ", record, 16)
                yield end if slot == 9 and end < 2**64 - 1 else stamp, slot, record, age == "aging"

    def play(self):
        ticks, unix_ns, hertz = self.anchor(self.host)
        rankscope_device.set_clock(rankscope_device.HOST, hertz, ticks, unix_ns + self.shift)
        for name, data in joined(self.host, "*_dic").items():
            for line in data.splitlines():
                key, _, text = line.partition(b":")
                level, kind = map(int, key.split(b"_")) if "type_info" in name else (0, 0)
                runtime.standin_name(level, kind, text)
        for _, slot, record, aging in sorted(self.reports(), key=lambda row: row[0]):
            report(slot, record, aging)
        for name, channel in CHANNELS.items():
            for data in joined(self.side, f"{name}.*").values():
                log(channel, data, self.number)


class Mspti:
    """Loads the library, and packs records by the offsets of its header."""

    def __init__(self, **values):
        self.library = ctypes.CDLL("libmspti.so")
        self.texts = {}
        configure(self.library, **values)

    def is_on(self):
        return bool(variable(self.library, "enabled").value)

    def address(self, text):
        return ctypes.addressof(
            self.texts.setdefault(text, ctypes.create_string_buffer(text.encode()))
        )

    def record(self, layout, *fields, late=False):
        packed = struct.pack(layout, *(self.address(f) if type(f) is str else f for f in fields))
        self.library.standin_record(packed, c_size_t(len(packed)), late)

    def kernel(self, name, start, late=False):
        self.record("<IQQIIQQQ4x", 2, start, start + 900, 2, 5, 77, "KERNEL_AIVEC", name, late=late)

    def call(self, kind, name, start):
        self.record("<IQQIIQQ4x", kind, start, start + 300, 1, 42, 77, name)

    def burst(self, count):
        """Ends of a marker that never began, which give no record."""
        record = struct.pack("<II48x", 1, 4)
        self.library.standin_burst(record, c_size_t(len(record)), c_size_t(count))

    def collective(self, group, start):
        fields = 9, 11, 4096, 2, 6, start, start + 700, "MESH", "hcom_allReduce_", group, 78
        self.record("<IIQIIQQQQQQ", *fields)

    def marker(self, flag, on_device, at, number, name="", domain=""):
        place = (2, 5) if on_device else (1, 42)
        self.record("<IIIQQIIQQ4x", 1, flag, on_device, at, number, *place, name, domain)
