"""Each kind of smooth, against the fit that its name stands for."""

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import integrate, interpolate, optimize, special

import torchcal as tc
from torchcal.formula.table import Table
from torchcal.smoothing import GAM, Penalty, reml

RNG = np.random.default_rng(1)
X = np.sort(np.r_[0, RNG.random(38), 1])
CURVE = {"x": X, "y": np.sin(6 * X) + 0.2 * RNG.normal(size=40)}
GRID = np.linspace(0, 1, 50)
D = pd.DataFrame(RNG.random((400, 3)), columns=["x", "z", "w"])
D["truth"] = np.sin(4 * D.x) * (1 + D.z) + 2 * D.x * D.w
D["y"] = D.truth + 0.2 * RNG.normal(size=400)


@pytest.mark.parametrize("name", ["cr", "tp"])
def test_with_a_knot_at_each_point_a_natural_spline_is_the_smoothing_spline(name):
    gam = GAM(f"y ~ s(x, bs='{name}', k=40)").fit(CURVE)
    exact = interpolate.make_smoothing_spline(X, CURVE["y"], lam=np.exp(gam.result.log_lambda[0]))
    assert_allclose(gam.predict({"x": GRID}), exact(GRID), atol=1e-5)


def test_a_thin_plate_spline_is_truncated_to_its_leading_eigenvectors():
    kernel = abs(X - X[:, None]) ** 3
    lines = np.c_[np.ones(40), X]
    values, vectors = np.linalg.eigh(kernel)
    leading = vectors[:, np.argsort(-abs(values))[:8]]
    weights = leading @ np.linalg.svd(lines.T @ leading)[2][2:].T
    exact = reml(np.c_[lines, kernel @ weights], CURVE["y"], [Penalty(weights.T @ kernel @ weights, 2)])
    assert_allclose(GAM("y ~ s(x, bs='tp', k=8)").fit(CURVE).predict(CURVE), exact.fitted, atol=1e-5)


def test_a_p_spline_penalises_second_differences_on_even_knots():
    B = interpolate.BSpline(np.arange(-3, 11) / 7, np.eye(10), 3)(X)
    differences = np.diff(np.eye(10), 2, axis=0)
    exact = reml(B, CURVE["y"], [Penalty(differences.T @ differences)])
    assert_allclose(GAM("y ~ s(x, bs='ps')").fit(CURVE).predict(CURVE), exact.fitted, atol=1e-5)


def test_an_adaptive_smooth_follows_a_narrow_peak_better_than_one_penalty_can():
    truth = np.exp(-(((D.x - 0.5) / 0.04) ** 2))
    frame = D.assign(y=truth + 0.1 * np.random.default_rng(0).normal(size=400))
    fits = (GAM(f"y ~ s(x, bs='{name}', k=50)").fit(frame) for name in ("ad", "ps"))
    adaptive, plain = (np.std(fit.predict(frame) - truth) for fit in fits)
    # Errors go as the root of the degrees of freedom, and a third of the range needs any.
    assert adaptive < 0.85 * plain


def test_random_curves_share_a_penalty_on_their_bends_and_one_each_on_their_heights_and_slopes():
    level = np.arange(200) % 5
    x = np.linspace(0, 1, 40)[np.arange(200) // 5]
    y = level % 3 + np.sin((2 + level) * x) + 0.1 * np.random.default_rng(0).normal(size=200)
    B = interpolate.BSpline(np.pad(np.linspace(0, 1, 4), 3, "edge"), np.eye(6), 3)
    bends = integrate.quad_vec(lambda u: np.outer(B(u, 2), B(u, 2)), 0, 1, points=[1 / 3, 2 / 3])[0]
    height = B(x).mean(0)
    slope = (x - 0.5) @ B(x) / 200
    columns = (np.eye(5)[level][:, :, None] * B(x)[:, None]).reshape(200, -1)
    penalties = [Penalty(np.kron(np.eye(5), S), 1) for S in (bends, np.outer(height, height), np.outer(slope, slope))]
    exact = reml(np.c_[np.ones(200), columns], y, penalties)
    frame = {"x": x, "g": level.astype(str), "y": y}
    assert_allclose(GAM("y ~ s(x, C(g), bs='fs', k=6)").fit(frame).predict(frame), exact.fitted, atol=1e-4)


def test_an_isotropic_smooth_is_the_same_after_a_rotation():
    turned = D.assign(x=1e3 * (0.6 * D.x + 0.8 * D.z) + 7, z=1e3 * (0.8 * D.x - 0.6 * D.z))
    first, second = (GAM("truth ~ s(x, z)").fit(frame).predict(frame) for frame in (D, turned))
    assert_allclose(first, second, atol=1e-5)


@pytest.mark.parametrize(
    "terms",
    [
        "s(x) + te(x, z) + ti(x, w) + s(w)",
        "te(x, z) + te(x, w)",
        "s(x, k=3) + te(x, z, k=c(6, 4), bs='cr') + te(w, x, k=4)",
        "s(x) + s(x, z) + s(x, w)",
        "s(x, z, w, k=40)",
        "te(x, z) + s(x, by=w) + te(x, z, by=w, k=3)",
    ],
)
def test_smooths_that_share_columns_are_made_identifiable(terms):
    gam = GAM(f"y ~ {terms}").fit(D)
    # The error of a linear smoother with edf degrees of freedom is about σ √(edf/n).
    assert np.std(gam.predict(D) - D.truth) < 1.3 * 0.2 * np.sqrt(gam.result.edf.sum() / 400)
    assert_allclose(gam.predict(D), gam.result.fitted, atol=1e-9)


def test_a_process_is_kriging_with_its_kernel(tmp_path):
    kernel = gpytorch.kernels.MaternKernel(1.5).double()
    kernel.lengthscale = 0.3
    kernel.raw_lengthscale.requires_grad_(False)
    gam = GAM("y ~ gp(x, kernel=mine, k=40)", kernels={"mine": kernel}).fit(CURVE)

    def covariance(a):
        distance = 3**0.5 * abs(a[:, None] - X) / float(kernel.lengthscale)
        return (1 + distance) * np.exp(-distance)

    inverse = np.linalg.inv(covariance(X) + np.exp(gam.result.log_lambda[0]) * np.eye(40))
    mean = inverse.sum(0) @ CURVE["y"] / inverse.sum()
    assert_allclose(
        gam.predict({"x": 2 * GRID}), mean + covariance(2 * GRID) @ inverse @ (CURVE["y"] - mean), atol=1e-6
    )

    gam.save(path := tmp_path / "gam.nc")
    loaded = GAM.load(path, kernels={"mine": gpytorch.kernels.MaternKernel(1.5)})
    assert_allclose(loaded.interval(CURVE), gam.interval(CURVE))
    with pytest.raises(tc.InputError, match="no kernel 'mine'"):
        GAM.load(path)


def test_a_kernels_length_is_chosen_whatever_the_units():
    wide = CURVE | {"x": 1e3 * X}
    own = GAM("y ~ gp(x, kernel=k)", kernels={"k": gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())}).fit(
        wide
    )
    named = GAM("y ~ gp(x, kernel='rbf')").fit(CURVE)
    assert_allclose(own.predict(wide), named.predict(CURVE), atol=0.02)
    assert np.std(named.predict(CURVE) - np.sin(6 * X)) < 1.5 * 0.2 * np.sqrt(named.result.edf.sum() / 40)
    assert_allclose(named.derivative("gp(x, kernel='rbf')", {"x": [0.5]})[0], 6 * np.cos(3), rtol=0.2)


@pytest.mark.filterwarnings("ignore:.*each residual has")  # the longest of the fixed lengths miss the data
def test_a_process_has_the_uncertainty_of_its_length():
    """Against fits at fixed lengths, averaged by their marginal likelihoods."""
    frame = {"x": X, "y": np.tanh(12 * (X - 0.5)) + 0.2 * np.random.default_rng(0).normal(size=40)}
    gam = GAM("y ~ gp(x, kernel='rbf')").fit(frame)

    def fixed(log_stretch):
        kernel = gpytorch.kernels.RBFKernel().double().initialize(lengthscale=np.log(2) * X.std() * np.exp(log_stretch))
        return GAM("y ~ gp(x, kernel=k)", kernels={"k": kernel.requires_grad_(False)}).fit(frame)

    fits = [fixed(log_stretch) for log_stretch in np.linspace(-1.5, 1.5, 16)]
    weights = special.softmax([-fit.result.score for fit in fits])
    values, errors = np.stack([fit.effect("gp(x, kernel=k)", frame) for fit in fits], 1)
    value, error = gam.effect("gp(x, kernel='rbf')", frame)
    assert_allclose(error, np.sqrt(weights @ (errors**2 + (values - value) ** 2)), rtol=0.07)
    assert (error / errors[weights.argmax()]).max() > 1.1


@pytest.mark.parametrize(("word", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_a_monotone_smooth_is_the_constrained_minimum_and_stays_monotone(word, sign):
    frame = {"x": X, "y": sign * (np.tanh(12 * (X - 0.5)) + 0.2 * np.random.default_rng(2).normal(size=40))}
    gam = GAM(f"y ~ s(x, monotone='{word}')").fit(frame)
    grid = {"x": np.linspace(-0.5, 1.5, 300)}
    assert (sign * np.diff(GAM("y ~ s(x)").fit(frame).predict(grid))).min() < -1e-4

    A = gam.matrix.dense(Table(frame)).numpy()
    S = gam.beta.precision().numpy()
    faces = np.pad(gam.matrix.bases[1].increments().numpy(), ((0, 0), (1, 0)))
    best = optimize.minimize(
        lambda b: np.square(A @ b - frame["y"]).sum() + S @ b**2,
        np.zeros(10),
        constraints=optimize.LinearConstraint(faces, 0),
        method="SLSQP",
        tol=1e-12,
    )
    assert_allclose(gam.predict(frame), A @ best.x, atol=1e-4)
    assert (sign * np.diff(gam.sample(grid, 20, seed=0, observation=False))).min() > -1e-7
    gam.beta.assign(torch.randn(10, generator=torch.Generator().manual_seed(0)))
    assert (sign * np.diff(gam.predict(grid))).min() > -1e-12


def test_a_monotone_smooth_of_data_that_are_not_is_a_misfit():
    with pytest.warns(tc.ConvergenceWarning, match="not monotone"):
        GAM("y ~ s(x, monotone='increasing') + s(z) + s(w)").fit(D)
