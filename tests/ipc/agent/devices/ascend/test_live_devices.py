"""The live device sources, against the strict stand-in libraries of tests/standins."""

import textwrap

import pytest

from support.needs import ROOT, capture
from support.prof_job import write_job
from support.rig import MS, length, script, select_records, steps, until

ENV = {"LD_LIBRARY_PATH": str(ROOT / "build/tests/standins")}
PRELUDE = f"sys.path.append({str(ROOT / 'tests/support')!r}); import npu\n"
DEVICE_KINDS = {"API", "Kernel", "Communication", "DeviceTask", "DeviceBlock", "Marker", "Gap"}


class Trainer:
    """Evaluates what the test tells it to."""

    def __init__(self, rig, setup="npu.open_device()", **env):
        loop = "\nsay(rankscope.register(timeout=30))\nwhile line := hear(): say(eval(line))"
        self.process = rig.trainer(PRELUDE + setup + loop, env=ENV | env)
        assert self.process.hear()

    def __call__(self, expression):
        self.process.stdin.write(expression.encode() + b"\n")
        return self.process.hear(60)

    def exit(self):
        self.process.stdin.close()
        assert self.process.wait(60) == 0


def said(rig, *arguments):
    return rig.cli("trace", "--duration", "1ms", "-o", rig.path(), *arguments).stderr


def tasks(records):
    return [r["taskId"] for r in select_records(records, "Kernel")]


def assert_live_equals_decode(rig, folder):
    source = f"""
        played = npu.Capture({str(folder)!r})
        assert rankscope.register(timeout=30)
        npu.wait_for(npu.is_on)
        played.play()
        say(played.shift)
    """
    result = rig.run(script(PRELUDE + textwrap.dedent(source)), "--device=driver", env=ENV)
    assert "has had its device source (driver) on since" in result.stderr
    decoded = rig.path()
    rig.cli("decode", folder, "-o", decoded)

    def split(records):
        """What must be equal, and the times, which rest on an anchor that was measured."""
        rows = []
        for r in records:
            if r["kind"] in DEVICE_KINDS and r.get("domain") not in ("gc", "step"):
                varying = "host", "job", "rank", "pid", "tid", "correlationId"
                fields = [(k, v) for k, v in r.items() if k not in varying and k[-2:] != "Ns"]
                rows.append((sorted(fields), r["startNs"], length(r)))
        return sorted(rows)

    live, expected = split(result.records), split(rig.records(decoded))
    assert [row[0] for row in live] == [row[0] for row in expected]
    assert select_records(result.records, "Kernel")
    for (fields, start, span), (_, true_start, true_span) in zip(live, expected):
        assert abs(start - int(result.stdout) - true_start) < 5 * MS, fields
        assert abs(span - true_span) <= 2 + true_span // 1000, fields


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "name", ["310b-addcmul", "910b-div-nodeinfo", "910b-pypto-ffts", "910b-torch-relu"]
)
def test_a_real_capture_played_by_the_driver_gives_what_decode_does(rig, name):
    assert_live_equals_decode(rig, next(capture(name).glob("PROF_*")))


@pytest.mark.unsanitized
@pytest.mark.parametrize("chip", [0, 1, 5, 15])
def test_the_chip_chooses_the_channels(rig, chip):
    assert_live_equals_decode(rig, write_job(rig.path(""), ranks=2, steps=2, chip=chip)[1].folder)


def test_no_kind_starts_a_source(rig):
    rig.serve()
    trainer = Trainer(rig)
    assert "device" not in said(rig, "--kinds", "API,Communication")
    for kind in ("Kernel", "DeviceTask", "DeviceBlock"):
        assert "no live device source on; for its device records, add --device" in said(
            rig, "--kinds", kind
        )
    past = rig.cli("trace", "--last", "1s", "--kinds", "Kernel", "-o", rig.path())
    assert "rankscope serve --device auto" in past.stderr
    assert trainer("npu.variable(npu.hal, 'counter_reads').value") == 0
    trainer.exit()


@pytest.mark.parametrize(
    ("kind", "advice"), [("Communication", 0), ("API", 0), ("Kernel", 1), ("AclAPI", 1)]
)
def test_no_kind_of_pythons_monitor_starts_a_source(rig, kind, advice):
    source = f"""
        import warnings
        npu.open_device()
        rankscope.Monitor().start([{kind!r}])
        rankscope.Monitor().stop()
        with warnings.catch_warnings(record=True) as caught: rankscope.Monitor().get_result()
        reads = npu.variable(npu.hal, "counter_reads").value
        say([reads, sum("device=True" in str(warning.message) for warning in caught)])
    """
    assert rig.trainer(PRELUDE + textwrap.dedent(source), env=ENV).hear(60) == [0, advice]


def test_the_source_is_on_just_while_a_trace_asks_and_its_last_records_come(rig):
    monitor = rig.serve()
    trainer = Trainer(rig, "npu.open_device(3)")
    for arguments in ([], ["--kinds", "Marker"], ["--kinds", "Kernel", "--device=off"]):
        assert "device" not in said(rig, *arguments)
    assert trainer("npu.variable(npu.hal, 'counter_reads').value") == 0

    for task, arguments in enumerate((["--kinds", "Kernel", "--device"], ["--device"])):
        trace = rig.start_trace("--duration", "1h", *arguments)
        assert trainer("npu.is_on()")
        began = trainer(f"npu.kernel({task}, 3)")
        (kernel,) = select_records(trace.finish(interrupt=True), "Kernel")
        assert (kernel["taskId"], kernel["deviceId"]) == (task, 3)
        assert abs(kernel["startNs"] - began) < 5 * MS
        assert "device" not in trace.said
        trainer("npu.wait_for(npu.is_off)")
    assert "the device source (driver) is on" in monitor.log()

    rig.start_trace("--duration", "1h", "--device").kill()
    trainer("npu.wait_for(npu.is_off)")
    rig.start_trace("--duration", "1h", "--device")
    assert trainer("npu.is_on()")
    monitor.kill()
    trainer("npu.wait_for(npu.is_off)")
    trainer.exit()


@pytest.mark.unsanitized
def test_the_setting_keeps_it_on_and_the_anchor_follows_the_clock(rig):
    rig.serve("--device", "driver")
    trainer = Trainer(rig)
    trainer("npu.wait_for(npu.is_on)")
    reads = "npu.variable(npu.hal, 'counter_reads').value"
    before = trainer(f"npu.configure(npu.hal, ticks=50_000_000) or {reads}")
    trainer(f"npu.wait_for(lambda: {reads} >= {before} + 5)")
    began = trainer("npu.kernel(0)")
    (kernel,) = select_records(rig.trace("--last", "1m"), "Kernel")
    assert abs(kernel["startNs"] - began) < 5 * MS
    assert "ok       live device sources: on in 1 trainer" in rig.cli("doctor").stdout

    trainer("[npu.kernel(1), npu.runtime.standin_set_device(0, False)]")
    assert tasks(rig.trace("--last", "1m")) == [0, 1]
    trainer("npu.wait_for(lambda: not npu.is_on())")
    trainer.exit()


@pytest.mark.unsanitized
def test_a_trace_of_steps_begins_once_the_source_is_on(rig):
    rig.serve()
    trainer = Trainer(rig)
    trace = rig.start_trace("--steps", "2", "--device")
    trainer("[(npu.kernel(task), rankscope.step(), time.sleep(0.01)) for task in range(4)]")
    records = trace.finish()
    assert steps(records) == [1, 2]
    assert {1, 2} <= set(tasks(records)) <= {0, 1, 2}
    trainer.exit()


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("setup", "env", "source", "reason"),
    [
        ("npu.configure(npu.hal, busy_channel=44)", {}, "auto", "profiler has channel 44 of"),
        ("npu.configure(npu.hal, busy_channel=50, busy_error=-10)", {}, "auto", "profiler has"),
        ("npu.configure(npu.hal, flush_error=0xFFFE)", {}, "auto", "cannot flush channel 50"),
        ("npu.runtime.standin_profiler(npu.START)", {}, "auto", "another profiler is running"),
        ("npu.prepare_profiler(True)", {}, "mspti", "another profiler is running"),
        ("", {"PROFILING_MODE": "dynamic"}, "mspti", "PROFILING_MODE is set"),
        ("", {"PROFILER_SAMPLECONFIG": "{}"}, "auto", "PROFILER_SAMPLECONFIG is set"),
        ("npu.Mspti(has_other_user=1)", {}, "auto", "another profiler in the process uses MSPTI"),
        ("npu.Mspti()", {}, "driver", "holds the runtime's slots"),
        ("npu.configure(npu.hal, chip=21)", {}, "auto", "device 0 is chip 21"),
        ("if os.fork(): os._exit(os.wait()[1] > 0)", {}, "auto", "it was forked"),
    ],
)
def test_a_device_that_cannot_be_had_is_left_alone_with_a_reason(rig, setup, env, source, reason):
    monitor = rig.serve()
    trainer = Trainer(rig, f"npu.open_device()\n{setup}", **env)
    assert reason in said(rig, f"--device={source}")
    assert reason in monitor.log()
    assert trainer("npu.is_off()")
    trainer.exit()


def test_it_gives_way_to_a_profiler_that_starts_later_and_comes_back_after_it(rig):
    monitor = rig.serve()
    trainer = Trainer(rig)
    trace = rig.start_trace("--duration", "1h", "--device")
    trainer("[npu.kernel(0), npu.runtime.standin_profiler(npu.INIT), npu.wait_for(npu.is_off)]")
    until(lambda: "its own profile may lack the device's tasks" in monitor.log())
    assert "MISSING  live device sources: on in 0 trainer(s), and not" in rig.cli("doctor").stdout
    trainer("[npu.runtime.standin_profiler(action) for action in (npu.START, npu.STOP)]")
    assert trainer("npu.is_off()")
    trainer("npu.runtime.standin_profiler(npu.FINALIZE)")
    until(lambda: monitor.log().count("(driver) is on") == 2)
    trainer("npu.kernel(1)")
    assert tasks(trace.finish(interrupt=True)) == [0, 1]
    assert "into the window; before that, another profiler is running" in trace.said
    trainer.exit()


@pytest.mark.unsanitized
def test_it_gives_way_to_a_profiler_that_is_only_prepared(rig):
    monitor = rig.serve("--device", "auto")
    trainer = Trainer(rig)
    trainer("[npu.wait_for(npu.is_on), npu.prepare_profiler(True), npu.wait_for(npu.is_off)]")
    until(lambda: "another profiler is running" in monitor.log())
    assert "may lack" not in monitor.log()
    trainer("[npu.prepare_profiler(False), npu.wait_for(npu.is_on)]")
    trainer.exit()


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("read_error", "keeps giving -1 for channel 50"), ("flush_error", "cannot flush channel 50")],
)
def test_a_channel_that_is_taken_away_ends_the_source_with_a_note(rig, fault, reason):
    monitor = rig.serve()
    trainer = Trainer(rig)
    trace = rig.start_trace("--duration", "1h", "--device")
    trainer(f"npu.configure(npu.hal, {fault}=-1)")
    until(lambda: reason in monitor.log(), 30)
    trace.finish(interrupt=True)
    assert "gives no device records from" in trace.said
    trainer("npu.wait_for(npu.is_off)")
    trainer.exit()


@pytest.mark.unsanitized
def test_a_driver_that_hangs_holds_up_neither_the_trainer_nor_its_exit(rig):
    monitor = rig.serve("--device", "auto")
    trainer = Trainer(rig)
    trainer("[npu.wait_for(npu.is_on), npu.kernel(0), npu.kernel(1, edges=[0])]")
    # Nothing asks for a flush here, and the stand-in holds so few bytes back until one comes.
    until(lambda: sorted(tasks(rig.trace("--last", "10m"))) == [0, 1], 60)
    trainer("npu.hang_in(npu.hal, 'prof_channel_read')")
    until(lambda: "prof_channel_read() has not returned" in monitor.log(), 30)
    # Its end may be in the driver, so it must not look stuck.
    assert tasks(rig.trace("--last", "10m")) == [0]
    assert "has not returned" in said(rig)
    trainer("[rankscope.step(), os.fork() or sys.exit(), os.wait()]")
    assert rig.ps()[0]["step"] == 1
    trainer.exit()


def test_a_forked_child_leaves_its_parents_source_alone(rig):
    rig.serve()
    trainer = Trainer(rig)
    trace = rig.start_trace("--duration", "1h", "--device")
    child = "[rankscope.register(rank=1), npu.runtime.standin_profiler(npu.INIT), sys.exit()]"
    assert trainer(f"(os.fork() or {child}) and os.wait()[1]") == 0
    trainer("npu.kernel(0)")
    assert tasks(trace.finish(interrupt=True)) == [0]
    trainer.exit()


def test_a_trainer_without_the_runtime_is_mentioned_only_if_a_source_was_named(rig):
    rig.serve()
    rig.trainer("say(rankscope.register(timeout=30)); hear()", env=ENV).hear()
    assert "has not loaded the Ascend runtime" in said(rig, "--device")
    assert "runtime" not in said(rig, "--kinds", "Kernel")
    arguments = "trace", "-o", rig.path(), "--last", "1s"
    assert "cannot be started in the past" in rig.error(*arguments, "--device")
    assert "off, auto, driver or mspti" in rig.error(*arguments, "--device=cuda")
    assert "off, auto, driver or mspti" in rig.error("serve", "--device", "cuda")
    found = rig.cli("doctor", env=ENV).stdout
    assert "found    libmspti.so" in found
    assert "never a device" in found and "never a running runtime" in found


def test_mspti_is_loaded_on_request_and_its_records_are_joined(rig):
    rig.serve()
    trainer = Trainer(rig)
    trace = rig.start_trace("--duration", "1h", "--device=mspti")
    assert trainer("(m := npu.Mspti()).is_on()")
    t = trainer("time.time_ns()")
    for call in [
        f"kernel('Add', {t})",
        f"kernel('Late', {t}, late=True)",
        *(f"collective('{group}', {t + n})" for n, group in enumerate(["dp", "tp", "dp"])),
        f"marker(2, 0, {t}, 1, 'host', 'model')",
        f"marker(16, 0, {t + 1}, 2, 'both', 'model')",
        f"marker(8, 0, {t + 2}, 3, 'instant', 'log')",
        f"marker(32, 0, {t + 10}, 2)",
        f"marker(4, 0, {t + 20}, 1)",
        f"marker(4, 0, {t + 20}, 99)",
        f"marker(16, 1, {t + 30}, 2)",
        f"marker(8, 1, {t + 40}, 3)",
        f"marker(32, 1, {t + 50}, 2)",
        "record('<I44x', 100)",
    ]:
        trainer(f"m.{call}")
    records = trace.finish(interrupt=True)

    def rows(kind, *fields):
        found = [r for r in select_records(records, kind) if r.get("domain") not in ("step", "gc")]
        return sorted((*(r[f] for f in fields), r["startNs"] - t, length(r)) for r in found)

    assert rows("Kernel", "name", "type", "deviceId", "streamId", "correlationId") == [
        (name, "KERNEL_AIVEC", 2, 5, 77, 0, 900) for name in ("Add", "Late")
    ]
    assert rows("Communication", "commName", "seq", "dataType", "count", "algType") == [
        (group, seq, "BFP16", 4096, "MESH", start, 700)
        for group, seq, start in [("dp", 0, 0), ("dp", 1, 2), ("tp", 0, 1)]
    ]
    assert rows("Marker", "name", "domain", "sourceKind", "streamId") == [
        ("both", "model", "Device", 5, 30, 20),
        ("both", "model", "Host", 0, 1, 9),
        ("host", "model", "Host", 0, 0, 20),
        ("instant", "log", "Device", 5, 40, 0),
        ("instant", "log", "Host", 0, 2, 0),
    ]
    assert [gap["lost"] for gap in select_records(records, "Gap")] == [1]
    trainer("npu.wait_for(lambda: not m.is_on())")
    assert trainer("(os.fork() or sys.exit(3)) and os.wait()[1]") == 3 << 8
    trainer.exit()


@pytest.mark.unsanitized
def test_launches_without_any_kernel_show_that_mspti_lacks_the_channel(rig):
    rig.serve()
    trainer = Trainer(rig, "m = npu.Mspti()")
    trace = rig.start_trace("--duration", "1h", "--device")
    trainer("[m.call(11, 'launch', time.time_ns()) for _ in range(100)]")
    assert len(select_records(trace.finish(interrupt=True), "API")) == 100
    assert "MSPTI gives launches but no kernel" in trace.said
    trainer.exit()


@pytest.mark.unsanitized
def test_mspti_always_gets_a_buffer_and_stops_before_its_newest_object_is_destroyed(rig):
    source = """
        m = npu.Mspti()
        assert rankscope.register(timeout=30)
        npu.wait_for(lambda: npu.variable(m.library, "enabled").value >> 12)
        m.burst(480_000)
        npu.wait_for(lambda: npu.variable(m.library, "has_read").value)
    """
    rig.serve("--device", "mspti")
    assert rig.trainer(PRELUDE + textwrap.dedent(source), env=ENV).wait(60) == 0
    # Sixteen buffers take all but 640, whose bytes would hold 746 of the smallest records.
    assert until(lambda: rig.ps()[0]["lost"], 60) == 746


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("last_kind", "expected"),
    [
        (12, {"AclAPI": ["call10"], "NodeAPI": ["call11"], "RuntimeAPI": ["call12"]}),
        (9, {"AclAPI": [], "NodeAPI": ["call3"], "RuntimeAPI": []}),
    ],
)
def test_pythons_monitor_starts_the_source_and_divides_calls_by_layer(rig, last_kind, expected):
    source = f"""
        import warnings; warnings.simplefilter("error")
        m = npu.Mspti(last_kind={last_kind})
        rankscope.Monitor().start(["Kernel", "AclAPI", "NodeAPI", "RuntimeAPI"], device=True)
        m.kernel("Add", time.time_ns())
        for kind in (3, 10, 11, 12): m.call(kind, f"call{{kind}}", time.time_ns())
        time.sleep(0.001)
        rankscope.Monitor().stop()
        result = rankscope.Monitor().get_result()
        say({{kind.name: [r.name for r in records] for kind, records in result.items()}})
    """
    trainer = rig.trainer(PRELUDE + textwrap.dedent(source), env=ENV)
    assert trainer.hear(60) == {"Kernel": ["Add"], **expected}
    assert trainer.wait(60) == 0
