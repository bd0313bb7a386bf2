"""Names from users stay text, in every output."""

import contextlib
import csv
import html.parser
import io
import json
import re
import sqlite3
import sys
import unicodedata

import openpyxl
import pytest
from openpyxl.utils.escape import unescape

from support import metrics
from support.msmonitor import Dyno
from support.needs import need_root
from support.rig import script, until
from support.synthetic.jobs import Job

# A formula, markup, quotes, two escape codes, a line break, and a byte that is not UTF-8. A
# thread's name has 15 bytes, so each name is also a mark of two letters, and this.
BYTES = b"<b>\"'\x1b[J\xc2\x9b\n\xff"
REPAIRED = BYTES.decode(errors="replace")
PLACE = "~" * len(BYTES)
LIVE = {"job", "marker", "domain", "collective", "communicator", "thread", "kernel", "host"}


def raw(what):
    return b"=" + mark(what).encode() + BYTES


def mark(what):
    return {"communicator": "CM"}.get(what, what[:2].upper())


TRAINER = f"""
    from rankscope import Monitor, _native, _spans
    _native.encode = _spans.encode = os.fsencode  # as from C, which may give any bytes
    names = {{what: os.fsdecode(text) for what, text in { ({w: raw(w) for w in LIVE})!r}.items()}}
    open("/proc/self/comm", "wb", 0).write(os.fsencode(names["thread"]))
    def work():
        with rankscope.range(names["marker"], domain=names["domain"]): time.sleep(0.02)
        with rankscope.collective(names["collective"], comm_name=names["communicator"]): pass
        with rankscope.api(names["kernel"]): pass
        rankscope.step()
    rankscope.register(job=names["job"], timeout=60)
"""


def strings(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, (list, tuple)):
        return [text for item in value for text in strings(item)]
    return [value] if isinstance(value, str) else []


# Each reader refuses what is not of its format, and gives the texts in it.
def terminal(data):
    text = data.decode()
    assert [c for c in text if unicodedata.category(c) == "Cc" and c != "\n"] == []
    return [line.replace("\\xff", "\ufffd") for line in text.split("\n")]


def json_text(data):
    assert b"\x1b" not in data
    return strings(json.loads(data.decode()))


def json_lines(data):
    return [text for line in data.split(b"\n") if line for text in json_text(line)]


def table(data):
    cells = strings(list(csv.reader(io.StringIO(data.decode(), newline=""), strict=True)))
    assert not [cell for cell in cells if cell.startswith("=")]
    return cells


def database(data):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(data)
        tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return strings([db.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables])


def protobuf(data):
    assert BYTES not in data
    return [data.decode(errors="replace")]


def page(data):
    texts = []
    parser = html.parser.HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda tag, pairs: texts.extend(value or "" for _, value in pairs)
    parser.feed(data.decode())
    assert not re.search(rb"=[A-Z]{2}<b>", data)
    return terminal("\n".join(texts).encode())


def exposition(data):
    lines = [line for line in data.decode().split("\n") if line and line[0] != "#"]
    label = r'\w+="((?:[^"\\]|\\[\\"n])*)"'
    assert all(re.fullmatch(rf"\w+(\{{{label}(,{label})*\}})? \S+", line) for line in lines)
    return [json.loads(f'"{v}"', strict=False) for v in re.findall(label, "\n".join(lines))]


def workbook(data):
    cells = [c for sheet in openpyxl.load_workbook(io.BytesIO(data)) for row in sheet for c in row]
    assert "f" not in {cell.data_type for cell in cells}
    return [unescape(text) for text in strings([cell.value for cell in cells])]


def check(outputs):
    """Each row is an output, its bytes, its reader, and the names that it must have."""
    for title, data, reader, expected in outputs:
        shown = REPAIRED
        if reader in (terminal, page):
            shown = shown.replace("\x1b", r"\x1b").replace("\x9b", r"\xc2\x9b")
            shown = shown.replace("\n", r"\x0a")
        texts = reader(data)
        for what in expected.split():
            # A verdict cuts a process's name to 15 bytes, and the repaired byte takes three.
            wanted = mark(what) + (shown[:-1] if what == "culprit" else shown)
            assert any(wanted in text for text in texts), (title, what, data[:3000])


def said(rig, *arguments):
    process = rig.start([rig.command, *arguments], stderr=-2)
    return process.communicate(timeout=120)[0]


def written(rig, *arguments):
    path = rig.path(".out")
    terminal(said(rig, *arguments, "-o", path))
    return path.read_bytes()


def of_file(rig, path, everything, verdict, tools):
    readers = {"jsonl": json_lines, "chrome": json_text, "perfetto": protobuf}
    for form, reader in {**readers, "sqlite": database, "csv": table}.items():
        yield form, written(rig, "export", path, "--format", form), reader, everything
    for tool, names in tools.items():
        yield tool, said(rig, "analyze", path, "--tool", tool), terminal, names
        lines = rig.cli("analyze", path, "--tool", tool, "--json").stdout.encode()
        # Folded stacks are escaped there too.
        yield f"{tool} as JSON", lines, json_lines, "job host" if tool == "offcpu" else names
    yield "why", said(rig, "why", path), terminal, verdict
    yield "why as JSON", said(rig, "why", path, "--json"), json_text, verdict
    yield "report", written(rig, "report", path), page, verdict


@pytest.mark.slow
def test_in_the_outputs_of_a_monitor(rig):
    need_root()
    rename = (
        f"import socket; socket.sethostname({raw('host')!r}); os.execv(sys.argv[1], sys.argv[1:])"
    )
    named = ["unshare", "-u", sys.executable, "-c", f"import os, sys; {rename}"]
    dyno = Dyno(rig, wrapper=named, bpf=True, more=["--triggers", "all", *metrics.ANY_PORT])
    trainer = rig.trainer(
        TRAINER + "    say()\n    while hear(): work(), rankscope.flush(60), say()"
    )
    trainer.hear(90)
    replies = []
    for export_type in ("Jsonl", "DB"):
        replies.append(dyno.start(export_type=export_type, kinds="Marker,API,Communication"))
        trainer.tell()
        trainer.hear(90)
        replies += [dyno.status(), dyno.stop()]
    port = metrics.port_of(dyno.monitor)
    until(lambda: metrics.values(port, "rankscope_steps_total"), 60)
    path = rig.path()
    terminal(said(rig, "trace", "--last", "1h", "-o", path))
    spans = "marker domain collective communicator kernel"
    outputs = [
        ("ps", said(rig, "ps"), terminal, "job"),
        ("ps as JSON", said(rig, "ps", "--json"), json_text, "job"),
        ("top", said(rig, "top", "--once"), terminal, "job"),
        ("Prometheus", metrics.fetch(port).text.encode(), exposition, "job"),
        *(("dyno", json.dumps(reply).encode(), json_text, "job") for reply in replies),
        ("msMonitor's JSONL", next(dyno.folder.glob("*.jsonl")).read_bytes(), json_lines, spans),
        (
            "msMonitor's DB",
            next(dyno.folder.glob("*.db")).read_bytes(),
            database,
            "marker domain communicator kernel host",
        ),
        *of_file(
            rig,
            path,
            " ".join(LIVE),
            "",
            {"summary": "marker domain collective kernel", "offcpu": "thread", "ledger": "job"},
        ),
    ]
    trainer.kill()
    saved = until(lambda: re.search(r"saved as \S+/(.*-failed-.*)", dyno.monitor.log()), 60)[1]
    assert re.fullmatch(r"incident-[\w.]+-failed-_JO_b_\w+\.pb", saved, re.ASCII)
    check([*outputs, ("log", dyno.monitor.log().encode(), terminal, "job host")])


def test_in_the_verdicts_on_a_file(rig, traces):
    def behind_culprit(rank):
        rank.preempted(40, 2211, "=CU" + PLACE)

    def in_marker(rank):
        with rank.range("=MA" + PLACE, "=DO" + PLACE):
            rank.work(60)
        rank.add("kernel", rank.now - 1000, rank.now, name="=KE" + PLACE)

    job = Job(traces).run(30).run(20, {2: behind_culprit}).run(20).run(20, {1: in_marker})
    for rank in job.ranks[1:]:
        rank.all_reduce(
            rank.now + 60 * 10**9,
            job.seq,
            name="=CO" + PLACE,
            comm_name="=CM" + PLACE,
            unfinished=True,
        )
    for rank in job.ranks:
        rank.now = job.ranks[1].now
        rank.end_step(job.step, unfinished=True)
    # Stock protobuf writes only UTF-8, so the names are put in afterwards.
    path = job.write(job="=JO" + PLACE, host="=HO" + PLACE)
    path.write_bytes(path.read_bytes().replace(PLACE.encode(), BYTES))
    everything = "job host marker domain kernel collective communicator"
    verdict = "host culprit collective communicator"
    tools = {
        "summary": "marker domain collective kernel",
        "offcpu": "",
        "ledger": "job",
        "device": "job",
    }
    check(of_file(rig, path, everything, verdict, tools))


@pytest.mark.slow
def test_in_the_summary_of_a_run_and_in_a_workbook(rig):
    source = """
    Monitor().start(["Marker", "API", "Communication"])
    work()
    Monitor().stop()
    Monitor().save("book")
    """
    summary = said(rig, "run", "-o", "t.pb", "--", *script(TRAINER + source, sys.executable))
    book = (rig.folder / "book.xlsx").read_bytes()
    spans = "marker domain collective communicator kernel"
    check([("run", summary, terminal, "job"), ("xlsx", book, workbook, spans)])


@pytest.mark.unsanitized
def test_in_clickhouse(rig, clickhouse):
    database_name = clickhouse.new_database()
    where = ["--clickhouse", clickhouse.url, "--clickhouse-database", database_name]
    rig.serve("--interval", "100ms", "--clickhouse-flush", "100ms", *where)
    rig.trainer(TRAINER + "    work(), work(), hear()")

    def rows(table):
        return clickhouse.request(
            f"SELECT * FROM {table} FORMAT JSONEachRow", database=database_name
        )

    until(lambda: rows("steps") and rows("standstills"), 60)
    check(
        [
            (
                "ClickHouse",
                rows("steps") + rows("standstills"),
                json_lines,
                "job marker domain collective communicator",
            )
        ]
    )
