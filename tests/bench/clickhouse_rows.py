"""Measures the bytes of a row of `steps`, from a PyTorch job with kernel events. Run it as root.

    build/venv/bin/python tests/bench/clickhouse_rows.py

The wire's figures are of the same rows, packed as the monitor packs them, in batches of each size.
"""

import argparse
import gzip
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.clickhouse import Current, Debian, reserve_port
from support.needs import ROOT, need_torch
from support.rig import Rig


def run_job(server, ranks, steps):
    with tempfile.TemporaryDirectory(dir="/tmp") as name, reserve_port() as port:
        rig = Rig(ROOT / "build", Path(name))
        rig.env.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", HOME=name)
        rig.env.update(PYTHONPATH=str(ROOT / "build/python"), RANKSCOPE_JOB="pretrain-70b-1234567")
        try:
            rig.serve("--clickhouse", server.url, bpf=True)
            torchrun = [need_torch().with_name("torchrun"), "--nproc-per-node", ranks]
            torchrun += ["--master-addr", "127.0.0.1", "--master-port", port.getsockname()[1]]
            job = [ROOT / "tests/torch/ddp.py", "--steps", steps, "--slow-rank", 1]
            rig.call([*torchrun, *job], timeout=None, env={"RANKSCOPE_HOOK": "1"})
        finally:
            rig.close()


def bytes_on_disk(server):
    server.query("OPTIMIZE TABLE steps FINAL")
    parts = "system.parts WHERE active AND database = 'rankscope' AND table = 'steps'"
    return float(server.query(f"SELECT sum(bytes_on_disk) / sum(rows) FROM {parts}"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    with Debian() as old, Current() as new:
        for server in old, new:
            server.start()
            server.load_schema()
        run_job(old, options.ranks, options.steps)
        count, leads = old.rows("SELECT count(), round(avg(length(lead_ns)), 1) FROM steps")[0]
        count = int(count)
        everything = old.request("SELECT * FROM steps FORMAT RowBinary")
        new.query("INSERT INTO steps FORMAT RowBinary", everything)
        print(f"{count} rows, with {leads} leads each. Bytes a row:")
        print(f"{len(everything) / count:6.0f} as RowBinary")
        in_order = "SELECT * FROM steps ORDER BY start_ns LIMIT {}, {} FORMAT RowBinary"
        for size in 40, 80, count:
            batches = [old.request(in_order.format(at, size)) for at in range(0, count, size)]
            packed = sum(len(gzip.compress(batch, 1)) for batch in batches)
            print(f"{packed / count:6.0f} on the wire, in batches of {size}")
        for server in old, new:
            print(f"{bytes_on_disk(server):6.0f} on disk in", server.query("SELECT version()"))


if __name__ == "__main__":
    main()
