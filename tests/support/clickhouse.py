"""Debian's ClickHouse on loopback, and a current engine behind the same interface."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from support.needs import ROOT, need_program
from support.rig import until

SCHEMA = ROOT / "plugin/clickhouse/schema.sql"
UPGRADE = SCHEMA.with_name("upgrade.sql")
FIRST_SCHEMA = ROOT / "tests/plugin/clickhouse/schema-1/schema.sql"
USER, PASSWORD = "writer", "s3cret: pa#ss'é"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

CONFIG = """<yandex>
<logger><level>warning</level><log>{folder}/server.log</log></logger>
<listen_host>127.0.0.1</listen_host>
<http_port>{http}</http_port><https_port>{https}</https_port><tcp_port>{tcp}</tcp_port>
<openSSL><server>
  <certificateFile>{folder}/server.pem</certificateFile>
  <privateKeyFile>{folder}/server.key</privateKeyFile>
  <verificationMode>none</verificationMode>
</server></openSSL>
<path>{folder}/data/</path><tmp_path>{folder}/tmp/</tmp_path>
<users_config>users.xml</users_config><default_profile>default</default_profile>
<timezone>UTC</timezone><keep_alive_timeout>1</keep_alive_timeout>
<mark_cache_size>67108864</mark_cache_size>
<uncompressed_cache_size>1048576</uncompressed_cache_size>
{extra}
</yandex>"""
ACCESS = "<networks><ip>127.0.0.1</ip></networks><profile>default</profile><quota>default</quota>"
USERS = f"""<yandex>
<profiles><default>
  <max_threads>2</max_threads><max_memory_usage>3000000000</max_memory_usage>
  <background_pool_size>2</background_pool_size>
  <background_schedule_pool_size>2</background_schedule_pool_size>
</default></profiles>
<users>
  <default><password></password>{ACCESS}</default>
  <{USER}><password>{PASSWORD}</password>{ACCESS}</{USER}>
</users>
<quotas><default></default></quotas>
</yandex>"""


def statements(text):
    return [s.strip() for s in re.sub(r"(?m)^\s*--.*$", "", text).split(";") if s.strip()]


def reserve_port():
    """Bound but not listening: nobody else is given it, even while its server is down."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held


class Server:
    """`url` takes anybody, and also USER with PASSWORD."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="rs-ch-"))
        self.held = [reserve_port() for _ in range(3)]
        self.http, self.https, self.tcp = (s.getsockname()[1] for s in self.held)
        self.url = f"http://127.0.0.1:{self.http}"
        self.process = None
        self.databases = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for held in self.held:
            held.close()
        shutil.rmtree(self.folder)

    def start(self):
        """Does nothing if it runs."""
        if self.process:
            return
        output = self.folder / "output"
        with output.open("ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                cwd=self.folder,
                env={**os.environ, "TZ": "UTC"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

        def answers():
            assert self.process.poll() is None, output.read_text()
            try:
                return self.request("SELECT 1", database="default")
            except OSError:
                return False

        until(answers, 120)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None

    def request(self, sql, body=None, database="rankscope", **settings):
        """The reply's bytes."""
        if body is not None:
            settings["query"] = sql
        parameters = urllib.parse.urlencode({"database": database, **settings})
        data = sql.encode() if body is None else body
        try:
            with OPENER.open(f"{self.url}/?{parameters}", data, timeout=120) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            with error:
                raise AssertionError(error.read().decode(errors="replace")) from None

    def query(self, sql, body=None, **settings):
        """The reply as text, without its last newline."""
        return self.request(sql, body, **settings).decode().removesuffix("\n")

    def rows(self, sql, **settings):
        return [line.split("\t") for line in self.query(sql, **settings).split("\n") if line]

    def load_schema(self, database="rankscope", merges=True, path=SCHEMA):
        text = path.read_text()
        if not merges:
            text = re.sub(r"ReplacingMergeTree(\(\w+\))?", "MergeTree", text)
        for statement in statements(text):
            self.query(statement.replace("rankscope", database), database="default")

    def new_database(self, merges=True, path=SCHEMA):
        """The name of a database with empty tables. Without `merges`, a doubled row stays."""
        self.databases += 1
        self.load_schema(f"test{self.databases}", merges, path)
        return f"test{self.databases}"


class Debian(Server):
    """`secure_url` has a certificate from the authority in the file `ca`."""

    def __init__(self):
        self.program = need_program("clickhouse-server")
        openssl = need_program("openssl")
        super().__init__()
        self.secure_url = f"https://127.0.0.1:{self.https}"
        self.ca = self.folder / "ca.pem"
        self.extra = ""
        new = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        for options in (
            "-subj /CN=ca -keyout ca.key -out ca.pem",
            "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
            " -addext subjectAltName=IP:127.0.0.1",
        ):
            argv = [openssl, *new.split(), *options.split()]
            subprocess.run(argv, cwd=self.folder, check=True, capture_output=True)

    def command(self):
        (self.folder / "config.xml").write_text(CONFIG.format(**vars(self)))
        (self.folder / "users.xml").write_text(USERS)
        return [self.program, f"--config-file={self.folder}/config.xml"]


class Current(Server):
    """chdb. It checks no password."""

    def command(self):
        script = Path(__file__).with_name("chdb_server.py")
        return [sys.executable, script, str(self.http), self.folder / "data"]


def serve(kind):
    with kind() as server:
        server.start()
        server.load_schema()
        yield server


@pytest.fixture(scope="session")
def debian_server():
    yield from serve(Debian)


@pytest.fixture(scope="session")
def current_clickhouse():
    yield from serve(Current)


@pytest.fixture
def clickhouse(debian_server):
    """One server for all tests, running even if the last test killed it."""
    debian_server.start()
    return debian_server


@pytest.fixture(params=["clickhouse", "current_clickhouse"])
def any_clickhouse(request):
    """Runs the test on each engine."""
    return request.getfixturevalue(request.param)
