"""Ties at the least or the greatest response, where a scale ends that has no bound."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from scipy.special import ndtri
from torch import Tensor

from torchcal.conditional.transformation.law import Law
from torchcal.conditional.transformation.recording import Recorded
from torchcal.conditional.transformation.response import Response, WideCell

_FEWEST_PILED = 5
_MISSING = 5.0  # rows that a tail should have had in one more cell. It has none with a chance of 0.7%
_LEFT_BEYOND = 1e-3  # rows that a normal tail would put beyond a wide cell
_ABOUT_RIGHT = 1.5  # rows expected beyond the last of a sample
_HARMLESS_EXCESS = 0.005  # of the rows


def _ends(response: Response, recorded: Recorded, counts: Tensor) -> Iterator[tuple[int, float]]:
    """The side and the value of each that is not at a bound. Among censored times, a pile is the end of follow-up."""
    y = recorded.y[counts > 0]
    for side, value in ((-1, float(y.min())), (1, float(y.max()))):
        if recorded.censored is None and value not in response.extremes:
            yield side, value


def with_wide_cells(response: Response, recorded: Recorded, counts: Tensor) -> Response:
    """Where the counts on a lattice end in a cliff. That is no bound: a new value may pass it, but seldom will."""
    if response.lattice is None:
        return response
    step = response.lattice.step
    rows = float(counts.sum())
    least, greatest = recorded.y.aminmax()
    edges = torch.stack([least + step / 2, greatest - step / 2])
    scores = torch.special.ndtri((recorded.y < edges[:, None]).to(counts) @ counts / rows)
    sd = float(response.warp(edges)[0].diff() / scores.diff())  # of a normal w with the same two end cells
    cells = []
    for side, value in _ends(response, recorded, counts):
        depth = ((value - recorded.y).abs() / step).round()
        last, second, third = (float(counts[depth == k].sum()) for k in range(3))
        inner, outer = response.warp(counts.new_tensor([-side, side]) * step / 2 + value)[0].tolist()
        may_be_bound = (side, value) == (-1, 0)
        if not may_be_bound and math.isfinite(outer) and _next_count(last, second + 0.5, third + 0.5) >= _MISSING:
            width = sd * float(ndtri(last / rows) - ndtri(_LEFT_BEYOND / rows))
            cells.append(WideCell(value, inner, outer, inner + side * max(width, abs(outer - inner))))
    # Widening a cell moves only what lies outside it, so the two do not interact.
    return replace(response, wide_cells=tuple(cells))


def _next_count(last: float, second: float, third: float) -> float:
    """In a tail that goes on falling as a normal one does, or as an exponential one if that is faster."""
    fall = last / second
    return last * min(1, fall * min(1, fall * third / second))


def smeared_piles(law: Law, response: Response, recorded: Recorded, counts: Tensor) -> list[str]:
    """A message for each pile of a continuous response, beyond which the fit expects too many rows."""
    messages = []
    rows = float(counts.sum())
    for side, value in _ends(response, recorded, counts):
        if response.lattice is not None or (recorded.y[counts > 0] == value).sum() < _FEWEST_PILED:
            continue
        z = law.score(response.edge(torch.full_like(recorded.y, value)))[0]
        expected = float(counts @ torch.special.ndtr(-side * z))
        if expected > max(_ABOUT_RIGHT, _HARMLESS_EXCESS * rows):
            lower, upper = response.support
            support = (value, upper) if side < 0 else (lower, value)
            messages.append(
                f"Values are piled up at {value:g}, and the fit puts {expected / rows:.1%} beyond that. If it is a "
                f"limit, give support={support}."
            )
    return messages
