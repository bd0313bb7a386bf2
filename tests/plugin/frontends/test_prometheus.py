"""The metrics endpoint, and the shipped rules and dashboard in a real Prometheus."""

import contextlib
import json
import os
import re
import resource
import select
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from support.findings import (
    await_finding,
    findings_in_metrics,
)
from support.live_job import start_job
from support.metrics import ANY_PORT, fetch, port_of, values
from support.needs import ROOT, need_program, need_root
from support.rig import ALICE, BOB, as_user, descriptors, script, until

SHIPPED = ROOT / "scripts/packaging/prometheus"
MAX_CLIENTS = 64
TOKEN = "5f2b-token/of+the_tests=="


def promtool(*arguments, **options):
    subprocess.run([need_program("promtool"), *arguments], check=True, **options)


def has_ipv6():
    return "0" * 31 + "1" in "".join(p.read_text() for p in Path("/proc/net").glob("if_inet6"))


@pytest.mark.slow
def test_the_page_passes_promtool_and_names_stay_text(rig):
    port = port_of(rig.serve(*ANY_PORT))
    names = {
        b'a"} 1\n# \\n': r"a\"} 1\n# \\n",
        b"\xff\xc3": "\ufffd\ufffd",
        b"\xfe\xc3": "\ufffd\ufffd",
        b'"' * 255: r"\"" * 255,
    }
    source = "rankscope.register(timeout=30); rankscope.step(); rankscope.step(); hear()"
    for name in names:
        rig.trainer(source, env={"RANKSCOPE_JOB": name})
    until(lambda: sorted(values(port, "rankscope_steps_total")) == [2, 2, 4], 60)

    reply = fetch(port, "/metrics?x=1")
    assert reply.headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    for shown in names.values():
        labels = f'training_job="{shown}",uid="{os.getuid()}",rank="0"'
        running = list(names.values()).count(shown)
        assert f"\nrankscope_rank_running{{{labels}}} {running}\n" in reply.text
    assert not re.search(r"[{,]job=", reply.text)
    promtool("check", "metrics", input=reply.text.encode())
    documented = (ROOT / "docs/fleet.md").read_text()
    for name in re.findall(r"^# TYPE rankscope_(\w+)", reply.text, re.M):
        assert f"{name}`" in documented


def test_other_requests_are_refused(rig):
    port = port_of(rig.serve(*ANY_PORT))
    assert fetch(port, "/").status == 404
    assert fetch(port, method="POST").status == 501
    assert fetch(port, **{"Content-Length": "1"}).status == 413
    assert fetch(port, Long="x" * 9000).status in (400, 413)
    with socket.create_connection(("127.0.0.1", port), 60) as client:
        client.sendall(b"HEAD /metrics HTTP/1.1\r\n\r\n" * 2)
        assert re.fullmatch(rb"HTTP/1.1 200 OK\r\n(.+\r\n)+\r\n", client.makefile("rb").read())
    with socket.create_connection(("127.0.0.1", port), 60) as client:
        client.sendall(b"GET /metrics HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
        with pytest.raises(ConnectionError):
            client.sendall(b"0" * (64 << 20))
    assert values(port, "rankscope_trainers") == [0]


def test_silent_clients_are_bounded_and_keep_no_scraper_out(rig):
    monitor = rig.serve(*ANY_PORT)
    port, before = port_of(monitor), descriptors(monitor)
    silent = [socket.create_connection(("127.0.0.1", port), 60) for _ in range(3 * MAX_CLIENTS)]
    assert fetch(port).status == 200
    assert all(client.recv(1) == b"" for client in silent[: 2 * MAX_CLIENTS])
    for client in silent[:-1]:
        client.close()
    until(lambda: descriptors(monitor) <= before + 1, 60)
    monitor.terminate()
    assert monitor.wait(30) == 0
    silent[-1].close()


def test_it_answers_again_after_running_out_of_descriptors(rig):
    monitor = rig.serve(*ANY_PORT)
    limits = resource.prlimit(monitor.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(monitor.pid, resource.RLIMIT_NOFILE, (descriptors(monitor) + 2, limits[1]))
    address = ("127.0.0.1", port_of(monitor))
    waiting = [socket.create_connection(address, 60) for _ in range(8)]
    until(lambda: descriptors(monitor) >= resource.prlimit(monitor.pid, resource.RLIMIT_NOFILE)[0])
    for client in waiting:
        client.close()
    resource.prlimit(monitor.pid, resource.RLIMIT_NOFILE, limits)
    assert fetch(address[1]).status == 200
    assert "[warn]" not in monitor.log()


@pytest.mark.parametrize("address", ["localhost:0", "[::1]:0"])
def test_an_address_may_be_a_name_or_ipv6(rig, address):
    if "[" in address and not has_ipv6():
        pytest.skip("needs IPv6 on loopback")
    port = port_of(rig.serve("--metrics", address))
    assert fetch(port, host=address[:-2].strip("[]")).status == 200


def test_a_wrong_or_taken_address_is_an_error(rig):
    for wrong in ["9778", "on", "::1:9778", "[]:1", "[::1]", ":65536", "http://a:1", "a:"]:
        assert '"metrics" must be ADDRESS:PORT' in rig.error("serve", "--metrics", wrong)
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = f"127.0.0.1:{other.getsockname()[1]}"
        said = rig.cli("serve", "--bpf", "off", "--metrics", taken, status=2).stderr
    assert "(Address already in use); choose another with --metrics" in said
    assert "metrics are at" not in rig.serve("--metrics", "off").log()


def save_token(path, text=TOKEN + "\n", encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    path.chmod(0o600)
    return path


def status(port, token, **options):
    return fetch(port, Authorization=f"Bearer {token}", **options).status


SCRAPE = """
    import http.client
    connection = http.client.HTTPConnection(sys.argv[1], int(sys.argv[2]))
    connection.request("GET", "/metrics")
    reply = connection.getresponse()
    say([reply.status, "rankscope_" in reply.read().decode()])
"""


def scrape_as(rig, uid, port, host="127.0.0.1", wrapper=()):
    argv = [*wrapper, *script(SCRAPE), host, port]
    return json.loads(rig.call(argv, **({} if wrapper else as_user(uid))).stdout)


@pytest.mark.slow
def test_off_loopback_it_needs_a_token_or_the_public_setting(rig):
    need_root()
    # In a network of its own, every address is only loopback.
    alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    for address in [":9778", "0.0.0.0:9778", "[::]:9778", "192.0.2.1:9778"]:
        argv = [*alone, rig.command, "serve", "--bpf", "off", "--metrics", address]
        said = rig.call(argv, status=2, timeout=10).stderr
        assert "--metrics-token-file" in said and "--metrics-public=on" in said
        assert "metrics are at" not in said

    token = ["--metrics-token-file", save_token(rig.path(""))]
    public = ["--metrics-public", "on"]
    for settings, expected in [(token, 401), (public, 200), (token + public, 401)]:
        monitor = rig.serve("--metrics", "0.0.0.0:9778", *settings, wrapper=alone)
        inside = ["nsenter", f"--net=/proc/{monitor.pid}/ns/net", f"--setuid={ALICE}"]
        assert scrape_as(rig, ALICE, 9778, wrapper=inside) == [expected, expected == 200]
        monitor.terminate()
        monitor.wait(30)


def test_on_loopback_with_no_token_only_service_accounts_may_scrape(rig):
    need_root()
    port = port_of(rig.serve(*ANY_PORT, **as_user(BOB)))
    assert scrape_as(rig, ALICE, port) == [403, False]
    for uid in (0, 110, 65534, BOB):
        assert scrape_as(rig, uid, port) == [200, True]


def test_a_token_is_needed_on_loopback_too_and_the_probe_shows_nothing(rig):
    port = port_of(rig.serve(*ANY_PORT, "--metrics-token-file", save_token(rig.path(""))))
    for method in ("GET", "HEAD"):
        refusal = fetch(port, method=method)
        assert (refusal.status, "rankscope_" in refusal.text) == (401, False)
        assert refusal.headers["WWW-Authenticate"].startswith("Bearer ")
    for wrong in ["", TOKEN[:-1], TOKEN + "x", TOKEN.upper(), f"{TOKEN} x", "x" * 5000]:
        assert status(port, wrong) == 401
    assert fetch(port, Authorization=f"Basic {TOKEN}").status == 401
    assert "\nrankscope_trainers 0\n" in fetch(port, Authorization=f"bearer  {TOKEN}").text
    probe = fetch(port, "/healthz")
    assert (probe.status, probe.text) == (200, "ok\n")


def test_a_new_token_needs_no_restart_however_it_is_saved(rig):
    path = save_token(rig.path(""))
    monitor = rig.serve(*ANY_PORT, "--metrics-token-file", path)
    port = port_of(monitor)
    for number, form in enumerate(["{}", "{}\r\n", "\ufeff{}\r\n", "\n  {} \n\n"]):
        save_token(path, form.format(f"new{number}"))
        assert (status(port, f"new{number}"), status(port, TOKEN)) == (200, 401)
    for damage in (lambda: path.write_text(""), path.unlink):
        damage()
        assert (status(port, "new3"), status(port, ""), fetch(port).status) == (503, 401, 401)
    assert monitor.log().count("no metrics are served") == 1
    save_token(path)
    assert status(port, TOKEN) == 200


def test_an_unfit_token_file_is_an_error(rig):
    def error(path):
        serve = ["serve", "--bpf", "off", "--log-level", "error", *ANY_PORT]
        return rig.error(*serve, "--metrics-token-file", path)

    path = rig.path("")
    assert "No such file" in error(path)
    assert "no plain file" in error(rig.folder)
    for text in ["\n", "one\ntwo\n", "Bearer one"]:
        assert "must hold one token" in error(save_token(path, text))
    assert "4 KiB" in error(save_token(path, "x" * 4097))
    assert "not UTF-8" in error(save_token(path, encoding="utf-16"))
    save_token(path).chmod(0o644)
    assert "chmod 600" in error(path)


def write_secret(volume, key, value, version):
    """As the kubelet does, with its default mode: a new folder, and then a link is replaced."""
    (volume / f"..{version}").mkdir(parents=True)
    (volume / f"..{version}" / key).write_text(value)
    (volume / f"..{version}" / key).chmod(0o644)
    (volume / "..data_tmp").symlink_to(f"..{version}")
    (volume / "..data_tmp").replace(volume / "..data")
    if not (volume / key).exists():
        (volume / key).symlink_to(f"..data/{key}")


def test_the_daemonset_is_ready_and_serves_only_its_secrets_token(rig):
    _, daemonset = yaml.safe_load_all((SHIPPED.parent / "kubernetes/daemonset.yaml").read_text())
    pod = daemonset["spec"]["template"]
    [container] = pod["spec"]["containers"]
    [secret] = [volume for volume in pod["spec"]["volumes"] if "secret" in volume]
    [mount] = [mount for mount in container["volumeMounts"] if mount["name"] == secret["name"]]
    volume = rig.folder / mount["mountPath"].lstrip("/")
    write_secret(volume, "token", TOKEN, 1)
    (rig.folder / "etc/rankscope.json").write_text((SHIPPED.parent / "rankscope.json").read_text())
    arguments = [
        argument.replace("$(NODE_IP)", "127.0.0.1")
        .replace(":9778", ":0")
        .replace("/etc/", f"{rig.folder}/etc/")
        for argument in container["args"][1:]
    ]
    port = port_of(rig.serve(*arguments))
    assert fetch(port, container["readinessProbe"]["httpGet"]["path"]).status == 200
    assert (fetch(port).status, status(port, TOKEN)) == (401, 200)
    write_secret(volume, "token", "next", 2)
    assert (status(port, TOKEN), status(port, "next")) == (401, 200)

    [scrape] = yaml.safe_load((SHIPPED / "prometheus-kubernetes.yml").read_text())["scrape_configs"]
    name = secret["secret"]["secretName"]
    assert scrape["authorization"]["credentials_file"].endswith(f"/{name}/token")
    [discovery] = scrape["kubernetes_sd_configs"]
    assert discovery["namespaces"]["names"] == [daemonset["metadata"]["namespace"]]
    label = pod["metadata"]["labels"]["app.kubernetes.io/name"]
    assert scrape["relabel_configs"][0]["regex"] == f"{label};{container['ports'][0]['name']}"


@pytest.mark.unsanitized
def test_the_rules_pass_their_unit_tests(tmp_path):
    promtool("check", "config", "--syntax-only", SHIPPED / "prometheus.yml")
    # Debian builds Prometheus without the discovery for Kubernetes.
    config = yaml.safe_load((SHIPPED / "prometheus-kubernetes.yml").read_text())
    del config["scrape_configs"][0]["kubernetes_sd_configs"]
    (tmp_path / "p.yml").write_text(yaml.safe_dump(config))
    promtool("check", "config", "--syntax-only", tmp_path / "p.yml")
    promtool("test", "rules", ROOT / "tests/plugin/frontends/alerts_test.yml")


def start_prometheus(rig, target):
    """With the shipped rules, made to fire after 1 s. Returns a function that asks its API."""
    rules = re.sub(r"for: \d+m", "for: 1s", (SHIPPED / "alerts.yml").read_text())
    (rig.folder / "alerts.yml").write_text(rules)
    config = (SHIPPED / "prometheus.yml").read_text().replace("15s", "500ms")
    (rig.folder / "p.yml").write_text(re.sub(r"targets: .*", f'targets: ["{target}"]', config))
    log = rig.path(".log")
    with log.open("wb") as stream:
        argv = [need_program("prometheus"), "--config.file=p.yml", "--storage.tsdb.path=data"]
        rig.start([*argv, "--web.listen-address=127.0.0.1:0"], stderr=stream)
    until(lambda: "ready to receive web requests" in log.read_text(), 60)
    port = int(until(lambda: re.search(r'Listening on" address=\S+:(\d+)', log.read_text()))[1])

    def ask(query):
        reply = json.loads(fetch(port, "/api/v1/query?" + urlencode({"query": query})).text)
        assert reply["status"] == "success", (query, reply)
        return [series["metric"] for series in reply["data"]["result"]]

    return ask


@pytest.mark.unsanitized
def test_prometheus_alerts_on_a_real_fault_and_fills_the_dashboard(rig):
    # Both read this file, which is saved as Notepad would.
    token = save_token(rig.folder / "rankscope-token", TOKEN + "\r\n", "utf-8-sig")
    monitor = rig.serve(*ANY_PORT, "--metrics-token-file", token, bpf=True)
    ask = start_prometheus(rig, f"127.0.0.1:{port_of(monitor)}")
    # It begins to scrape after 5 s, and a client that never ends its request is due after 10.
    slow_client = socket.create_connection(("127.0.0.1", port_of(monitor)), 60)
    name = 'a "b"\\\né'
    start_job(rig, name).stdin.write(b"slow_loader()\n")
    firing = 'ALERTS{alertstate="firing", alertname="RankscopeRankSlow"}'
    for query in "rankscope_finding_cost_seconds", firing:
        await_finding(lambda q=query: findings_in_metrics(ask(q)), "slow", 1, "dataloader")
    [alert] = ask(firing)
    assert (alert["training_job"], alert["rank"], alert["job"]) == (name, "1", "rankscope")

    dashboard = json.loads((SHIPPED / "grafana-dashboard.json").read_text())
    variables = {"__rate_interval": "1m", "__range": "1h"}
    for variable in dashboard["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert ask(metric)[0][label]
        variables[variable["name"]] = variable["allValue"]
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        query = re.sub(r"\$(\w+)", lambda match: variables[match[1]], target["expr"])
        until(lambda query=query: ask(query), 30)

    with slow_client, contextlib.suppress(ConnectionError):
        deadline = time.monotonic() + 60
        while not select.select([slow_client], [], [], 0.2)[0]:
            assert time.monotonic() < deadline
            slow_client.send(b"G")
