import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

import torchcal as tc

T = tc.terms
X = np.linspace(0.2, 2.8, 9)


def line():
    m, b = tc.Parameter("m", stats.norm(1, 0.3)), tc.Parameter("b", stats.norm(0, 0.2))
    return tc.Model(lambda x, m, b: m * x + b, [m, b])


def comparison(model, y, error=0.1):
    return tc.Comparison(tc.Dataset(X, y, np.full(len(X), error)), model)


@pytest.mark.parametrize("prior", [True, False])
def test_a_linear_model_gets_the_maximum_of_its_exact_marginal_posterior(prior):
    """Legendre modes shared by all data sets, an offset each, a known mode across them, a dense term and a mask."""
    rng, model = np.random.default_rng(0), line()
    legendre = [special.eval_legendre(k, np.cos(X)) for k in (1, 2, 3)]
    ys = [1.2 * X + shift + rng.normal(0, 0.4, 3) @ legendre + 0.1 * rng.normal(size=9) for shift in (2, -3, 4, -2)]
    shared = [tc.Parameter(f"log_s{k}", stats.norm(-2, 1)) for k in (1, 2, 3)]
    offsets = [tc.Parameter(f"c{i}", stats.lognorm(1.0)) for i in range(4)]
    comparisons, K = [comparison(model, y) for y in ys], 0.01 * np.exp(-abs(X - X[:, None]))
    terms = [T.offset(c, log=False, on=on) for c, on in zip(offsets, comparisons, strict=True)]
    terms += [T.systematic(s, basis=u, on=on) for s, u in zip(shared, legendre, strict=True) for on in comparisons]
    terms += [T.offset(magnitude=0.3), tc.Term(K, on=comparisons[0])]
    kept = np.arange(36) % 7 > 0
    problem = tc.Problem([tc.Constraint(comparisons, terms).masked(np.split(kept, 4))])
    result = tc.empirical_bayes(problem, shared + offsets, prior=prior)

    def loss(log_c):
        c, x = np.exp(log_c), np.tile(X, 4)
        own = sum(s**2 * np.outer(u, u) for s, u in zip(c, legendre, strict=False)) + 0.01 * np.eye(9)
        covariance = np.kron(np.eye(4), own) + np.kron(np.diag(c[3:] ** 2), np.ones((9, 9)))
        covariance += 0.09 + 0.09 * np.outer(x, x) + 0.04 + np.kron(np.diag([1, 0, 0, 0]), K)
        evidence = stats.multivariate_normal.logpdf(np.concatenate(ys)[kept], x[kept], covariance[kept][:, kept])
        return -evidence - prior * (stats.norm.logpdf(log_c[:3], -2).sum() + stats.lognorm.logpdf(c[3:], 1).sum())

    best = optimize.minimize(loss, np.zeros(7), method="L-BFGS-B", jac="3-point")
    assert result.converged and loss(np.log(result.scales)) < best.fun + 1e-4
    np.testing.assert_allclose(np.log(result.scales), best.x, atol=0.01)
    assert result["log_s1"] == pytest.approx(np.log(result.scales[0])) and result[offsets[0]] == pytest.approx(
        result.scales[3]
    )


def decays(count, unit=1.0, shared=False, noise=False):
    rng = np.random.default_rng(0)
    a, rate = (
        tc.Parameter("a", stats.norm(5 * unit, 3 * unit)),
        tc.Parameter("rate", stats.norm(1, 0.5), bounds=(0, None)),
    )
    model, prior = tc.Model(lambda x, a, rate: a * (-rate * x).exp(), [a, rate]), stats.norm(-3, 1.5)
    scales = [tc.Parameter(f"log_c{i}", prior) for i in range(1 if shared else count)]
    extra = [T.noise(tc.Parameter("log_noise", stats.norm(-4, 2)))] if noise else []
    factors = 0.05 * rng.normal(size=count)
    ys = 4 * np.exp(-0.8 * X) * (1 + factors[:, None]) + 0.02 * rng.normal(size=(count, 9))
    constraints = [
        tc.Constraint(
            [comparison(model, unit * y, unit * (0.002 if noise else 0.02))],
            [T.normalization(scales[i % len(scales)]), *extra],
        )
        for i, y in enumerate(ys)
    ]
    return tc.Problem(constraints), scales, factors


def test_many_normalisations_of_a_nonlinear_model_are_stationary_in_the_problems_own_density():
    problem, scales, factors = decays(300)
    held = [float(p.value.detach()) for p in problem.params]
    result = tc.empirical_bayes(problem, scales)
    theta = torch.tensor(result.theta, requires_grad=True)
    (gradient,) = torch.autograd.grad(problem.log_posterior(theta), theta)
    # Integrating out two parameters adds two degrees of freedom in all to the 300 gradients, and each has a tolerance.
    assert result.converged and gradient[problem.columns(scales)].abs().sum() < 2 + 300 * 2e-3
    assert stats.spearmanr(result.scales, abs(factors)).statistic > 0.9
    assert held == [float(p.value.detach()) for p in problem.params]


def test_one_shared_scale_beside_an_unknown_noise():
    problem, scales, factors = decays(100, shared=True, noise=True)
    result = tc.empirical_bayes(problem, scales[0])
    # Each factor is measured to a tenth of their spread, and the noise from 800 degrees of freedom.
    assert result.scales[0] == pytest.approx(factors.std(ddof=1), rel=0.04)
    assert np.exp(result["log_noise"]) == pytest.approx(0.02, rel=3 / np.sqrt(2 * 800))


def test_units_change_nothing():
    first, second = (tc.empirical_bayes(*decays(8, unit)[:2]) for unit in (1.0, 1e-9))
    np.testing.assert_allclose(first.scales, second.scales, rtol=1e-4)


@pytest.mark.parametrize(("shift", "expected"), [(0.5, np.sqrt(0.25 - 0.01 / 9)), (0.01, 0), (9.0, 2.0)])
def test_one_offset_has_a_closed_form_within_its_bounds(shift, expected):
    c = tc.Parameter("c", bounds=(0, 2))
    problem = tc.Problem([tc.Constraint([comparison(tc.Model(lambda x: x, []), X + shift)], [T.offset(c, log=False)])])
    assert tc.empirical_bayes(problem, [c])["c"] == pytest.approx(expected, abs=3e-3)


def test_a_prediction_of_zero_at_the_priors_median_is_no_obstacle():
    m, s = tc.Parameter("m", stats.norm(0, 5)), tc.Parameter("s", stats.norm(-3, 1))
    constraint = tc.Constraint([comparison(tc.Model(lambda x, m: m * x, [m]), 2 * X)], [T.normalization(s)])
    # The slope absorbs the normalisation, so that the data say next to nothing of its size.
    assert tc.empirical_bayes(tc.Problem([constraint]), s)["s"] == pytest.approx(-3, abs=0.01)


def test_too_few_rounds_are_loud():
    with pytest.warns(tc.ConvergenceWarning, match="still moving"):
        assert not tc.empirical_bayes(*decays(3)[:2], max_rounds=1).converged


def test_what_it_cannot_choose_is_refused():
    model, s = line(), tc.Parameter("s", stats.norm(0, 1))
    for terms, settings, params, message in [
        ([T.noise(s)], {}, [s], "'s' is not the scale"),
        ([T.offset(s)], {}, model.params[:1], "'m' is not the scale"),
        ([tc.Term(lambda c, s: (2 * s).exp() * c.x, [s], "mode")], {}, [s], "'s' is not the scale"),
        ([T.offset(s), T.noise(s)], {}, [s], "also used"),
        ([T.offset(s)], {"likelihood": tc.StudentT()}, [s], "Gaussian"),
        ([T.offset(s)], {"weight": 0.5}, [s], "weight 1"),
        ([], {}, [s], "not part of the problem"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            tc.empirical_bayes(tc.Problem([tc.Constraint([comparison(model, X)], terms, **settings)]), params)
