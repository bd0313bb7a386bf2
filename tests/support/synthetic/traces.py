"""Writes traces with stock protobuf, so that the analyzer's answers are known beforehand."""

import json

EPOCH = 1_700_000_000 * 10**9
TID = 70
TEXTS = {
    "name",
    "domain",
    "comm",
    "type",
    "source",
    "user_stack",
    "kernel_stack",
    "waker_comm",
    "comm_name",
    "data_type",
    "description",
    "text",
    "wait_kind",
    "wait_name",
    "mount",
}


def span(kind, start, end, **fields):
    """Times count from EPOCH. The fields are those of the kind's message."""
    return kind, start, end, fields


def step(number, start, end, **fields):
    return span("marker", start, end, name="step", domain="step", id=number, tid=TID, **fields)


def off_cpu(start, end, state="SLEEPING", **fields):
    return span("off_cpu", start, end, **{"tid": TID, "comm": "python", "state": state, **fields})


class Traces:
    def __init__(self, rig, pb):
        self.rig = rig
        self.pb = pb.trace

    def chunk(self, records, **trainer):
        first = min((start for _, start, _, _ in records), default=0)
        since = {"scheduler_since_unix_ns": EPOCH, "memory_since_unix_ns": EPOCH}
        chunk = self.pb.Chunk(
            trainer={"host": "n1", "job": "demo", "pid": TID, **since, **trainer},
            anchor={"unix_ns": EPOCH + first},
        )
        strings = {"": 0}
        for kind, start, end, fields in records:
            fields = {
                key: strings.setdefault(value, len(strings)) if key in TEXTS else value
                for key, value in fields.items()
            }
            if "holders" in fields:
                fields["holders"] = [
                    {"pid": pid, "comm": strings.setdefault(comm, len(strings)), "held_ns": ns}
                    for pid, comm, ns in fields["holders"]
                ]
            unfinished = fields.pop("unfinished", False)
            chunk.activities.add(
                start_ns=start - first,
                duration_ns=end - start,
                unfinished=unfinished,
                **{kind: fields},
            )
        chunk.strings.extend(strings)
        return chunk

    def write(self, *chunks, notes=()):
        path = self.rig.path()
        trace = self.pb.Trace(format_version=1, chunks=chunks, end={"notes": notes})
        path.write_bytes(trace.SerializeToString())
        return path

    def of(self, *records):
        return self.write(self.chunk(records))

    def analyze(self, *arguments):
        """The JSON lines. `said` is then what went to standard error."""
        result = self.rig.cli("analyze", *arguments, "--json")
        self.said = result.stderr
        return [json.loads(line) for line in result.stdout.split("\n") if line]


def why(rig, *arguments):
    """The verdict, with each finding also as (rank, cause) in `named`. Checks the exit status."""
    result = rig.cli("why", *arguments, "--json", status=None)
    assert result.returncode != 2, result.stderr
    verdict = json.loads(result.stdout)
    assert result.returncode == {"healthy": 0, "insufficient-data": 3}.get(verdict["verdict"], 1)
    verdict["named"] = [(f["rank"], f["cause"]) for f in verdict["findings"]]
    return verdict


def parts(line):
    return {part: ns for part, ns in line["parts"].items() if ns}
