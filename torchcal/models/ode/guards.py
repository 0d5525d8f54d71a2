"""Whether a step passed a watched switch, and where. `switches` has the words."""

from collections.abc import Sequence
from typing import NamedTuple

from torchcal.sequential.expressions import INFINITY, Expr, is_finite, maximum, minimum, sqrt, where


class Guard(NamedTuple):
    """Its values at the two ends of a step, and its slopes there in units of the step."""

    start: Expr
    end: Expr
    start_slope: Expr
    end_slope: Expr

    def root(self) -> Expr:
        """The share of the step at which it falls through zero, by a parabola, given that it ends below."""
        start = maximum(self.start, 0)
        slope = where(is_finite(self.start_slope), self.start_slope, self.end - start)
        bend = self.end - start - slope
        spread = sqrt(slope * slope - 4 * bend * start)
        share = where(slope < 0, 2 * start / (spread - slope), (slope + spread) / (-2 * bend))
        return where(share <= 1, share, 0.5)

    def lowest(self) -> tuple[Expr, Expr]:
        """About the share of the step at which it turns to rise again, and whether it is negative there."""
        s = self.start_slope / (self.start_slope - self.end_slope)
        change = self.end - self.start
        cubic = (
            self.start
            + s * change
            + s * (1 - s) * ((1 - s) * (self.start_slope - change) - s * (self.end_slope - change))
        )
        return s, (self.start_slope < 0) & (self.end_slope > 0) & (cubic < 0)


def first_crossing(guards: Sequence[Guard]) -> tuple[Expr, Expr]:
    """The share of a step within which all guards hold, which is infinite if they do throughout.

    Also whether that is only a dip, which the end of the step does not show.
    """
    crossing = dip = INFINITY
    for guard in guards:
        crossing = minimum(crossing, where(guard.end < 0, guard.root(), INFINITY))
        share, dips = guard.lowest()
        dip = minimum(dip, where(dips & (guard.end >= 0), share, INFINITY))
    return minimum(crossing, dip), dip < crossing
