import numpy as np
import pandas as pd
import pyro
import pytest
import reference
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from statsmodels.stats.diagnostic import het_breuschpagan

import torchcal as tc
from torchcal.conditional import ConditionalCovariance
from torchcal.conditional.covariance import variance
from torchcal.conditional.covariance.rao import Span, koenker
from torchcal.ops import backend, factors


def truth(x, K=2):
    """L(x), from couplings and log variances that are linear in x."""
    T, log_d = np.tile(np.eye(3), (len(x), 1, 1)), np.c_[0 * x, -0.3 - 0.4 * x, -0.7 + 0 * x]
    T[:, 1, 0], T[:, 2, 0], T[:, 2, 1] = -0.3 - 0.5 * x, -0.2, 0.1 - 0.45 * x
    return (np.linalg.inv(T) * np.exp(log_d / 2)[:, None])[:, :K, :K]


def sample(n, K=2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return np.einsum("njk,nk->nj", truth(x, K), rng.normal(size=(n, K))), x


def fired(model):
    return [(test.kind, test.scores) for test in model.tests if test.fired]


@pytest.mark.parametrize("K", [2, 3])
def test_it_recovers_variances_and_correlations_that_all_move(K):
    z, x = sample(40_000, K)
    model, probes = ConditionalCovariance().fit(z, x), np.linspace(-1.5, 1.5, 5)
    assert model.is_conditional and model.converged and ("pair", (0, 1)) in fired(model)
    # A predictor's standard error at |x| = 1.5 is about √(2 · 3.25 / n) = 0.013.
    assert_allclose(model.covariance(probes), truth(probes, K) @ truth(probes, K).mT, rtol=0.04, atol=0.04)
    assert not model.log_variance.coef[0, 1:].any()  # the variance that does not move

    fitted, products = model.covariance(x), z[:, :, None] * z[:, None]
    for rows in [np.arange(len(x)), *np.split(np.argsort(x), 8)]:  # on average, and against local moments
        assert (abs((fitted - products)[rows].mean(0)) < 4 * stats.sem(products[rows])).all()


def turning(n, seed=0, most=0.6):
    """Four scores of unit variance. Only the correlation of the first and the third moves."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, n)
    R = np.tile(np.eye(4) + 0.15 * (1 - np.eye(4)), (n, 1, 1))
    R[:, 0, 2] = R[:, 2, 0] = most * x
    return (np.linalg.cholesky(R) @ rng.normal(size=(n, 4, 1)))[..., 0], x, R


def test_a_correlation_that_moves_alone_invents_no_variance():
    z, x, R = turning(20_000, most=0.9)
    model = ConditionalCovariance().fit(z, x)
    S = model.covariance(x)
    assert_allclose(S.diagonal(0, 1, 2), np.broadcast_to(z.var(0), z.shape))
    # A cubic's standard error is √(4/n) on average over x, and that of a correlation is less.
    assert model.converged and (np.sqrt(np.mean((S - R) ** 2, 0)) < 3 * np.sqrt(4 / 20_000)).all()
    assert set(model.order[2:]) == {0, 2} and np.ptp(S[:, 1, 3]) < 1e-12


@pytest.mark.parametrize("order", [[1, 0], [2, 0, 1], [3, 2, 0, 1]])
def test_the_order_of_the_scores_does_not_matter(order):
    z, x, _ = turning(1500)
    z = (z * np.exp(np.outer(x, [0.3, 0, -0.5, 0])))[:, [0, 2, 1, 3][: len(order)]]
    first, second = (ConditionalCovariance().fit(scores, x) for scores in (z, z[:, order]))
    assert_allclose(second.covariance(x), first.covariance(x)[:, order][:, :, order], atol=1e-6)
    assert_allclose(second.log_prob(z[:, order], x), first.log_prob(z, x), atol=1e-5)


def test_the_correlation_is_at_the_maximum_likelihood():
    z, x, _ = turning(800)
    z = z[:, [0, 2]]
    u, v = ((z - z.mean(0)) / z.std(0)).T

    def loss(b):
        rho = np.sin(np.arctan(b[0] + b[1] * x))
        return -stats.norm.logpdf(v, rho * u, np.sqrt(1 - rho**2)).sum() - stats.norm.logpdf(u).sum()

    best = -optimize.minimize(loss, np.zeros(2)).fun - 800 * np.log(z.std(0)).sum()
    assert ConditionalCovariance().fit(z, x).log_prob(z, x).sum() == pytest.approx(best, abs=0.01)


def test_a_bend_is_followed_and_one_too_sharp_is_in_the_verdict():
    rng = np.random.default_rng(0)
    x, e = rng.uniform(-1, 1, 5000), rng.normal(size=5000)
    model = ConditionalCovariance().fit(np.exp(x**2) * e, x)
    assert model.converged and model.is_conditional and "bends along a[0]" in repr(model)
    assert_allclose(np.log(model.covariance([-0.8, 0, 0.8]).ravel()), [1.28, 0, 1.28], atol=4 * np.sqrt(2 * 4 / 5000))
    with pytest.warns(tc.ConvergenceWarning, match="bend along covariate 0"):
        assert not ConditionalCovariance().fit(e + 3 * np.abs(np.sin(5 * x)) + 9 * (x > 0.3), x).converged


def test_fitting_training_and_sampling_are_native(monkeypatch):
    z, x, _ = turning(300)
    calls, run = [], backend.run
    monkeypatch.setattr(backend, "run", lambda name, *others: calls.append(name) or run(name, *others))
    monkeypatch.setattr(factors, "_TWINS", ())

    def in_a_problem():
        line = tc.Model(lambda x, m: m * x, [tc.Parameter("m", stats.norm(0, 5))])
        comparisons = [tc.Comparison(tc.Dataset(x, column), line) for column in z.T]
        problem = tc.Problem([tc.Constraint(comparisons, [tc.terms.row_covariance(model, sampled=True)])])
        problem.log_posterior(problem.probes.clone().requires_grad_()).sum().backward()

    def as_particles():
        elbo = pyro.infer.Trace_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=1)
        with pyro.get_param_store().scope():
            elbo.loss_and_grads(model.pyro_model, pyro.infer.autoguide.AutoNormal(model.pyro_model), z, x)

    model = ConditionalCovariance()
    for use in (lambda: model.fit(z, x), lambda: model.loss(z, 2 * x).backward(), in_a_problem, as_particles):
        calls.clear()
        use()
        assert "factors_adjoint" in calls


def test_factor_covariance_density_and_quadratic_form_agree():
    z, x = sample(3000, 3)
    z = z * np.exp(x / 2)[:, None] + x[:, None]
    model = ConditionalCovariance().fit(z, x)
    z, x = z[:20], x[:20]
    L, S, mean = model.factor(x), model.covariance(x), model.mean(x)
    assert_allclose(L, np.linalg.cholesky(S), atol=1e-12)
    sd = np.sqrt(S.diagonal(0, 1, 2))
    assert_allclose(model.correlation(x), S / sd[:, None] / sd[..., None])
    assert_allclose(model.quadratic(np.ones(3), x), S.sum((1, 2)))
    assert_allclose(model.log_prob(z, x), [stats.multivariate_normal(mean[i], S[i]).logpdf(z[i]) for i in range(20)])
    tensors = [torch.tensor(values[:3], requires_grad=True) for values in (z, x)]
    assert torch.autograd.gradcheck(model.log_prob, tensors)


def test_far_rows_keep_the_edge_of_the_training_range():
    z, x, _ = turning(400)
    model = ConditionalCovariance().fit(z + x[:, None], x)
    for method in (model.factor, model.mean):
        assert_allclose(method([-1e6, -50, 50, 1e6]), method([x.min(), x.min(), x.max(), x.max()]), atol=1e-12)
    L = model.factor([-1e6, 0, 1e6])
    assert (L[:, 0, 1] == 0).all() and (np.linalg.eigvalsh(L @ L.mT) > 0).all()


def test_nothing_fires_and_the_pooled_matrix_is_kept():
    rng = np.random.default_rng(0)
    z, a, w = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 3)) + 5, rng.normal(size=(2000, 2)), rng.random(2000)
    model = ConditionalCovariance().fit(z, a, w)
    assert not model.is_conditional and len(model.tests) == 9 and "nothing moves" in repr(model)
    assert_array_equal(model.covariance(a), np.broadcast_to(model.pooled, (2000, 3, 3)))
    pooled = stats.multivariate_normal(np.average(z, 0, w), np.cov(z.T, aweights=w, bias=True))
    assert_allclose(model.pooled, pooled.cov)
    assert_allclose(model.log_prob(z, a), pooled.logpdf(z))
    assert_allclose(ConditionalCovariance().fit(z, a[:, :0], w).log_prob(z, a[:, :0]), pooled.logpdf(z))


def test_the_statistic_is_that_of_regressing_ones_on_the_score():
    z, x = sample(500)
    a, w = np.c_[x, x**2], np.random.default_rng(1).random(500)
    u = (z - np.average(z, 0, w)).prod(1)
    b = (w * (u - np.average(u, weights=w)))[:, None] * (a - np.average(a, 0, w))
    test = ConditionalCovariance().fit(z, a, w).tests[-1]
    assert_allclose(test.statistic, 500 - np.linalg.lstsq(b, np.ones(500))[1][0])
    assert_allclose(test.p, stats.chi2.sf(test.statistic, 2))


def test_koenkers_form_is_his_studentised_breusch_pagan_test():
    x, e = np.random.default_rng(0).normal(size=(2, 200))
    a = np.c_[x, x**2]
    expected = het_breuschpagan(e, np.c_[np.ones(200), a])[1]
    assert_allclose(koenker(Span(a, np.ones(200)), e[:, None] ** 2), expected)


def test_the_summary_names_what_moves():
    z, x, _ = turning(1000)
    scores = pd.DataFrame({"u": 1e-9 * z[:, 0], "v": z[:, 2] * np.exp(x)})
    lines = ConditionalCovariance().fit(scores.assign(u=scores.u + 1e-9 * x), x).summary().splitlines()
    assert lines[1:4] == ["the mean moves for u", "the variance moves for v", "the correlation moves for (u, v)"]


def test_a_variance_that_moves_alone_is_noticed_and_a_fixed_correlation_kept():
    rng = np.random.default_rng(0)
    x, e = rng.normal(size=5000), rng.normal(size=(5000, 2))
    scales = np.exp(np.c_[0.4 * x, 0 * x])
    assert fired(ConditionalCovariance().fit(e * scales, x)) == [("variance", (0,))]
    S = ConditionalCovariance().fit(e @ [[1, 0.8], [0, 0.6]] * scales, x).covariance([-2, 0, 2])
    assert_allclose(S[:, 0, 1] / np.sqrt(S[:, 0, 0] * S[:, 1, 1]), 0.8, atol=4 * 0.36 / 5000**0.5)


def test_one_score_gets_location_and_scale_at_the_maximum_likelihood():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    a = np.c_[x, x**2, x**3]  # on which an undamped step overshoots
    z = 1 + 2 * x + np.exp(0.8 * x - 0.05 * x**3) * rng.standard_t(6, size=4000)
    model, A = ConditionalCovariance().fit(z, a), np.c_[np.ones(4000), a]
    assert [test.kind for test in model.tests] == ["mean", "variance"]
    best = optimize.minimize(lambda g: -stats.norm.logpdf(z, A @ g[:4], np.exp(A @ g[4:] / 2)).mean(), np.zeros(8))
    assert abs(model.log_prob(z, a).mean() + best.fun) * 4000 < 0.5  # half a nat is one standard error


def test_units_origins_and_redundant_columns_do_not_matter():
    z, x = sample(3000, 3)
    other = np.random.default_rng(1).normal(size=3000)
    a, moved, scale = np.c_[x, other], np.c_[x + 1e4, 1e9 * other, 2 * x, np.full(3000, 0.1)], np.array([1e-9, 1, 1e9])
    plain, changed = ConditionalCovariance().fit(z, a), ConditionalCovariance().fit((z + 100) * scale, moved)
    assert_allclose([t.statistic for t in changed.tests], [t.statistic for t in plain.tests], rtol=1e-6)
    assert_allclose(changed.log_prob((z + 100) * scale, moved), plain.log_prob(z, a), atol=1e-5)


def test_weights_undo_a_biased_sample_and_zero_drops_a_row():
    z, x = sample(40_000)
    chance = np.where(z[:, 0] * z[:, 1] > 0, 0.3, 1)
    w = (np.random.default_rng(1).random(40_000) < chance) / chance
    model, probes = ConditionalCovariance().fit(z, np.where(w > 0, x, 1e3), 1e-6 * w), np.array([-1.0, 1])
    assert_allclose(model.covariance(probes), truth(probes) @ truth(probes).mT, rtol=0.06, atol=0.06)
    assert_allclose(model.factor([1e3]), ConditionalCovariance().fit(z[w > 0], x[w > 0], w[w > 0]).factor([1e3]))


def test_collinear_scores_are_admitted():
    rng = np.random.default_rng(0)
    x, e = rng.normal(size=20_000), rng.normal(size=(20_000, 2))
    first, probes = np.exp(0.3 * x) * e[:, 0], np.array([-1.5, 0, 1.5])
    model = ConditionalCovariance().fit(np.c_[first, first, e[:, 1], first + e[:, 1]], x)
    S = model.covariance(probes)
    assert model.converged and (np.linalg.det(S[:, :2, :2]) > 0).all()
    assert_allclose(S[:, 0, 1] / np.sqrt(S[:, 0, 0] * S[:, 1, 1]), 1, atol=1e-6)
    assert_allclose(S[:, 0, 0], np.exp(0.6 * probes), rtol=0.07)
    assert (model.quadratic([1, 0, 1, -1], probes) < 1e-10).all()


def test_a_level_with_one_row_does_not_get_a_variance_of_zero():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    a = np.c_[x, np.arange(1000) == 0]
    model = ConditionalCovariance().fit(x + np.exp(x / 2) * rng.normal(size=1000), a)
    assert model.converged and model.covariance(a[0]).item() > 0.05


def false_escalations(K, replicates, n, group=None):
    rng, count = np.random.default_rng(K), 0
    for _ in range(replicates):
        a = rng.normal(size=(n, 2)) if group is None else np.arange(n) < group
        count += ConditionalCovariance().fit(rng.normal(size=(n, K)) + 0.5 * rng.normal(size=(n, 1)), a).is_conditional
    return count


@pytest.mark.parametrize(
    ("K", "replicates"),
    [(2, 200), (10, 40), (50, 8)]
    + [pytest.param(*c, marks=pytest.mark.slow) for c in ((2, 5000), (10, 2000), (50, 500))],
)
@pytest.mark.parametrize("group", [None, 30])
def test_false_escalation_is_no_more_than_nominal(K, replicates, group):
    count = false_escalations(K, replicates, 500, group)
    print(f"K = {K}, group = {group}: {count} of {replicates}")
    assert count <= stats.binom.isf(1e-3, replicates, 1e-3)


def test_a_fit_that_stops_short_says_so(monkeypatch):
    monkeypatch.setattr(variance, "_MOST_STEPS", 1)
    with pytest.warns(tc.ConvergenceWarning):
        assert not ConditionalCovariance().fit(*sample(2000)).converged


def test_save_and_load_and_columns_by_name(tmp_path):
    z, x = sample(2000)
    z, a = pd.DataFrame(z, columns=["u", "v"]), pd.DataFrame({"x": x, "square": x**2})
    model = ConditionalCovariance().fit(z, a)
    model.save(tmp_path / "c.nc")
    loaded = ConditionalCovariance.load(tmp_path / "c.nc")
    assert loaded.tests == model.tests
    assert_array_equal(loaded.log_prob(z[["v", "u"]], a[["square", "x"]]), model.log_prob(z, a))
    assert_allclose(loaded.log_prob(z.loc[5, ["v", "u"]], a.loc[5, ["square", "x"]]), model.log_prob(z, a)[5])
    for method in (ConditionalCovariance().fit, model.log_prob):
        with pytest.raises(tc.InputError, match="a has the rows of z in another order"):
            method(z, a.sort_values("x"))
    with pytest.raises(tc.InputError, match="weights has the rows of z in another order"):
        model.loss(z, a, a.square.sort_values())


def test_bad_input_is_named():
    z, x = sample(100)
    spoiled = np.where(np.arange(100) == 7, np.nan, x)
    for arguments, message in [
        ((np.c_[z, spoiled], x), "z is missing or infinite in row 7"),
        ((z, spoiled), "a is missing or infinite in row 7"),
        ((z, x, spoiled), "weights is missing"),
        ((z, x, x), "not negative"),
        ((z, x[1:]), "shape"),
        ((np.c_[z, np.full(100, 0.1)], x), "Score 2 is constant"),
        ((1e200 * z, x), "too large"),
        ((z[:3], x[:3]), "too few"),
        ((z, ["a"] * 100), "numbers"),
        ((z, {"x": x}), "not a dict"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            ConditionalCovariance().fit(*arguments)
    with pytest.raises(tc.InputError, match="not fitted"):
        ConditionalCovariance().factor(x)
    for a, message in ((spoiled, "row 7"), (z, "1 column")):
        with pytest.raises(tc.InputError, match=message):
            ConditionalCovariance().fit(z, x).factor(a)


@pytest.mark.parametrize(("name", "escalates", "score"), [("seattle", True, -6.50), ("penguins", False, -8.96)])
def test_reference(name, escalates, score):
    answer = reference.load("smoothing/covariance/reference.json")[name]
    frame = pd.read_csv(reference.path(f"smoothing/covariance/{name}_scores.csv"))
    train, test = ([rows.filter(like=c) for c in "za"] for _, rows in frame.groupby("test"))
    model = ConditionalCovariance().fit(*train)
    pairs = [t for t in model.tests if t.kind == "pair"]
    assert_allclose([t[2:5] for t in pairs], [[t["statistic"], t["df"], t["p"]] for t in answer["pair_tests"]])
    assert_allclose(model.pooled, answer["pooled_covariance"])
    assert model.is_conditional == any(t.fired for t in pairs) == escalates
    assert model.log_prob(*test).mean() >= score


@pytest.mark.parametrize(
    ("covariate", "sd"),
    [
        (stats.lognorm(1.3), np.sqrt),
        (stats.lognorm(1), lambda a: a),
        (stats.expon(), np.sqrt),
        (stats.expon(), lambda a: np.exp(a / 2)),
        (stats.t(3), lambda a: np.hypot(1, 2 * a)),
    ],
)
def test_the_variance_is_right_where_a_skewed_or_heavy_tailed_covariate_crowds(covariate, sd):
    rng = np.random.default_rng(0)
    a = covariate.rvs(2000, random_state=rng)
    model = ConditionalCovariance().fit(rng.normal(a, sd(a)), 5 - a)
    probes = covariate.ppf([0.04, 0.2, 0.5, 0.9])
    # A log variance from the nearest tenth of the rows would have a standard error of √(2/200).
    assert_allclose(np.log(model.covariance(5 - probes).ravel()), 2 * np.log(sd(probes)), atol=3.5 * np.sqrt(2 / 200))
    assert model.converged


@pytest.mark.parametrize(("log_sd", "correlation"), [(0.5, 0), (0, 0.8)])
def test_a_large_change_is_followed_with_60_rows(log_sd, correlation):
    """Either gives its tests a noncentrality of about 10, and so a power of over 85% at the level 0.05."""
    rng = np.random.default_rng(0)
    followed = 0
    for _ in range(20):
        a, e = rng.uniform(-1, 1, 60), rng.normal(size=(60, 2))
        rho = correlation * a
        z = np.exp(log_sd * a)[:, None] * np.c_[e[:, 0], rho * e[:, 0] + np.sqrt(1 - rho**2) * e[:, 1]]
        low, high = ConditionalCovariance().fit(z, a).covariance([-0.8, 0.8])
        followed += high.sum() > 1.5 * low.sum()
    assert followed >= stats.binom.ppf(1e-3, 20, 0.85)


def test_what_related_rows_share_is_not_taken_for_a_bend():
    rng = np.random.default_rng(0)
    family = np.repeat(np.arange(60), 20)
    a = rng.random(60)[family]
    z = 3 * a + rng.normal(size=60)[family] + rng.normal(size=1200)
    model = ConditionalCovariance().fit(z, a, groups=family.astype(str))
    assert model.converged and "bend" not in repr(model)
    assert "bend" in repr(ConditionalCovariance().fit(z + 20 * (a - 0.5) ** 2, a, groups=family))
    with pytest.raises(tc.InputError, match="groups needs a label"):
        ConditionalCovariance().fit(z, a, groups=family[1:])


@pytest.mark.parametrize("of_variance", [False, True])
def test_five_seasons_are_followed(of_variance):
    rng = np.random.default_rng(0)
    years, e = rng.uniform(0, 5, 2000), rng.normal(size=(2000, 2))
    season = np.cos(2 * np.pi * years)
    rho = 0.8 * season * (not of_variance)
    sd = np.exp(0.7 * season * of_variance)
    S = ConditionalCovariance().fit(np.c_[sd * e[:, 0], rho * e[:, 0] + np.sqrt(1 - rho**2) * e[:, 1]], years)(years)
    # With 40 coefficients, a correlation or a log sd has a standard error of at most √(40/n).
    assert np.std(S[:, 0, 1] / np.sqrt(S[:, 0, 0] * S[:, 1, 1]) - rho) < 1.5 * np.sqrt(40 / 2000)
    assert np.std(np.log(S[:, 0, 0]) / 2 - np.log(sd)) < 1.5 * np.sqrt(40 / 2000)
