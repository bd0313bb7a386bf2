"""`serve --clickhouse`: every row arrives once, whatever happens to the server or the monitor."""

import re
import signal
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.clickhouse import OPENER, PASSWORD, USER, statements
from support.clickhouse_sink import JOB, STEPS_WHEN_TOLD, TIMEOUT_S, Sink
from support.findings import (
    await_finding,
)
from support.needs import ROOT, need_program
from support.rig import until

unsanitized = pytest.mark.unsanitized
QUIET = ["serve", "--bpf", "off", "--log-level", "error"]
OWN_HEADER = {"X-ClickHouse-Server-Display-Name": "db"}


def ten_steps(trainer):
    trainer.tell()
    assert trainer.hear()


def stop(monitor):
    monitor.terminate()
    assert monitor.wait(TIMEOUT_S) == 0
    return monitor.log()


@pytest.fixture
def sink(rig, clickhouse):
    return Sink(rig, clickhouse)


@pytest.fixture
def proxy(clickhouse):
    """Gives each request that `matches` to the next of its `faults`, which may call `forward`.

    An answer is a status, a body and perhaps headers. At first, inserts into `steps` match.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))

            def forward():
                request = urllib.request.Request(clickhouse.url + self.path, body, self.headers)
                try:
                    reply = OPENER.open(request)
                except urllib.error.HTTPError as error:
                    reply = error
                with reply:
                    own = {k: v for k, v in reply.headers.items() if k.startswith("X-")}
                    return reply.status, reply.read(), own

            is_faulty = server.faults and re.search(server.matches, self.path.encode() + body)
            answer = server.faults.pop(0)(forward) if is_faulty else forward()
            if answer:
                self.send_response(answer[0])
                for header in dict(*answer[2:]).items():
                    self.send_header(*header)
                self.send_header("Content-Length", str(len(answer[1])))
                self.end_headers()
                self.wfile.write(answer[1])

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.matches = rb"INTO(\+|%20)steps"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@unsanitized
def test_steps_standstills_and_findings_arrive_in_each_engine(rig, any_clickhouse):
    sink = Sink(rig, any_clickhouse)
    monitor = sink.serve(bpf=True)
    env = {"RANKSCOPE_JOB": JOB, "WORLD_SIZE": "2"}
    first, second = (rig.trainer(STEPS_WHEN_TOLD, env={**env, "RANK": r}) for r in "01")
    for trainer in first, second:
        assert trainer.hear()
        ten_steps(trainer)
    until(lambda: sink.query("SELECT uniqExact(rank) FROM standstills") == "2", TIMEOUT_S)
    second.kill()
    # Both ranks have stood still until now, which after 2 s is a hang of all alike.
    await_finding(sink.findings, "failed", 1, "died", earlier=[(None, "blocked")])
    exits = "SELECT rank, step, exit_signal FROM standstills WHERE exit_ns > 0"
    until(lambda: sink.query(exits), TIMEOUT_S)
    # The job's steps are still stored after one rank has died.
    ten_steps(first)
    until(lambda: len(sink.steps()) == 30, TIMEOUT_S)
    assert "(0 refused), 0 dropped" in stop(monitor)

    assert sink.steps() == sorted([*range(20), *range(10)])
    assert sink.query("SELECT DISTINCT hex(job) FROM steps") == JOB.encode().hex().upper()
    assert sink.query(exits) == "1\t10\t9"
    died = "SELECT DISTINCT rank, pid, verdict, found_ns FROM findings WHERE cause = 'died'"
    assert re.fullmatch(rf"1\t{second.pid}\tfailed\t\d+", sink.query(died))

    page = (ROOT / "docs/fleet.md").read_text()
    examples = statements(re.search(r"## Queries.*?```sql\n(.*?)```", page, re.S)[1])
    database = any_clickhouse.new_database()
    for table in "steps", "standstills", "findings":
        sink.query(f"INSERT INTO {database}.{table} SELECT * FROM {table}")
    for example in examples:
        sql = example.replace("'llama'", f"unhex('{JOB.encode().hex()}')")
        assert any_clickhouse.query(sql.replace("rankscope.", ""), database=database), example


def test_no_row_is_lost_or_doubled_when_clickhouse_is_killed_and_comes_back(sink):
    monitor = sink.serve()
    trainer = sink.trainer()
    ten_steps(trainer)
    sink.expect(10)
    ten_steps(trainer)
    sink.server.kill()
    ten_steps(trainer)
    assert sink.wait_for("refuses connections").startswith("MISSING")
    sink.server.start()
    ten_steps(trainer)
    sink.expect(40)
    log = stop(monitor)
    assert "rows wait in the spool" in log and "(0 refused), 0 dropped" in log
    assert sink.steps() == list(range(40))


@unsanitized
def test_a_killed_monitor_leaves_its_rows_to_the_next_and_a_stop_flushes(sink, proxy):
    arrived = threading.Event()

    def store_and_kill(forward):
        forward()
        monitor.kill()
        arrived.set()

    monitor = sink.serve(url=proxy.url)
    trainer = sink.trainer()
    proxy.faults = [lambda _: (503, b"busy"), store_and_kill]
    ten_steps(trainer)
    assert arrived.wait(TIMEOUT_S) and monitor.wait() == -signal.SIGKILL
    whole = [path for path in sink.spool.glob("*-0-*-*.rows") if path.stat().st_size]
    spooled = sum(int(path.name.split("-")[2]) for path in whole)
    assert spooled >= len(sink.steps()) > 0

    monitor = sink.serve("--clickhouse-flush", "1h", "--interval", "10m")
    until(sink.rig.ps, TIMEOUT_S)
    sink.expect(spooled)
    ten_steps(trainer)
    log = stop(monitor)
    if " 0 spooled" not in log:  # the machine was too busy for the short flush
        assert "rows wait in the spool" in log
        sink.serve()
        until(lambda: 19 in sink.steps(), TIMEOUT_S)
    steps = sink.steps()
    assert steps[:spooled] == list(range(spooled)) and steps[-10:] == list(range(10, 20))
    assert len(steps) == len(set(steps))


@unsanitized
@pytest.mark.parametrize(
    "answer",
    [
        (200, b"<html>Please sign in</html>"),
        (200, b""),
        (200, b"", {**OWN_HEADER, "X-ClickHouse-Exception-Code": "252"}),
        (200, b"Ok.\n", OWN_HEADER),
    ],
    ids=["sign-in", "empty", "exception", "body"],
)
def test_only_clickhouses_own_reply_counts_as_stored(sink, proxy, answer):
    sink.leave_in_spool([0, 1, 2])
    proxy.faults = [lambda _: answer]
    sink.serve(url=proxy.url)
    sink.wait_for(r"ok .* 3 rows sent, 0 spooled")
    assert not proxy.faults and sink.steps() == [0, 1, 2]


def test_a_proxys_empty_answer_is_not_taken_for_a_table_without_the_rows(sink, proxy):
    sink.leave_in_spool([0, 1])
    monitor = sink.serve()
    sink.expect(2)
    stop(monitor)
    sink.leave_in_spool([0, 1])
    proxy.matches, proxy.faults = b"SELECT uid", [lambda _: (200, b"")] * 2
    sink.serve(url=proxy.url)
    sink.wait_for(r"ok .* 2 rows sent, 0 spooled")
    assert sink.steps() == [0, 1]

    late_error = b"Code: 241. DB::Exception: Memory limit exceeded"
    proxy.faults = [lambda _: (200, b""), lambda _: (200, late_error, OWN_HEADER)]
    for words in "not its own reply", "Memory limit exceeded":
        assert words in sink.rig.error("why", "--job", "j", "--clickhouse", proxy.url)


@unsanitized
def test_a_server_that_is_too_busy_gets_no_rows_marked_as_refused(sink, proxy):
    def too_many_parts(_):
        statuses.append(sink.status())
        return 500, b"Code: 252. DB::Exception: Too many parts", OWN_HEADER

    statuses = []
    sink.leave_in_spool([0])
    proxy.faults = [too_many_parts] * 4
    monitor = sink.serve(url=proxy.url)
    sink.expect(1)
    assert len(statuses) == 4 and all("(0 refused)" in status for status in statuses)
    assert "set aside" not in stop(monitor)


@unsanitized
def test_a_current_server_stores_and_syncs_an_insert_before_it_answers(rig, current_clickhouse):
    sink = Sink(rig, current_clickhouse)
    for name in "async_insert", "wait_for_async_insert":
        sink.query(f"ALTER TABLE steps ADD COLUMN {name} UInt8 DEFAULT getSetting('{name}')")
    sink.leave_in_spool([0])
    sink.serve()
    sink.expect(1)
    assert sink.query("SELECT async_insert, wait_for_async_insert FROM steps") == "0\t1"
    for table in "steps", "standstills", "findings":
        settings = "fsync_after_insert = 1, fsync_part_directory = 1"
        assert settings in sink.query(f"SHOW CREATE TABLE {table}")


@unsanitized
def test_the_spools_own_thread_syncs_each_file_and_the_folder(sink):
    calls = sink.rig.path(".txt")
    strace = [need_program("strace"), "-DfYy", "--seccomp-bpf", "-e", "trace=fsync", "-o", calls]
    monitor = sink.serve(wrapper=strace)
    ten_steps(sink.trainer())
    sink.expect(10)
    stop(monitor)
    synced = re.findall(r"<(.*?)> +fsync\(\d+<(.*?)>", calls.read_text())
    assert {thread for thread, _ in synced} == {"rankscope-spool"}
    paths = [path for _, path in synced]
    assert paths[0] == str(sink.spool.parent) and set(paths[2::2]) == {str(sink.spool)}
    assert sum(int(n) for n in re.findall(r"-0-(\d+)-\d+\.rows", " ".join(paths[1::2]))) == 10


def test_after_an_unanswered_insert_only_the_missing_partition_is_sent_again(sink, proxy):
    def store_one_day(forward):
        forward()
        sink.query("ALTER TABLE steps DROP PARTITION '2024-10-05'")
        assert sink.steps() == [0, 1]

    sink.leave_in_spool([0, 1, 2])
    sink.leave_in_spool([3])
    proxy.faults = [store_one_day]
    sink.serve(url=proxy.url)
    sink.wait_for("ok .* 4 rows sent, 0 spooled")
    assert not proxy.faults and sink.steps() == [0, 1, 2, 3]


@unsanitized
def test_an_insert_that_is_still_running_is_waited_for(sink, proxy):
    def hang_up(forward):
        running.append(threading.Thread(target=forward))
        running[0].start()
        asked = "SELECT count() FROM system.processes WHERE query LIKE 'INSERT INTO steps%'"
        until(lambda: sink.query(asked) != "0" or not running[0].is_alive(), TIMEOUT_S)

    running = []
    sink.query("ALTER TABLE steps ADD COLUMN slow UInt8 DEFAULT sleep(2.5)")
    monitor = sink.serve(url=proxy.url)
    proxy.faults = [hang_up]
    trainer = sink.trainer()
    ten_steps(trainer)
    sink.expect(10)
    running[0].join()
    stop(monitor)
    assert sink.steps() == list(range(10))


def test_torn_files_and_refused_rows_are_counted_and_hold_nothing_up(sink):
    sink.leave_in_spool([0, 1])
    sink.leave_in_spool([50, 51, 52], cut=5)
    refused = sink.leave_in_spool([60], spoil=b"\xff\xff\x03")
    sink.leave_in_spool([2, 3], calls=True)
    sink.leave_in_spool([70]).write_bytes(b"")
    (sink.spool / "notes.txt").write_text("not ours")
    monitor = sink.serve()
    status = sink.wait_for(r"4 rows sent, 1 spooled \(1 refused\), 4 dropped: .*answers")
    log = stop(monitor)
    assert status.startswith("MISSING") and sink.steps() == [0, 1, 2, 3]
    assert sink.query("SELECT groupArray(step) FROM steps WHERE calls = 7") == "[2,3]"
    assert "torn or damaged" in log and "1 refused rows are set aside" in log
    assert sorted(sink.spool.iterdir()) == [refused, sink.spool / "notes.txt"]


@unsanitized
def test_a_full_spool_drops_the_oldest_and_is_not_shared(sink):
    for step in range(260):
        sink.leave_in_spool([step])
    monitor = sink.serve("--clickhouse-spool-size", "1MiB", "--metrics", "127.0.0.1:0")
    other = ["--socket", sink.rig.path(), "--clickhouse-spool", sink.spool]
    error = sink.rig.error(*QUIET, "--clickhouse", sink.server.url, *other)
    assert "another monitor uses the spool" in error
    sink.wait_for("256 rows sent, 0 spooled .* 4 dropped: the spool was full")
    assert sink.steps() == list(range(4, 260))
    page = re.search(r"127.0.0.1:\d+", monitor.log())[0]

    def has_counts():
        with OPENER.open(f"http://{page}/metrics") as reply:
            found = re.findall(r"(?m)^rankscope_clickhouse_([a-z]+)\w+ (.*)", reply.read().decode())
        return dict(found) == {"sent": "256", "spooled": "0", "refused": "0", "dropped": "4"}

    until(has_counts, TIMEOUT_S)
    assert "dropped 4 rows" in stop(monitor)


@unsanitized
def test_rows_that_the_disk_will_not_take_wait_in_memory(sink):
    monitor = sink.serve()
    sink.spool.rmdir()
    ten_steps(sink.trainer())
    sink.expect(10)
    assert "0 dropped: cannot write to the spool" in sink.wait_for("MISSING")
    assert "wait in memory" in stop(monitor)


def credentials(rig, text, mode=0o600):
    path = rig.path(".txt")
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    path.chmod(mode)
    return path


@unsanitized
def test_tls_with_a_private_ca_and_a_password_that_changes(sink):
    server = sink.server
    monitor = sink.serve(url=server.secure_url)
    sink.wait_for("cannot trust the certificate.*PEM file of its CA")
    stop(monitor)

    file = credentials(sink.rig, f"{USER}:out-of-date\n")
    secure = ["--clickhouse-ca", server.ca, "--clickhouse-credentials", file]
    nowhere = {"https_proxy": "http://127.0.0.1:0"}
    monitor = sink.serve(*secure, url=server.secure_url, env=nowhere)
    ten_steps(sink.trainer())
    status = sink.wait_for("Wrong password.*check USER:PASSWORD")
    file.write_text(f"\ufeff# for the monitors\r\n\r\n{USER} : {PASSWORD} \r\n", "utf-8")
    sink.expect(10)
    assert not re.search("out-of-date|s3cret", status + stop(monitor))


@unsanitized
def test_a_missing_table_is_named_and_holds_up_no_other(sink):
    sink.query("DROP TABLE standstills")
    sink.serve()
    sink.wait_for("standstills doesn't exist.*schema.sql")
    ten_steps(sink.trainer())
    sink.expect(10)


def test_bad_settings_are_refused_without_showing_the_password(rig, clickhouse):
    def file(text, mode=0o600):
        return ["--clickhouse-credentials", credentials(rig, text, mode)]

    for arguments, words in [
        (["--clickhouse", clickhouse.url.replace("//", "//me:hunter2@")], "credentials file"),
        (["--clickhouse", clickhouse.url + "/?password=hunter2"], "credentials file"),
        (["--clickhouse", f"file://{rig.folder}"], "must be like http://"),
        (["--clickhouse-credentials", "me:hunter2"], "the path of a file"),
        (["--clickhouse-credentials", rig.path()], "No such file"),
        (file("me:hunter2", 0o644), "chmod 600"),
        (file("hunter2\n"), "one line, USER:PASSWORD"),
        (file("user: me\npassword: hunter2\n"), "one line, USER:PASSWORD"),
        (file("me:hunter2".encode("utf-16")), "not UTF-8"),
        (["--clickhouse-ca", clickhouse.ca], "use https://"),
        (["--clickhouse-flush", "10"], "a time from 100ms to 1h"),
        (["--clickhouse-spool", rig.folder], "others must not be able to write"),
    ]:
        line = rig.error(*QUIET, "--clickhouse", clickhouse.url, *arguments)
        assert words in line and "hunter2" not in line
