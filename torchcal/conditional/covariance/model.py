"""The mean and covariance of several scores, as functions of covariates."""

import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor, hold, in_kind_of
from torchcal.conditional.covariance.cholesky import LEVEL, Stage, fit_cholesky, fit_variance, floor
from torchcal.conditional.covariance.rao import Span, rao
from torchcal.errors import ConvergenceWarning, InputError
from torchcal.io import Savable
from torchcal.io.frames import column_names, in_order, real_tensor, require_aligned
from torchcal.ops import factor_log_prob, factor_quadratic, factor_stack

_ARRAYS = ("centre", "pooled", "marginal_coef", "marginal_bounds", "coef", "bounds")
_PLAIN = ("columns", "score_columns", "converged")


class RaoTest(NamedTuple):
    """Whether a "mean", a "variance" or a "pair"'s covariance moves. It fires if both p are below its level."""

    kind: str
    scores: tuple[int, ...]
    statistic: float
    df: int
    p: float
    p_koenker: float
    fired: bool


class ConditionalCovariance(nn.Module, Savable):
    """z | a has mean m(a) and covariance S L Lᵀ S, with S(a) diagonal and L(a) a modified Cholesky factor.

    m, log S², the couplings and the log innovation variances are each linear in a, or constant where no test says
    otherwise, and are held to the range that they took on the training rows.
    """

    KIND = "ConditionalCovariance"

    centre: Tensor
    pooled: Tensor
    marginal_coef: Tensor  # of the K means and then the K values of log S², on [1, a − centre]
    marginal_bounds: Tensor
    coef: Tensor  # with `bounds`, as torchcal.ops.factors takes them
    bounds: Tensor
    columns: list[str] | None
    score_columns: list[str] | None
    converged: bool

    def __init__(self) -> None:
        super().__init__()
        self.tests: list[RaoTest] = []

    def fit(self, z: Any, a: Any, weights: Any = None) -> Self:
        """z is (rows, K), and `a` is (rows, P) with no need of an intercept. `weights` are sampling weights."""
        scores, covariates, w = _training_rows(z, a, weights)
        span, K = Span(covariates, w), scores.shape[1]
        if span.basis.shape[1] + K > len(w):
            raise InputError(f"{len(w)} rows are too few for {K} score(s) and {span.basis.shape[1] - 1} covariate(s).")
        mean = span.weights @ scores
        with np.errstate(over="ignore", invalid="ignore"):
            pooled = (scores - mean).T * span.weights @ (scores - mean)
        sd = np.sqrt(pooled.diagonal())
        if (bad := np.flatnonzero(~(np.isfinite(sd) & (sd > 0) & (np.ptp(scores, axis=0) > 0)))).size:
            raise InputError(f"Score {bad[0]} is constant, or too large or small to square. Remove or rescale it.")
        standard = (scores - mean) / sd
        tests = _opening_tests(span, standard)
        level = LEVEL if any(test.fired for test in tests) else 0.0

        location = span.regress(standard).T * rao(span, standard).fires(level)[:, None]
        scale, cholesky = _scale_and_cholesky(span, standard - span.basis @ location.T, level)
        location *= sd[:, None]
        location[:, 0] += mean
        scale.coef[:, 0] += 2 * np.log(sd)
        marginal_coef, marginal_bounds = _on_covariates(span, np.r_[location, scale.coef])
        coef, bounds = _on_covariates(span, cholesky.coef)
        hold(self, centre=span.centre, pooled=pooled, coef=coef, bounds=bounds)
        hold(self, marginal_coef=marginal_coef, marginal_bounds=marginal_bounds)
        self.tests, self.columns, self.score_columns = tests, column_names(a), column_names(z)
        self.converged = scale.converged and cholesky.converged
        if not self.converged:
            warnings.warn("The fit of a log variance did not converge. Look for outliers.", ConvergenceWarning, 2)
        return self

    def _require_fitted(self) -> None:
        if not self.tests:
            raise InputError("This ConditionalCovariance is not fitted. Call .fit(z, a) first.")

    @property
    def is_conditional(self) -> bool:
        """Whether any opening test fired. If none did, the mean and the covariance are the pooled ones."""
        self._require_fitted()
        return any(test.fired for test in self.tests)

    def _rows(self, a: Any, vectors: Any = None) -> tuple[torch.Size, Tensor, Tensor, Tensor, Tensor]:
        """The leading shape and, with that flattened: a − centre, m, log S, and the vectors."""
        self._require_fitted()
        require_aligned(z=vectors, a=a)
        K = len(self.pooled)
        a = _points(a, "a", self.columns, len(self.centre), self.coef) - self.centre
        v = a.new_zeros(K) if vectors is None else _points(vectors, "z", self.score_columns, K, a)
        try:
            shape = torch.broadcast_shapes(a.shape[:-1], v.shape[:-1])
        except RuntimeError as error:
            raise InputError(f"The rows of a, {tuple(a.shape)}, do not match those of {tuple(v.shape)}.") from error
        a, v = (x.expand(*shape, -1).reshape(shape.numel(), x.shape[-1]) for x in (a, v))
        linear = torch.addmm(self.marginal_coef[:, 0], a, self.marginal_coef[:, 1:].T)
        mean, log_variance = linear.clamp(*self.marginal_bounds.T).split(K, 1)
        return shape, a, mean, log_variance / 2, v

    def mean(self, a: Any) -> Any:
        """(..., K): m(a), the scores' mean."""
        shape, _, mean, _, _ = self._rows(a)
        return in_kind_of(mean.reshape(*shape, len(self.pooled)), a)

    def factor(self, a: Any) -> Any:
        """(..., K, K): the lower Cholesky factor of the covariance."""
        shape, rows, _, log_scale, _ = self._rows(a)
        L = log_scale.exp()[..., None] * factor_stack(rows, self.coef, self.bounds)
        return in_kind_of(L.reshape(*shape, *self.pooled.shape), a)

    def covariance(self, a: Any) -> Any:
        """(..., K, K): Σ(a), the scores' covariance."""
        L = as_tensor(self.factor(a), self.coef)
        return in_kind_of(L @ L.mT if self.is_conditional else self.pooled.expand_as(L).clone(), a)

    def quadratic(self, r: Any, a: Any) -> Any:
        """rᵀΣ(a)r, the variance of rᵀz, without forming Σ."""
        shape, rows, _, log_scale, v = self._rows(a, r)
        return in_kind_of(factor_quadratic(rows, self.coef, self.bounds, v * log_scale.exp()).reshape(shape), r, a)

    def log_prob(self, z: Any, a: Any) -> Any:
        """The Gaussian log density of each row of raw scores."""
        shape, rows, mean, log_scale, v = self._rows(a, z)
        density = factor_log_prob(rows, self.coef, self.bounds, (v - mean) / log_scale.exp()) - log_scale.sum(1)
        return in_kind_of(density.reshape(shape), z, a)

    def extra_repr(self) -> str:
        if not self.tests:
            return "not fitted"
        fired = [f"{test.kind}{list(test.scores)}" for test in self.tests if test.fired]
        verdict = f"{len(fired)} test(s) fired: {' '.join(fired[:12])}" if fired else "pooled"
        return f"{len(self.pooled)} score(s), {verdict}" + ("" if self.converged else ", NOT CONVERGED")

    def record(self) -> dict[str, Any]:
        self._require_fitted()
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return {"tests": [test._asdict() for test in self.tests], **arrays, **{n: getattr(self, n) for n in _PLAIN}}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        model = cls()
        hold(model, **{name: np.array(record[name], dtype=float) for name in _ARRAYS})
        model.columns, model.score_columns, model.converged = (record[name] for name in _PLAIN)
        model.tests = [RaoTest(**test | {"scores": tuple(test["scores"])}) for test in record["tests"]]
        return model


def _opening_tests(span: Span, z: np.ndarray) -> list[RaoTest]:
    """They share LEVEL by Bonferroni's rule."""
    K = z.shape[1]
    batches = [
        ("mean", [(j,) for j in range(K)], rao(span, z)),
        ("variance", [(j,) for j in range(K)], rao(span, z * z)),
    ]
    for j in range(K - 1):
        batches.append(("pair", [(j, k) for k in range(j + 1, K)], rao(span, z[:, [j]] * z[:, j + 1 :])))  # type: ignore[misc]
    level = LEVEL / (K * (K + 3) // 2)
    return [
        RaoTest(kind, *row)
        for kind, scores, tested in batches
        for row in zip(scores, *(column.tolist() for column in (*tested, tested.fires(level))), strict=True)
    ]


def _scale_and_cholesky(span: Span, z: np.ndarray, level: float) -> tuple[Stage, Stage]:
    """The scale step suits a fixed correlation of moving variances, and can spoil a linear coupling. BIC decides."""
    K = z.shape[1]
    coefs, _, converged = zip(*(fit_variance(span, column, level, floor(K)) for column in z.T), strict=True)
    coef = np.concatenate(coefs)
    constant = np.zeros_like(coef)
    constant[:, 0] = np.log(np.maximum(span.weights @ z**2, floor(K)))
    scales = [Stage(coef, coef[:, 0].sum(), all(converged))]
    if K > 1 and coef[:, 1:].any():
        scales.append(Stage(constant, constant[:, 0].sum(), True))
    fits = [(s, fit_cholesky(span, z / np.exp(span.basis @ s.coef.T / 2), level * (K > 1))) for s in scales]

    def bic(stages: tuple[Stage, Stage]) -> float:
        return sum(span.rows * s.deviance + np.log(span.rows) * np.count_nonzero(s.coef[:, 1:]) for s in stages)

    return min(fits, key=bic)


def _on_covariates(span: Span, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients on [1, a − centre], and each predictor's range."""
    bounds = np.c_[coef[:, 0], coef[:, 0]]
    for i in np.flatnonzero(coef[:, 1:].any(1)):
        values = span.basis @ coef[i]
        bounds[i] = values.min(), values.max()
    return np.c_[coef[:, 0], coef[:, 1:] @ span.mixing.T], bounds


def _finite(values: Any, name: str) -> Tensor:
    tensor = real_tensor(values, name, ", with factors as indicator columns")
    if not torch._C._are_functorch_transforms_active() and not (finite := tensor.isfinite()).all():
        row = int((~finite).flatten().nonzero()[0]) // max(1, tensor.shape[1:].numel())
        raise InputError(f"{name} is missing or infinite in row {row}. Drop or fill such rows.")
    return tensor


def _training_rows(z: Any, a: Any, weights: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those that have weight."""
    require_aligned(z=z, a=a, weights=weights)
    z, a = (as_numpy(_finite(values, name)) for values, name in ((z, "z"), (a, "a")))
    z, a = (x[:, None] if x.ndim == 1 else x for x in (z, a))
    if z.ndim != 2 or a.ndim != 2 or len(z) != len(a) or not z.size:
        raise InputError(f"Expected z of shape (rows, K) and a of shape (rows, P), got {z.shape} and {a.shape}.")
    w = np.ones(len(z)) if weights is None else as_numpy(_finite(weights, "weights"))
    if w.shape != (len(z),) or (w < 0).any() or not w.any():
        raise InputError(f"weights needs {len(z)} numbers that are not negative, and not all zero.")
    return (z, a, w) if w.all() else (z[w > 0], a[w > 0], w[w > 0])


def _points(values: Any, name: str, columns: list[str] | None, width: int, like: Tensor) -> Tensor:
    """(..., width). A data frame's columns are matched by name."""
    points = _finite(in_order(values, columns, name), name).to(like)
    points = points[..., None] if width == 1 and points.ndim < 2 else points
    if points.shape[-1:] != (width,):
        raise InputError(f"Expected {width} column(s), as {name} had in the fit, and got shape {tuple(points.shape)}.")
    return points
