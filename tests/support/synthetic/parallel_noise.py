"""The noise of real healthy jobs, as measured ratios that a simulated job draws from.

parallel_noise.json is the output of `scripts/accuracy noise` on four traces of two-rank gloo DDP,
2,000 steps each, on a virtual machine with two x86-64 CPUs. A model of two 256-wide layers had
batches of 64 in three runs and of 512 in one. `measure` says what each figure is.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import numpy as np

LEVELS = (0.0002, 0.001, 0.01, 0.05, 0.25, 0.5, 0.75, 0.85, 0.9, 0.95, 0.99, 0.999, 0.9998)
NORMAL_LEVELS = [NormalDist().inv_cdf(level) for level in LEVELS]
BLOCK_STEPS = 50
# A longer step averages out its noise, but is taken to keep at least this much of it.
LEAST_SCALE = 0.3


@dataclass(frozen=True)
class Noise:
    work_s: float  # the median CPU time of a step
    work_ratios: list  # quantiles at LEVELS of that time over its block's median; the last is rare
    shared: float  # the correlation of those ratios between ranks
    offset: float  # the standard deviation of the ranks' medians, as a share
    drift: float  # that of the blocks' medians within a rank
    drift_s: float  # the time in which their autocorrelation falls to 1/e
    queue_ratios: list  # quantiles of the wait for a CPU, over `work_s`
    transfer_ratios: list  # quantiles of the least wait for peers among the ranks, over its mean

    def _draw(self, quantiles, normals, step_s, centre):
        scale = min(1, max(LEAST_SCALE, math.sqrt(self.work_s / step_s)))
        return centre + scale * (np.interp(normals, NORMAL_LEVELS, quantiles) - centre)

    def work(self, rng, ranks, steps, step_s):
        """Factors on the time of each rank's work in each step."""
        normals = math.sqrt(self.shared) * rng.standard_normal(steps)
        normals = normals + math.sqrt(1 - self.shared) * rng.standard_normal((ranks, steps))
        kept = math.exp(-step_s / self.drift_s)
        drifts = self.drift * rng.standard_normal((steps, ranks))
        drifts[1:] *= math.sqrt(1 - kept**2)
        for before, drift in zip(drifts, drifts[1:]):  # an AR(1) process
            drift += kept * before
        speeds = np.exp(drifts.T + self.offset * rng.standard_normal((ranks, 1)))
        return speeds * self._draw(self.work_ratios, normals, step_s, 1)

    def queueing(self, rng, ranks, steps, step_s):
        """Each rank's wait for a CPU in each step, as a share of its work."""
        return self._draw(self.queue_ratios, rng.standard_normal((ranks, steps)), step_s, 0)

    def transfers(self, rng, steps, step_s):
        """Factors on the time of one group's transfers in each step."""
        return self._draw(self.transfer_ratios, rng.standard_normal(steps), step_s, 1)


def recorded():
    table = Path(__file__).with_suffix(".json").read_text()
    return [Noise(**fields) for fields in json.loads(table)]


def measure(ledger):
    """From the lines of `analyze --tool ledger` for a healthy job of equal ranks."""
    ranks = sorted({line["rank"] for line in ledger})
    rows = [[line for line in ledger if line["rank"] == rank][10:-1] for rank in ranks]
    steps = min(map(len, rows)) // BLOCK_STEPS * BLOCK_STEPS
    if len(ranks) < 2 or steps < 10 * BLOCK_STEPS:
        raise ValueError(f"it needs two ranks and over {10 * BLOCK_STEPS} steps")

    def seconds(part):
        return np.array([[line["parts"][part] for line in row[:steps]] for row in rows]) / 1e9

    def quantiles(values):
        return np.quantile(values, LEVELS).round(3).tolist()

    work, transfers = seconds("running"), seconds("peerWait").min(axis=0)
    blocks = np.median(work.reshape(len(ranks), -1, BLOCK_STEPS), axis=2)
    ratios = work / np.repeat(blocks, BLOCK_STEPS, axis=1)
    medians = np.median(work, axis=1, keepdims=True)
    drifts = np.log(blocks / medians)
    kept = np.corrcoef(drifts[:, :-1].ravel(), drifts[:, 1:].ravel())[0, 1]
    block_s = BLOCK_STEPS * np.median([line["wallNs"] for line in rows[0]]) / 1e9
    orders = ratios.argsort(axis=1).argsort(axis=1)  # Spearman's correlation
    return Noise(
        work_s=round(np.median(work), 5),
        work_ratios=quantiles(ratios),
        shared=round(max(0, np.corrcoef(orders)[0, 1]), 3),
        offset=round(np.log(medians).std(ddof=1), 4),
        drift=round(drifts.std(), 4),
        drift_s=round(-block_s / math.log(np.clip(kept, 0.05, 0.99)), 3),
        queue_ratios=quantiles(seconds("runQueue") / np.median(work)),
        transfer_ratios=quantiles(transfers / transfers.mean()),
    )
