"""The mean and covariance of several scores, as functions of covariates."""

from contextlib import AbstractContextManager
from typing import Self

import numpy as np
import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import Numbers, as_numpy, as_tensor, freeze, hold, in_kind_of
from torchcal.conditional.covariance.arguments import checked_points, checked_weights, training_rows
from torchcal.conditional.covariance.bends import Power, Powers
from torchcal.conditional.covariance.fit import Moments, RaoTest, fit_moments
from torchcal.conditional.covariance.predictors import Clamped
from torchcal.conditional.covariance.rao import as_counts
from torchcal.conditional.covariance.stack import CorrelationStack, Stack, lower_triangular
from torchcal.conditional.covariance.summary import findings
from torchcal.distributions import is_predicting
from torchcal.errors import InputError
from torchcal.formula.sites import row_site, shared_site
from torchcal.io.fitted import Fitted
from torchcal.io.frames import column_names, require_aligned
from torchcal.io.savable import Record
from torchcal.modes import making_constants
from torchcal.terms.rows import RowFactors
from torchcal.verdict import Verdict, warn_unless_converged

_TRAINED = "The coefficients have been trained since the fit, whose tests no longer describe them."


class ConditionalCovariance(Fitted, RowFactors):
    """The mean and the covariance of several scores z, as functions of covariates a.

    z | a has mean m(a) and covariance S R S: S(a) has the standard deviations, and R(a) is the correlation.

    R comes from a stack of modified Cholesky factors, in an order that the data set. m, log S² and the stack's
    couplings are each constant where no test says otherwise, then linear in a, and then polynomial. They are held to
    the range that they took on the training rows.

    Calling it gives `covariance`. Tensors in give tensors out, differentiable in them and in the coefficients of m
    (`location`), of S (`log_variance`) and of R (`stack`).

    Example:
        ```python
        c = ConditionalCovariance().fit(z, a)
        c.covariance([-0.5, 0.5])
        ```
    """

    KIND = "ConditionalCovariance"
    UNFITTED = "This {} is not fitted. Call .fit(z, a) first."
    centre: Tensor
    pooled: Tensor
    mixing: Tensor
    unmixing: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.tests: list[RaoTest] = []

    def fit(
        self, z: ArrayLike, a: ArrayLike, weights: ArrayLike | None = None, *, groups: ArrayLike | None = None
    ) -> Self:
        """Tests what moves, and fits that. It returns the model.

        Args:
            z: (rows, K): the scores.
            a: (rows, P): the covariates, with no need of an intercept. A data frame's column names are remembered.
            weights: (rows,): sampling weights, of which a common factor cancels.
            groups: (rows,): labels that mark related rows, so that what they share is not taken for a bend.
        """
        device = self._follow(z, a, weights)
        with making_constants():
            moments = fit_moments(*training_rows(z, a, weights, groups), device)
        with self._refitting():
            self._adopt(moments, column_names(a), column_names(z))
        warn_unless_converged(self.verdict, "The fit of a conditional covariance")
        return self

    def _adopt(self, moments: Moments, columns: list[str] | None, score_columns: list[str] | None) -> None:
        K = len(moments.pooled)
        coef = moments.marginal_coef
        bounds = moments.marginal_bounds
        hold(self, centre=moments.centre, pooled=moments.pooled)
        hold(self, mixing=moments.mixing, unmixing=np.linalg.inv(moments.mixing))
        self.powers = Powers(moments.powers)
        self.location = Clamped(coef[:K], bounds[:K], moments.reach, size=np.sqrt(moments.pooled.diagonal()))
        self.log_variance = Clamped(coef[K:], bounds[K:], moments.reach)
        if moments.order is None:  # format 1, whose stack carries variance too, and can make up for any S
            freeze(self.log_variance)
            self.stack = Stack(moments.coef, moments.bounds, moments.reach)
        else:
            self.stack = CorrelationStack(moments.coef, moments.bounds, moments.reach, moments.order)
        self.tests = moments.tests
        self.columns = columns
        self.score_columns = score_columns
        self._moments = moments

    @property
    def verdict(self) -> Verdict:
        """Whether the fit can be trusted."""
        self._require_fitted()
        return Verdict(self._moments.messages, [_TRAINED] if self._is_trained() else [])

    def _parts(self, *names: str) -> dict[str, Clamped]:
        """Those that have coefficients to learn. One score has no correlation."""
        parts = {"location": self.location, "log_variance": self.log_variance, "stack": self.stack}
        if self._moments.order is None:
            del parts["log_variance"]
        return {name: part for name, part in parts.items() if len(part.fitted) and name in (names or parts)}

    def _is_trained(self) -> bool:
        return not all(torch.equal(part.coef, part.fitted) for part in self._parts().values())

    def _moves(self) -> bool:
        return any(test.fired for test in self.tests) or bool(self._moments.powers)

    @property
    def is_conditional(self) -> bool:
        """Whether a test fired, or the model has been trained since. If not, the moments are the pooled."""
        self._require_fitted()
        return self._moves() or self._is_trained()

    @property
    def order(self) -> list[int]:
        """The scores' order in the stack: those whose correlations move least come first."""
        self._require_fitted()
        return list(self._moments.order or range(len(self.pooled)))

    def covariates(self, a: ArrayLike) -> Tensor:
        """(..., P): `a` as a checked tensor, with a data frame's columns in the order of the fit."""
        self._require_fitted()
        return checked_points(a, "a", self.columns, len(self.centre) - len(self._moments.powers), self.centre)

    def factor_priors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The mean and sd of the weak normal prior on the coefficients of the covariance."""
        self._require_fitted()
        return {f"{name}.raw": part.prior() for name, part in self._parts("log_variance", "stack").items()}

    def _columns(self, a: ArrayLike) -> Tensor:
        """Those in which the predictors are linear."""
        covariates = self.covariates(a)
        return self.powers(covariates) - self.centre

    def _rows(self, a: ArrayLike, vectors: ArrayLike | None = None) -> tuple[torch.Size, Tensor, Tensor]:
        """The leading shape and, with that flattened, the predictors' columns and the vectors."""
        require_aligned(z=vectors, a=a)
        rows = self._columns(a)
        K = len(self.pooled)
        v = rows.new_zeros(K) if vectors is None else checked_points(vectors, "z", self.score_columns, K, rows)
        try:
            shape = torch.broadcast_shapes(rows.shape[:-1], v.shape[:-1])
        except RuntimeError as error:
            raise InputError(f"The rows of a, {(*rows.shape,)}, do not match those of {(*v.shape,)}.") from error
        rows, v = (x.expand(*shape, -1).reshape(shape.numel(), x.shape[-1]) for x in (rows, v))
        return shape, rows, v

    def _mean(self, rows: Tensor, location: Tensor) -> Tensor:
        return self.location(rows, location) @ self.mixing.mT

    def _root(self, rows: Tensor, log_variance: Tensor, stack: Tensor) -> Tensor:
        """(rows, K, K): times its transpose, it is Σ."""
        root = (self.log_variance(rows, log_variance) / 2).exp()[..., None] * self.stack.root(rows, stack)
        return self.mixing @ root if self._is_collinear() else root

    def _is_collinear(self) -> bool:
        return bool(np.count_nonzero(self._moments.mixing) > len(self.pooled))

    def _triangular(self, root: Tensor) -> Tensor:
        is_triangular = self.order == sorted(self.order) and not self._is_collinear()
        return root if is_triangular else lower_triangular(root)

    def _log_prob(self, z: ArrayLike, a: ArrayLike) -> Tensor:
        shape, rows, scores = self._rows(a, z)
        log_scale = self.log_variance(rows, self.log_variance.coef) / 2
        standard = (scores @ self.unmixing.mT - self.location(rows, self.location.coef)) / log_scale.exp()
        return (self.stack.log_prob(rows, self.stack.coef, standard) - log_scale.sum(1)).reshape(shape)

    def mean(self, a: ArrayLike) -> Numbers:
        """(..., K): m, the scores' mean at the covariates `a`, (..., P)."""
        with _gradients_for(a):
            shape, rows, _ = self._rows(a)
            return in_kind_of(self._mean(rows, self.location.coef).reshape(*shape, len(self.pooled)), a)

    def factor(self, a: ArrayLike) -> Numbers:
        """(..., K, K): the lower Cholesky factor of the covariance at `a`."""
        with _gradients_for(a):
            shape, rows, _ = self._rows(a)
            L = self._triangular(self._root(rows, self.log_variance.coef, self.stack.coef))
            return in_kind_of(L.reshape(*shape, *self.pooled.shape), a)

    def covariance(self, a: ArrayLike) -> Numbers:
        """(..., K, K): Σ, the scores' covariance at `a`."""
        with _gradients_for(a):
            shape, rows, _ = self._rows(a)
            root = self._root(rows, self.log_variance.coef, self.stack.coef)
            matrices = (root @ root.mT).reshape(*shape, *self.pooled.shape)
            if not self._moves():  # then `pooled` itself, and not that through rounding
                is_as_fitted = torch.cat([part.coef == part.fitted for part in (self.log_variance, self.stack)]).all()
                matrices = torch.where(is_as_fitted, self.pooled + (matrices - matrices.detach()), matrices)
            return in_kind_of(matrices, a)

    forward = covariance

    def correlation(self, a: ArrayLike) -> Numbers:
        """(..., K, K): R, the scores' correlation matrix at `a`."""
        with _gradients_for(a):
            shape, rows, _ = self._rows(a)
            root = self._root(rows, self.log_variance.coef, self.stack.coef)
            unit = root / torch.linalg.vector_norm(root, dim=-1, keepdim=True)
            return in_kind_of((unit @ unit.mT).reshape(*shape, *self.pooled.shape), a)

    def quadratic(self, r: ArrayLike, a: ArrayLike) -> Numbers:
        """rᵀΣ(a)r, the variance of rᵀz, for `r` of shape (..., K) and covariates `a`. Σ is not formed."""
        with _gradients_for(r, a):
            shape, rows, vectors = self._rows(a, r)
            scaled = vectors @ self.mixing * (self.log_variance(rows, self.log_variance.coef) / 2).exp()
            return in_kind_of(self.stack.quadratic(rows, self.stack.coef, scaled).reshape(shape), r, a)

    def log_prob(self, z: ArrayLike, a: ArrayLike) -> Numbers:
        """The Gaussian log density of each row of raw scores `z`, given its covariates `a`."""
        with _gradients_for(z, a):
            return in_kind_of(self._log_prob(z, a), z, a)

    def loss(self, z: ArrayLike, a: ArrayLike, weights: ArrayLike | None = None) -> Tensor:
        """The negative log likelihood at the held coefficients, for any torch optimiser. There is no penalty.

        `z`, `a` and `weights` are as for `fit`. Training frees every coefficient, whether or not its test fired.
        """
        require_aligned(z=z, a=a, weights=weights)
        log_probs = self._log_prob(z, a)
        return -log_probs.sum(-1) if weights is None else -log_probs @ self._counts(weights, log_probs.shape[-1])

    def _counts(self, weights: ArrayLike, rows: int) -> Tensor:
        return as_tensor(as_counts(checked_weights(weights, rows)), self.pooled)

    def pyro_model(self, z: ArrayLike | None, a: ArrayLike, weights: ArrayLike | None = None) -> dict[str, Tensor]:
        """The fully Bayesian model, for Pyro's samplers and guides. It returns its sites' values.

        The sites are "location", "log_variance" and "stack", which have weak normal priors, and "z". The last is drawn
        under `Predictive`, or if `z` is None. `a`, which may be another site's value, and `weights` are as for `fit`.
        """
        require_aligned(z=z, a=a, weights=weights)
        rows = torch.atleast_2d(self._columns(a))
        values = {}
        for name, part in self._parts().items():
            prior = dist.Normal(part.fitted, part.prior()[1] * part.unit)
            values[name] = shared_site(name, prior, part.fitted, part.unit * (2 / self._moments.rows**0.5))

        def moments(rows: Tensor, drawn: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            if rows.ndim > 2:
                return torch.vmap(moments)(rows, drawn)
            root = self._root(
                rows, drawn.get("log_variance", self.log_variance.fitted), drawn.get("stack", self.stack.fitted)
            )
            return self._mean(rows, drawn["location"]), self._triangular(root)

        batch = torch.broadcast_shapes(rows.shape[:-2], *(value.shape[:-2] for value in values.values()))
        mean, L = moments(rows.expand(*batch, -1, -1), {name: x.expand(*batch, -1, -1) for name, x in values.items()})
        scores = (
            None if z is None or is_predicting() else checked_points(z, "z", self.score_columns, len(self.pooled), mean)
        )
        counts = None if weights is None else self._counts(weights, rows.shape[-2])
        distribution = dist.MultivariateNormal(mean, scale_tril=L, validate_args=False)
        return values | {"z": row_site("z", distribution, scores, counts)}

    @torch.no_grad()
    def summary(self) -> str:
        """The verdict, which moments move, and along which covariates they bend."""
        self._require_fitted()
        scores = self.score_columns or [f"z[{j}]" for j in range(len(self.pooled))]
        bent = [self.columns[j] if self.columns else f"a[{j}]" for j in dict.fromkeys(self.powers.columns)]
        steps = self.location.reach.diag()
        rows = torch.cat([steps, -steps, torch.zeros_like(self.centre)[None]])
        means = as_numpy(self._mean(rows, self.location.coef))
        roots = as_numpy(self._root(rows, self.log_variance.coef, self.stack.coef))
        return "\n".join([f"{len(scores)} score(s), {self.verdict}", *findings(means, roots, scores, bent)])

    def __repr__(self) -> str:
        state = "; ".join(self.summary().splitlines()) if self.is_fitted else "not fitted"
        return f"ConditionalCovariance({state})"

    def record(self) -> Record:
        self._require_fitted()
        return self._moments._asdict() | {
            "tests": [test._asdict() for test in self.tests],
            "powers": [power._asdict() for power in self._moments.powers],
            "columns": self.columns,
            "score_columns": self.score_columns,
            "held": {name: part.coef for name, part in self._parts().items()},
        }

    def _restore(self, record: Record) -> None:
        record = record if "held" in record else _from_format_1(record)
        if "order" not in record:  # the stack of format 1
            record = record | {"order": None, "powers": [], "mixing": np.eye(len(record["pooled"]))}
        tests = [RaoTest(**test | {"scores": tuple(test["scores"])}) for test in record["tests"]]
        powers = [Power(**power) for power in record["powers"]]
        moments = Moments(*(record[name] for name in Moments._fields))._replace(tests=tests, powers=powers)
        self._adopt(moments, record["columns"], record["score_columns"])
        for name, part in self._parts().items():
            part.assign(record["held"][name])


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
