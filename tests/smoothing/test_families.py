"""Families from distributions, against closed forms and SciPy's densities."""

import copy
import io
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from torch.distributions import constraints

import torchcal as tc
from torchcal.likelihoods import distributions
from torchcal.seeds import seeded
from torchcal.smoothing import GAM, predictors

N = 300
RNG = np.random.default_rng(0)
D = pd.DataFrame({"x": RNG.random(N), "g": RNG.integers(0, 100, N).astype(str), "n": RNG.integers(1, 9, N)})
ETA = np.sin(4 * D.x)
MEAN = np.exp(1 + ETA)
RESPONSES = {
    "negative_binomial": RNG.negative_binomial(3, 3 / (3 + MEAN)),
    "gamma": RNG.gamma(4, MEAN / 4),
    "tweedie": RNG.gamma(RNG.poisson(2 * np.sqrt(MEAN)), np.sqrt(MEAN) / 2),
    "beta": RNG.beta(8 * special.expit(ETA), 8 * special.expit(-ETA)),
    "student_t": ETA + 0.3 * RNG.standard_t(3, N),
    "ordered": np.digitize(2 * ETA + RNG.logistic(size=N), [-1, 0.5, 2]) + 1,
    "multinomial": (np.c_[0 * ETA, ETA, -ETA] + RNG.gumbel(size=(N, 3))).argmax(1),
    "zero_inflated_poisson": RNG.poisson(MEAN) * (RNG.random(N) > 0.3),
    "zero_inflated_negative_binomial": RNG.negative_binomial(5, 5 / (5 + 3 * MEAN)) * (RNG.random(N) > 0.3),
    "gaussian_location_scale": RNG.normal(ETA, 0.3),
}


class Logistic(torch.distributions.Distribution):
    """As little as a user can write."""

    arg_constraints: ClassVar = {"centre": constraints.real, "width": constraints.positive}

    def __init__(self, centre, width):
        self.centre = centre
        self.width = width
        super().__init__(torch.broadcast_shapes(centre.shape, width.shape))

    def log_prob(self, value):
        z = (value - self.centre) / self.width
        return -z - 2 * torch.nn.functional.softplus(-z) - self.width.log()


@pytest.mark.parametrize("formula", ["y ~ s(x)", "y ~ s(x) + re(g)"])
@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-6, 0), (1e5, 1e8)])
def test_a_normal_distribution_gives_the_gaussian_fit(formula, unit, origin):
    frame = D.assign(y=origin + unit * (RESPONSES["gaussian_location_scale"] + np.cos(D.g.astype(int))))
    ours, exact = (GAM(formula, family).fit(frame) for family in (dist.Normal, "gaussian"))
    assert_allclose(ours.family_parameters()["scale"] ** 2, exact.result.scale, rtol=0.01)
    assert_allclose((ours.predict(frame) - exact.predict(frame)) / unit, 0, atol=0.005)
    assert_allclose(*(np.ptp(gam.interval(frame), axis=0) for gam in (ours, exact)), rtol=0.03)
    assert ours.deviance_explained == pytest.approx(exact.deviance_explained, abs=0.002)


@pytest.mark.parametrize(("family", "name"), [(dist.Bernoulli, "binomial"), (torch.distributions.Poisson, "poisson")])
@pytest.mark.filterwarnings("ignore:.*too little data each")  # which is where the third derivatives matter
def test_autograd_finds_the_laplace_optimum_of_the_written_derivatives(family, name):
    eta = ETA + 1.5 * np.cos(D.g.astype(int))
    rng = np.random.default_rng(1)
    frame = D.assign(y=rng.poisson(np.exp(eta)) if name == "poisson" else rng.binomial(1, special.expit(eta)))
    ours, exact = (GAM("y ~ s(x) + re(g)", each).fit(frame) for each in (family, name))
    assert_allclose(ours.result.log_lambda, exact.result.log_lambda, atol=0.02)
    assert_allclose(ours.predict(frame), exact.predict(frame), rtol=0.005)


def test_a_users_own_distribution_is_fitted_saved_and_loaded(tmp_path):
    frame = D.assign(y=np.random.default_rng(1).logistic(40 + 5 * D.x, np.exp(D.x)))
    gam = GAM({"centre": "y ~ x", "width": "~ x"}, Logistic).fit(frame)
    best = optimize.minimize(
        lambda b: -stats.logistic.logpdf(frame.y, b[0] + b[1] * D.x, np.exp(b[2] + b[3] * D.x)).sum(), [40, 5, 0, 1]
    )
    estimates, errors = np.transpose(list(gam.coefficients().values()))
    assert list(gam.coefficients()) == ["Intercept", "x", "width: Intercept", "width: x"]
    assert_allclose((estimates - best.x) / errors, 0, atol=0.1)

    gam.save(path := tmp_path / "gam.nc")
    assert_allclose(GAM.load(path, family=Logistic).predict(D, parameter="width"), gam.predict(D, parameter="width"))
    with pytest.raises(tc.InputError, match="class of your own"):
        GAM.load(path)
    (other := GAM("y ~ 1", Logistic)).load_state_dict(gam.state_dict())
    assert other.summary() == gam.summary()


@pytest.mark.parametrize(
    ("family", "draw"),
    [
        (dist.Weibull, lambda rng: 1e4 * MEAN * rng.weibull(2, N) / special.gamma(1.5)),
        (dist.LogNormal, lambda rng: 1e4 * MEAN * rng.lognormal(-0.125, 0.5, N)),
        (dist.Gamma, lambda rng: 1e4 * rng.gamma(4, MEAN / 4)),
        (dist.NegativeBinomial, lambda rng: rng.negative_binomial(4, 4 / (4 + 1e4 * MEAN))),
        (dist.ZeroInflatedPoisson, lambda rng: rng.poisson(1e4 * MEAN / 0.8) * (rng.random(N) < 0.8)),
        (dist.StudentT, lambda rng: 1e4 * (MEAN + 0.2 * rng.standard_t(4, N))),
        (dist.Gumbel, lambda rng: 1e4 * (MEAN + 0.2 * (rng.gumbel(size=N) - np.euler_gamma))),
        (dist.Laplace, lambda rng: 1e4 * rng.laplace(MEAN, 0.2)),
    ],
)
def test_a_librarys_distributions_find_the_mean(family, draw):
    gam = GAM("y ~ s(x, k=15)", family).fit(D.assign(y=draw(np.random.default_rng(2))))
    lower, upper = gam.interval(D, 0.999)
    assert (1e4 * MEAN).between(lower, upper).mean() > 0.95 and np.median(upper / lower) < 2


@pytest.mark.parametrize("name", RESPONSES)
def test_a_named_family_does_all_that_a_gam_does(name, tmp_path):
    frame = D.assign(y=RESPONSES[name])
    gam = GAM("y ~ s(x, k=6)", name).fit(frame)
    assert stats.kstest(gam.residuals(frame), "norm").pvalue > 0.001
    assert stats.ks_2samp(gam.sample(D, 10, seed=0).ravel(), frame.y).pvalue > 0.001
    assert 0 < gam.deviance_explained < 1
    assert_allclose(gam.predict(D), gam.result.fitted)

    gam.save(path := tmp_path / "gam.nc")
    loaded = copy.deepcopy(GAM.load(path))
    assert loaded.summary() == gam.summary()
    assert_allclose(loaded.interval(D[:3]), gam.interval(D[:3]))

    held = {"beta": gam.beta.value.detach()}
    trace = pyro.poutine.trace(pyro.condition(gam.pyro_model, held)).get_trace(frame)
    trace.compute_log_prob()
    assert_allclose(trace.nodes["y"]["log_prob_sum"], (gam.beta.penalty() - gam.loss(frame)).item())
    assert pyro.infer.Predictive(gam.pyro_model, num_samples=2, parallel=True)(D[:4])["y"].shape == (2, 4)


@pytest.mark.parametrize("name", ["zero_inflated_poisson", "zero_inflated_negative_binomial"])
def test_zero_inflated_counts_are_near_the_maximum_of_scipys_likelihood(name):
    y = RESPONSES[name]

    def loss(b):
        rate, gate, theta = np.exp(b[0] + b[1] * ETA), special.expit(b[2]), np.exp(b[3])
        counts = stats.poisson(rate) if "poisson" in name else stats.nbinom(theta, theta / (theta + rate))
        return -np.log(gate * (y == 0) + (1 - gate) * counts.pmf(y)).sum()

    best = optimize.minimize(loss, [1, 1, -1, 1.5]).x
    gam = GAM("y ~ eta", name).fit({"y": y, "eta": ETA})
    estimates, errors = np.transpose(list(gam.coefficients().values()))
    assert_allclose((estimates - best[:2]) / errors, 0, atol=0.1)
    # They minimise the Laplace score, which moves them by a share of about coefficients/rows.
    numbers = list(gam.family_parameters().values())
    assert_allclose(numbers, [special.expit(best[2]), np.exp(best[3])][: len(numbers)], rtol=0.03)


def test_fixed_parameters_and_weights_that_count_rows(tmp_path):
    frame = D.assign(y=RESPONSES["negative_binomial"])
    fixed = GAM("y ~ x", tc.NegativeBinomial(3)).fit(frame, "n")
    repeated = GAM({"mean": "y ~ x", "theta": 3}, "negative_binomial").fit(frame.loc[frame.index.repeat(frame.n)])
    fixed.save(path := tmp_path / "gam.nc")
    assert_allclose(GAM.load(path).interval(D), repeated.interval(D), rtol=1e-3)

    frame["y"] = np.random.default_rng(2).binomial(D.n, special.expit(ETA))
    of_column = GAM({"logits": "y ~ s(x)", "total_count": "n"}, dist.Binomial).fit(frame)
    assert_allclose(of_column.predict(D), D.n * GAM("cbind(y, n - y) ~ s(x)", "binomial").fit(frame)(D), rtol=1e-3)
    assert GAM("y ~ s(x)", partial(dist.StudentT, df=4)).fit(frame).family_parameters().keys() == {"scale"}


@pytest.mark.parametrize("name", ["negative_binomial", "zero_inflated_poisson", "student_t"])
def test_a_parameter_that_the_data_do_not_need_settles_at_the_simpler_family(name):
    simpler = "gaussian" if name == "student_t" else "poisson"
    y = ETA + np.random.default_rng(1).uniform(-1, 1, N) if name == "student_t" else np.ceil(MEAN)
    ours, exact = (GAM("y ~ s(x, k=6)", family).fit(D.assign(y=y)) for family in (name, simpler))
    assert_allclose(ours.interval(D), exact.interval(D), atol=0.02, rtol=0.03)


@pytest.mark.parametrize(("scale", "power"), [(1.5, 1.5), (0.001, 1.3), (30, 1.05), (0.2, 1.97), (1e-5, 1.6)])
def test_the_tweedie_density_is_a_poisson_mixture_of_gammas(scale, power):
    mean, y = 2.0, 2 + np.sqrt(min(scale, 1)) * np.array([-1.5, 0, 3])
    jumps = np.arange(1, 400_000)[:, None]
    rate = mean ** (2 - power) / (scale * (2 - power))
    of_sums = stats.gamma.logpdf(y, jumps * (2 - power) / (power - 1), scale=scale * (power - 1) * mean ** (power - 1))
    expected = [-rate, *special.logsumexp(stats.poisson.logpmf(jumps, rate) + of_sums, 0)]
    ours = distributions.Tweedie(*torch.tensor([mean, scale, power], dtype=torch.float64))
    assert_allclose(ours.log_prob(torch.tensor(np.r_[0, y])), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("likelihood", "y", "theirs"),
    [
        (tc.NegativeBinomial(3), [0, 4], lambda y, m: stats.nbinom.logpmf(y, 3, 3 / (3 + m))),
        (tc.Gamma(0.25), [0.1, 2], lambda y, m: stats.gamma.logpdf(y, 4, scale=m / 4)),
        (tc.Beta(7), [0.1, 0.6], lambda y, m: stats.beta.logpdf(y, 7 * m, 7 * (1 - m))),
        (tc.ZeroInflated(0.2), [0, 2], lambda y, m: np.log(0.2 * (y == 0) + 0.8 * stats.poisson.pmf(y, m))),
        (tc.Ordered([0, 1]), [0, 1], lambda y, m: np.log(special.expit(y - m) - y * special.expit(-m))),
    ],
)
def test_the_families_are_likelihoods_of_a_problem(likelihood, y, theirs):
    model = tc.Model(lambda x, m: m * x, [tc.Parameter("m", stats.norm())])

    def problem(y):
        return tc.Problem(tc.Constraint(tc.Comparison(tc.Dataset([1, 2], y), model), likelihood=likelihood))

    assert problem(y).log_likelihood([0.3]) == pytest.approx(theirs(np.array(y), np.array([0.3, 0.6])).sum())
    with pytest.raises(tc.InputError, match=r"point 1|whole numbers"):
        problem([y[0], -1])


def test_coxs_model_maximises_the_partial_likelihood_with_ties():
    rng = np.random.default_rng(0)
    frame = D.assign(t=np.ceil(10 * rng.exponential(np.exp(-D.x))), dead=rng.random(N) < 0.7)
    at_risk = frame.t.to_numpy() >= frame.t.to_numpy()[:, None]

    def loss(b):
        return -((b * D.x - np.log(at_risk @ np.exp(b * D.x))) * frame.dead).sum()

    best = optimize.minimize_scalar(loss).x
    curvature = (loss(best + 0.01) - 2 * loss(best) + loss(best - 0.01)) / 0.01**2
    gam = GAM("Surv(t, dead) ~ x", "cox").fit(frame)
    assert_allclose(gam.coefficients()["x"], [best, curvature**-0.5], rtol=1e-3)
    assert gam.loss(frame).item() == pytest.approx(loss(best))
    assert_allclose((gam.sample(D[:2], 4000, seed=0) > 5).mean(0), gam.survival(D[:2], [5])[:, 0], atol=0.035)
    with seeded(0):
        assert pyro.poutine.trace(gam.pyro_model).get_trace(frame).log_prob_sum().isfinite()


def test_correlated_errors_are_generalised_least_squares_within_each_series(tmp_path):
    rng = np.random.default_rng(0)
    series, step = np.arange(N) % 5, np.arange(N) // 5
    sd = D.n.to_numpy() ** -0.5

    def covariance(rho):
        return (series == series[:, None]) * rho ** abs(step - step[:, None]) * np.outer(sd, sd)

    frame = D.assign(s=series, y=D.x + np.linalg.cholesky(covariance(0.7)) @ rng.normal(size=N))
    X = np.c_[np.ones(N), D.x]

    def restricted(rho):
        inverse = np.linalg.inv(covariance(rho))
        coef = np.linalg.solve(information := X.T @ inverse @ X, X.T @ inverse @ frame.y)
        squares = (frame.y - X @ coef) @ inverse @ (frame.y - X @ coef)
        return (N - 2) * np.log(squares) - np.linalg.slogdet(inverse)[1] + np.linalg.slogdet(information)[1], coef

    rho = optimize.minimize_scalar(lambda rho: restricted(rho)[0], bounds=(0, 0.99)).x
    GAM("y ~ x").fit(frame, "n", ar1="s").save(path := tmp_path / "gam.nc")
    gam = GAM.load(path)
    assert gam.family_parameters()["rho"] == pytest.approx(rho, abs=0.003)
    assert_allclose([b for b, _ in gam.coefficients().values()], restricted(rho)[1], atol=0.002)
    residuals = gam.residuals(frame, "n")
    assert abs(np.corrcoef(residuals[5:], residuals[:-5])[0, 1]) < 3 / np.sqrt(N)
    draws = gam.sample(frame[:10], 3000, seed=0) - gam.predict(frame[:10])
    assert np.corrcoef(draws.T)[0, 5] == pytest.approx(rho, abs=0.05)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_the_path_for_long_data_gives_the_same_fit(family, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.random(6000), "f": rng.choice(list("ab"), 6000), "o": rng.random(6000)})
    eta = np.sin(4 * frame.x) + (frame.f == "a") + frame.o
    draws = {"gaussian": rng.normal(eta), "binomial": rng.binomial(1, special.expit(eta))}
    frame["y"] = draws.get(family, rng.poisson(np.exp(eta)))
    exact = GAM("y ~ s(x) + f + offset(o)", family).fit(frame)
    monkeypatch.setattr(predictors, "_LONG", 1000)
    monkeypatch.setattr("torchcal.formula.basis._MANY_ROWS", 1000)
    monkeypatch.setattr("torchcal.smoothing.families.classical.reml", None)
    long = GAM("y ~ s(x) + f + offset(o)", family).fit(frame)
    width = np.ptp(exact.interval(frame), axis=0)
    assert_allclose(np.subtract(long.interval(frame), exact.interval(frame)) / width, 0, atol=0.01)
    assert_allclose((long.result.fitted - exact.result.fitted) / width, 0, atol=0.01)
    assert_allclose([long.aic, long.result.score], [exact.aic, exact.result.score], atol=0.2)


@pytest.mark.parametrize(("skew", "noise"), [(0, 1e-6), (4, 0.1)])
def test_long_data_are_not_rounded_where_that_would_show(skew, noise, monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.random(4000) * rng.lognormal(0, skew, 4000)
    frame = {"x": x, "y": rng.normal(np.tanh(x) if skew else x**3, noise)}
    exact = GAM("y ~ s(x, k=18)").fit(frame)
    monkeypatch.setattr(predictors, "_LONG", 1000)
    assert_allclose(GAM("y ~ s(x, k=18)").fit(frame).result.fitted, exact.result.fitted, atol=noise / 50)


@pytest.mark.parametrize(
    ("formula", "family", "y", "message"),
    [
        ("y ~ x", "Poisson", D.n, "Use family='poisson'"),
        ("y ~ x", "gamma", np.arange(N), r"in \(0, inf\), but row 0 has 0"),
        ("y ~ x", "beta", np.linspace(0.5, 1, N), "strictly between.*row 299"),
        ("y ~ x", "negative_binomial", D.x, "whole numbers"),
        ("y ~ x", "negative_binomial", 0 * D.n, "constant"),
        ("y ~ I(x > 0.5)", "negative_binomial", D.n * (D.x > 0.5), "separation"),
        ("y ~ x + I(2 * x)", "gamma", D.n, "not identifiable"),
        ("y ~ x", "ordered", np.array(["low", "high"])[D.n % 2], "no order"),
        ("y ~ x", "cox", D.x, r"Surv\(y, event\)"),
        ("Surv(y, n) ~ x", "cox", D.x, "An event is 1"),
        ("y ~ x", dist.Binomial, D.n, "'total_count'.*number or a column"),
        ("y ~ x", dist.Pareto, 1 + D.x, "support"),
        ("y ~ x", dist.Normal(0, 1), D.x, "distribution's class"),
        ({"mu": "y ~ x"}, dist.Normal, D.x, r"no parameter 'mu'. It has \['loc', 'scale'\]"),
        ({"loc": "~ x"}, dist.Normal, D.x, "names the response"),
        ({"loc": "y ~ x", "scale": -1}, dist.Normal, D.x, "cannot be -1"),
    ],
)
def test_what_a_family_cannot_fit_is_refused(formula, family, y, message):
    with pytest.raises(tc.InputError, match=message):
        GAM(formula, family).fit(D.assign(y=y))


def test_the_check_plot_shows_the_residuals():
    frame = D.assign(y=RESPONSES["gamma"])
    gam = GAM("y ~ s(x)", "gamma").fit(frame)
    figure = gam.plot_check(frame)
    assert_allclose(figure.axes[0].lines[0].get_ydata(), np.sort(gam.residuals(frame)))
    assert [axes.get_xlabel() for axes in figure.axes[1:]] == ["linear predictor", "x"]
    GAM("y ~ s(x, n) + poly(n, 2):I(x > 0.5)", "gamma").fit(frame).plot().savefig(io.BytesIO(), dpi=20)


def test_small_samples_converge():
    """On so few rows one pass can undo the last one's choice of λ."""
    for rng in map(np.random.default_rng, range(25)):
        frame = pd.DataFrame(rng.random((40, 2)), columns=["x", "z"])
        frame["y"] = rng.gamma(2, np.exp(np.sin(2 * np.pi * frame.x) + 3 * (frame.z - 0.5) ** 2))
        assert GAM("y ~ s(x) + s(z)", "gamma").fit(frame).converged
