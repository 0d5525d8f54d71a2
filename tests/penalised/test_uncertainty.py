import numpy as np
from numpy.testing import assert_allclose

from torchcal.smoothing import Penalty, reml


def test_a_smoothing_parameter_in_doubt_is_integrated_out_as_by_refitting():
    rng = np.random.default_rng(0)
    X, S = rng.normal(size=(60, 6)), np.diag([0, 1, 3, 9, 27, 81.0])
    noise = rng.normal(size=60)
    y = X[:, 0] + noise - 0.7 * X @ np.linalg.lstsq(X, noise)[0]  # too little follows X for λ to stay finite
    fit = reml(X, y, [Penalty(S)])

    def refit(rho):
        V = np.linalg.inv(X.T @ X + np.exp(rho) * S)
        coef = V @ X.T @ y
        return coef, fit.scale * V.diagonal(), (5 * rho + np.linalg.slogdet(V)[1] + coef @ X.T @ y / fit.scale) / 2

    grid = np.linspace(-15, 25, 800)
    coefs, variances, evidence = map(np.array, zip(*map(refit, grid), strict=True))
    root = np.sqrt(S[1:])
    balance = 1 / np.linalg.eigvalsh(root @ np.linalg.inv(X.T @ X) @ root.T)[0]
    size = np.sqrt(balance / np.exp(grid)) / 5  # which is half-Cauchy
    weights = np.exp(evidence - evidence.max()) * size / (1 + size**2)
    expected = np.average((coefs - fit.coef) ** 2 + variances, 0, weights)
    assert (expected[1:] > 10 * fit.covariance_diagonal()[1:]).all()
    assert_allclose(fit.covariance_diagonal(unconditional=True), expected, rtol=0.01)
