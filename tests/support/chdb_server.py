"""chdb behind as much of ClickHouse's HTTP interface as rankscope uses: PORT FOLDER."""

import gzip
import re
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

from chdb.session import Session

NO_SETTINGS = {"database", "query", "query_id", "wait_end_of_query"}


def run_with_settings(session, parameters, body):
    names = parameters.keys() - NO_SETTINGS
    for name in names:
        session.query(f"SET {name} = '{parameters[name]}'")
    try:
        return run(session, parameters, body)
    finally:
        for name in names:
            session.query(f"SET {name} = DEFAULT")


def run(session, parameters, body):
    session.query(f"USE `{parameters.get('database', 'default')}`")
    if "query" not in parameters:
        sql = body.decode()
        named = re.search(r"\sFORMAT\s+(\w+)\s*$", sql)
        if named:
            return session.query(sql[: named.start()], named[1]).bytes()
        return session.query(sql, "TabSeparated").bytes()
    with tempfile.NamedTemporaryFile() as rows:
        rows.write(body)
        rows.flush()
        insert, _, name = parameters["query"].rpartition(" FORMAT ")
        return session.query(f"{insert} FROM INFILE '{rows.name}' FORMAT {name}").bytes()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        try:
            parameters = dict(parse_qsl(urlsplit(self.path).query))
            status, reply = 200, run_with_settings(self.server.session, parameters, body)
        except RuntimeError as error:
            status, reply = 500, str(error).encode()
        self.send_response(status)
        self.send_header("X-ClickHouse-Server-Display-Name", "chdb")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    server.session = Session(sys.argv[2])
    server.serve_forever()
