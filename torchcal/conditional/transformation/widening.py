"""The predictive score g of a score z whose coefficients are uncertain.

If z is normal about its estimate with variance v, then P(Y ≤ y) = Φ(z / √(1 + v)). For a normal response that is
very nearly Student's t. But v moves with y, and far out the formula need not increase.
So it is taken at a few scores, the `NODES`, and joined by a rational quadratic spline (Gregory and Delbourgo, 1982),
which increases and has an inverse in closed form. Beyond the last node the tails are normal.
"""

from typing import NamedTuple

import torch
from torch import Tensor

NODES = (-3.0, -2.0, -1.0, 1.0, 2.0, 3.0)  # with 0, which stays where it is, they are one `unit` apart
_SIDE = len(NODES) // 2
_LEAST_STEP = 0.1  # of the one next to zero


class Widening(NamedTuple):
    """The heights and the slopes, in z / unit, are (..., rows, nodes). They include the node at zero."""

    unit: Tensor
    heights: Tensor
    slopes: Tensor

    @classmethod
    def of(cls, unit: Tensor, variances: Tensor) -> "Widening":
        """From v at the `NODES`, (..., rows, nodes)."""
        sizes = variances.new_tensor(NODES).abs() * unit[..., None] * (1 + variances).rsqrt()
        below = _increasing(sizes[..., :_SIDE].flip(-1)).flip(-1)
        heights = torch.cat([-below, torch.zeros_like(below[..., :1]), _increasing(sizes[..., _SIDE:])], -1)
        steps = heights.diff()
        inner = 2 / (1 / steps[..., :-1] + 1 / steps[..., 1:])
        return cls(unit, heights, torch.cat([-heights[..., :1] / _SIDE, inner, heights[..., -1:] / _SIDE], -1))

    def _piece(self, is_past: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Its first node and the height there, its step, and its two slopes. `is_past` is for the inner nodes."""
        index = is_past.sum(-1, keepdim=True)
        low, high, first, second = (
            values.expand(*index.shape[:-1], -1).gather(-1, index + end)[..., 0]
            for values in self[1:]
            for end in (0, 1)
        )
        return (index[..., 0] - _SIDE).to(low), low, high - low, first, second

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """g and dg/dz"""
        z = z / self.unit
        node, low, step, first, second = self._piece(z[..., None] > torch.arange(1 - _SIDE, _SIDE).to(z))
        t = (z - node).clamp(0, 1)
        mixed = t * (1 - t)
        divisor = step + (first + second - 2 * step) * mixed
        slope = step**2 * (second * t**2 + 2 * step * mixed + first * (1 - t) ** 2) / divisor**2
        return low + step * (step * t**2 + first * mixed) / divisor + slope * (z - node - t), slope / self.unit

    def inverse(self, g: Tensor) -> Tensor:
        node, low, step, first, second = self._piece(g[..., None] > self.heights[..., 1:-1])
        gain = torch.where(g < low, 0, torch.where(g - low > step, step, g - low))
        bend = gain * (first + second - 2 * step)
        linear = step * first - bend
        t = 2 * step * gain / (linear + (linear**2 + 4 * step * gain * (step * (step - first) + bend)).sqrt())
        return self.unit * (node + t + (g - low - gain) / torch.where(g < low, first, second))


def _increasing(sizes: Tensor) -> Tensor:
    """Along the last axis, outwards from zero."""
    found = [sizes[..., 0]]
    for size in sizes.unbind(-1)[1:]:
        found.append(torch.maximum(size, found[-1] + _LEAST_STEP * found[0]))
    return torch.stack(found, -1)
