import numpy as np
import pandas as pd
import pytest
from gpytorch.kernels import RBFKernel, ScaleKernel
from scipy import stats
from simple import Y_ERR, X, Y, comparison, normal, problem

import torchcal as tc
from torchcal import terms as T
from torchcal.predictive import grid_draws

NEW, N = np.array([0.5, 2.0, 2.001, 5.0]), 20_000
ALL = np.r_[X, NEW]


@pytest.mark.parametrize("nu", [None, 5.0])
@pytest.mark.parametrize("log", [False, True])
def test_draws_are_the_dense_conditional(nu, log):
    comp = comparison(space=tc.transforms.log if log else None)
    terms = [
        T.kernel(ScaleKernel(RBFKernel())),
        T.normalization(magnitude=0.1),
        T.noise_fraction(normal("s")),
        tc.Term(0.01 * np.eye(4)),
    ]
    constraint = tc.Constraint([comp], terms, tc.StudentT(nu) if nu else None).masked_where(lambda x: x != 3)
    theta, ym = np.r_[1.7, 0.3, np.log([0.2, 1.5, 0.02])], 1.7 * ALL + 0.3
    draws = grid_draws(tc.Problem([constraint]), np.tile(theta, (N, 1)), NEW, seed=0)

    size, mean, f = (np.ones(8), np.log(ym), [0, 1, 3]) if log else (ym, ym, [0, 1, 3])
    sigma = (
        0.2 * np.exp(-(np.subtract.outer(ALL, ALL) ** 2) / 4.5)
        + 0.01 * np.outer(size, size)
        + np.diag((0.02 * size) ** 2)
    )
    fitted = (sigma[:4, :4] + np.diag((Y_ERR / Y if log else Y_ERR) ** 2 + 0.01))[np.ix_(f, f)]
    residual = ((np.log(Y) if log else Y) - mean[:4])[f]
    gain = np.linalg.solve(fitted, sigma[f, 4:]).T
    scale = sigma[4:, 4:] - gain @ sigma[f, 4:]
    white = np.linalg.solve(np.linalg.cholesky(scale), (draws - mean[4:] - gain @ residual).T)
    law = (
        stats.t(nu + 3, scale=np.sqrt((nu + residual @ np.linalg.solve(fitted, residual)) / (nu + 3)))
        if nu
        else stats.norm()
    )
    assert min(stats.kstest(row, law.cdf).pvalue for row in white) > 1e-4
    assert np.abs(np.corrcoef(white) - np.eye(4)).max() < 6 / N**0.5


def test_a_student_t_complement_is_the_conditional_t():
    sigma = np.diag(Y_ERR**2) + 0.09
    held = (
        tc.Constraint([comparison()], [T.offset(magnitude=0.3)], tc.StudentT(3.0))
        .masked_where(lambda x: x < 4)
        .complement()
    )
    draws = tc.predictive.predictive_draws(tc.Problem([held]), [1.7, 0.3], n_rep=N, seed=0)[:, 0]
    residual, gain = (Y - 1.7 * X - 0.3)[:3], np.linalg.solve(sigma[:3, :3], sigma[:3, 3])
    variance = (sigma[3, 3] - gain @ sigma[:3, 3]) * (3 + residual @ np.linalg.solve(sigma[:3, :3], residual)) / 6
    assert stats.kstest(draws, stats.t(6, 7.1 + gain @ residual, variance**0.5).cdf).pvalue > 1e-4


def test_no_terms_is_the_model_in_physical_units():
    p = problem(comparison(space=tc.transforms.log))
    np.testing.assert_allclose(grid_draws(p, [[2.0, 1.0]], NEW, physical=True), [2 * NEW + 1])


def test_what_cannot_be_extended_is_refused():
    with pytest.raises(tc.InputError, match="changes at the fitted points"):
        grid_draws(problem(None, T.systematic(normal("s"), lambda c: c.x / c.x.max())), [[2, 0, 0]], NEW)
    with pytest.raises(tc.InputError, match=r"systematic\(s\) holds a table"):
        grid_draws(problem(None, T.systematic(normal("s"), X**2)), [[2, 0, 0]], NEW)
    first = comparison()
    with pytest.raises(tc.InputError, match="Several comparisons"):
        grid_draws(tc.Problem([tc.Constraint([first, comparison(model=first.model)])]), [[2, 0]], NEW)


def test_draws_of_another_problem_are_matched_by_name_or_refused():
    p, rows = problem(), np.array([[0.3, 9.0, 2.0], [0.1, 9.0, 1.9]])
    shapes = dict.fromkeys(["b", "other", "m"], ())
    posterior = tc.Posterior(rows[None], shapes, np.zeros((1, 2), bool), "made up", 0, 0, [])
    line = rows[:, 2:] * X + rows[:, :1]
    for named in (posterior, pd.DataFrame(rows, columns=list(shapes))):
        np.testing.assert_allclose(grid_draws(p, named, X), line)
        np.testing.assert_allclose(tc.predictive.predictive_draws(p, named, model_only=True), line)
        scores = tc.diagnostics.heldout_log_predictive(p, named)
        np.testing.assert_allclose(scores, stats.norm(line, Y_ERR).logpdf(Y).sum(1))
    np.testing.assert_allclose(p.predict(pd.Series({"b": 0.3, "m": 2.0}))[0], line[0])
    with pytest.raises(tc.InputError, match=r"shape \(2, 3\)"):
        tc.predictive.predictive_draws(p, rows)
    with pytest.raises(tc.InputError, match="not draws of"):
        grid_draws(problem(None, T.noise(normal("s"))), posterior, NEW)
    with pytest.raises(tc.InputError, match="1 of the 2 draws are NaN"):
        tc.diagnostics.coverage_curve(line * [[1], [np.nan]], Y)
