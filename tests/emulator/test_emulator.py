import dill
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from scipy import stats
from simple import normal

import torchcal as tc
from torchcal.arrays import as_tensor

X = np.linspace(0, 1, 12)
PARAMS = [tc.Parameter("a", bounds=(1, 3)), tc.Parameter("k", bounds=(1, 6))]


def simulator(a, k):
    return 4 + a * np.sin(k * X)  # the first output never varies


@pytest.fixture(scope="module")
def emulator():
    design = tc.design(PARAMS, 24)
    return tc.Emulator().fit(design, tc.simulate(simulator, design))


def problem(emulator, params=PARAMS, space=None, y=None):
    data = tc.Dataset(X, simulator(2, 3) if y is None else y, 0.01)
    comparison = tc.Comparison(data, emulator.model(params), space)
    return tc.Problem([tc.Constraint(comparison, emulator.term(params))])


def test_new_runs_fall_within_the_claimed_errors(emulator):
    theta = np.random.default_rng(0).uniform([1.1, 1.2], [2.9, 5.8], (300, 2))
    errors = emulator.mean(theta) - tc.simulate(simulator, theta)
    assert not errors[:, 0].any() and np.sqrt(np.mean(errors**2)) < 0.02
    assert 0.3 < np.sqrt(np.mean(errors[:, 1:] ** 2 / emulator.var(theta)[:, 1:])) < 1.5


def test_predictions_and_leave_one_out_match_a_dense_calculation(emulator):
    design, response = tc.design(PARAMS, 24), emulator.response
    surface, basis = response.surface, response.basis.detach().numpy()
    outputs = tc.simulate(simulator, design) - response.average.detach().numpy()
    scores = np.linalg.lstsq((basis[:, 1:] / outputs[:, 1:].std(0)).T, (outputs[:, 1:] / outputs[:, 1:].std(0)).T)[0]

    def predict(runs, theta, optimism=1):
        points, means, variances = np.vstack([design[runs], theta]) / design.std(0, ddof=1), [], []
        for j, score in enumerate(scores):
            gaps = (points[:, None] - points) / surface.lengths[j].numpy()
            k = surface.variance[j].item() * np.exp(-(gaps**2).sum(2) / 2) + surface.noise[j].item() * np.eye(len(gaps))
            gain = np.linalg.solve(k[:-1, :-1], k[-1, :-1])
            means.append(gain @ score[runs])
            variances.append(optimism * surface.inflation[j].item() * (k[-1, -1] - gain @ k[-1, :-1]))
        return means @ basis, basis.T * variances @ basis + np.cov((outputs - scores.T @ basis).T, ddof=0)

    mean, cov = predict(np.arange(24), [2.2, 4.1], (24 + 4) / (24 - 4))
    np.testing.assert_allclose(emulator.mean([2.2, 4.1]), response.average.detach().numpy() + mean, atol=1e-6)
    np.testing.assert_allclose(emulator.covariance([2.2, 4.1]), cov, atol=1e-3 * cov.max())
    (mean, cov), check = predict(np.arange(1, 24), design[0]), emulator.leave_one_out()
    np.testing.assert_allclose(check.errors[0], outputs[0] - mean, atol=1e-6)
    np.testing.assert_allclose(check.sd[0] ** 2, np.diag(cov), atol=1e-3 * cov.max())
    assert f"{check.coverage:.1%}" in repr(check)


def test_units_and_origins_do_not_matter(emulator):
    design, units = tc.design(PARAMS, 24), np.logspace(-9, 9, 12)
    other = tc.Emulator().fit(design * [1e-8, 1] + [0, 1e4], (tc.simulate(simulator, design) + 100) * units)
    sd = np.sqrt(emulator.var([2.2, 4.1]))
    assert (np.abs(other.mean([2.2e-8, 1e4 + 4.1]) / units - 100 - emulator.mean([2.2, 4.1])) <= 0.1 * sd + 1e-9).all()


@pytest.mark.parametrize("space", [None, tc.transforms.log])
def test_the_likelihood_has_the_correlated_variance(emulator, space):
    y, theta = simulator(2, 3), np.array([[2.0, 3.0], [2.02, 2.98]])
    g, slope = (np.log, 1 / y) if space else (np.array, np.ones(12))
    cov = (emulator.covariance(theta) + 1e-4 * np.eye(12)) * np.outer(slope, slope)
    exact = [stats.multivariate_normal(g(m), c).logpdf(g(y)) for m, c in zip(emulator.mean(theta), cov, strict=True)]
    for params in (PARAMS, [normal("both", shape=2)]):
        fit = dill.loads(dill.dumps(problem(emulator, params, space), recurse=True))
        np.testing.assert_allclose(fit.log_likelihood(theta), exact, rtol=1e-6)
    assert torch.autograd.gradgradcheck(
        fit.log_likelihood, torch.tensor(theta, requires_grad=True), eps=1e-4, rtol=1e-2
    )


def test_data_sets_share_the_outputs_and_the_emulators_error(emulator):
    y, theta = simulator(2, 3), np.array([[2.0, 3.0], [2.02, 2.98]])
    first, second = tc.Dataset(X[:5], y[:5], 0.01), tc.Dataset(X[5:], y[5:], 0.01)
    split = tc.Problem(emulator.constraint(PARAMS, [first, second], tc.terms.offset(magnitude=0.1, on=first)))
    offset = 0.1 * (np.arange(12) < 5)
    cov = emulator.covariance(theta) + 1e-4 * np.eye(12) + np.outer(offset, offset)
    exact = [stats.multivariate_normal(m, c).logpdf(y) for m, c in zip(emulator.mean(theta), cov, strict=True)]
    np.testing.assert_allclose(split.log_likelihood(theta), exact, rtol=1e-6)
    np.testing.assert_allclose(split.constraints[0].comparisons[1].predictor(2.0, 3.0), emulator.mean(theta)[0, 5:])


def test_another_grid_of_the_same_length_is_refused(emulator):
    scaled = emulator.model(PARAMS) * tc.Model(lambda x: 2 + 0 * x)
    fitted = tc.Problem(tc.Comparison(tc.Dataset(X, simulator(2, 3), 0.01), scaled))
    np.testing.assert_allclose(tc.predictive.grid_draws(fitted, [2.0, 3.0], X)[0], 2 * emulator.mean([2.0, 3.0]))
    with pytest.raises(tc.InputError, match="only on the grid of its runs"):
        tc.predictive.grid_draws(fitted, [2.0, 3.0], 2 * X)


def test_sampled_hyperparameters_do_not_lift_the_check_of_the_design(emulator):
    sampled = emulator.sampled([normal("a", 2, 1), PARAMS[1]])
    fitted = tc.Problem(tc.Comparison(tc.Dataset(X, simulator(2, 3), 0.01), sampled.model))
    theta = fitted.sample_prior(4, 0)
    theta[:, :2] = [2, 3]
    assert not fitted.verify(theta)
    theta[:, 0] = 4
    assert "outside the emulator's design, mostly in a" in fitted.verify(theta)[0]


def test_a_float32_problem_keeps_the_emulators_digits(emulator):
    theta = tc.design(PARAMS, 8)
    single, double = problem(emulator).float(), problem(emulator)
    np.testing.assert_allclose(single.predict(theta), double.predict(theta), rtol=1e-5)
    np.testing.assert_allclose(single.covariance(theta), double.covariance(theta), atol=1e-8)


def test_it_warns_outside_its_design(emulator):
    with pytest.warns(tc.AccuracyWarning, match="outside the emulator's design, mostly in k"):
        emulator.mean([2.0, 7.0])
    with pytest.warns(tc.AccuracyWarning, match="mostly in a"):
        emulator.model(PARAMS)(X, 4.0, 3.0)
    wide = [normal("a", 2, 1), normal("k", 3, 0.1)]
    assert tc.sample(problem(emulator, wide), "laplace", seed=0, ess=500).converged
    with pytest.warns(tc.ConvergenceWarning, match="outside the emulator's design, mostly in a"):
        tc.sample(problem(emulator, wide, y=simulator(3.5, 3)), "laplace", seed=0, ess=500)


def test_a_loaded_emulator_is_the_same(emulator, tmp_path):
    emulator.save(tmp_path / "emulator.nc")
    loaded, theta = tc.Emulator.load(tmp_path / "emulator.nc"), tc.design(PARAMS, 4, seed=1)
    np.testing.assert_allclose(problem(loaded).log_likelihood(theta), problem(emulator).log_likelihood(theta), 1e-9)
    np.testing.assert_allclose(loaded.leave_one_out().z, emulator.leave_one_out().z, 1e-9)


@pytest.mark.parametrize("cls", [tc.Emulator, tc.preimage.LocalLinear])
def test_named_columns_are_matched_by_name(cls, tmp_path):
    design = pd.DataFrame(tc.design(PARAMS, 12), columns=["a", "k"])
    cls().fit(design, design.a + 2 * design.k).save(tmp_path / "fit.nc")
    fit = cls.load(tmp_path / "fit.nc")
    np.testing.assert_allclose(fit.mean(design[["k", "a"]]).ravel(), design.a + 2 * design.k, rtol=1e-3)
    np.testing.assert_allclose(fit.mean(design.loc[3, ["k", "a"]]), design.a[3] + 2 * design.k[3], rtol=1e-3)
    with pytest.raises(tc.InputError, match="in that order"):
        fit.model(PARAMS[::-1])
    with pytest.raises(tc.InputError, match="in another order"):
        cls().fit(design, (design.a + 2 * design.k).sort_values())


@pytest.mark.parametrize("cls", [tc.Emulator, tc.preimage.LocalLinear])
@pytest.mark.filterwarnings("ignore:.*outside the emulator")  # compiling probes the whole prior
def test_mean_and_var_serve_in_a_model_and_a_term_of_ones_own(cls):
    design = tc.design(PARAMS, 12)
    fit, theta, y = cls().fit(design, np.sqrt(design)), (design[:2] + design[2:4]) / 2, np.array([1.5, 2.0])
    comparison = tc.Comparison(tc.Dataset([0, 1], y, 0.01), tc.Model(lambda x, *theta: fit.mean(theta), PARAMS))
    term = tc.Term(lambda c, *theta: fit.var(theta).sqrt(), PARAMS, kind="diag")
    expected = stats.norm(fit.mean(theta), np.sqrt(fit.var(theta) + 0.01**2)).logpdf(y).sum(1)
    np.testing.assert_allclose(tc.Problem([tc.Constraint([comparison], [term])]).log_likelihood(theta), expected)


def test_mistakes_are_named(emulator):
    design = tc.design(PARAMS, 8)
    for mistake, message in [
        (lambda: tc.Emulator().model(PARAMS), "not been fitted"),
        (lambda: tc.Emulator().fit(design, design.T), "Expected a design"),
        (lambda: tc.Emulator().fit(design, design * np.nan), "not finite"),
        (lambda: tc.Emulator().fit(design[:3], design[:3]), "too few"),
        (lambda: tc.Emulator().fit(design * [0, 1], design), "Column 0"),
        (lambda: tc.Emulator().fit(design, 0 * design), "same outputs"),
        (lambda: tc.Emulator().fit(design, 1j * design), "real numbers"),
        (lambda: tc.Emulator().fit(design, np.ma.masked_greater(design, 5)), "not finite"),
        (lambda: tc.Emulator().fit(*[np.r_[design[:4], design]] * 2), "4 run.*repeat.*index 4"),
        (lambda: emulator.model(PARAMS[::-1]), "in that order"),
        (lambda: emulator.constraint(PARAMS, [tc.Dataset(X, X), tc.Dataset(X, X)]), r"12 outputs.*12 \+ 12 points"),
        (lambda: emulator.term(PARAMS[0]), "has 2 columns"),
        (lambda: emulator.model(PARAMS).bind(X[:5]), "12 outputs"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            mistake()


@pytest.mark.slow
def test_with_200_runs_and_a_discrepancy_the_emulated_posterior_covers_the_direct_one():
    def ringing(t, height, damping, frequency, phase, drift):
        return height * torch.exp(-damping * t) * torch.cos(frequency * t + phase) + drift * t

    bounds = {"height": (1, 3), "damping": (0.2, 1.5), "frequency": (4, 6), "phase": (-0.5, 0.5), "drift": (-0.5, 0.5)}
    params, t = [tc.Parameter(name, bounds=b) for name, b in bounds.items()], torch.linspace(0, 2, 20).double()
    design = tc.design(params, 200)
    emulator = tc.Emulator().fit(design, tc.simulate(lambda *theta: ringing(t, *theta), design))
    y = ringing(t, 2.2, 0.7, 5.2, 0.1, -0.2) + 0.06 * torch.sin(3 * t) + as_tensor(stats.norm(0, 0.03).rvs(20, 0))
    discrepancy = tc.terms.kernel(
        RBFKernel(), amplitude=tc.terms.constant_amplitude, amplitude_params=[normal("log_size", -3, 0.5)]
    )

    def fitted(model, *terms):
        constraint = tc.Constraint(tc.Comparison(tc.Dataset(t, y, 0.03), model), [discrepancy, *terms])
        return tc.sample(tc.Problem([constraint]), seed=0, ess=2000).samples[:, :5]

    direct, emulated = fitted(tc.Model(ringing, params)), fitted(emulator.model(params), emulator.term(params))
    # The central 90% of the direct posterior lies within the emulated 99%, which is not so merely by being wide.
    (low, high), (lower, upper) = np.quantile(direct, [0.05, 0.95], 0), np.quantile(emulated, [0.005, 0.995], 0)
    assert (lower < low).all() and (high < upper).all()
    assert (emulated.std(0) < 1.5 * direct.std(0)).all()
