"""`rankscope.client`: requesting traces, reading them, and pandas."""

import json
import sys
import textwrap

import pytest

from support.rig import script, steps

CLIENT = """
import warnings
from rankscope import client
def error(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as raised:
        return f"{type(raised).__name__}: {raised}"
"""
STEPPER = """
    rankscope.register(timeout=30)
    say()
    while True:
        for name in ("forward", "backward", "update"):
            rankscope.mark(name)
        with rankscope.api("copy"): time.sleep(0.01)
        rankscope.step()
"""


def answer(rig, source, **options):
    argv = script(CLIENT + textwrap.dedent(source), sys.executable)
    return json.loads(rig.call(argv, **options).stdout)


def test_it_lists_trainers_and_passes_every_selector(rig):
    rig.serve()
    for job, rank in (("a", 0), ("a", 1), ("b", 1)):
        assert rig.trainer(STEPPER, env={"RANKSCOPE_JOB": job, "RANK": str(rank)}).hear()
    source = f"""
        from datetime import timedelta
        from pathlib import Path
        socket = Path({rig.socket!r})
        chosen = client.trace(
            "-1.pb", steps=2, timeout=timedelta(minutes=1), job="a", ranks=[1],
            kinds=[rankscope.ActivityKind.Marker], detail="full", stacks=True, socket=socket,
            filters={{rankscope.ActivityKind.Marker: ["ward", "step"]}},
        )
        past = client.trace("2.pb", last=60, kinds="API", ranks="0-1", socket=socket)
        future = client.trace("3.pb", duration="10ms", socket=socket)
        say([client.trainers(socket), list(chosen), list(past), future.notes, future.lost])
    """
    elsewhere = {"RANKSCOPE_SOCKET": str(rig.folder / "absent.sock")}
    trainers, chosen, past, notes, lost = answer(rig, source, env=elsewhere)
    assert [(t["job"], t["rank"]) for t in trainers] == [("a", 0), ("a", 1), ("b", 1)]
    assert chosen == rig.records(rig.folder / "-1.pb")
    assert {(r["job"], r["rank"], r["name"]) for r in chosen} == {
        ("a", 1, name) for name in ("forward", "backward", "step")
    }
    assert len(steps(chosen)) == 2
    assert {r["kind"] for r in past} == {"API"}
    assert len(notes) == 1 and "kernel events (BPF) are missing" in notes[0]
    assert lost == 0


def test_errors_are_exceptions_with_the_commands_words(rig):
    absent = answer(rig, "say(error(client.trainers))")
    assert absent.startswith(f"NoMonitorError: no monitor at {rig.socket}")
    rig.serve()
    (rig.folder / "text").write_text("not a trace")
    source = """
        say([
            error(client.trace, "t.pb"),
            error(client.trace, "t.pb", last=1, kinds=["Kernels"]),
            error(client.trace, "t.pb", last=1, ranks=[]),
            error(client.trace, "t.pb", last=1, stacks=True),
            error(client.trace, "t.pb", last=1, detail="full"),
            error(list, client.read("text")),
            error(client.read, "t.pb"),
        ])
    """
    *refusals, no_file = answer(rig, source)
    words = ["exactly one of", "unknown kind", "--ranks takes", "nor stacks", "--detail", "/text"]
    for refusal, word in zip(refusals, words):
        assert refusal.startswith("RankscopeError: ") and word in refusal
    assert no_file.startswith("FileNotFoundError")


@pytest.mark.slow
def test_a_frame_has_exact_integers_beside_missing_ones_and_shows_what_is_lacking(rig):
    rig.serve()
    job = """
        rankscope.register(timeout=30)
        with rankscope.api("copy", correlation_id=2**64 - 1): pass
        with rankscope.collective("sum", count=2**62 + 1): pass
        spans = [rankscope.range("too many") for _ in range(1100)]
        for span in spans: span.__enter__()
        for span in spans: span.__exit__(None, None, None)
    """
    rig.call(script(job))
    records = rig.trace("--last", "10m")
    path = rig.folder / f"{rig.files}.pb"
    path.write_bytes(path.read_bytes()[:-1])
    source = f"""
        trace = client.read({str(path)!r})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", client.RankscopeWarning)
            frame = trace.to_pandas()
        names = ["startNs", "count", "correlationId", "unfinished"]
        columns = {{n: [str(frame[n].dtype), frame[n].dropna().tolist()] for n in names}}
        sizes = [len(trace.to_pandas(kind)["startNs"]) for kind in ("API", "Kernel")]
        said = [str(w.message) for w in caught if w.category is client.RankscopeWarning]
        sys.modules["pandas"] = None
        say([columns, sizes, frame.attrs, said, error(trace.to_pandas)])
    """
    columns, sizes, attrs, said, no_pandas = answer(rig, source)
    assert columns == {
        "startNs": ["int64", [r["startNs"] for r in records]],
        "count": ["Int64", [2**62 + 1]],
        "correlationId": ["UInt64", [2**64 - 1, 0]],
        "unfinished": ["bool", [r.get("unfinished", False) for r in records]],
    }
    assert sizes == [1, 0]
    assert attrs["lost"] == sum(r.get("lost", 0) for r in records) > 0
    assert said[0].startswith(f"{attrs['lost']} records were lost")
    assert said[1:] == attrs["notes"] and "cut short" in said[-1]
    assert "'rankscope[pandas]'" in no_pandas


def test_a_reader_that_stops_early_leaves_no_process(rig):
    job = "for n in range(5000): rankscope.mark('m')"
    path = rig.run(script(f"rankscope.register(timeout=30)\n{job}")).path
    source = f"""
        records = iter(client.read({str(path)!r}))
        next(records)
        streaming = os.waitpid(-1, os.WNOHANG)
        del records
        say([streaming, error(os.wait)])
    """
    streaming, afterwards = answer(rig, source)
    assert streaming == [0, 0]
    assert afterwards.startswith("ChildProcessError")
