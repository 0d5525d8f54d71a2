"""The mean and covariance of several scores, as functions of covariates."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

import numpy as np
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, as_numpy, as_tensor, freeze, hold, in_kind_of, is_constant
from torchcal.conditional.covariance.fit import Moments, RaoTest, fit_moments
from torchcal.conditional.covariance.predictors import Clamped
from torchcal.conditional.covariance.rao import as_counts
from torchcal.distributions import is_predicting
from torchcal.errors import InputError
from torchcal.formula.sites import row_site, shared_site
from torchcal.internals import is_transforming
from torchcal.io.fitted import Fitted
from torchcal.io.frames import column_names, in_order, real_tensor, require_aligned
from torchcal.io.savable import Record
from torchcal.ops import factors
from torchcal.terms.rows import RowFactors
from torchcal.verdict import Verdict, warn_unless_converged

_TRAINED = "The coefficients have been trained since the fit, whose tests no longer describe them."


class ConditionalCovariance(Fitted, RowFactors):
    """z | a has mean m(a) and covariance S L Lᵀ S, with S(a) diagonal and L(a) a modified Cholesky factor.

    m, log S², the couplings and the log innovation variances are each linear in a, or constant where no test says
    otherwise, and are held to the range that they took on the training rows.

    Calling it gives `covariance`. Tensors in give tensors out, differentiable in them and in the coefficients of m
    (`location`) and of L (`stack`). S only standardises, and L can make up for it, so it is no parameter.

    Example:
        c = ConditionalCovariance().fit(z, a)
        c.covariance([-0.5, 0.5])
    """

    KIND = "ConditionalCovariance"
    UNFITTED = "This {} is not fitted. Call .fit(z, a) first."
    centre: Tensor
    pooled: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.tests: list[RaoTest] = []

    def fit(self, z: ArrayLike, a: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """Tests what moves, and fits that. It returns the model.

        Args:
            z: (rows, K): the scores.
            a: (rows, P): the covariates, with no need of an intercept. A data frame's column names are remembered.
            weights: (rows,): sampling weights, of which a common factor cancels.
        """
        with torch.no_grad():
            moments = fit_moments(*_training_rows(z, a, weights))
        with self._refitting():
            self._adopt(moments, column_names(a), column_names(z))
        warn_unless_converged(self.verdict, "The fit of a conditional covariance")
        return self

    def _adopt(self, moments: Moments, columns: list[str] | None, score_columns: list[str] | None) -> None:
        K = len(moments.pooled)
        coef = moments.marginal_coef
        bounds = moments.marginal_bounds
        hold(self, centre=moments.centre, pooled=moments.pooled)
        self.location = Clamped(coef[:K], bounds[:K], moments.reach, size=np.sqrt(moments.pooled.diagonal()))
        self.log_variance = freeze(Clamped(coef[K:], bounds[K:], moments.reach))
        self.stack = Clamped(moments.coef, moments.bounds, moments.reach)
        self.tests = moments.tests
        self.columns = columns
        self.score_columns = score_columns
        self._moments = moments

    @property
    def verdict(self) -> Verdict:
        """Whether the fit can be trusted."""
        self._require_fitted()
        return Verdict(self._moments.messages, [_TRAINED] if self._is_trained() else [])

    def _is_trained(self) -> bool:
        return not all(torch.equal(part.coef, part.fitted) for part in (self.location, self.stack))

    @property
    def is_conditional(self) -> bool:
        """Whether an opening test fired, or the model has been trained since. If not, the moments are the pooled."""
        self._require_fitted()
        return any(test.fired for test in self.tests) or self._is_trained()

    def covariates(self, a: ArrayLike) -> Tensor:
        """(..., P): `a` as a checked tensor, with a data frame's columns in the order of the fit."""
        self._require_fitted()
        return _points(a, "a", self.columns, len(self.centre), self.centre)

    def factor_priors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The mean and sd of the weak normal prior on the coefficients of L."""
        self._require_fitted()
        return {"stack.raw": self.stack.prior()}

    def _rows(self, a: ArrayLike, vectors: ArrayLike | None = None) -> tuple[torch.Size, Tensor, Tensor]:
        """The leading shape and, with that flattened, a − centre and the vectors."""
        require_aligned(z=vectors, a=a)
        rows = self.covariates(a) - self.centre
        K = len(self.pooled)
        v = rows.new_zeros(K) if vectors is None else _points(vectors, "z", self.score_columns, K, rows)
        try:
            shape = torch.broadcast_shapes(rows.shape[:-1], v.shape[:-1])
        except RuntimeError as error:
            raise InputError(f"The rows of a, {(*rows.shape,)}, do not match those of {(*v.shape,)}.") from error
        rows, v = (x.expand(*shape, -1).reshape(shape.numel(), x.shape[-1]) for x in (rows, v))
        return shape, rows, v

    def _log_scale(self, rows: Tensor) -> Tensor:
        return self.log_variance(rows, self.log_variance.fitted) / 2

    def _of_stack(self, name: str, rows: Tensor, coef: Tensor, *vectors: Tensor) -> Tensor:
        """One of the factor operators. The native ones take the bounds as constants, so they cannot always serve."""
        native, twin = _OPERATORS[name]
        bounds = self.stack.bounds(coef)
        if is_transforming() or (bounds.requires_grad and self._clamps(rows, coef)):
            return twin(rows, coef, bounds, *vectors)
        return native(rows, coef, bounds.detach(), *vectors)

    @torch.no_grad()
    def _clamps(self, rows: Tensor, coef: Tensor) -> bool:
        if not len(rows):
            return False
        least, most = self.stack.unclamped(rows, coef).aminmax(dim=0)
        lower, upper = self.stack.bounds(coef).unbind(1)
        return bool(((least < lower) | (most > upper)).any())

    def _factor(self, rows: Tensor, stack: Tensor) -> Tensor:
        return self._log_scale(rows).exp()[..., None] * self._of_stack("stack", rows, stack)

    def _log_prob(self, z: ArrayLike, a: ArrayLike) -> Tensor:
        shape, rows, scores = self._rows(a, z)
        log_scale = self._log_scale(rows)
        standard = (scores - self.location(rows, self.location.coef)) / log_scale.exp()
        return (self._of_stack("log_prob", rows, self.stack.coef, standard) - log_scale.sum(1)).reshape(shape)

    def mean(self, a: ArrayLike) -> Numbers:
        """(..., K): m, the scores' mean at the covariates `a`, (..., P)."""
        with _gradients_for(a):
            shape, rows, _ = self._rows(a)
            return in_kind_of(self.location(rows, self.location.coef).reshape(*shape, len(self.pooled)), a)

    def factor(self, a: ArrayLike) -> Numbers:
        """(..., K, K): the lower Cholesky factor of the covariance at `a`."""
        with _gradients_for(a):
            shape, rows, _ = self._rows(a)
            return in_kind_of(self._factor(rows, self.stack.coef).reshape(*shape, *self.pooled.shape), a)

    def covariance(self, a: ArrayLike) -> Numbers:
        """(..., K, K): Σ, the scores' covariance at `a`."""
        with _gradients_for(a):
            L = as_tensor(self.factor(self.covariates(a)), self.pooled)
            matrices = L @ L.mT
            if not any(test.fired for test in self.tests):  # then `pooled` itself, and not that through rounding
                is_as_fitted = (self.stack.coef == self.stack.fitted).all()
                matrices = torch.where(is_as_fitted, self.pooled + (matrices - matrices.detach()), matrices)
            return in_kind_of(matrices, a)

    forward = covariance

    def quadratic(self, r: ArrayLike, a: ArrayLike) -> Numbers:
        """rᵀΣ(a)r, the variance of rᵀz, for `r` of shape (..., K) and covariates `a`. Σ is not formed."""
        with _gradients_for(r, a):
            shape, rows, vectors = self._rows(a, r)
            values = self._of_stack("quadratic", rows, self.stack.coef, vectors * self._log_scale(rows).exp())
            return in_kind_of(values.reshape(shape), r, a)

    def log_prob(self, z: ArrayLike, a: ArrayLike) -> Numbers:
        """The Gaussian log density of each row of raw scores `z`, given its covariates `a`."""
        with _gradients_for(z, a):
            return in_kind_of(self._log_prob(z, a), z, a)

    def loss(self, z: ArrayLike, a: ArrayLike, weights: ArrayLike | None = None) -> Tensor:
        """The negative log likelihood at the held coefficients, for any torch optimiser. There is no penalty.

        `z`, `a` and `weights` are as for `fit`. Training frees every coefficient, whether or not its test fired.
        """
        log_probs = self._log_prob(z, a)
        return -log_probs.sum(-1) if weights is None else -log_probs @ self._counts(weights, log_probs.shape[-1])

    def _counts(self, weights: ArrayLike, rows: int) -> Tensor:
        return as_tensor(as_counts(_checked_weights(weights, rows)), self.pooled)

    def pyro_model(self, z: ArrayLike | None, a: ArrayLike, weights: ArrayLike | None = None) -> dict[str, Tensor]:
        """The fully Bayesian model, for Pyro's samplers and guides. It returns its sites' values.

        The sites are "location" and "stack", which have weak normal priors, and "z". The last is drawn under
        `Predictive`, or if `z` is None. `a`, which may be another site's value, and `weights` are as for `fit`.
        """
        require_aligned(z=z, a=a, weights=weights)
        rows = torch.atleast_2d(self.covariates(a)) - self.centre
        values = {}
        for name, part in (("location", self.location), ("stack", self.stack)):
            prior = dist.Normal(part.fitted, part.prior()[1] * part.unit)
            values[name] = shared_site(name, prior, part.fitted, part.unit * (2 / self._moments.rows**0.5))

        def moments(rows: Tensor, location: Tensor, stack: Tensor) -> tuple[Tensor, Tensor]:
            if rows.ndim > 2:
                return torch.vmap(moments)(rows, location, stack)
            return self.location(rows, location), self._factor(rows, stack)

        batch = torch.broadcast_shapes(rows.shape[:-2], *(value.shape[:-2] for value in values.values()))
        mean, L = moments(*(x.expand(*batch, -1, -1) for x in (rows, *values.values())))
        scores = None if z is None or is_predicting() else _points(z, "z", self.score_columns, len(self.pooled), mean)
        counts = None if weights is None else self._counts(weights, rows.shape[-2])
        distribution = dist.MultivariateNormal(mean, scale_tril=L, validate_args=False)
        return values | {"z": row_site("z", distribution, scores, counts)}

    def __repr__(self) -> str:
        if not self.is_fitted:
            return "ConditionalCovariance(not fitted)"
        fired = [f"{test.kind}{list(test.scores)}" for test in self.tests if test.fired]
        finding = f"{len(fired)} test(s) fired: {' '.join(fired[:12])}" if fired else "pooled"
        return f"ConditionalCovariance({len(self.pooled)} score(s), {finding}, {self.verdict})"

    def record(self) -> Record:
        self._require_fitted()
        return self._moments._asdict() | {
            "tests": [test._asdict() for test in self.tests],
            "columns": self.columns,
            "score_columns": self.score_columns,
            "held": {"location": self.location.coef, "stack": self.stack.coef},
        }

    def _restore(self, record: Record) -> None:
        record = record if "held" in record else _from_format_1(record)
        tests = [RaoTest(**test | {"scores": tuple(test["scores"])}) for test in record["tests"]]
        moments = Moments(*(record[name] for name in Moments._fields))._replace(tests=tests)
        self._adopt(moments, record["columns"], record["score_columns"])
        self.location.assign(record["held"]["location"])
        self.stack.assign(record["held"]["stack"])


_OPERATORS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "stack": (factors.factor_stack, factors.factor_stack_twin),
    "quadratic": (factors.factor_quadratic, factors.factor_quadratic_twin),
    "log_prob": (factors.factor_log_prob, factors.factor_log_prob_twin),
}


def _from_format_1(record: Record) -> Record:
    """It lacks the covariates' reach and the number of rows. Those only scale training and sampling, so guesses do."""
    slopes = abs(np.r_[record["marginal_coef"], record["coef"]][:, 1:])
    ranges = np.ptp(np.r_[record["marginal_bounds"], record["bounds"]], axis=1)[:, None]
    reach = np.divide(ranges, slopes, out=np.full(slopes.shape, np.inf), where=slopes > 0).min(0)
    return record | {
        "reach": np.where(np.isfinite(reach), reach, np.maximum(abs(record["centre"]), 1)),
        "rows": 1000.0,
        "messages": [] if record["converged"] else ["The search for a log variance stopped short."],
        "held": {"location": record["marginal_coef"][: len(record["pooled"])], "stack": record["coef"]},
    }


def _gradients_for(*arguments: object) -> AbstractContextManager[None]:
    """A result that is going to be NumPy needs no graph."""
    return torch.set_grad_enabled(torch.is_grad_enabled() and any(isinstance(value, Tensor) for value in arguments))


def _finite(values: ArrayLike, name: str) -> Tensor:
    tensor = real_tensor(values, name, ", with factors as indicator columns")
    if is_constant(tensor) and not (finite := tensor.isfinite()).all():
        row = int((~finite).flatten().nonzero()[0]) // max(1, tensor.shape[1:].numel())
        raise InputError(f"{name} is missing or infinite in row {row}. Drop or fill such rows.")
    return tensor


def _checked_weights(weights: ArrayLike, rows: int) -> np.ndarray:
    w = as_numpy(_finite(weights, "weights"))
    if w.shape != (rows,) or (w < 0).any() or not w.any():
        raise InputError(f"weights needs {rows} numbers that are not negative, and not all zero.")
    return w


def _training_rows(z: ArrayLike, a: ArrayLike, weights: ArrayLike | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those that have weight."""
    require_aligned(z=z, a=a, weights=weights)
    scores, covariates = (as_numpy(_finite(values, name)) for values, name in ((z, "z"), (a, "a")))
    scores, covariates = (x[:, None] if x.ndim == 1 else x for x in (scores, covariates))
    if scores.ndim != 2 or covariates.ndim != 2 or len(scores) != len(covariates) or not scores.size:
        raise InputError(
            f"Expected z of shape (rows, K) and a of shape (rows, P), got {scores.shape} and {covariates.shape}."
        )
    w = np.ones(len(scores)) if weights is None else _checked_weights(weights, len(scores))
    return (scores, covariates, w) if w.all() else (scores[w > 0], covariates[w > 0], w[w > 0])


def _points(values: ArrayLike, name: str, columns: list[str] | None, width: int, like: Tensor) -> Tensor:
    """(..., width). A data frame's columns are matched by name."""
    points = _finite(in_order(values, columns, name), name).to(like)
    points = points[..., None] if width == 1 and points.ndim < 2 else points
    if points.shape[-1:] != (width,):
        raise InputError(f"Expected {width} column(s), as {name} had in the fit, and got shape {tuple(points.shape)}.")
    return points
