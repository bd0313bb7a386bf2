"""`rankscope analyze`: its files, options and errors, and tools in shared objects."""

import contextlib
import os
import pty
import random
import shutil

import pytest

from support.needs import ROOT, need_program
from support.rig import MS
from support.synthetic.traces import EPOCH, TID, off_cpu, parts, span, step

ALL_TOOLS = [f"--tool={name}" for name in ("ledger", "summary", "offcpu", "device")]
TOOL = """
    #include <errno.h>
    #include <rankscope/tool.h>
    #include <string.h>
    #include <unistd.h>
    static int record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                      const struct rankscope_activity *activity) { %s; return 0; }
    static int end(struct rankscope_analysis *analysis, FILE *out) { %s; return 0; }
    const struct rankscope_tool rankscope_tool_entry = {
        sizeof(struct rankscope_tool), "mine", %s, .record = record, .end = end};
"""


def compile_tool(rig, source):
    """Against the installed headers alone."""
    path = source.with_suffix(".so")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{rig.prefix}/include"]
    rig.call([need_program("cc"), *flags, source, "-o", path])
    return path


def tool(rig, record="", end="", flags="0"):
    source = rig.path(".c")
    source.write_text(TOOL % (record, end, flags))
    return compile_tool(rig, source)


def uneven_job(traces):
    """Ranks that start late, end early and fall silent, in chunks that are out of order."""
    chance, chunks = random.Random(5), []
    lives = [range(300), range(200, 300), range(40), [*range(20), *range(280, 300)], []]
    for rank, numbers in enumerate(lives):
        records = []
        for number in numbers:
            at, wait = number * 10 * MS, chance.randrange(2 * MS)
            records.append(step(number, at, at + 10 * MS))
            records.append(off_cpu(at + MS, at + 4 * MS, run_delay_ns=wait))
            records.append(span("kernel", at, at + 3 * wait, name=f"op {number % 7}"))
            records.append(span("communication", at + 5 * MS, at + 6 * MS + wait, tid=TID))
        chance.shuffle(records)
        chunks += [traces.chunk(records[n::4], rank=rank) for n in range(4)]
    chance.shuffle(chunks)
    return traces.write(*chunks[:9]), traces.write(*chunks[9:])


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_results_are_the_same_bytes_for_any_worker_count_and_in_serial(traces, rig, form):
    command = ["analyze", *uneven_job(traces), *ALL_TOOLS, "--interval", "250ms", *form]
    expected = rig.cli(*command, "--workers", "1").stdout
    assert len(expected.splitlines()) > 60
    for workers in ("2", "3", "64"):
        assert rig.cli(*command, "--workers", workers).stdout == expected
    serial = rig.cli(*command, "--tool", tool(rig, flags="RANKSCOPE_TOOL_SERIAL")).stdout
    assert serial.removesuffix("\n== mine\n") == expected


def test_the_example_tool_built_outside_the_tree_runs_beside_a_built_in_one(traces, rig):
    source = rig.folder / "long_waits.c"
    shutil.copy(ROOT / "docs/examples/long_waits_tool.c", source)
    name = compile_tool(rig, source).name
    lines = traces.analyze(*uneven_job(traces), "-t", "ledger", "-t", name, "--interval", "1s")
    long = [line for line in lines if "step" in line and line["parts"]["runQueue"] >= MS]
    mine = [line for line in lines if line["tool"] == "long_waits"]
    assert len(long) > 100
    assert [line["waits"] for line in mine[:5]] == [
        sum(line["rank"] == rank for line in long) for rank in range(5)
    ]
    assert [line["waits"] for line in mine[5:]] == [
        sum((line["startNs"] - EPOCH) // (1000 * MS) == n for line in long) for n in range(3)
    ]


def test_trainers_that_differ_in_any_part_of_their_identity_stay_apart(traces):
    others = [{"host": "n2"}, {"uid": 1}, {"job": "b"}, {"attempt": 1}, {"rank": 1}, {"pid": 9}]
    path = traces.write(*(traces.chunk([step(0, 0, 9)], **other) for other in [{}, *others]))
    assert len(traces.analyze(path, "--tool", "ledger")) == 7


def test_overlapping_traces_of_a_trainer_count_each_record_once(traces, rig):
    shared = [step(1, 100, 200), off_cpu(110, 150)]
    still_open = [step(2, 200, 240, unfinished=True), off_cpu(210, 240, unfinished=True)]
    first = traces.of(step(0, 0, 100), *shared, *still_open)
    second = traces.of(*shared, step(2, 200, 300), off_cpu(210, 290))
    joined = rig.path()
    joined.write_bytes(first.read_bytes() + second.read_bytes())
    for files in ([first, second], [second, first, first], [joined]):
        lines = traces.analyze(*files, "--tool", "ledger", "--tool", "offcpu")
        assert [line["parts"]["sleep"] for line in lines[:3]] == [0, 40, 80]
        assert [line["totalNs"] for line in lines[3:]] == [120]


def test_skipped_steps_are_left_out_and_a_wait_that_outlasts_them_is_cut(traces):
    records = [step(50 + n, n * 100, n * 100 + 100) for n in range(3)]
    records += [off_cpu(110, 150), off_cpu(210, 220), off_cpu(5, 230, tid=71, run_delay_ns=40)]
    path = traces.write(traces.chunk(records), traces.chunk(records[:1], rank=1))
    ledger, *stacks = traces.analyze(path, "-t", "ledger", "-t", "offcpu", "--skip-steps", "2")
    assert (ledger["step"], parts(ledger)) == (52, {"running": 90, "sleep": 10})
    assert {line["stack"]: line["totalNs"] for line in stacks} == {
        "rank 0;python (71);runnable": 30,
        "rank 0;python (70);sleeping": 10,
    }
    assert "rank 1 of job demo has fewer than 2 steps" in traces.said


def test_gaps_notes_and_cut_files_are_reported(traces):
    records = [step(0, 0, 100), span("gap", 50, 60, source="kernel", lost=12), step(1, 100, 200)]
    path = traces.write(traces.chunk(records, rank=3), notes=["the monitor stopped"])
    cut = traces.of(step(0, 0, 100))
    cut.write_bytes(cut.read_bytes()[:-3])
    lines = traces.analyze(path, cut, "--tool", "ledger")
    assert [(line.get("gap"), parts(line)) for line in lines] == [
        (True, {"unknown": 60, "running": 40}),
        (None, {"running": 100}),
    ]
    for words in ("the monitor stopped", "cut short", "rank 3 of job demo: 12 record(s) were lost"):
        assert words in traces.said


@pytest.mark.parametrize("damaged", ["head", "records"])
def test_time_that_a_damaged_chunk_may_have_explained_is_unknown(traces, damaged):
    lost = traces.chunk([off_cpu(110, 190)])
    later = [traces.chunk([step(n, n * 100, n * 100 + 100)]) for n in (1, 2)]
    path = traces.write(traces.chunk([step(0, 0, 100)]), lost, *later)
    good = lost.SerializeToString()
    at = 1 if damaged == "head" else good.index(b"\x06python")
    path.write_bytes(path.read_bytes().replace(good, good[:at] + b"\x7f" + good[at + 1 :]))
    lines = traces.analyze(path, "--tool", "ledger")
    assert [parts(line) for line in lines[1:]] == [{"unknown": 100}, {"running": 100}]
    assert "lost" in traces.said


def test_a_record_whose_fields_are_damaged_is_a_loss_at_its_own_time(traces):
    chunk = traces.chunk([off_cpu(110, 190), *(step(n, n * 100, n * 100 + 100) for n in range(3))])
    chunk.activities[0].off_cpu.comm = len(chunk.strings)
    lines = traces.analyze(traces.write(chunk), "--tool", "ledger")
    assert [parts(line).get("unknown") for line in lines] == [None, 90, None]
    assert [line.get("gap") for line in lines] == [None, True, None]
    assert "1 record(s) were lost" in traces.said


def test_randomly_damaged_files_never_crash_it(traces, rig):
    chance, path = random.Random(2), uneven_job(traces)[0]
    whole = path.read_bytes()
    for _ in range(25):
        data = bytearray(whole)
        for _ in range(6):
            data[chance.randrange(2, len(data))] = chance.randrange(256)
        path.write_bytes(data)
        for line in traces.analyze(path, *ALL_TOOLS, "--interval", "1s"):
            assert "step" not in line or sum(line["parts"].values()) == line["wallNs"]


def test_memory_does_not_grow_with_the_trace(traces, rig):
    """Each chunk also has a record of long ago, so all of them are due from the start."""
    peak = tool(
        rig,
        end="""char line[256]; FILE *status = fopen("/proc/self/status", "r");
            while (fgets(line, sizeof(line), status)) if (strstr(line, "VmHWM")) fputs(line, out);
            fclose(status)""",
    )
    records = [step(n, n * MS, n * MS + MS) for n in range(500)]
    records += [off_cpu(n * 250_000, n * 250_000 + 9000) for n in range(2000)]
    chunk = traces.chunk([span("kernel", -(10**16), -(10**16) + 5, name="replayed"), *records])

    def peak_kib(count):
        path = traces.write()
        with path.open("ab") as file:
            for _ in range(count):
                chunk.anchor.unix_ns += 500 * MS
                file.write(traces.pb.Trace(chunks=[chunk], end={}).SerializeToString())
        sanitizer = {"ASAN_OPTIONS": "quarantine_size_mb=0"}
        out = rig.cli("analyze", path, *ALL_TOOLS, "-t", peak, "-i", "1s", "--json", env=sanitizer)
        assert out.stdout.count('"step":') == 500 * count
        return int(out.stdout.split()[-2])

    assert peak_kib(200) < peak_kib(40) + 4096


@pytest.mark.slow
def test_progress_shows_on_a_terminal_and_is_wiped_before_the_results(traces, rig):
    slow = tool(rig, record="usleep(800000)", end='fputs("done", out)')
    ours, theirs = pty.openpty()
    argv = [rig.command, "analyze", traces.of(step(0, 0, 9)), "--tool", slow]
    process = rig.start(argv, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while data := os.read(ours, 4096):
            shown += data
    os.close(ours)
    assert process.wait() == 0
    assert b"analyzing: " in shown
    assert shown.endswith(b"\r\x1b[Kdone")


def test_mistakes_take_one_line_that_names_the_cause(traces, rig):
    path = traces.write(*(traces.chunk([step(0, 0, 9)], rank=rank) for rank in range(3)))
    failing = tool(rig, record="if (trainer->rank) return -EDOM")
    (rig.folder / "empty.c").write_text("int nothing;")
    os.mkfifo(rig.folder / "pipe")
    for arguments, words in [
        ([path], "choose a tool"),
        (["-t", "ledger"], "an argument is missing"),
        ([path, "-t", "leger"], "choose ledger, summary, offcpu, device, stacks, phases, or"),
        ([path, "-t", "absent.so"], "cannot load the tool ./absent.so"),
        ([path, "-t", compile_tool(rig, rig.folder / "empty.c")], "define rankscope_tool_entry"),
        ([path, "-t", "ledger", "-t", failing], "tool mine failed on rank 1 of job demo (pid 70"),
        ([path, "-t", tool(rig, end="return -EDOM")], "tool mine failed: Numerical argument"),
        ([path, "-t", "ledger", "--workers", "0"], "--workers takes a number from 1"),
        ([path, "-t", "ledger", "--skip-steps", "-1"], "--skip-steps takes a number"),
        ([path, "-t", "ledger", "--interval", "5"], "with its unit"),
        ([path, "absent.pb", "-t", "ledger"], "cannot open absent.pb"),
        (["empty.c", "-t", "ledger"], "not a rankscope trace"),
        (["pipe", "-t", "ledger"], "save the trace first"),
    ]:
        assert words in rig.error("analyze", *arguments)
    assert "TMPDIR" in rig.error("analyze", path, "-t", "ledger", env={"TMPDIR": "/absent"})
    with open("/dev/full", "w") as full:
        process = rig.start([rig.command, "analyze", path, "-t", "ledger"], stdout=full)
    assert process.wait() == 2
