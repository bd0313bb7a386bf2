"""The monitor's TLS listener, on loopback, and the mistakes that can be made with certificates."""

import contextlib
import json
import socket
import ssl
import threading
from pathlib import Path

import pynng
import pytest

from support.certificates import listening
from support.rig import NO_SAMPLES, descriptors, steps, until

STEPPING = """
    rankscope.register(0, "j", timeout=30)
    say()
    while line := hear():
        rankscope.step()
        rankscope.flush(30)
        say()
"""


@pytest.fixture
def port(rig, certs):
    """Reserved by a socket that is bound but does not listen."""
    rig.env |= {"RANKSCOPE_TLS_DIR": str(certs), "RANKSCOPE_TLS_NAME": "node1"}
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        rig.env["RANKSCOPE_PORT"] = str(holder.getsockname()[1])
        yield holder.getsockname()[1]


@pytest.fixture
def monitor(rig, certs, port):
    options = listening(certs, "node1", f"127.0.0.1:{port}")
    return rig.serve(*options, "--tls-crl", certs / "ca.crl", NO_SAMPLES)


PS = ("ps", "--json", "--hosts", "127.0.0.1")


def own(folder, name):
    return "--tls-cert", folder / f"{name}.crt", "--tls-key", folder / f"{name}.key"


def test_nothing_listens_on_the_network_unless_asked(rig):
    monitor = rig.serve()
    held = {path.readlink().name for path in Path(f"/proc/{monitor.pid}/fd").iterdir()}
    for table in Path("/proc/self/net").glob("tcp*"):
        assert not held & {f"socket:[{row.split()[9]}]" for row in table.read_text().splitlines()}


def test_a_stock_client_may_trace_agreed_steps_but_speak_for_no_process(
    rig, monitor, certs, port, pb
):
    trainer = rig.trainer(STEPPING)
    trainer.hear()
    tls = pynng.TLSConfig(
        pynng.TLSConfig.MODE_CLIENT,
        server_name="node1",
        ca_string=(certs / "ca.crt").read_text(),
        own_cert_string=(certs / "client.crt").read_text(),
        own_key_string=(certs / "client.key").read_text(),
    )
    with pynng.Req0(resend_time=-1, recv_timeout=30_000) as req:
        req.tls_config = tls
        req.dial(f"tls+tcp://127.0.0.1:{port}", block=True)

        def call(**fields):
            req.send(pb.control.Request(**fields).SerializeToString())
            return pb.control.Response.FromString(req.recv())

        assert call(get_status={}).status.trainers == 1
        for fields in (
            {"register_trainer": {"job": "x"}},
            {"attach": {"pid": trainer.pid}},
            {"poll": {}},
            {"drain": {}},
            {"device_report": {}},
            {"start_trace": {"last_ns": 1, "own_trainer": True}},
        ):
            assert call(**fields).error.code == pb.control.Error.DENIED
        assert call(start_trace={"job": "x" * 70_000}).error.code == pb.control.Error.LIMIT

        started = call(start_trace={"steps": 2, "is_one_of_many": True}).trace_started
        assert [(first.job, first.step) for first in started.first_steps] == [("j", 1)]
        for _ in range(8):
            trainer.tell()
            trainer.hear()
        started.first_steps[0].step = 3
        agreement = {"trace_id": started.trace_id, "first_steps": started.first_steps}
        assert call(agree_on_steps=agreement).HasField("done")
        assert call(agree_on_steps=agreement).error.code == pb.control.Error.BAD_REQUEST
        pages = []
        while not (pages and pages[-1].last):
            response = call(read_trace={"trace_id": started.trace_id})
            assert response.HasField("trace_page")
            pages.append(response.trace_page)
    path = rig.path()
    path.write_bytes(b"".join(page.data for page in pages))
    assert steps(rig.records(path)) == [3, 4]


def test_each_side_says_what_is_wrong_with_the_other_s_certificate(rig, monitor, certs):
    for folder, name in ((certs / "foreign", "client"), (certs, "revoked"), (certs, "node2")):
        assert "it refuses this client's certificate" in rig.error(*PS, *own(folder, name))
    until(lambda: "with 127.0.0.1: its certificate is missing, expired, revoked" in monitor.log())
    assert "is for another host name" in rig.error(*PS, "--tls-name", "node2")
    assert "not from the CA" in rig.error(*PS, "--tls-ca", certs / "foreign/ca.crt")
    assert rig.cli(*PS).stdout == "[]\n"


def test_a_server_s_certificate_that_has_expired_is_named(rig, certs, port):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certs / "expired.crt", certs / "expired.key")

    def answer():
        with contextlib.suppress(OSError):
            while peer := server.accept()[0]:
                with peer, contextlib.suppress(OSError):
                    context.wrap_socket(peer, server_side=True).close()

    with socket.create_server(("127.0.0.1", port)) as server:
        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        said = rig.error(*PS)
        server.shutdown(socket.SHUT_RDWR)
        thread.join()
    assert "its certificate has expired" in said


def test_files_are_checked_before_use(rig, monitor, certs, port):
    def copy(name, change=lambda text: text, mode=0o600):
        path = rig.path(".pem")
        path.write_bytes(change((certs / name).read_bytes()))
        path.chmod(mode)
        return path

    def from_windows(text):
        return b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")

    files = {"cert": "client.crt", "key": "client.key", "ca": "ca.crt"}
    rig.cli(*PS, *(f"--tls-{flag}={copy(name, from_windows)}" for flag, name in files.items()))
    for arguments, words in (
        (own(certs, "expired"), "expired on 2020-01-02"),
        (("--tls-key", certs / "encrypted.key"), "is encrypted"),
        (("--tls-key", certs / "node1.key"), "is not that of the certificate"),
        (("--tls-key", certs / "ca.crl"), "no ECDSA or RSA private key"),
        (("--tls-key", copy("client.key", mode=0o644)), "chmod 600"),
        (("--tls-key", certs / "absent"), "No such file"),
        (("--tls-ca", certs), "is not a file"),
        (("--tls-ca", certs / "ca.key"), "has no certificate"),
        (("--tls-ca", copy("ca.crt", lambda text: text.decode().encode("utf-16"))), "not PEM"),
        (("--socket", "x"), "either --hosts or --socket"),
    ):
        assert words in rig.error(*PS, *arguments)
    assert "runs backwards" in rig.error("ps", "--hosts", "n[2-1]")
    serve = ("serve", "--bpf", "off", "--log-level", "error", "--socket", rig.path(".sock"))
    address = f"127.0.0.1:{port}"
    assert "expired on" in rig.error(*serve, *listening(certs, "expired", address))
    assert "Address in use" in rig.error(*serve, *listening(certs, "node1", address))
    assert "listen" in rig.error(*serve, "--listen", "a,b")


@pytest.mark.slow
def test_peers_without_a_handshake_hold_nobody_up_and_leave_nothing(rig, monitor, certs, port):
    trainer = rig.trainer(STEPPING)
    trainer.hear()
    before = descriptors(monitor)
    anonymous = ssl.create_default_context(cafile=certs / "ca.crt")
    with socket.create_connection(("127.0.0.1", port)) as peer, pytest.raises(OSError):
        anonymous.wrap_socket(peer, server_hostname="node1").close()
    with contextlib.ExitStack() as stack:
        for number in range(200):
            peer = socket.create_connection(("127.0.0.1", port), source_address=("127.0.0.2", 0))
            stack.enter_context(peer)
            # Silence, the start of a handshake, and nng's greeting without TLS.
            with contextlib.suppress(OSError):
                peer.sendall([b"", b"\x16\x03\x03\x01\x00\x01", b"\0SP\0\0\x30\0\0"][number % 3])
        assert [t["job"] for t in json.loads(rig.cli(*PS).stdout)] == ["j"]
        assert [t["job"] for t in rig.ps()] == ["j"]
        until(lambda: descriptors(monitor) <= before + 16)
    until(lambda: descriptors(monitor) <= before, timeout=30)
