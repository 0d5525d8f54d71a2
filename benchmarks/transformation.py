"""Transformation models beside gamfit, and their growth up to a million rows. Needs `pip install gamfit`.

With TORCHCAL_REFERENCE set, it also gives held-out scores beside the stored ones of mlt, gamfit and mgcv.
"""

import timing  # isort: skip

import os
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd

FORMULA, CAP = "y ~ s(x)", 10  # the peer is stopped at this many times our own time


def simulated(n):
    rng = np.random.default_rng(0)
    x = rng.random(n)
    return pd.DataFrame({"x": x, "y": np.sin(6 * x) + 0.3 * (1 + x) * rng.gamma(4, size=n)})


def fit(frame):
    from torchcal.conditional import TransformationModel

    model = TransformationModel(FORMULA).fit(frame)
    assert model.converged
    return model


def peer(n, cap):
    """In a process of its own, which ends when the fit has used `cap` seconds of CPU time."""
    import gamfit

    frame, start = simulated(n), time.process_time()
    signal.setitimer(signal.ITIMER_PROF, cap)
    gamfit.fit(frame, FORMULA, transformation_normal=True)
    print(time.process_time() - start)


def beside_gamfit(n):
    frame = simulated(n)
    ours = timing.seconds(lambda: fit(frame), repeats=3)
    command = [sys.executable, __file__, str(n), str(CAP * ours)]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"RAYON_NUM_THREADS": "1"})
    if run.returncode == -signal.SIGPROF:
        verdict = f"stopped unfinished at {CAP * ours:.1f} s: over {CAP} times"
    elif run.returncode:
        verdict = "failed: " + run.stderr.strip().splitlines()[-1][:200]
    else:
        seconds = float(run.stdout.split()[-1])
        verdict = f"{seconds:.1f} s: {seconds / ours:.0f} times"
    print(f"{n:>9,} rows: torchcal {ours:.2f} s, gamfit {verdict}", flush=True)


def growth(n):
    frame, start = simulated(n), time.process_time()
    fit(frame)
    seconds = time.process_time() - start
    print(f"{n:>9,} rows: {seconds:.2f} s, {1e6 * seconds / n:.0f} µs a row", flush=True)


def held_out(folder, name):
    frame, peers = pd.read_csv(folder / f"{name}.csv"), pd.read_csv(folder / f"{name}_test_logdensity.csv")
    frame["x"] = np.cbrt(frame.x) if name == "dbbmi" else frame.x
    ours = fit(frame[frame.test == 0]).log_prob(frame[frame.test == 1])
    line = f"{name}: torchcal {ours.mean():.3f}"
    for kind in ("mlt|gamfit", "mgcv"):
        best = peers[peers.filter(regex=kind).mean().idxmax()]
        line += f"; {best.name} {best.mean():.3f}, gain {(ours - best).mean():+.3f} ± {(ours - best).sem():.3f}"
    print(line, flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        peer(int(sys.argv[1]), float(sys.argv[2]))
    else:
        print(f"{timing.processor()}, one thread, gamfit {version('gamfit')}")
        for name in ("mcycle", "faithful", "engel", "dbbmi") if (root := os.environ.get("TORCHCAL_REFERENCE")) else ():
            held_out(Path(root) / "smoothing/transformation", name)
        for n in (200, 2000, 20_000):
            beside_gamfit(n)
        for n in (10_000, 100_000, 1_000_000):
            growth(n)
