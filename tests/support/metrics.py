"""Scrapes a monitor that serves metrics on loopback."""

import http.client
import re

ANY_PORT = ("--metrics", "127.0.0.1:0", "--interval", "100ms")


def port_of(monitor):
    return int(re.search(r"metrics are at http://\S+:(\d+)/metrics", monitor.log())[1])


def fetch(port, path="/metrics", method="GET", host="127.0.0.1", **headers):
    connection = http.client.HTTPConnection(host, port, timeout=60)
    try:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        reply.text = reply.read().decode()
        return reply
    finally:
        connection.close()


def values(port, name):
    """Of every series that begins so."""
    lines = fetch(port).text.split("\n")
    return [float(line.rsplit(" ", 1)[1]) for line in lines if line.startswith(name)]
