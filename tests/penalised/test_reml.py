"""The score and its derivatives against dense formulas, and the search against a general optimiser."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse, special, stats

import torchcal as tc
from torchcal.likelihoods.named import named_family
from torchcal.penalised import selection
from torchcal.penalised.criterion import Criterion, Point
from torchcal.penalised.design import find_atoms
from torchcal.penalised.penalties import entries_of
from torchcal.smoothing import Family, Penalty, reml

KINDS = [("gaussian", None), ("binomial", "logit"), ("binomial", "probit"), ("poisson", None)]


def grouped(seed, groups=14, family="gaussian"):
    """Ragged groups in shuffled rows, with overlapping and rank-deficient penalties, and one across the groups."""
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.repeat(np.arange(-1, groups), rng.integers(8, 25, groups + 1)))
    widths = rng.integers(2, 5, groups)
    local = [(g == i)[:, None] * rng.normal(size=(len(g), width)) for i, width in enumerate(widths)]
    X = np.hstack([np.ones((len(g), 1)), rng.normal(size=(len(g), 5)), g[:, None] == np.arange(groups), *local])

    def gram(rank, size):
        root = rng.normal(size=(rank, size))
        return root.T @ root

    penalties = [Penalty(gram(2, 5), 1), Penalty(gram(2, 4), 2), Penalty(np.eye(groups), 6)]
    starts = 6 + groups + np.cumsum([0, *widths])
    penalties += [Penalty(gram(w - (i % 2), w), starts[i]) for i, w in enumerate(widths)]
    penalties.append(Penalty(gram(1, widths[0]), starts[0]))
    offset, weights = 0.2 * rng.normal(size=len(g)), rng.integers(3, 9, len(g)).astype(float)
    eta = X @ rng.normal(0, 0.3, X.shape[1]) + offset
    if family == "gaussian":
        y = eta + rng.normal(size=len(g)) / np.sqrt(weights)
    else:
        y = (
            rng.poisson(np.exp(eta + 1))
            if family == "poisson"
            else rng.binomial(weights.astype(int), special.expit(eta)) / weights
        )
    return X, y, penalties, weights, offset


def total(penalties, rho, size):
    S = np.zeros((size, size))
    for (matrix, start, _), lam in zip(penalties, np.exp(rho), strict=True):
        S[start : start + len(matrix), start : start + len(matrix)] += lam * matrix
    return S


def log_pseudo_determinant(S):
    rank = np.linalg.matrix_rank(S, rtol=1e-11, hermitian=True)
    return np.log(np.linalg.eigvalsh(S)[-rank:]).sum(), len(S) - rank


def dense_gaussian(X, y, penalties, weights, offset, rho):
    S, information = total(penalties, rho, X.shape[1]), X.T * weights @ X
    inverse = np.linalg.inv(information + S)
    coef = inverse @ (X.T @ (weights * (y - offset)))
    logdet, null = log_pseudo_determinant(S)
    scale = (weights @ (y - offset - X @ coef) ** 2 + coef @ S @ coef) / (len(y) - null)
    score = (
        (len(y) - null) * (1 + np.log(2 * np.pi * scale))
        - np.log(weights).sum()
        - np.linalg.slogdet(inverse)[1]
        - logdet
    )
    return score / 2, coef, np.diag(inverse @ information), scale * inverse


def dense_laplace(log_likelihood, coef, S):
    """The score at a given mode, and the gradient there."""

    def loss(b):
        return b @ torch.tensor(S) @ b / 2 - log_likelihood(b)

    coef, (logdet, null) = torch.tensor(coef), log_pseudo_determinant(S)
    H = torch.autograd.functional.hessian(loss, coef, vectorize=True)
    return float(loss(coef) + (H.logdet() - logdet - null * np.log(2 * np.pi)) / 2), torch.func.grad(loss)(coef)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([3, 14]))
def test_the_gaussian_fit_is_the_dense_formula(seed, groups):
    X, y, penalties, weights, offset = grouped(seed, groups)
    rho = np.random.default_rng(seed).normal(0, 1, len(penalties))
    fit = reml(sparse.csc_matrix(X), y, penalties, weights=weights, offset=offset, log_lambda=rho, select=False)
    score, coef, edf, covariance = dense_gaussian(X, y, penalties, weights, offset, rho)
    assert fit.score == pytest.approx(score, abs=1e-6)
    np.testing.assert_allclose(fit.coef, coef, atol=1e-9)
    np.testing.assert_allclose(fit.edf, edf, atol=1e-9)
    rows = np.random.default_rng(1).normal(size=(4, X.shape[1]))  # each touches every group
    np.testing.assert_allclose(fit.variance(rows), np.diag(rows @ covariance @ rows.T), rtol=1e-8)


@pytest.mark.parametrize(("family", "link"), KINDS[1:])
def test_the_laplace_score_is_the_dense_formula(family, link):
    X, y, penalties, weights, offset = grouped(1, family=family)
    rho = np.linspace(-1, 2, len(penalties))
    fit = reml(X, y, penalties, family, link, weights, offset, rho, select=False)
    X, y, weights, offset = map(torch.tensor, (X, y, weights, offset))

    def log_likelihood(coef):
        eta = X @ coef + offset
        if family == "poisson":
            return weights @ torch.distributions.Poisson(eta.exp(), validate_args=False).log_prob(y.double())
        p = eta.sigmoid() if link == "logit" else torch.special.ndtr(eta)
        return torch.distributions.Binomial(weights, p, validate_args=False).log_prob(y * weights).sum()

    score, gradient = dense_laplace(log_likelihood, fit.coef, total(penalties, rho, X.shape[1]))
    assert fit.score == pytest.approx(score, abs=1e-7) and gradient.abs().max() < 1e-7


class Transformation(Family):
    def log_prob(self, eta):
        return -(eta[:, 0] ** 2) / 2 + eta[:, 1].log()


def transformation():
    """h(y | g) = a + b y + c tanh(y) + u[g] + v[g] y, and its slope."""
    rng, groups = np.random.default_rng(0), 20
    member = np.repeat(np.eye(groups), 15, axis=0)
    y = (member @ rng.normal(size=groups) + np.exp(member @ rng.normal(0, 0.3, groups)) * rng.normal(size=300))[:, None]
    h = np.hstack([y**0, y, np.tanh(y), member, member * y])
    slope = np.hstack([0 * y, y**0, np.cosh(y) ** -2, 0 * member, member])
    return [h, slope], [Penalty(np.eye(1), 2), Penalty(np.eye(20), 3), Penalty(np.eye(20), 23)], np.eye(43)[1]


def criterion_of(kind):
    if kind == "transformation":
        X, penalties, coef = transformation()
        return Criterion(list(map(sparse.csr_array, X)), entries_of(penalties, 43), Transformation(), coef=coef)
    X, y, penalties, weights, offset = grouped(2, family=kind[0])
    family = named_family(*kind, torch.tensor(y).double(), torch.tensor(weights))
    return Criterion([sparse.csr_array(X)], entries_of(penalties, X.shape[1]), family, torch.tensor(offset)[:, None])


@pytest.mark.parametrize("kind", [*KINDS, "transformation"])
def test_the_gradient_and_the_hessian_product_match_central_differences(kind):
    criterion = criterion_of(kind)
    assert criterion.design.atoms >= 14
    rho, v = torch.tensor(np.random.default_rng(0).normal(size=(2, criterion.penalties.count)))
    point = criterion.at(rho)
    slope = (criterion.at(rho + 1e-4 * v).score - criterion.at(rho - 1e-4 * v).score) / 2e-4
    assert float(point.gradient @ v) == pytest.approx(slope, abs=1e-6)
    np.testing.assert_allclose(point.hessian_times(v), point.differenced_hessian_times(v), atol=1e-6)


def test_a_likelihood_with_two_predictors_plugs_in_with_or_without_a_fourth_derivative():
    class Third(Transformation):
        order = 3

        def derivatives(self, eta, order):
            assert order <= 3
            return super().derivatives(eta, order)

    X, penalties, coef = transformation()
    fit, differenced = (reml(X, None, penalties, family(), coef=coef) for family in (Transformation, Third))
    h, slope = map(torch.tensor, X)
    S = total(penalties, fit.log_lambda, 43)
    score, gradient = dense_laplace(lambda b: ((slope @ b).log() - (h @ b) ** 2 / 2).sum(), fit.coef, S)
    assert fit.converged and fit.score == pytest.approx(score, abs=1e-7) and gradient.abs().max() < 1e-6
    np.testing.assert_allclose(differenced.fitted, fit.fitted, atol=1e-4)
    with pytest.raises(tc.InputError, match="coef="):
        reml(X, None, penalties, Transformation())


def test_a_balanced_random_effect_has_the_analysis_of_variance_estimate():
    rng, member = np.random.default_rng(0), np.repeat(np.eye(50), 6, axis=0)
    y = member @ rng.normal(size=50) + rng.normal(size=300)
    fit = reml(np.hstack([np.ones((300, 1)), member]), y, [Penalty(sparse.eye_array(50), 1)])
    within, between = y.reshape(50, 6).var(1, ddof=1).mean(), 6 * y.reshape(50, 6).mean(1).var(ddof=1)
    assert fit.scale == pytest.approx(within, rel=1e-6)
    assert fit.scale / np.exp(fit.log_lambda[0]) == pytest.approx((between - within) / 6, rel=1e-5)


def test_no_general_optimiser_improves_on_the_selection():
    X, y, penalties, weights, offset = grouped(3, groups=3)
    fit = reml(X, y, penalties, weights=weights, offset=offset)
    best = optimize.minimize(
        lambda rho: dense_gaussian(X, y, penalties, weights, offset, rho)[0], np.zeros(7), bounds=[(-8, 9)] * 7
    )
    assert fit.score <= best.fun + 1e-3


def ridges(groups, family="gaussian"):
    """One optimum: each group has a plain effect of its own, and a few have none."""
    rng = np.random.default_rng(0)
    X = sparse.hstack([rng.normal(size=(20 * groups, 3)), sparse.block_diag(list(rng.normal(size=(groups, 20, 1))))])
    eta = X @ (0.5 * rng.normal(size=groups + 3))
    y = eta + rng.normal(size=len(eta)) if family == "gaussian" else rng.poisson(np.exp(eta))
    return X, y, [Penalty(np.eye(3), 0), Penalty(np.eye(1), 3, copies=groups)], family


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_answer_does_not_change_at_the_switch(family, monkeypatch):
    arguments = ridges(selection.DENSE_BELOW - 1, family)
    per_atom = reml(*arguments)
    monkeypatch.setattr(selection, "DENSE_BELOW", 65)
    dense = reml(*arguments)
    # On its way to λ = ∞, an axis has as much score left to gain as its gradient.
    assert abs(per_atom.score - dense.score) < 2 * abs(per_atom.gradient).sum() + 1e-4
    # A gain of δ in the score is a move of about √(2δ) standard deviations.
    assert (abs(per_atom.coef - dense.coef) < 0.05 * np.sqrt(1 / 20)).all()


def test_thousands_of_parameters_converge_with_only_the_shared_axis_on_the_border():
    X, y, penalties, _ = ridges(3000)
    fit = reml(X, y, penalties)
    assert fit.converged and abs(fit.gradient).max() < 1e-3 and fit.root.shape == (3003, 3)
    criterion = criterion_of(KINDS[0])
    assert criterion.penalties.border_axes.tolist() == [0, 1, 2]


def test_the_structure_of_crossed_and_unbalanced_factors():
    rng = np.random.default_rng(0)
    few, many = rng.integers(0, 12, 4000), np.where(rng.random(4000) < 0.3, 0, rng.integers(0, 400, 4000))
    X = sparse.csr_array(np.hstack([np.eye(400)[many], np.eye(12)[few]]))
    atom = find_atoms([X], np.arange(412))
    assert (atom[400:] == -1).all() and (atom < 0).sum() <= 17 and np.bincount(atom[atom >= 0]).max() == 1


def test_convergence_is_judged_after_projection_on_the_bounds():
    criterion = criterion_of(KINDS[0])
    upper = torch.full((criterion.penalties.count,), -1.0, dtype=torch.float64)
    chosen = selection.select(criterion.at(upper - 1), upper - 20, upper, 50)
    assert not chosen.messages and chosen.point.gradient.abs().max() > 0.1 and (chosen.point.rho <= upper).all()


def test_failures_are_loud(monkeypatch):
    with pytest.warns(tc.ConvergenceWarning, match="all 1 iterations"):
        assert not reml(*ridges(70), max_iterations=1).converged
    monkeypatch.setattr(Point, "t", property(lambda point: point.rho * torch.nan))
    with pytest.warns(tc.ConvergenceWarning, match="not finite"):
        assert not reml(*ridges(70)).converged


def test_rows_of_zero_weight_are_absent_and_tensors_give_tensors():
    X, y, penalties, weights, _ = grouped(4, groups=3)
    weights[:5], y[:5] = 0, 1e6
    fit, without = (
        reml(torch.tensor(X), y, penalties, weights=weights),
        reml(X[5:], y[5:], penalties, weights=weights[5:]),
    )
    assert isinstance(fit.coef, torch.Tensor) and isinstance(without.coef, np.ndarray)
    assert fit.score == pytest.approx(without.score, abs=1e-8)


def test_without_penalties_it_is_least_squares():
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    fit, line = reml(np.c_[x**0, x], y, []), stats.linregress(x, y)
    np.testing.assert_allclose([*fit.coef, *fit.variance([[0, 1]])], [line.intercept, line.slope, line.stderr**2])


X0, Y0 = np.c_[np.ones(8), np.arange(8.0), np.arange(8) % 3], np.array([0, 1, 0, 1, 1, 0, 1, 1.0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": np.r_[Y0[:7], np.nan]}, "y is missing.*index 7"),
        ({"y": np.ma.masked_equal(Y0, 0)}, "y is missing"),
        ({"y": Y0[:5]}, r"shape \(8,\)"),
        ({"X": np.where(X0 == 5, np.inf, X0)}, "row 5, column 1"),
        ({"X": np.c_[X0, 3 * X0[:, 1]]}, "not identifiable: column 3"),
        ({"X": np.c_[X0, 0 * Y0]}, "column 3 of X is zero"),
        ({"X": np.c_[X0, Y0], "family": "binomial"}, "separation"),
        ({"X": np.c_[X0, 1 - Y0], "family": "poisson"}, "column 3.*separation"),
        ({"y": 2 + 3 * X0[:, 1]}, "exactly"),
        ({"y": Y0 * 2, "family": "binomial"}, "proportion"),
        ({"y": -Y0, "family": "poisson"}, "count"),
        ({"weights": -np.ones(8)}, "negative"),
        ({"family": "gamma"}, "one of"),
        ({"link": "probit"}, "one of"),
        ({"select": False}, "log_lambda"),
        ({"penalties": [Penalty([[1, 2], [2, 1]], 1)]}, "semi-definite"),
        ({"penalties": [Penalty([[1, 1], [0, 1]], 1)]}, "symmetric"),
        ({"penalties": [Penalty(np.eye(2), 2)]}, "X has 3"),
        ({"penalties": [np.eye(3)]}, r"Penalty\(S, start\)"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(tc.InputError, match=message):
        reml(**{"X": X0, "y": Y0, "penalties": [Penalty(np.eye(1), 2)]} | changes)
