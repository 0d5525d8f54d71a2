"""Additive models beside mgcv: each family on 10,000 rows, and a million rows. Needs Rscript and mgcv."""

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
from scipy import special

import torchcal as tc

TERMS = "s(x) + s(z) + s(w)"
LONG_TERMS = "s(x) + s(z) + s(w) + s(v)"
# Our family, and the call that an mgcv user would make. "cr" is its fastest basis.
GAM = 'gam(y ~ s(x, bs="cr") + s(z, bs="cr") + s(w, bs="cr"), family={}, data=d, method="REML")'
PEERS = {
    "negative_binomial": GAM.format("nb()"),
    "gamma": GAM.format('Gamma(link="log")'),
    "tweedie": GAM.format("tw()"),
    "beta": GAM.format("betar()"),
    "student_t": GAM.format("scat()"),
    "ordered": GAM.format("ocat(R=4)"),
    "zero_inflated_poisson": GAM.format("ziP()"),
    "cox": GAM.format("cox.ph(), weights=event"),
    "gaussian_location_scale": (
        'gam(list(y ~ s(x, bs="cr") + s(z, bs="cr"), ~ s(w, bs="cr")), family=gaulss(), data=d, method="REML")'
    ),
}
BAM = "bam(y ~ " + LONG_TERMS + ", family={}, data=d, discrete=TRUE)"
SCRIPT = """
suppressMessages(library(mgcv))
arguments <- commandArgs(TRUE)
names <- c("x", "z", "w", "v", "event", "y")
d <- as.data.frame(matrix(readBin(arguments[1], "double", file.size(arguments[1]) / 8), ncol=6)); names(d) <- names
{warm_up}
seconds <- system.time(fit <- {call})
peak <- as.numeric(gsub("[^0-9]", "", grep("VmHWM", readLines("/proc/self/status"), value=TRUE))) / 1024
at <- predict(fit, d[1:1000, ], se.fit=TRUE)
writeBin(c(seconds[1] + seconds[2], peak, as.matrix(at$fit)[, 1], as.matrix(at$se.fit)[, 1]), arguments[2])
"""


def simulated(family, rows):
    rng = np.random.default_rng(0)
    x, z, w, v = rng.random((4, rows))
    eta = np.sin(2 * np.pi * x) + 4 * (z - 0.5) ** 2 + 0.3 * np.cos(5 * w) * (family != "gaussian_location_scale")
    mean = np.exp(1 + eta)
    draw = {
        "gaussian": lambda: rng.normal(eta),
        "binomial": lambda: rng.binomial(1, special.expit(eta)),
        "negative_binomial": lambda: rng.negative_binomial(3, 3 / (3 + mean)),
        "gamma": lambda: rng.gamma(4, mean / 4),
        "tweedie": lambda: rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean)),
        "beta": lambda: rng.beta(15 * special.expit(eta), 15 * special.expit(-eta)),
        "student_t": lambda: eta + 0.4 * rng.standard_t(4, rows),
        "ordered": lambda: 1 + np.digitize(eta + rng.logistic(size=rows), [-1, 0.5, 2]),
        "zero_inflated_poisson": lambda: rng.poisson(mean) * (rng.random(rows) < 0.7),
        "cox": lambda: rng.exponential(1 / mean),
        "gaussian_location_scale": lambda: rng.normal(eta, np.exp(np.cos(5 * w) - 1)),
    }
    return pd.DataFrame({"x": x, "z": z, "w": w, "v": v, "event": rng.random(rows) < 0.8, "y": draw[family]()})


def peer(call, frame):
    """Its seconds, its peak megabytes, and its linear predictor on the first rows, with standard errors."""
    with tempfile.TemporaryDirectory() as folder:
        data, script, result = (Path(folder) / name for name in ("data", "peer.R", "result"))
        frame.to_numpy(float).T.tofile(data)
        script.write_text(SCRIPT.format(call=call, warm_up=f"invisible({call.replace('data=d', 'data=d[1:500, ]')})"))
        subprocess.run(["Rscript", script, data, result], check=True)
        values = np.fromfile(result)
    return values[0], values[1], *values[2:].reshape(2, -1)


def ours(family, frame, terms):
    formula = {
        "cox": f"Surv(y, event) ~ {terms}",
        "gaussian_location_scale": {"loc": "y ~ s(x) + s(z)", "scale": "~ s(w)"},
    }
    gam = tc.smoothing.GAM(formula.get(family, f"y ~ {terms}"), family)
    gam.fit(frame[:500], progress=False)
    start = time.process_time()
    gam.fit(frame, progress=False)
    return time.process_time() - start, gam.predict(frame[:1000], link=True)


def apart(first, second, errors):
    return np.sqrt(np.mean(((first - second) / errors) ** 2))


def families(names):
    print("10,000 rows                 torchcal       gam  ratio  rms difference in standard errors")
    for family in names:
        frame = simulated(family, 10_000)
        seconds, eta = ours(family, frame, TERMS)
        theirs, _, their_eta, errors = peer(PEERS[family], frame)
        # mgcv's ziP is a hurdle model, and so another one.
        difference = "" if family == "zero_inflated_poisson" else f"{apart(eta, their_eta, errors):6.2f}"
        print(f"{family:25} {seconds:8.2f} s {theirs:7.2f} s {theirs / seconds:6.1f} {difference}")


def one_long_fit(family):
    """Run in a process of its own, so that the peak memory is this fit's."""
    seconds, eta = ours(family, simulated(family, 1_000_000), LONG_TERMS)
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, eta.tolist()]))


def long_data():
    for family in ("gaussian", "binomial"):
        seconds, peak, eta = json.loads(subprocess.check_output([sys.executable, __file__, "--one", family]))
        theirs, their_peak, their_eta, errors = peer(BAM.format(family), simulated(family, 1_000_000))
        print(
            f"A million rows, {family}: torchcal {seconds:.2f} s and {peak:.0f} MB, bam {theirs:.2f} s and "
            f"{their_peak:.0f} MB, {apart(eta, their_eta, errors):.2f} standard errors apart"
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--one", family]:
            one_long_fit(family)
        case names:
            print(timing.processor())
            families([name for name in names or PEERS if name != "long"])
            if not names or "long" in names:
                long_data()
