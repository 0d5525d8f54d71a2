"""Smoothing-parameter selection beside mgcv's bam, and its growth up to 100,000 groups. Needs Rscript and mgcv."""

import timing  # isort: skip

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import torchcal as tc
from torchcal.penalised import selection

FORMULA = "y ~ s(z, k=8) + s(x, by=g, k=4)"
ROWS = 15
# For many groups, mgcv's manual advises one smoothness for all, and discrete=TRUE.
PEER = """
suppressMessages(library(mgcv))
d <- read.csv(commandArgs(TRUE)[1]); d$g <- factor(d$g)
seconds <- system.time(fit <- bam(y ~ s(z, k=8) + s(x, g, bs="fs", k=4), data=d, discrete=TRUE))
cat(seconds[1] + seconds[2], sqrt(mean((fitted(fit) - d$truth)^2)), length(fit$sp), format(packageVersion("mgcv")))
"""


def simulated(groups):
    """Each group has a curve of its own amplitude, and a fifth of them have none."""
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(groups), ROWS)
    x, z = rng.random((2, len(g)))
    a, b = rng.normal(size=(2, groups)) * rng.lognormal(-0.5, 0.7, groups) * (rng.random(groups) > 0.2)
    truth = np.sin(2 * np.pi * z) + a[g] * np.sin(2 * np.pi * x) + b[g] * np.cos(np.pi * x)
    return pd.DataFrame(
        {"y": truth + 0.5 * rng.normal(size=len(g)), "x": x, "z": z, "g": pd.Categorical(g), "truth": truth}
    )


def beside_bam(groups=200):
    frame = simulated(groups)
    ours = timing.seconds(lambda: tc.smoothing.GAM(FORMULA).fit(frame), repeats=5)
    fit = tc.smoothing.GAM(FORMULA).fit(frame).result
    error = np.sqrt(np.mean((fit.fitted - frame.truth) ** 2))
    print(f"{groups} groups, from the frame to the fit\n  torchcal: {ours:.3f} s, error {error:.4f}, {fit}")
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(data := Path(folder) / "data.csv", index=False)
        (script := Path(folder) / "peer.R").write_text(PEER)
        seconds, error, count, version = subprocess.check_output(["Rscript", script, data], text=True).split()
    print(
        f"  mgcv {version} bam: {float(seconds):.1f} s, error {float(error):.4f}, {count} parameters: "
        f"{float(seconds) / ours:.0f} times torchcal's time"
    )


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def one_size(groups):
    """Run in a process of its own, so that the peak memory is this fit's."""
    tc.smoothing.GAM(FORMULA).fit(simulated(70))
    select, spent = selection.choose, []

    def timed(*arguments):
        start = time.process_time()
        result = select(*arguments)
        spent.append(time.process_time() - start)
        return result

    selection.choose, before, frame = timed, peak_megabytes(), simulated(groups)
    start = time.process_time()
    fit = tc.smoothing.GAM(FORMULA).fit(frame, progress=False).result
    figures = [time.process_time() - start, spent[0], fit.iterations, peak_megabytes(), before, fit.converged]
    print(json.dumps([*figures, abs(fit.gradient).max()]))


def growth():
    print("  groups  whole fit  iterations  per iteration and group  peak memory  added per group  largest gradient")
    for groups in (1000, 10_000, 100_000):
        output = subprocess.check_output([sys.executable, __file__, str(groups)])
        whole, selecting, iterations, peak, before, converged, gradient = json.loads(output)
        print(
            f"{groups:8d} {whole:8.2f} s {iterations:11d} {1e6 * selecting / iterations / groups:21.2f} µs "
            f"{peak:9.0f} MB {1024 * (peak - before) / groups:13.1f} kB {gradient:17.1e}"
            + ("" if converged else "  NOT CONVERGED")
        )


def normalisations(count=2000, points=12):
    rng, x = np.random.default_rng(0), np.linspace(0, 3, points)
    a, rate = tc.Parameter("a", stats.norm(5, 3)), tc.Parameter("rate", stats.norm(1, 0.5))
    model, prior = tc.Model(lambda x, a, rate: a * (-rate * x).exp(), [a, rate]), stats.norm(-3, 1.5)
    scales, constraints = [tc.Parameter(f"log_c{i}", prior) for i in range(count)], []
    for scale in scales:
        y = 4 * np.exp(-0.8 * x) * (1 + rng.lognormal(-3, 0.7) * rng.normal()) + 0.03 * rng.normal(size=points)
        comparison = tc.Comparison(tc.Dataset(x, y, np.full(points, 0.03)), model)
        constraints.append(tc.Constraint([comparison], [tc.terms.normalization(scale)]))
    problem, start = tc.Problem(constraints), time.process_time()
    result = tc.empirical_bayes(problem, scales, progress=False)
    print(f"empirical_bayes, {count} normalisations: {time.process_time() - start:.1f} s, {result}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        one_size(int(sys.argv[1]))
    else:
        print(timing.processor())
        beside_bam()
        growth()
        normalisations()
