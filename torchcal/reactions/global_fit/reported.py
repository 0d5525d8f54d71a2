"""A fit under the experiments' own errors alone, which holds only if the potential comes within them."""

from numpy.typing import ArrayLike
from scipy import stats

from torchcal.arrays import as_numpy
from torchcal.problem import Problem

_FALSE_ALARM = 1e-4
_MATERIAL_VARIANCE = 1.3  # times the reported one, at which a 95% interval covers 91%


class AsReported(Problem):
    """Its fit fails if it misses the data by more than their errors, as the intervals are then too narrow."""

    def verify(self, theta: ArrayLike) -> list[str]:
        complaints = super().verify(theta)
        chi2 = float(as_numpy(self.chi2(theta)).min())
        points = sum(int(constraint.active.sum()) for constraint in self.constraints)
        if chi2 > _MATERIAL_VARIANCE * points and stats.chi2.sf(chi2, points) < _FALSE_ALARM:
            complaints.append(
                f"The potential misses the data by more than their reported errors: χ² is {chi2:.4g} for {points} "
                'points, so the intervals are too narrow. Use errors="correlated", which allows for that.'
            )
        return complaints
