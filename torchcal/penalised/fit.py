"""Penalised regression on a given model matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from torch import Tensor

from torchcal.arrays import Array, Numbers, array_in_kind_of, as_numpy, beside, device_for_float64, in_kind_of
from torchcal.errors import InputError
from torchcal.io import Savable
from torchcal.io.frames import real_tensor, require_aligned
from torchcal.io.savable import Record
from torchcal.likelihoods import Likelihood
from torchcal.likelihoods.families import Family
from torchcal.likelihoods.named import named_family
from torchcal.penalised import selection
from torchcal.penalised.covariance import CoefficientCovariance
from torchcal.penalised.criterion import Criterion
from torchcal.penalised.penalties import Matrix, Penalty, entries_of, pools_of
from torchcal.penalised.uncertainty import Spread, widened
from torchcal.verdict import Judged, Verdict, warn_unless_converged


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Savable, Judged):
    """What `reml` returns.

    Args:
        score: The REML or Laplace score at `log_lambda`.
        scale: The variance of the noise.
        freedom: The residual degrees of freedom, n − edf, behind a Gaussian fit's scale.
        log_lambda: The smoothing parameters.
        gradient: Of the score in log λ, projected on the bounds.
        coef: The coefficients β.
        fitted: The mean of each row.
        edf: The effective degrees of freedom of each coefficient.
        local, root: The coefficients' posterior covariance, given λ, is `local + root rootᵀ`, with `local` sparse.
        unconditional: That covariance, in the same form, with the uncertainty of the chosen λ in it.
        selection_edf: The degrees of freedom that this uncertainty adds, for an information criterion.
        iterations: Of the search for λ.
        messages: Why the fit is not to be trusted. Empty if it is.
    """

    KIND = "smoothing.Fit"

    score: float
    scale: float
    freedom: float
    log_lambda: Array
    gradient: Array
    coef: Array
    fitted: Array
    edf: Array
    local: sparse.csr_array
    root: np.ndarray
    unconditional: CoefficientCovariance
    selection_edf: float
    iterations: int
    messages: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        """It has converged if the search ended at a minimum of the score."""
        return Verdict(self.messages)

    def covariance(self, unconditional: bool = False) -> CoefficientCovariance:
        """The coefficients' posterior covariance: given λ, or `unconditional` on it."""
        return self.unconditional if unconditional else CoefficientCovariance(self.local, self.root)

    def covariance_diagonal(self, unconditional: bool = False) -> np.ndarray:
        """The posterior variance of each coefficient: given λ, or `unconditional` on it."""
        return self.covariance(unconditional).diagonal()

    def variance(self, X: Matrix, unconditional: bool = False) -> Numbers:
        """The posterior variance of each entry of X β, for a model matrix `X` with the fit's columns.

        It is given λ, or `unconditional` on it, which is the one for intervals.
        """
        rows = _matrix(X)
        if rows.shape[1] != len(self.coef):
            raise InputError(f"X needs {len(self.coef)} columns, and has {rows.shape[1]}.")
        return in_kind_of(beside(torch.from_numpy(self.covariance(unconditional).of_matrix(rows)), X), X)

    def record(self) -> Record:
        covariances = self.covariance().record() | {"unconditional": self.unconditional.record()}
        return {each.name: getattr(self, each.name) for each in fields(self)} | covariances

    @classmethod
    def from_record(cls, record: Record) -> Self:
        # Format 1 has only the covariance given λ.
        unconditional = CoefficientCovariance.from_record(record.get("unconditional", record))
        covariances = {"local": CoefficientCovariance.from_record(record).local, "unconditional": unconditional}
        arguments: Record = {"selection_edf": 0.0} | record | covariances
        return cls(**arguments)

    def __repr__(self) -> str:
        return (
            f"Fit(score={self.score:.4f}, edf={float(self.edf.sum()):.2f}, {len(self.log_lambda)} smoothing "
            f"parameter(s), {self.iterations} iterations, {self.verdict})"
        )


def reml(
    X: Matrix | Sequence[Matrix],
    y: ArrayLike | None,
    penalties: Sequence[Penalty],
    family: str | Likelihood | Family = "gaussian",
    link: str | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    log_lambda: ArrayLike | None = None,
    select: bool = True,
    *,
    coef: ArrayLike | None = None,
    max_iterations: int = 1000,
    progress: bool = True,
    name: Callable[[int], str] = "column {} of X".format,
) -> Fit:
    """Minimises deviance + Σ λⱼ βᵀSⱼβ, with the λ that minimise the REML or Laplace score.

    It runs on the device of its tensors.

    Args:
        X: (rows, columns), dense or scipy.sparse. Under a `Family` it may be a list, with one for each linear
            predictor.
        y: (rows,), or None under a `Family`, which holds its own data.
        penalties: The Sⱼ, as `Penalty`s.
        family: "gaussian", "binomial" or "poisson"; one of those likelihoods, such as `tc.Poisson()`; or a `Family`.
        link: By default the family's canonical one.
        weights: (rows,): prior weights. For a binomial proportion they are the numbers of trials.
        offset: (rows,): added to X β.
        log_lambda: Where the search starts or, without `select`, the values to use.
        select: Whether to search for λ.
        coef: Where the coefficients start.
        max_iterations: A search that needs more has not converged.
        progress: Whether to show a progress bar.
        name: `name(column)` describes a column in messages.

    Returns:
        The coefficients with their covariance, the smoothing parameters, and a verdict.

    Example:
        ```python
        ridge = reml(X, y, [Penalty(np.eye(X.shape[1] - 1), start=1)])  # on all columns but the first
        ridge.coef, ridge.variance(X, unconditional=True)
        ```
    """
    require_aligned(X=X, y=y, weights=weights, offset=offset)
    several = isinstance(family, Family) and isinstance(X, list | tuple) and all(np.ndim(part) == 2 for part in X)
    parts = cast(Sequence[Matrix], X if several else [X])
    matrices = [_matrix(part) for part in parts]
    if len({matrix.shape for matrix in matrices}) != 1 or 0 in matrices[0].shape:
        raise InputError(f"X needs rows and columns, alike for each predictor; it has {[m.shape for m in matrices]}.")
    n, p = matrices[0].shape
    device = device_for_float64(*parts, y, weights, offset)
    if not isinstance(family, Family):
        if y is None:
            raise InputError("y is None. Only a Family, which holds its own data, goes without it.")
        weights = None if weights is None else _vector(weights, "weights", (n,)).to(device)
        family = named_family(family, link, _vector(y, "y", (n,)).to(device), weights)
    elif y is not None or weights is not None or link is not None:
        raise InputError("A Family holds its own data. Pass y=None, and no weights or link.")
    shift = _vector(0.0 if offset is None else offset, "offset", (n, len(matrices)) if several else (n,)).reshape(n, -1)
    if log_lambda is None and not select and len(penalties):
        raise InputError("select=False needs the smoothing parameters. Give log_lambda=.")

    with torch.no_grad():
        start = None if coef is None else _vector(coef, "coef", (p,)).numpy()
        penalties = [penalties] if isinstance(penalties, Penalty) else penalties
        criterion = Criterion(matrices, entries_of(penalties, p), family, shift.to(device), start, name)
        chosen = search(criterion.pooled(pools_of(penalties)), log_lambda, select, max_iterations, progress)
        fit = reported(chosen, (*parts, y), is_estimated=select)
    warn_unless_converged(fit.verdict, "The smoothing fit")
    return fit


def search(
    criterion: Criterion, log_lambda: ArrayLike | None, select: bool, max_iterations: int = 1000, progress: bool = False
) -> selection.Selection:
    """`log_lambda` is where the search starts or, without `select`, the values to use."""
    balance = criterion.balance
    start = balance if log_lambda is None else _vector(log_lambda, "log_lambda", (len(balance),))
    point = criterion.at(start.to(balance))
    if log_lambda is not None:
        point = selection.with_estimated_pools(point)
    if select:
        return selection.choose(point, max_iterations, progress)
    return selection.Selection(point, point.gradient, 0, [])


def reported(
    chosen: selection.Selection, inputs: tuple[object, ...] = (), *, is_estimated: bool = True, integrates: bool = True
) -> Fit:
    """The fit in the columns of X. A λ that `is_estimated` has an uncertainty, and one that was given has none."""
    point = chosen.point
    design = point.design
    family = point.criterion.family
    Q = point.criterion.rotation
    factor = point.criterion.reporting_factor(point)
    S = point.penalties.added_to(factor.matrix.zeros(), point.lam)
    shrinkage = design.unpacked(factor.inverse.blocks @ S.blocks, factor.inverse.corner @ S.corner)
    arrays = {
        "log_lambda": point.rho,
        "gradient": chosen.gradient,
        "coef": torch.from_numpy(Q @ design.by_column(point.coef)),
        "fitted": family.mean(point.eta),
        "edf": torch.from_numpy(1 - ((Q @ shrinkage) * Q).sum(1)),
    }

    def covariance(spread: Spread) -> CoefficientCovariance:
        local = Q @ design.unpacked(spread.blocks, torch.zeros_like(S.corner)) @ Q.T
        return CoefficientCovariance(local, Q @ design.by_column(spread.root)).scaled(point.scale)

    narrow = Spread(factor.block_inverse, factor.root())
    wide = widened(point, factor, integrates) if is_estimated and len(point.rho) else narrow
    information = point.penalties.added_to(factor.matrix, -point.lam)
    conditional = covariance(narrow)
    return Fit(
        score=point.score,
        scale=point.scale,
        freedom=float(family.observed_rows(point.eta) - arrays["edf"].sum()),
        local=conditional.local,
        root=conditional.root,
        unconditional=conditional if wide is narrow else covariance(wide),
        selection_edf=wide.trace_with(information) - narrow.trace_with(information),
        iterations=chosen.iterations,
        messages=chosen.messages,
        **{name: array_in_kind_of(beside(values, *inputs), *inputs) for name, values in arrays.items()},
    )


def _matrix(X: Matrix) -> sparse.csr_array:
    entries = X if sparse.issparse(X) else _numbers(X, "X")
    if np.ndim(entries) != 2:
        raise InputError(f"X must be a matrix of rows by columns, and has shape {np.shape(entries)}.")
    matrix = sparse.csr_array(entries, dtype=float)
    if not matrix.has_canonical_format or not matrix.data.all():
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    if (bad := np.flatnonzero(~np.isfinite(matrix.data))).size:
        row = np.searchsorted(matrix.indptr, bad[0], side="right") - 1
        raise InputError(
            f"X is missing or infinite in row {row}, column {matrix.indices[bad[0]]}. Drop or fill such rows."
        )
    return matrix


def _numbers(values: ArrayLike, name: str) -> np.ndarray:
    return as_numpy(real_tensor(values.cpu() if isinstance(values, Tensor) else values, name))


def _vector(values: ArrayLike, name: str, shape: tuple[int, ...]) -> Tensor:
    array = _numbers(values, name)
    if array.shape not in ((), shape):
        raise InputError(f"{name} must have shape {shape}, and has {array.shape}.")
    array = np.full(shape, array)
    if (bad := np.argwhere(~np.isfinite(array))).size:
        raise InputError(f"{name} is missing or infinite in {len(bad)} place(s), the first at index {bad[0, 0]}.")
    return torch.from_numpy(array)
