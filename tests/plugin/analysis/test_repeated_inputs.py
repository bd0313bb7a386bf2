"""A record counts once, however often the files that a command is given hold it."""

import json
import shutil

import pytest

from support.rig import script, steps
from support.synthetic.traces import TID, off_cpu, span, step

READERS = [
    *(["export", "--format", name] for name in ("jsonl", "perfetto", "chrome", "sqlite", "csv")),
    ["analyze", "--tool", "summary"],
    ["why"],
    ["report", "-o", "-"],
]


@pytest.fixture
def names(rig, traces):
    """One trace, as the same path, another spelling, two links and a copy."""
    records = [step(1, 100, 200), step(0, 0, 100), span("gap", 0, 5, source="agent", lost=7)]
    path = traces.write(traces.chunk(records), notes=["something is missing"])
    soft, hard, copy = rig.path(), rig.path(), rig.path()
    soft.symlink_to(path)
    hard.hardlink_to(path)
    shutil.copy(path, copy)
    return [str(name) for name in (path, path, f"./{path.name}", soft, hard, copy)]


@pytest.mark.parametrize("reader", READERS, ids=lambda reader: "-".join(reader[::2]))
def test_a_file_that_is_given_again_changes_nothing(rig, names, reader):
    def result(*paths):
        with rig.path().open("w+b") as out:
            status = rig.start([rig.command, *reader, *paths], stdout=out, stderr=out).wait()
            out.seek(0)
            return status, out.read()

    once = result(names[0])
    assert once[0] != 2
    assert result(*names) == once


def test_the_python_client_reads_it_once(rig, names):
    source = f"""
        from rankscope import client
        trace = client.read(*{names!r})
        say([len(list(trace)), trace.lost, len(trace.notes)])
    """
    assert json.loads(rig.call(script(source)).stdout) == [3, 7, 1]


def test_a_copy_is_still_an_input_and_files_of_one_size_may_differ(rig, traces, names):
    assert "both input and output" in rig.error("export", *names, "-f", "csv", "-o", names[-1])
    both = traces.of(step(1, 0, 9)), traces.of(step(2, 10, 19))
    assert both[0].stat().st_size == both[1].stat().st_size
    assert steps(rig.records(*both)) == [1, 2]


def test_export_counts_overlapping_traces_as_analyze_does(rig, traces):
    first = traces.of(step(0, 0, 100), step(1, 100, 200), step(2, 200, 250, unfinished=True))
    second = traces.of(step(1, 100, 200), step(2, 200, 300), step(3, 300, 400))
    joined = rig.path()
    joined.write_bytes(first.read_bytes() + second.read_bytes())
    for paths in ([first, second], [second, first], [joined]):
        ledgers = traces.analyze(*paths, "--tool", "ledger")
        assert [line["step"] for line in ledgers if "step" in line] == [0, 1, 2, 3]
        assert [record["id"] for record in rig.records(*paths)] == [0, 1, 2, 3]
        assert rig.cli("export", *paths, "-f", "csv").stdout.count("Marker") == 4


def test_spans_that_one_trace_sums_and_another_has_in_full_count_once(rig, traces):
    def total(start, end, count, total_ns, tid=TID):
        return span("sum", start, end, of="KIND_OFF_CPU", tid=tid, count=count, total_ns=total_ns)

    summed = traces.of(
        total(0, 30, 2, 20), total(0, 30, 2, 7, tid=9), total(40, 45, 1, 5), total(50, 60, 2, 4)
    )
    detailed = traces.of(off_cpu(0, 10), off_cpu(20, 30), off_cpu(40, 45))
    for paths in ([summed, detailed], [detailed, summed]):
        lengths = [r.get("totalNs", r["endNs"] - r["startNs"]) for r in rig.records(*paths)]
        assert lengths == [7, 10, 10, 5, 4]


def test_a_pipe_may_hold_several_traces_unless_they_overlap(rig, traces):
    def export(*paths, status):
        pipeline = f'cat "$@" | {rig.command} export /dev/stdin -f jsonl'
        return rig.call(["sh", "-c", pipeline, "sh", *paths], status=status)

    first, later = traces.of(step(0, 0, 100)), traces.of(step(1, 100, 200))
    assert export(first, later, status=0).stdout.count("Marker") == 2
    assert "overlap, and cannot be merged from a pipe" in export(first, first, status=2).stderr
