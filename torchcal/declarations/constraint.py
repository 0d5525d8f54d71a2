"""Comparisons under one covariance and one likelihood."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import UserData, as_numpy, call_on_data
from torchcal.declarations.comparison import Comparison
from torchcal.errors import InputError
from torchcal.internals import AnyModule
from torchcal.likelihoods import Gaussian, Likelihood
from torchcal.parameters import Parameter, unique
from torchcal.terms import Term


@dataclass(eq=False, init=False, repr=False)
class Constraint(nn.Module):
    """Points that may be correlated with each other. Different constraints are independent.

    Args:
        comparisons: The data sets, each with its model. Their points are joined in this order.
        terms: The parts of the covariance, which are added up.
        likelihood: By default `Gaussian()`.
        weight: Multiplies the log likelihood.
        statistical: Whether the covariance includes the data sets' `y_err`.
        masks: A boolean array for each comparison, true at the points that count. `masked` and `complement` set it.
        given: Likewise, the points that are conditioned on and not scored.

    Example:
        ```python
        both = tc.Constraint([first, second], [tc.terms.normalization(magnitude=0.03)])  # one calibration for the two
        ```
    """

    comparisons: Sequence[Comparison]
    terms: Sequence[Term]
    likelihood: Likelihood
    weight: float
    statistical: bool
    masks: Sequence[np.ndarray] | None
    given: Sequence[np.ndarray] | None

    def __init__(
        self,
        comparisons: Comparison | Iterable[Comparison],
        terms: Term | Iterable[Term] = (),
        likelihood: Likelihood | None = None,
        weight: float = 1.0,
        statistical: bool = True,
        masks: Sequence[ArrayLike] | None = None,
        given: Sequence[ArrayLike] | None = None,
    ) -> None:
        super().__init__()
        self.comparisons = _modules(comparisons, Comparison, "A Constraint's comparisons")
        self.terms = _modules(terms, Term, "A Constraint's terms")
        if not self.comparisons:
            raise InputError("A Constraint needs at least one Comparison.")
        if not isinstance(likelihood, Likelihood | None):
            raise InputError(f"likelihood= takes an instance such as tc.StudentT(), not {likelihood!r}.")
        if isinstance(weight, Parameter):
            raise InputError(
                "A weight cannot be a Parameter: a tempered likelihood is not normalised in its exponent. "
                "Choose it with tc.workflows.safe_bayes, or by held-out score."
            )
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"A Constraint's weight must be a finite number, 0 or more, not {weight!r}.")
        self.likelihood = Gaussian() if likelihood is None else likelihood
        self.weight = float(weight)
        self.statistical = bool(statistical)
        self.masks = self._checked(masks)
        self.given = self._checked(given)
        if (self.active & self.conditioned).any():
            raise InputError("A point cannot be both scored (masks=) and conditioned on (given=).")

    def _checked(self, masks: Sequence[ArrayLike] | None) -> tuple[np.ndarray, ...] | None:
        if masks is None:
            return None
        arrays = tuple(np.array(as_numpy(mask)) for mask in masks)
        sizes = [len(c) for c in self.comparisons]
        if [a.shape for a in arrays] != [(n,) for n in sizes] or any(a.dtype != bool for a in arrays):
            found = ", ".join(f"{a.dtype}{list(a.shape)}" for a in arrays[:5])
            raise InputError(
                f"Masks are a list of boolean arrays, one for each comparison, of lengths {sizes}; got {found}."
            )
        return arrays

    @property
    def params(self) -> list[Parameter]:
        """The parameters of its comparisons, terms and likelihood, each once."""
        return unique(*(c.params for c in self.comparisons), *(t.params for t in self.terms), self.likelihood.params)

    @property
    def y(self) -> Tensor:
        """All points, masked or not, in comparison space."""
        return torch.cat([comparison.y for comparison in self.comparisons])

    @property
    def active(self) -> np.ndarray:
        """True at the points of `y` that are scored."""
        return np.ones(len(self), dtype=bool) if self.masks is None else np.concatenate(self.masks)

    @property
    def conditioned(self) -> np.ndarray:
        """A mask of the points that the active ones are conditioned on."""
        return np.zeros(len(self), dtype=bool) if self.given is None else np.concatenate(self.given)

    def log_slopes(self) -> np.ndarray:
        """Each active point's log Jacobian, from the comparison space to the physical data."""
        slopes = np.concatenate([as_numpy(comparison.slope) for comparison in self.comparisons])
        return np.log(np.abs(np.where(self.likelihood.has_density(len(self)), slopes, 1.0)[self.active]))

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """The last axis of `values`, which runs over all points, cut into its comparisons."""
        return np.split(values, np.cumsum([len(c) for c in self.comparisons])[:-1], axis=-1)

    def masked(self, masks: Sequence[ArrayLike]) -> "Constraint":
        """Keeps, of the points now active, those where `masks` is true."""
        return replace(self, masks=self.split(self.active & np.concatenate(self._checked(masks) or ())))

    def masked_where(self, keep: Callable[[UserData], ArrayLike]) -> "Constraint":
        """Keeps, of the points now active, those where `keep(x)` is true."""
        return self.masked([call_on_data(keep, lambda to, c=c: to(c.read("x"))) for c in self.comparisons])  # type: ignore[misc]

    def complement(self, conditional: bool = True) -> "Constraint":
        """The points not now active, given those that are: its log likelihood is that of all less that of these.

        With `conditional=False` it is the other points alone. The complement of a complement is unconditional.
        """
        given = self.split(self.active) if conditional and self.given is None else None
        return replace(self, masks=self.split(~self.active), given=given)

    def given_others(self, keep: np.ndarray) -> "Constraint":
        """The active points where `keep`, an array like `y`, is true; given the other active ones."""
        given = self.conditioned | (self.active & ~keep)
        return replace(self, masks=self.split(self.active & keep), given=self.split(given))

    def __len__(self) -> int:
        return sum(map(len, self.comparisons))

    def __repr__(self) -> str:
        return f"Constraint({self.active.sum()} of {len(self)} points, {len(self.terms)} terms, {self.likelihood})"


def _modules(items: AnyModule | Iterable[AnyModule], kind: type[AnyModule], owner: str) -> Sequence[AnyModule]:
    return cast(Sequence[AnyModule], nn.ModuleList(listed(items, kind, owner)))


def as_constraints(items: Constraint | Comparison | Iterable[Constraint | Comparison]) -> list[Constraint]:
    """Each bare comparison becomes a constraint of its own, with all the errors that its data set reports."""
    given = list(items) if isinstance(items, Iterable) else [items]
    bare = listed([item for item in given if isinstance(item, Comparison)], Comparison, "A Problem's comparisons")
    wrapped = [Constraint(item, item.reported_terms()) if isinstance(item, Comparison) else item for item in given]
    constraints = listed(wrapped, Constraint, "A Problem's constraints")
    for comparison in bare:
        if sum(comparison in constraint.comparisons for constraint in constraints) > 1:
            raise InputError(f"{comparison} is listed both alone and in a Constraint, which would count it twice.")
    return constraints


def listed(items: AnyModule | Iterable[AnyModule], kind: type[AnyModule], owner: str) -> list[AnyModule]:
    """One `kind` or several, as a list with no repeats."""
    result = list(items) if isinstance(items, Iterable) else [items]
    for item in result:
        if not isinstance(item, kind):
            raise InputError(f"{owner} must each be a {kind.__name__}, not {type(item).__name__}.")
    if len(set(result)) < len(result):
        raise InputError(f"{owner} hold the same {kind.__name__} twice, which would count it twice. List it once.")
    return result
