"""Certificates for the test hosts, made by the commands in docs/fleet.md."""

import os
import re
import subprocess

from support.needs import ROOT, need_program

# `openssl ca` can set any dates, and revoke.
SPOILED = """
printf '[ca]\\ndefault_ca=c\\n[c]\\ndatabase=index\\nserial=serial\\nnew_certs_dir=.\\n' >ca.cnf
printf 'default_md=sha256\\npolicy=p\\n[p]\\ncommonName=supplied\\n' >>ca.cnf
: >index; echo 01 >serial
ca="openssl ca -batch -notext -config ca.cnf -cert ca.crt -keyfile ca.key"
openssl req $key -subj /CN=node1 -keyout expired.key -out expired.csr
$ca -startdate 20200101000000Z -enddate 20200102000000Z -in expired.csr -out expired.crt
issue revoked clientAuth
$ca -revoke revoked.crt
$ca -gencrl -crldays 30 -out ca.crl
openssl pkey -in client.key -aes256 -passout pass:secret -out encrypted.key
mkdir foreign && cd foreign
openssl req -x509 $key -subj "/CN=another CA" -keyout ca.key -out ca.crt
issue client clientAuth
"""


def make(folder):
    """Besides the page's: expired, revoked, ca.crl, encrypted.key, foreign/{ca,client}."""
    need_program("openssl")
    page = (ROOT / "docs/fleet.md").read_text()
    [commands] = [block for block in re.findall(r"```sh\n(.*?)```", page, re.S) if "umask" in block]
    env = {"PATH": os.environ["PATH"]}
    done = subprocess.run(
        ["sh", "-ec", commands + SPOILED], cwd=folder, env=env, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return folder


def listening(folder, name, address="0.0.0.0"):
    """The arguments of `serve`."""
    files = ["--tls-cert", folder / f"{name}.crt", "--tls-key", folder / f"{name}.key"]
    return ["--listen", address, *files, "--tls-ca", folder / "ca.crt"]
