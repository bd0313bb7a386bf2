"""Writes Ascend PROF_ folders for what no real capture has, and lists what was put in.

The layouts follow the vendor's sources and owe nothing to our decoders. Times are nanoseconds
after EPOCH_NS. A Capture is one process: its host thread has a clock, `now`, and each stream runs
its tasks in order, none before it was submitted.
"""

import json
import struct
from collections import defaultdict
from contextlib import contextmanager
from fractions import Fraction

US = 1000
EPOCH_NS = 1_750_000_000 * 10**9
BOOT_NS = 76_000 * 10**9  # CLOCK_MONOTONIC_RAW at the epoch
HOST_TICKS, DEVICE_TICKS = 7_630_000_000_000, 3_815_000_000_000
CHIP_MHZ = {0: "19.2", 1: "100", 2: "38.4", 4: "38.4", 5: "50", 7: "48", 8: "48", 11: "48"}
CHIP_MHZ |= {15: "1000", 16: "1000"}
HWTS_CHIPS, V6_CHIPS = (1, 2, 4), (15, 16)
NO_MODEL = 0xFFFFFFFF
LAST_TASK_ID = 0xFFFE

RUNTIME, HCCL, NODE, MODEL, ACL, TX = 5000, 5500, 10000, 15000, 20000, 20500
TASK_TYPES = {"KERNEL_AICORE": 0, "MEMCPY_ASYNC": 5, "MODEL_EXECUTE": 13, "NOTIFY_WAIT": 14}
TASK_TYPES |= {"NOTIFY_RECORD": 15, "KERNEL_AIVEC": 66, "FLIP_TASK": 98}
SQE_TYPES = {"MEMCPY_ASYNC": 11, "MODEL_EXECUTE": 3, "NOTIFY_WAIT": 7, "NOTIFY_RECORD": 6}
DATA_TYPES = {"INT8": 0, "INT32": 2, "FP16": 3, "FP32": 4, "INT64": 5, "BFP16": 11}
TYPES = {
    RUNTIME: TASK_TYPES | {"task_track": 802, "expand_stream_spec": 804, "task_track_v2": 808},
    HCCL: {"hccl_info": 0, "master": 0x10001, "slave": 0x10002},
    NODE: {"node_basic_info": 0, "launch": 5, "hccl_op_info": 10},
    MODEL: {"ModelExecute": 1, "ModelLoad": 2},
    ACL: {"aclrtSynchronizeStream": 0x30019, "aclnnExecute": 0x50001},
    TX: {"msproftx": 0},
}
TEXT_BYTES = 155


def name_hash(text):
    high = low = 0
    for byte in text.encode():
        high, low = (high * 29 + byte) & 0xFFFFFFFF, (low * 131 + byte) & 0xFFFFFFFF
    return high << 32 | low


class Counter:
    def __init__(self, megahertz, at_epoch):
        self.per_ns, self.at_epoch = Fraction(megahertz) / 1000, at_epoch

    def ticks(self, ns):
        return self.at_epoch + ns * self.per_ns.numerator // self.per_ns.denominator

    def unix_ns(self, ns):
        """The time as well as the counter can tell it."""
        return EPOCH_NS + round((self.ticks(ns) - self.at_epoch) / self.per_ns)


class Capture:
    """`expected` has the records, with the fields of JSON Lines. `rank` -1 is the vendor's none."""

    def __init__(self, rank=-1, chip=5, device=0, pid=4000, host="node0", now=1000 * US):
        self.rank, self.chip, self.device, self.pid, self.host = rank, chip, device, pid, host
        self.now, self.tid = now, pid
        self.host_mhz = "100.000000"  # "": no counter, and stamps are CLOCK_MONOTONIC_RAW
        self.expanded = chip == 5
        self.track_v2 = False
        self.age = "aging"
        self.expected, self.steps = [], {}
        self.hashes = {}
        self.reports = defaultdict(bytearray)
        self.log, self.ts_track = defaultdict(list), defaultdict(list)  # by device
        self.next_task, self.flips, self.busy_until = (defaultdict(int) for _ in range(3))
        self.device_clock = Counter(CHIP_MHZ[chip], DEVICE_TICKS)
        self.marks = 0

    @property
    def host_clock(self):
        return Counter(self.host_mhz, HOST_TICKS) if self.host_mhz else Counter(1000, BOOT_NS)

    def hash(self, text):
        return self.hashes.setdefault(text, name_hash(text))

    def expect(self, kind, clock, start, end, **fields):
        span = {"startNs": clock.unix_ns(start), "endNs": clock.unix_ns(end)}
        self.expected.append({"kind": kind, **span, **fields})

    def tick(self, ns=US):
        self.now += ns
        return self.host_clock.ticks(self.now)

    def head(self, level, name, word):
        return struct.pack("<HHIII", 0x5A5A, level, TYPES[level][name], self.tid, word)

    def report(self, form, level, name, payload):
        if level == TX:  # the runtime leaves a marker's thread and time out of the head
            record = struct.pack("<HHI4xI8x", 0x5A5A, TX, 0, len(payload))
        else:
            record = self.head(level, name, len(payload)) + struct.pack("<Q", self.tick())
        size = 64 if form == "compact" else 256
        self.reports[f"{self.age}.{form}.{name}"] += (record + payload).ljust(size, b"\0")

    @contextmanager
    def call(self, level, name, item=None):
        """An Api record, which is written when the call returns."""
        begin, start = self.tick(), self.now
        yield
        body = struct.pack("<QQQ", begin, self.tick(), self.hash(item) if item else 0)
        self.reports[f"{self.age}.api_event.data"] += self.head(level, name, 0) + body
        fields = {"name": item if level == HCCL else name} | ({"op": item} if level == NODE else {})
        self.expect("API", self.host_clock, start, self.now, pid=self.pid, tid=self.tid, **fields)

    @contextmanager
    def events(self, name, model, request=0):
        """A pair of Event records."""

        def event():
            body = struct.pack("<QQQ", self.tick(), 2**64 - 1, model)
            self.reports[f"{self.age}.api_event.data"] += self.head(MODEL, name, request) + body
            return self.now

        start = event()
        yield
        self.expect("API", self.host_clock, start, event(), name=name, pid=self.pid, tid=self.tid)

    def id_space(self, stream):
        return self.device, None if self.chip in V6_CHIPS else stream

    def skip_to_task(self, stream, task):
        self.next_task[self.id_space(stream)] = task

    def take_task_id(self, stream):
        space = self.id_space(stream)
        if self.next_task[space] > LAST_TASK_ID and self.chip not in V6_CHIPS:
            self.flips[space] += 1
            self.next_task[space] = 1  # the flip itself is task 0
            self.track(stream, 0, "FLIP_TASK")
            at = self.occupy(stream, US)
            body = struct.pack(
                "<QHHHH", self.device_clock.ticks(at), stream, self.flips[space], 98, 0
            )
            self.add_ts_report(at, 14, body)
        self.next_task[space] += 1
        return self.next_task[space] - 1

    def track(self, stream, task, task_type, kernel=None):
        number, name = TASK_TYPES[task_type], self.hash(kernel) if kernel else 0
        if self.track_v2:
            payload = struct.pack("<H2xIIIQ", self.device, stream, task, number, name)
            return self.report("compact", RUNTIME, "task_track_v2", payload)
        high = task >> 16 if self.chip in V6_CHIPS else self.flips[self.id_space(stream)]
        payload = struct.pack("<HHHHQQ", self.device, stream, task & 0xFFFF, high, number, name)
        return self.report("compact", RUNTIME, "task_track", payload)

    def submit(self, stream, task_type, kernel=None):
        task = self.take_task_id(stream)
        self.track(stream, task, task_type, kernel)
        return {"deviceId": self.device, "streamId": stream, "taskId": task, "type": task_type}

    def free_at(self, stream):
        return max(self.now + 10 * US, self.busy_until[self.device, stream] + US)

    def occupy(self, stream, ns):
        start = self.free_at(stream)
        self.busy_until[self.device, stream] = start + ns
        return start

    def add_ts_report(self, at, kind, body):
        record = struct.pack("<BBH4x", 1, kind, 40) + body
        self.ts_track[self.device].append((at, record.ljust(40, b"\0")))

    def run(self, task, ns, finishes=True):
        """Runs a task that was submitted, and returns its start and end."""
        stream, number = task["streamId"], task["taskId"]
        start = self.occupy(stream, ns)
        edges = [(start, 0), (start + ns, 1)][: 1 + finishes]
        if self.chip == 0:
            states = [(start, 2), (start + ns // 4, 7), (start + ns * 3 // 4, 8), (start + ns, 3)]
            if not task["type"].startswith("KERNEL"):
                del states[1:3]
            for at, state in states if finishes else states[:1]:
                fields = (
                    TASK_TYPES[task["type"]],
                    state,
                    stream,
                    number,
                    self.device_clock.ticks(at),
                )
                self.add_ts_report(at, 3, struct.pack("<HHHHQII", *fields, 0, self.device))
        else:
            sqe = SQE_TYPES.get(task["type"], 0)
            self.log[self.device] += [(at, edge, sqe, stream, number) for at, edge in edges]
        kind = "Kernel" if task["type"].startswith("KERNEL") else "DeviceTask"
        self.expect(kind, self.device_clock, start, start + ns, **task)
        if not finishes:
            del self.expected[-1]["endNs"]
            self.expected[-1]["unfinished"] = True
        return start, start + ns

    def launch(self, name, op_type, stream=1, vector=False):
        """Submits a kernel without running it, as the loading of a graph does."""
        kernel = f"{op_type}_93b3_high_performance"
        with self.call(ACL, "aclnnExecute"), self.call(NODE, "launch", name):
            task = self.submit(stream, "KERNEL_AIVEC" if vector else "KERNEL_AICORE", kernel)
            payload = struct.pack("<QIQII", self.hash(name), 2 * vector, self.hash(op_type), 8, 0)
            self.report("compact", NODE, "node_basic_info", payload)
        return task | {"name": name, "opType": op_type, "kernelName": kernel}

    def kernel(self, name, op_type, ns, stream=1, vector=False, finishes=True):
        return self.run(self.launch(name, op_type, stream, vector), ns, finishes)

    def load_graph(self, model, ops, stream):
        """Its reports are unaging. Returns the tasks, for replay()."""
        self.age = "unaging"
        with self.events("ModelLoad", model):
            tasks = [self.launch(name, op_type, stream) for name, op_type in ops]
        self.age = "aging"
        return tasks

    def replay(self, model, index, tasks, durations, stream=1):
        """`stream` waits for the graph, which runs on its own."""
        own = tasks[0]["streamId"]
        with self.events("ModelExecute", model, request=index):
            self.busy_until[self.device, own] = self.run(self.submit(stream, "MODEL_EXECUTE"), US)[
                1
            ]
        self.keypoint(0, index, own, model)
        for task, ns in zip(tasks, durations, strict=True):
            self.run(task, ns)
        self.busy_until[self.device, stream] = self.keypoint(1, index, own, model)

    def keypoint(self, tag, index, stream=1, model=NO_MODEL):
        task = self.take_task_id(stream)
        at = self.occupy(stream, 0)
        body = struct.pack("<QQQ", self.device_clock.ticks(at), index, model)
        if self.chip in V6_CHIPS:
            self.add_ts_report(at, 10, body + struct.pack("<HHI", tag, stream, task))
        else:
            self.add_ts_report(at, 10, body + struct.pack("<HHH", stream, task, tag))
        return at

    def submit_collective(self, name, count, data_type, group, algorithm, ranks, streams=(1, 2)):
        """The master stream waits and copies, and the slave copies too. See run_collective()."""
        master, slave = streams
        plan = [
            ("master", master, "NOTIFY_WAIT", "Notify_Wait"),
            ("slave", slave, "MEMCPY_ASYNC", "Memcpy"),
            ("master", master, "MEMCPY_ASYNC", "Memcpy"),
        ]
        tasks = []
        with self.call(NODE, "launch", name):
            for role, stream, task_type, item in plan:
                with self.call(HCCL, role, item):
                    tasks.append(self.submit(stream, task_type))
                    info = struct.pack("<QQQ", self.hash(item), 0, self.hash(group))
                    rank = max(self.rank, 0)
                    info += struct.pack("<6I", rank, (rank + 1) % ranks, ranks, 0, 0, 0xFFFFFFFF)
                    self.report("additional", HCCL, "hccl_info", info + struct.pack("<40xQ", count))
            hashes = self.hash(algorithm), count, self.hash(group)
            info = struct.pack("<BBQQQ", 0, DATA_TYPES[data_type], *hashes)
            self.report("compact", NODE, "hccl_op_info", info)
            info = struct.pack("<QIQII", self.hash(name), 9, self.hash(name), 0, 0)
            self.report("compact", NODE, "node_basic_info", info)
        fields = {"name": name, "count": count, "dataType": data_type, "commName": group}
        return tasks, fields | {"algType": algorithm, "deviceId": self.device, "streamId": master}

    def run_collective(self, collective, all_here, transfer_ns):
        (wait, beside, copy), fields = collective
        start, end = self.run(wait, max(all_here - self.free_at(wait["streamId"]), 0) + US)
        self.busy_until[self.device, beside["streamId"]] = end
        self.run(beside, transfer_ns // 2)
        self.expect(
            "Communication", self.device_clock, start, self.run(copy, transfer_ns)[1], **fields
        )

    def write_marker(self, text, domain, event, start, mstx=True):
        data, clock = text.encode(), self.host_clock
        for index, at in enumerate(range(0, len(data), TEXT_BYTES)):
            payload = struct.pack("<HH8xIIII12x", mstx, index, self.pid, self.tid, 0, event)
            payload += struct.pack("<QQ", clock.ticks(start[1]), clock.ticks(self.now))
            payload += struct.pack("<QQ4x", start[0], self.hash(domain) if mstx else 0)
            payload += data[at : at + TEXT_BYTES].ljust(TEXT_BYTES + 1, b"\0")
            self.report("additional", TX, "msproftx", payload)
        fields = {"name": text, "sourceKind": "Host", "pid": self.pid, "tid": self.tid}
        fields |= {"domain": domain, "id": start[0]} if mstx else {}
        self.expect("Marker", clock, start[1], self.now, **fields)

    def begin_marker(self):
        self.marks += 1
        self.tick()
        return self.marks, self.now

    def expect_device_marker(self, text, domain, number, stream, start, end):
        fields = {"name": text, "domain": domain, "id": number, "sourceKind": "Device"}
        where = {"deviceId": self.device, "streamId": stream}
        self.expect("Marker", self.device_clock, start, end, **fields, **where)

    def mark(self, text, domain="default", stream=None, mstx=True):
        start = self.begin_marker()
        if stream is not None:
            at = self.keypoint(11, start[0], stream)
            self.expect_device_marker(text, domain, start[0], stream, at, at)
        self.write_marker(text, domain, 0 if stream is None else 3, start, mstx)

    @contextmanager
    def range(self, text, domain="default", stream=None, tag=12, mstx=True):
        """`tag` is 11 before CANN 9.1."""
        start = self.begin_marker()
        first = stream is not None and self.keypoint(tag, start[0], stream)
        yield
        self.tick()
        if stream is not None:
            last = self.keypoint(tag, start[0], stream)
            self.expect_device_marker(text, domain, start[0], stream, first, last)
        self.write_marker(text, domain, 2, start, mstx)

    def synchronize(self, stream=1):
        with self.call(ACL, "aclrtSynchronizeStream"):
            self.now = max(self.now, self.busy_until[self.device, stream]) + 5 * US

    def log_bytes(self, device):
        data = bytearray()
        for n, (at, edge, sqe, stream, task) in enumerate(sorted(self.log[device])):
            ticks, count = self.device_clock.ticks(at), (n + 5) % 16
            head = edge | count << 6 | sqe << 10
            if self.chip in HWTS_CHIPS:
                data += struct.pack("<BxH2xHQI44x", edge | count << 4, 0x6BD3, task, ticks, stream)
            elif self.chip in V6_CHIPS:
                data += struct.pack("<HHIQ16x", head, 0x6BD3, task, ticks)
            else:
                data += struct.pack("<HHHHQ48x", head, 0x6BD3, stream, task, ticks)
        return data

    def write_side(self, folder, device, files, slice_bytes):
        on_device = device is not None
        suffix, date = f".{device}" * on_device, "2025-06-15 15:06:40.000000"
        core = {"aic_frequency": "1650", "aiv_frequency": "1650", "ai_core_num": 20, "aiv_num": 40}
        info = {
            "DeviceInfo": [{"id": device, "hwts_frequency": CHIP_MHZ[self.chip], **core}]
            * on_device,
            "CPU": [{"Frequency": self.host_mhz, "Id": 0}],
            "devices": str(device) * on_device,
            "platform_version": str(self.chip),
            "pid": str(self.pid),
            "pid_name": "python",
            "rank_id": self.rank,
            "hostname": self.host,
            "drvVersion": 467992,
            "cannVersion": "9.1.0",
            "version": "1.0",
            "jobInfo": "NA",
        }
        start = {"clockMonotonicRaw": str(BOOT_NS), "collectionTimeBegin": str(EPOCH_NS // US)}
        last = max([self.now, *self.busy_until.values()]) + 1000 * US
        end = {"clockMonotonicRaw": str(BOOT_NS + last), "collectionDateEnd": date}
        sample = {
            "devices": str(device if on_device else 64),
            "prof_level": "level1",
            "ai_core_profiling": "off",
        }
        texts = {
            f"info.json{suffix}": json.dumps(info),
            f"start_info{suffix}": json.dumps(start | {"collectionDateBegin": date}),
            f"end_info{suffix}": json.dumps(
                end | {"collectionTimeEnd": str((EPOCH_NS + last) // US)}
            ),
            f"host_start.log{suffix}": f"[{f'Device{device}' if on_device else 'Host'}]\n"
            f"clock_monotonic_raw: {BOOT_NS}\ncntvct: {HOST_TICKS}\ncntvct_diff: 0\n",
            "sample.json": json.dumps(sample),
        }
        if on_device:
            texts[f"dev_start.log{suffix}"] = f"clock_monotonic_raw: 5000\ncntvct: {DEVICE_TICKS}\n"
        (folder / "data").mkdir(parents=True)
        for name, text in texts.items():
            (folder / name).write_text(text)
        for name, data in files.items():
            for number, at in enumerate(range(0, len(data), slice_bytes)):
                path = folder / "data" / f"{name}.slice_{number}"
                size = path.write_bytes(data[at : at + slice_bytes])
                path.with_name(path.name + ".done").write_text(f"filesize:{size}\n")

    def write(self, folder, slice_bytes=2 << 20):
        """`folder` becomes the PROF_ folder. Records straddle slices where the size makes them."""
        types = [f"{lv}_{n}:{name}\n" for lv, names in TYPES.items() for name, n in names.items()]
        files = dict(self.reports)
        files["unaging.additional.type_info_dic"] = "".join(types).encode()
        hashes = [f"{number}:{text}\n" for text, number in self.hashes.items()]
        files["unaging.additional.hash_dic"] = "".join(hashes).encode()
        if self.expanded:
            record = self.head(RUNTIME, "expand_stream_spec", 4)
            record += struct.pack("<QB39x", self.host_clock.ticks(US), 1)
            files["unaging.compact.expand_stream_spec"] = record
        self.write_side(folder / "host", None, files, slice_bytes)
        for device in {*self.log, *self.ts_track}:
            log = "hwts" if self.chip in HWTS_CHIPS else "stars_soc"
            reports = b"".join(r for _, r in sorted(self.ts_track[device], key=lambda r: r[0]))
            files = {f"{log}.data.{device}": self.log_bytes(device)}
            files[f"ts_track.data.{device}"] = reports
            self.write_side(folder / f"device_{device}", device, files, slice_bytes)
        self.folder = folder
        return folder
