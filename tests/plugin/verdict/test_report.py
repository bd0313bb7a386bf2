"""`rankscope report`, on synthetic jobs, as headless Chromium shows it."""

import base64
import contextlib
import json
import re
import resource

import pytest

from support.rig import MS
from support.synthetic.jobs import Job
from support.synthetic.traces import TID, off_cpu, span, step

NASTY = "</script><img src=x onerror=alert(1)>\"'&amp;{{jobs}}<!--"
LIGHTNESS = """async ([png, columns, rows]) => {
    const image = new Image();
    image.src = `data:image/png;base64,${png}`;
    await image.decode();
    const { width, height } = image, pen = new OffscreenCanvas(width, height).getContext("2d");
    pen.drawImage(image, 0, 0);
    const { data } = pen.getImageData(0, 0, width, height);
    const at = (index, count, size) => Math.floor((index + 0.5) / count * size);
    return Array.from({ length: rows }, (_, y) => Array.from({ length: columns }, (_, x) => {
        const i = 4 * (at(y, rows, height) * width + at(x, columns, width));
        return 0.2126 * data[i] + 0.7152 * data[i + 1] + 0.0722 * data[i + 2];
    }));
}"""


def job(traces, ranks, steps, delays, extra=lambda rank, number, start: [], **trainer):
    """A chunk a rank. A step is 90 ms of work, `delays(step)[rank]` in the loader, and a 10 ms
    collective that waits for the last rank."""
    records, start = [[] for _ in range(ranks)], 0
    for number in range(steps):
        late = delays(number)
        end = start + 100 * MS + max(late.values(), default=0)
        for rank, own in enumerate(records):
            ready = start + late.get(rank, 0)
            own.append(step(number, start, end))
            if rank in late:
                own.append(span("marker", start, ready, name="next", domain="dataloader", tid=TID))
            own += extra(rank, number, ready)
            own.append(span("communication", ready + 90 * MS, end, name="sum", seq=number, tid=TID))
        start = end
    return [
        traces.chunk(own[first : first + 6000], rank=rank, world_size=ranks, **trainer)
        for rank, own in enumerate(records)
        for first in range(0, len(own), 6000)
    ]


def slow_from(first, rank):
    return lambda number: {rank: 40_123_000} if number >= first else {}


@pytest.fixture
def show(rig, chromium):
    """Opens a trace's report from its file. The page may ask for nothing, and log nothing."""
    complaints = []

    def show(*inputs, **options):
        path = rig.path(".html")
        own = path.as_uri()
        assert rig.cli("report", *inputs, "-o", path).stdout == ""
        context = chromium.new_context(viewport={"width": 1280, "height": 1200}, **options)
        page = contexts.enter_context(context).new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.on("request", lambda r: r.url.startswith(("data:", own)) or complaints.append(r))
        page.goto(own)
        page.size = path.stat().st_size
        return page

    with contextlib.ExitStack() as contexts:
        yield show
    assert not complaints


def grid_size(page):
    return page.locator(".heat").evaluate("canvas => [canvas.width, canvas.height]")


def dark_cells(page):
    """The (row, column) of each cell that is dark in a screenshot. The others must be light."""
    png = base64.b64encode(page.locator(".heat").screenshot()).decode()
    rows = page.evaluate(LIGHTNESS, [png, *grid_size(page)])
    assert all(value < 90 or value > 200 for row in rows for value in row)
    return {(y, x) for y, row in enumerate(rows) for x, value in enumerate(row) if value < 90}


def point_at(page, row, column, selector=".heat"):
    columns, rows = grid_size(page)
    box = page.locator(selector).bounding_box()
    x, y = (column + 0.5) / columns * box["width"], (row + 0.5) / rows * box["height"]
    page.locator(selector).hover(position={"x": x, "y": y})
    return page.locator("#tip").text_content().split("\n")


def test_two_ranks(traces, show):
    page = show(traces.write(*job(traces, 2, 40, slow_from(20, rank=1))))
    assert page.inner_text("h1") == "Rank 1 of job demo: slow, dataloader"
    assert dark_cells(page) == {(1, column) for column in range(20, 40)}
    assert page.inner_text(".rank-axis .named") == "rank 1 ▶"
    busy = "time not waiting for peers"
    assert point_at(page, 1, 25) == ["rank 1, step 25", f"{busy}: 130.123 ms", "finding"]
    assert point_at(page, 0, 0) == ["rank 0, step 0", f"{busy}: 90.000 ms", "warm-up"]
    assert point_at(page, 0, 10, ".times") == ["step 10: 100.000 ms"]
    assert point_at(page, 0, 30, ".times") == ["step 30: 140.123 ms", "finding"]

    page.select_option("select", "peerWait")
    assert dark_cells(page) == {(0, column) for column in range(20, 40)}
    assert point_at(page, 0, 25)[1] == "peerWait: 50.123 ms"


def test_verdict_and_ledgers_need_no_javascript(rig, traces, show):
    trace = traces.write(*job(traces, 2, 11, slow_from(0, rank=1)))
    page = show(trace, java_script_enabled=False)
    said = rig.cli("why", trace, status=1).stdout.splitlines()
    assert [d.split() for d in page.locator(".verdict div").all_inner_texts()] == [
        line.split() for line in said
    ]
    assert [" ".join(row.split()) for row in page.locator("tr").all_inner_texts()] == [
        "rank host finding mean step running dataWait peerWait lost records",
        "1 n1 dataloader 140 ms 64.2% 28.6% 7.1% -",
        "0 n1 140 ms 64.2% - 35.8% -",
    ]


def test_one_of_1024_ranks_stands_out(traces, show):
    page = show(traces.write(*job(traces, 1024, 24, slow_from(12, rank=517))))
    assert grid_size(page) == [24, 128]
    assert dark_cells(page) == {(517 // 8, column) for column in range(12, 24)}
    assert point_at(page, 517 // 8, 20)[:3] == [
        "rank 517, step 20",
        "time not waiting for peers: 130.123 ms",
        "the largest of ranks 512 to 519, step 20",
    ]
    assert page.locator("tbody th").first.inner_text() == "517"
    assert page.locator("tbody tr").count() == 1024
    assert page.locator("tbody tr:visible").count() == 16
    page.select_option("select", "peerWait")
    assert point_at(page, 517 // 8, 20)[:2] == ["rank 517, step 20", "peerWait: 10.000 ms"]


def test_one_of_many_steps_stands_out(traces, show):
    page = show(traces.write(*job(traces, 2, 20_000, lambda n: {0: 900 * MS} if n == 7777 else {})))
    assert page.size < 150_000
    assert dark_cells(page) == {(0, 7777 // 40)}
    assert point_at(page, 0, 7777 // 40)[:2] == [
        "rank 0, step 7777",
        "time not waiting for peers: 990.000 ms",
    ]
    assert point_at(page, 0, 7777 // 40, ".times")[0] == "step 7777: 1000.000 ms"


def test_pauses_and_lost_records_are_marked(traces, show):
    def extra(rank, number, start):
        if number == 10:
            return [
                span("marker", start, start + 80 * MS, name="save", domain="checkpoint", tid=TID)
            ]
        if (rank, number) == (1, 15):
            return [span("gap", start + MS, start + 2 * MS, source="kernel", lost=77)]
        return [off_cpu(start, start + MS, "IO")]

    page = show(traces.write(*job(traces, 2, 30, lambda _: {}, extra)))
    lanes = page.locator(".lanes canvas").evaluate_all(
        """lanes => lanes.map(lane => {
            const { data } = lane.getContext("2d").getImageData(0, 0, 30, 1);
            const painted = [...Array(30).keys()].filter(x => data[4 * x + 3]);
            return [lane.previousSibling.textContent, painted];
        })"""
    )
    assert dict(lanes) == {"warm-up": [0], "pause": [10], "lost records": [15]}
    assert sorted(page.locator("tbody td:last-child").all_inner_texts()) == ["-", "77"]


def test_several_jobs_with_hostile_names(traces, show):
    hostile = {"job": NASTY + "\x1b[2J", "host": NASTY}
    page = show(
        traces.write(*job(traces, 2, 12, lambda _: {}, job="!calm")),
        traces.write(*job(traces, 3, 12, slow_from(0, rank=2), **hostile)),
        traces.write(traces.chunk([off_cpu(0, MS)], job="no steps")),
    )
    assert page.locator("h2 bdi").all_inner_texts() == [NASTY + "\\x1b[2J", "no steps", "!calm"]
    assert NASTY in page.title()
    assert NASTY in page.inner_text(".WHO")
    assert page.locator("tbody td").first.text_content() == NASTY
    assert page.locator("img").count() == 0
    assert page.locator(".heat").evaluate_all("all => all.map(c => c.height)") == [3, 2]


def test_an_empty_trace_gives_a_page_that_says_so(traces, show):
    page = show(traces.write(notes=[NASTY]))
    assert page.inner_text("h1") == "Too little data"
    given, own = page.locator(".input").all_inner_texts()
    assert given == f"Note: {NASTY}" and "no trainer" in own


def test_a_failure_leaves_files_as_they_were(rig, traces):
    trace, page = traces.write(*job(traces, 2, 8, lambda _: {})), rig.path(".html")
    link = rig.path(".html")
    link.symlink_to(trace)
    page.write_text("older")
    before = {path: path.read_bytes() for path in rig.folder.iterdir()}

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "absent.pb" in rig.error("report", trace, "absent.pb", "-o", page)
    assert "cannot write" in rig.error("report", trace, "-o", page, preexec_fn=little_room)
    assert "both input and output" in rig.error("report", trace, "-o", link)
    assert "choose another place" in rig.error("report", trace, "-o", "absent/page.html")
    assert "-o report.html" in rig.error("report", trace)
    assert {path: path.read_bytes() for path in rig.folder.iterdir()} == before


def test_a_finding_is_marked_only_in_its_own_epoch(rig, traces):
    simulated = Job(traces, 2)
    for faults in (None, {1: lambda rank: rank.preempted(40)}, None):
        simulated.step = 0
        simulated.run(10).run(20, faults)
    path = rig.path(".html")
    rig.cli("report", simulated.write(), "-o", path)
    grid = json.loads(re.search(r'\{"rowRanks".*?\}\}\}', path.read_text())[0])
    assert [x for x, column in enumerate(grid["columns"]) if column["marks"] & 1] == [
        *range(40, 60)
    ]


def test_it_shows_who_waited_through_whom_and_the_ranks_by_role(traces, show):
    """Ranks 0 and 2 send to 1 and 3, which share a group. Rank 2 is slow."""
    job = Job(traces)
    for number in range(30):
        for first, last in (job.ranks[:2], job.ranks[2:]):
            first.work(50)
            if first.number == 2:
                first.preempted(60)
            link = {"comm_name": f"{NASTY}{first.number}"}
            first.all_reduce(first.now + MS // 50, number, name="send", **link)
            last.all_reduce(max(first.now, last.now + MS // 50), number, name="recv", **link)
            last.work(50)
        for name, ranks in (("last", job.ranks[1::2]), ("all", job.ranks)):
            until = max(rank.now for rank in ranks) + MS
            for rank in ranks:
                rank.all_reduce(until, number, comm_name=name)
        job.end_step()
    page = show(job.write())
    waits = page.locator(".waits li").all_inner_texts()
    assert waits[0] == "rank 2"
    assert "rank 3 waited 110 ms" in waits[1] and f"{NASTY}2" in waits[1]
    assert "rank 1 waited 60.0 ms" in waits[2]
    roles = [text.split("\n")[:2] for text in page.locator(".roles li").all_inner_texts()]
    assert roles == [["stage 1", "2 ranks 0, 2"], ["stage 2", "2 ranks 1, 3"]]
    assert page.locator(".rank-axis .role").all_inner_texts() == ["stage 1", "stage 2"]
