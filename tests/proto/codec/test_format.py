"""A trace of format version 1 always opens, and means what it meant. Never rewrite its files.

The job `demo` is a whole `rankscope run`, in which rank 1's loader took 400 ms in step 5. The other
chunks are a few records each of other runs, so that the file has every kind, and every field of
their messages. One is of a rank that was stopped for good.
"""

import json

import pytest

from support.needs import ROOT
from support.synthetic.traces import why

FOLDER = ROOT / "tests/proto/format-1"
TRACE = FOLDER / "trace.pb"


def assert_as_stored(found, name):
    """A later version may add fields."""
    stored = [json.loads(line) for line in (FOLDER / name).read_bytes().splitlines()]
    assert len(found) == len(stored) > 0
    assert [{key: new.get(key) for key in old} for new, old in zip(found, stored)] == stored


def test_it_opens_whole_with_its_records(rig):
    result = rig.cli("export", TRACE, "--format", "jsonl")
    assert_as_stored([json.loads(line) for line in result.stdout.splitlines()], "records.jsonl")
    assert "damaged" not in result.stderr and "cut short" not in result.stderr


def test_the_schema_still_has_all_of_its_fields(pb):
    trace = pb.trace.Trace.FromString(TRACE.read_bytes())
    whole = trace.SerializeToString()
    trace.DiscardUnknownFields()
    assert trace.SerializeToString() == whole
    assert trace.format_version == 1 and trace.HasField("end")


def test_its_ledger(traces):
    assert_as_stored(traces.analyze(TRACE, "--tool", "ledger"), "ledger.jsonl")


def test_its_verdict(rig):
    verdict = why(rig, TRACE)
    assert verdict["verdict"] == "hung"
    # A cost is an estimate, which a better method may change a little.
    near = [{**f, "costNs": pytest.approx(f["costNs"], rel=1e-3)} for f in verdict["findings"]]
    assert_as_stored(near, "findings.jsonl")
