"""The in-process API: `Monitor`, its records and its workbook."""

import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import openpyxl
import pytest
from openpyxl.utils.escape import unescape

from support.needs import need
from support.rig import script, until

pytestmark = pytest.mark.slow

MONITOR = """
import warnings
from rankscope import ActivityKind, Monitor
def names():
    markers = Monitor().get_result()[ActivityKind.Marker]
    return [m.name for m in markers if m.domain == "default"]
def warned(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        value = call()
    return value, [str(w.message) for w in caught]
"""


def program(source):
    """With the tests' interpreter, which has XlsxWriter."""
    return script(MONITOR + textwrap.dedent(source), sys.executable)


def answer(rig, source, **options):
    result = rig.call(program(source), **options)
    assert result.stderr == ""
    return json.loads(result.stdout)


def companions(rig):
    """The test's companions, by role. They are nobody's children, so their variables tell."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            argv = (process / "cmdline").read_text(errors="replace").split("\0")
            ours = f"TMPDIR={rig.folder}/".encode() in (process / "environ").read_bytes()
        except OSError:
            continue
        if ours and argv[:2] == [rig.command, "companion"]:
            found[argv[2]] = int(process.name)
    return found


def sheets(path):
    book = openpyxl.load_workbook(path)
    assert all(cell.data_type != "f" for sheet in book for row in sheet for cell in row)
    return {sheet.title: list(sheet.values) for sheet in book}


@pytest.fixture(autouse=True)
def temporary(rig):
    """The trainers' TMPDIR. No test may leave a file there, or a companion running."""
    folder = rig.folder / "tmp"
    folder.mkdir()
    rig.env["TMPDIR"] = str(folder)
    yield folder
    for process in set(rig.processes) - set(rig.monitors):
        process.kill()
    until(lambda: not companions(rig))
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            "API(name='launch', pid=7, tid=8, correlationId=2**64 - 1, **times)",
            ("launch", 1700000000000001.5, 1700000000000004.25, 7, 8, 18446744073709551615),
        ),
        (
            "Kernel(name='Relu', deviceId=1, streamId=2, correlationId=3, type='AIV', **times)",
            ("Relu", 1700000000000001.5, 1700000000000004.25, 1, 2, 3, "AIV"),
        ),
        (
            "Communication(name='sum', deviceId=1, streamId=2, count=3, dataType='FP32',"
            " commName='dp', algType='RING', correlationId=4, **times)",
            ("sum", 1700000000000001.5, 1700000000000004.25, 1, 2, 3, "FP32", "dp", "RING", 4),
        ),
        (
            "Marker(name='fwd', sourceKind='Host', domain='model', id=1, pid=2, tid=3, deviceId=4,"
            " streamId=5, **times)",
            ("fwd", "Host", "model", 1, 1700000000000001.5, 1700000000000004.25, 2, 3, 4, 5),
        ),
    ],
    ids=["API", "Kernel", "Communication", "Marker"],
)
def test_to_tuple_has_msmonitors_order_and_microseconds(rig, record, expected):
    source = f"""
        from rankscope.activity import API, Communication, Kernel, Marker
        times = dict(startNs=1_700_000_000_000_001_500, endNs=1_700_000_000_000_004_250)
        say({record}.to_tuple())
    """
    assert tuple(answer(rig, source)) == expected


def test_importing_is_light_and_registers_nothing(rig):
    rig.serve()
    source = """
        say([name for name in ("rankscope.monitor", "subprocess") if name in sys.modules])
        from rankscope import ActivityKind, Monitor, client
        say([Monitor() is Monitor(), Monitor().get_result(), client.trainers()])
    """
    assert rig.call(script(source)).stdout == "[]\n[true, {}, []]\n"


@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
def test_each_kind_comes_with_its_fields_and_only_from_between_start_and_stop(rig, shared):
    if shared:
        rig.serve()
    source = """
        import struct
        from rankscope import device
        rankscope.mark("before")
        Monitor().start([ActivityKind.API, ActivityKind.Kernel, "Communication", "Marker"])
        with rankscope.api("copy", correlation_id=2**63 + 1): pass
        with rankscope.collective("sum", 64, "FP32", "dp", alg_type="RING", stream_id=3): pass
        with rankscope.range("forward"): pass
        for clock in (device.HOST, 2):
            device.set_clock(clock, 10**9, 0, 1_700_000_000 * 10**9)
        device.send(device.Channel.HASH_NAMES, b"1:Relu\\n")
        track = struct.pack("<HHII4xQHHH2xQ24x", 0x5A5A, 5000, 802, 7, 150, 2, 5, 0, 66)
        device.send(device.Channel.COMPACT, track)
        call = struct.pack("<HHII4xQQQ", 0x5A5A, 10000, 5, 7, 100, 200, 1)
        device.send(device.Channel.API, call)
        for edge, at in enumerate((1500, 4250)):
            task = struct.pack("<HHHHQ48x", edge | edge << 6, 0x6BD3, 5, 0, at)
            device.send(device.Channel.STARS, task, 2)
        with rankscope.range("still open"):
            Monitor().stop()
        rankscope.mark("after")
        result = {k.name: [r.to_tuple() for r in v] for k, v in Monitor().get_result().items()}
        say([result, names(), os.getpid(), os.environ["RANKSCOPE_SOCKET"]])
    """
    result, names, pid, socket = answer(rig, source)
    assert list(result) == ["API", "Kernel", "Communication", "Marker"]
    launch, copy = result["API"]
    assert (copy[0], *copy[3:]) == ("copy", pid, pid, 2**63 + 1)
    times = [1700000000000001.5, 1700000000000004.25]
    assert result["Kernel"] == [["Relu", *times, 2, 5, launch[5], "KERNEL_AIVEC"]]
    assert [c[3:] for c in result["Communication"]] == [[0, 3, 64, "FP32", "dp", "RING", 0]]
    assert names == ["forward"]
    assert (socket == rig.socket) == shared


def test_a_private_monitor_keeps_the_trainer_and_its_step_and_later_workers_follow(rig, temporary):
    source = """
        import multiprocessing
        from rankscope import client
        assert not rankscope.register(rank=5, job="mine")
        rankscope.step(41)
        rankscope.step()
        Monitor().start([ActivityKind.Marker])
        for method in ("fork", "spawn"):
            work = f"import rankscope; rankscope.mark({method!r}); rankscope.flush(30)"
            worker = multiprocessing.get_context(method).Process(target=exec, args=(work,))
            worker.start()
            worker.join()
        rankscope.step()
        Monitor().stop()
        steps = [m.id for m in Monitor().get_result()["Marker"] if m.domain == "step"]
        say([names(), steps, [(t["job"], t["rank"], t["step"]) for t in client.trainers()]])
    """
    quiet = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert answer(rig, source, env=quiet) == [["fork", "spawn"], [42], [["mine", 5, 43]]]
    assert list(temporary.iterdir()) == []


def test_a_child_of_a_process_with_no_monitor_records_by_itself(rig):
    source = """
        rankscope.mark("parent")
        if os.fork():
            sys.exit(os.wait()[1] != 0)
        Monitor().start(["Marker"])
        rankscope.mark("child")
        Monitor().stop()
        say(names())
    """
    assert answer(rig, source, env={"PYTHONWARNINGS": "ignore::DeprecationWarning"}) == ["child"]


@pytest.mark.parametrize("wrapper", [[], ["unshare", "-Urpf"]], ids=["host", "pid-1"])
def test_two_identical_trainers_each_get_their_own_records(rig, wrapper):
    need(rig.call([*wrapper, "true"], status=None).returncode == 0, "user namespaces")
    rig.serve()
    source = """
        Monitor().start(["Marker"])
        say(); hear()
        rankscope.mark(os.environ["NAME"])
        if not os.fork():
            rankscope.mark(os.environ["NAME"] + "'s worker")
            sys.exit(not rankscope.flush(30))
        os.wait()
        say(); hear()
        Monitor().stop()
        try:
            say(os.wait())
        except ChildProcessError:
            say(names())
    """
    twins = {name: rig.start([*wrapper, *program(source)], env={"NAME": name}) for name in "ab"}
    for _ in range(2):
        assert all(twin.hear() for twin in twins.values())
        for twin in twins.values():
            twin.tell()
    for name, twin in twins.items():
        assert twin.hear() == [name, f"{name}'s worker"]


def test_a_second_start_warns_and_a_start_after_stop_begins_afresh(rig):
    source = """
        Monitor().stop()
        Monitor().start(["Marker"])
        rankscope.mark("first")
        _, said = warned(lambda: Monitor().start(["API"]))
        while not names(): time.sleep(0.05)
        Monitor().stop()
        Monitor().stop()
        first = names()
        Monitor().start(["Marker"])
        rankscope.mark("second")
        Monitor().stop()
        say([said, first, names()])
    """
    said, first, second = answer(rig, source)
    assert said == ["Monitor has been started already, and goes on as it was"]
    assert (first, second) == (["first"], ["second"])


def test_the_trainer_has_no_child_no_nng_and_keeps_its_recording_through_signals(rig):
    trainer = rig.start(
        program("""
            signal.signal(signal.SIGINT, lambda *_: None)
            Monitor().start(["Marker"])
            os.killpg(0, signal.SIGINT)
            try:
                os.wait()
            except ChildProcessError:
                threads = len(os.listdir("/proc/self/task"))
                say(["libnng" in open("/proc/self/maps").read(), threads])
            hear()
            rankscope.mark("later")
            Monitor().stop()
            say(names())
        """)
    )
    assert trainer.hear() == [False, 2]
    assert set(companions(rig)) == {"serve", "record"}
    for pid in companions(rig).values():
        os.kill(pid, signal.SIGTERM)
    trainer.tell()
    assert trainer.hear() == ["later"]


def test_a_killed_trainer_leaves_nothing_even_if_a_fork_from_c_lives_on(rig, temporary):
    trainer = rig.start(
        program("""
            import ctypes
            Monitor().start(["Marker"])
            if ctypes.PyDLL(None).fork():
                say()
            hear()
        """)
    )
    assert trainer.hear()
    assert len(companions(rig)) == 2
    assert len(list(temporary.iterdir())) == 1
    trainer.kill()
    until(lambda: not companions(rig))
    assert list(temporary.iterdir()) == []


def test_a_recording_may_be_longer_than_the_store(rig):
    rig.serve("--store-size", "1MiB")
    source = """
        Monitor().start(["API"])
        file = Monitor()._recording.file.fileno()
        for batch in range(12):
            size = os.fstat(file).st_size
            for n in range(2000):
                with rankscope.api(f"{batch}-{n}".ljust(100, ".")): pass
            while os.fstat(file).st_size < size + 2000 * 100: time.sleep(0.01)
        Monitor().stop()
        say({kind.name: len(records) for kind, records in Monitor().get_result().items()})
    """
    assert answer(rig, source) == {"API": 24000}


def test_losses_are_warned_of_and_are_in_the_result_and_the_workbook(rig):
    monitor = rig.serve()
    source = f"""
        Monitor().start(["API"])
        os.kill({monitor.pid}, signal.SIGSTOP)
        os.system("until grep -q stopped /proc/{monitor.pid}/status; do sleep 0.01; done")
        for _ in range(20000):
            with rankscope.api("x" * 250): pass
        os.kill({monitor.pid}, signal.SIGCONT)
        Monitor().stop()
        result, said = warned(Monitor().get_result)
        assert warned(lambda: Monitor().save("lossy"))[1] == said
        say([len(result["API"]), sum(gap.lost for gap in result[ActivityKind.Gap]), said])
    """
    kept, lost, said = answer(rig, source)
    assert lost and kept + lost >= 20000
    assert said == [f"{lost} records were lost (agent: {lost}); see the Gap records"]
    book = openpyxl.load_workbook(rig.folder / "lossy.xlsx", read_only=True)
    assert sum(row[3] for row in list(book["Gap"].values)[1:]) == lost
    assert list(book["Notes"].values) == [tuple(said)]
    book.close()


def test_a_monitor_that_dies_costs_the_rest_of_one_recording_and_says_so(rig):
    monitor = rig.serve()
    trainer = rig.start(
        program("""
            Monitor().start(["Marker"])
            rankscope.mark("early")
            while not names(): time.sleep(0.05)
            say(); hear()
            say([warned(Monitor().stop)[1], *warned(names)])
            Monitor().start(["Marker"])
            rankscope.mark("again")
            Monitor().stop()
            say(names())
        """)
    )
    assert trainer.hear()
    monitor.kill()
    monitor.wait()
    trainer.tell()
    at_stop, names, at_result = trainer.hear()
    assert at_stop[0].startswith("the recording ended early: ")
    assert names == ["early"]
    assert at_result[0] == at_stop[0]
    assert trainer.hear() == ["again"]


def test_the_workbook_has_a_sheet_a_kind_and_changes_no_value(rig):
    texts = ["=cmd|' /C calc'!A0", "bell\a", "<r>a & b</r>", "007", "http://a.invalid", " é "]
    source = f"""
        import gc
        gc.disable()
        Monitor().start(["Marker", "API", "Kernel"], device=False)
        for text in {texts!r}:
            rankscope.mark(text)
        with rankscope.api("copy", correlation_id=2**64 - 1): pass
        Monitor().stop()
        [call] = Monitor().get_result()["API"]
        say([Monitor().save("out"), call.startNs, call.endNs, call.pid])
    """
    path, start, end, pid = answer(rig, source)
    assert path == "out.xlsx"
    book = sheets(rig.folder / path)
    assert list(book) == ["Marker", "API", "Kernel"]
    assert [unescape(row[0]) for row in book["Marker"][1:]] == texts
    times = [f"{ns // 1000}.{ns % 1000:03}" for ns in (start, end)]
    assert book["API"] == [
        ("Name", "Start(us)", "End(us)", "Pid", "Tid", "Correlation ID", "Duration(us)"),
        ("copy", *times, pid, pid, "18446744073709551615", (end - start) / 1000),
    ]
    assert len(book["Kernel"]) == 1


def test_a_full_sheet_goes_on_in_another_and_a_full_cell_says_so(rig):
    source = """
        from rankscope import _workbook
        from rankscope.activity import API
        _workbook.SHEET_ROWS = 3
        calls = [API(name=name) for name in ("a", "b", "c", "d", "e" * 40000)]
        _workbook.write("out.xlsx", {ActivityKind.API: calls}, [])
    """
    rig.call(program(source))
    book = sheets(rig.folder / "out.xlsx")
    assert {name: [row[0] for row in rows] for name, rows in book.items()} == {
        "API": ["Name", "a", "b"],
        "API 2": ["Name", "c", "d"],
        "API 3": ["Name", "e" * 32736 + "... (cut from 40000 characters)"],
    }


def test_mistakes_raise_errors_that_name_the_remedy(rig):
    rig.serve()
    source = """
        def error(call, *arguments):
            try:
                call(*arguments)
            except Exception as raised:
                return f"{type(raised).__name__}: {raised}"
        errors = [error(Monitor().start, []), error(Monitor().start, ["Kernels"])]
        errors.append(error(Monitor().save, "out"))
        Monitor().start(["API"])
        Monitor().stop()
        errors.append(error(Monitor().save, "absent/out"))
        sys.modules["xlsxwriter"] = None
        errors.append(error(Monitor().save, "out"))
        os.environ["RANKSCOPE_SOCKET"] += ".other"
        say([*errors, error(Monitor().start, ["API"])])
    """
    empty, unknown, early, no_folder, no_library, moved = answer(rig, source)
    assert empty == "ValueError: name at least one ActivityKind"
    assert unknown == "ValueError: 'Kernels' is not a valid ActivityKind"
    assert early == "RankscopeError: there is nothing to save; call start() first"
    assert no_folder.startswith("FileNotFoundError")
    assert no_library.startswith("ImportError") and "'rankscope[xlsx]'" in no_library
    assert moved.startswith(f"RankscopeError: this process has the monitor at {rig.socket};")
    assert not (rig.folder / "out.xlsx").exists()


def test_a_signal_for_the_whole_job_ends_no_helper_even_as_it_starts(rig):
    source = """
        import subprocess
        class Signalled(subprocess.Popen):
            def __init__(self, *arguments, **options):
                super().__init__(*arguments, **options)
                for number in (signal.SIGUSR1, signal.SIGXCPU, signal.SIGTERM, signal.SIGRTMIN):
                    os.kill(self.pid, number)
        subprocess.Popen = Signalled
        Monitor().start(["Marker"])
        rankscope.mark("kept")
        Monitor().stop()
        names = [marker.name for marker in Monitor().get_result()["Marker"]]
        say(["kept" in names, len(signal.pthread_sigmask(signal.SIG_BLOCK, []))])
    """
    assert answer(rig, source) == [True, 0]
