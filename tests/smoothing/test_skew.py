"""The check for groups that are too small for their effects to be held at the mode."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import torchcal as tc
from torchcal.smoothing import GAM


def outcomes(groups, size):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(groups), size)
    x = rng.normal(size=len(g))
    return pd.DataFrame({"x": x, "g": g, "y": rng.binomial(1, special.expit(x + 1.5 * rng.normal(size=groups)[g]))})


def exact_slope(frame, size):
    """By maximum likelihood, with each group's effect integrated out by quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    x, sign = (values.to_numpy().reshape(-1, size, 1) for values in (frame.x, 2 * frame.y - 1))

    def loss(theta):
        intercept, slope, sd = theta
        return -np.log(special.expit(sign * (intercept + slope * x + sd * nodes)).prod(1) @ weights).sum()

    return optimize.minimize(loss, [0, 1, 1]).x[1]


@pytest.mark.filterwarnings("ignore::torchcal.ConvergenceWarning")
@pytest.mark.parametrize(("groups", "size", "is_biased"), [(600, 2, True), (20, 50, False)])
def test_the_verdict_fails_just_where_the_slope_is_not_that_of_the_exact_likelihood(groups, size, is_biased):
    frame = outcomes(groups, size)
    gam = GAM("y ~ x + re(g)", family="binomial").fit(frame)
    slope, error = gam.coefficients()["x"]
    assert (abs(slope - exact_slope(frame, size)) > 0.75 * error) == is_biased
    assert ["biases x" in message for message in gam.verdict.messages] == [True] * is_biased


@pytest.mark.slow
def test_sampling_is_the_remedy():
    frame = outcomes(600, 2)
    with pytest.warns(tc.ConvergenceWarning, match="pyro_model"):
        gam = GAM("y ~ x + re(g)", family="binomial").fit(frame)
    slopes = tc.sample(gam.pyro_model, args=(frame,), seed=0, ess=400)["beta"][:, 1]
    assert abs(slopes.mean() - exact_slope(frame, 2)) < 0.5 * slopes.std()  # a mean and a mode differ by less
