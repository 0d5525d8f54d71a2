"""Checks a transformation model's arguments."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from torchcal.arrays import as_numpy
from torchcal.conditional.transformation.design import ACTS_ON, VARYING
from torchcal.conditional.transformation.response import Support, limits
from torchcal.errors import InputError
from torchcal.formula.expressions import columns_in
from torchcal.formula.parsing import Formula
from torchcal.io.savable import Record

AUTO = "auto"


@dataclass(frozen=True)
class Settings:
    varying: str
    knots: ArrayLike | None
    degree: int
    acts_on: str
    support: Support | None  # None is to be inferred
    resolution: float | None  # likewise, and 0 is none

    @property
    def is_pinned(self) -> bool:
        """Whether the chart is one of y itself: at the user's own knots, or too stiff to be anything else."""
        return (self.knots is not None and np.ndim(self.knots) > 0) or self.degree < 2

    def require_fits(self, formula: Formula) -> None:
        if self.varying not in VARYING:
            raise InputError(f"varying is one of {list(VARYING)}, not {self.varying!r}.")
        if self.acts_on not in (AUTO, *ACTS_ON):
            raise InputError(f"acts_on is one of {[AUTO, *ACTS_ON]}, not {self.acts_on!r}.")
        if self.acts_on == "response" and self.knots is not None and np.ndim(self.knots):
            raise InputError('With acts_on="response" the knots lie among the residuals. Give their number.')
        if self.acts_on == "hazard" and any(term.kind == "random" for term in formula.terms):
            raise InputError('re() needs acts_on="score" or "response", where a new group can be averaged over.')
        if formula.terms[0].variables:
            raise InputError("A transformation model needs its intercept. Remove the 0 or -1 from the formula.")
        covariates = [v.column for term in formula.terms for v in (*term.variables, term.by) if v]
        read = {column for name in (*covariates, *formula.offsets) for column in columns_in(name)}
        if read.issuperset(columns_in(formula.response)):
            raise InputError(f"The response {formula.response!r} cannot also be a covariate.")

    def record(self) -> Record:
        return {
            "varying": self.varying,
            "knots": None if self.knots is None else as_numpy(self.knots).tolist(),
            "degree": self.degree,
            "acts_on": self.acts_on,
            "support": AUTO if self.support is None else list(self.support),
            "resolution": AUTO if self.resolution is None else self.resolution,
        }


def read_support(support: Support | str | None) -> Support | None:
    if isinstance(support, str) and support == AUTO:
        return None
    if support is None or support is False:
        return None, None
    is_pair = isinstance(support, tuple | list | np.ndarray) and len(support) == 2
    if is_pair and all(end is None or isinstance(end, Real) for end in support):
        lower, upper = limits(support)  # type: ignore[arg-type]
        if lower < upper:
            return lower if math.isfinite(lower) else None, upper if math.isfinite(upper) else None
    raise InputError(f'support is "auto", None, or a lower and an upper bound such as (0, None), not {support!r}.')


def read_resolution(resolution: float | str | None) -> float | None:
    if resolution == AUTO:
        return None
    if resolution is None or (isinstance(resolution, Real) and 0 <= float(resolution) < math.inf):
        return float(resolution or 0)
    raise InputError(f'resolution is "auto", None, or the step between recorded values, not {resolution!r}.')
