"""The check for errors that are not independent."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.signal import lfilter

import torchcal as tc
from torchcal.smoothing import GAM, drift


def panel(rho, series=1, length=600, seed=0):
    """One series after another. A correlation of 0.35 on 600 rows is over 7 standard errors, and 3.5 are needed."""
    rng = np.random.default_rng(seed)
    errors = lfilter([1], [1, -rho], rng.normal(size=(series, 30 + length)))[:, 30:].ravel()
    x = np.tile(np.linspace(0, 1, length), series)
    g = np.repeat(np.arange(series), length)
    return pd.DataFrame({"x": x, "g": g, "errors": errors, "y": np.sin(4 * x) + errors})


def shuffled(frame):
    return frame.sample(frac=1, random_state=0)


def coarse(frame):
    return frame.assign(x=frame.x.round(2)).eval("y = sin(4 * x) + errors")


def seasonal(frame):
    return frame.assign(x=np.sin(40 * frame.x)).eval("y = x + errors")


LAYOUTS = {
    "one series": ("y ~ s(x)", lambda rho: panel(rho)),
    "backwards": ("y ~ s(x)", lambda rho: panel(rho)[::-1]),
    "shuffled": ("y ~ s(x)", lambda rho: shuffled(panel(rho))),
    "tied": ("y ~ s(x)", lambda rho: coarse(panel(rho))),
    "a line": ("errors ~ x", lambda rho: panel(rho)),
    "time is no column": ("y ~ s(x)", lambda rho: seasonal(panel(rho))),
    "series by series": ("y ~ s(x)", lambda rho: panel(rho, 120, 5)),
    "time by time": ("y ~ s(x)", lambda rho: panel(rho, 120, 5).sort_values(["x", "g"])),
    # The levels take so much of the errors that what they leave has no positive correlation.
    "levels": ("y ~ s(x) + re(g)", lambda rho: shuffled(panel(1.4 * rho, 200, 5).eval("y = y + g % 7"))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_drift_fails_the_verdict_and_independent_errors_pass(layout):
    formula, make = LAYOUTS[layout]
    with pytest.warns(tc.ConvergenceWarning, match="each residual has a correlation.*ar1="):
        assert not GAM(formula).fit(make(0.35)).converged
    assert GAM(formula).fit(make(0)).converged


def test_ar1_mends_it_only_if_the_rows_are_in_order():
    assert GAM("y ~ s(x)").fit(panel(0.35), ar1=True).converged
    with pytest.warns(tc.ConvergenceWarning, match="order in time"):
        GAM("y ~ s(x)").fit(shuffled(panel(0.35)), ar1=True)


def test_outcomes_that_drift_in_a_long_table(monkeypatch):
    monkeypatch.setattr(drift, "_MOST_ROWS", 1000)
    frame = shuffled(panel(0.7, 200, 10)).eval("y = y > 0")
    with pytest.warns(tc.ConvergenceWarning, match="Along x within each level of g"):
        GAM("y ~ s(x) + re(g)", "binomial").fit(frame)


@pytest.mark.parametrize("keys", [["y"], ["x", "y"], ["y", "x"], ["g", "y", "x"], ["x", "g", "y"]])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_a_table_that_is_sorted_by_its_response_passes(keys, family):
    frame = panel(0, 60, 10).eval("g = g % 3")
    if family == "binomial":
        frame["y"] = frame.y > 0
    assert GAM("y ~ s(x)", family).fit(frame.sort_values(keys)).converged


def test_counts_that_vary_far_less_than_their_family_allows_pass():
    assert GAM("y ~ s(x)", "poisson").fit(panel(0.8).eval("y = floor(100 + errors)")).converged


@pytest.mark.slow
@pytest.mark.parametrize(("formula", "series"), [("y ~ s(x)", 1), ("y ~ s(x) + re(g)", 60)])
def test_false_alarms_are_rare_and_weak_drift_is_found(formula, series):
    def alarms(rho, studies):
        with warnings.catch_warnings(action="ignore", category=tc.ConvergenceWarning):
            frames = (panel(rho, series, 300 // series, seed) for seed in range(studies))
            return sum(not GAM(formula).fit(frame).converged for frame in frames)

    assert alarms(0, 1000) <= stats.binom.isf(1e-3, 1000, 1e-3)
    if series == 1:
        assert alarms(0.3, 100) >= stats.binom.ppf(1e-3, 100, 0.9)


@pytest.mark.slow
def test_rows_on_the_kink_of_a_density_are_no_drift():
    """A median curve goes through some rows. One alarm in these fits has a chance of 6%, and three of 1 in 30,000."""
    alarms = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        x, z = rng.random((2, 200))
        frame = {"x": x, "z": z, "y": rng.laplace(np.sin(6 * x) + np.cos(6 * z), 0.4)}
        with warnings.catch_warnings(action="ignore", category=tc.ConvergenceWarning):
            gam = GAM("y ~ s(x) + s(z)", family=torch.distributions.Laplace).fit(frame)
        alarms += any("with the next" in message for message in gam.verdict.messages)
    assert alarms < 3
