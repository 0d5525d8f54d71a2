"""Windows of several widths around targets, and the choice among them."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.errors import InputError

MODES = ("linear", "constant")
_FEWEST = 125  # points in the narrowest window
_RUNGS = 7  # each of which costs a fit
_WIDEST = 0.75  # of the points. A window of more would differ little from that of all


def require_mode(mode: str) -> None:
    if mode not in MODES:
        raise InputError(f"The mode is one of {MODES}, not {mode!r}.")


class Windows(NamedTuple):
    """Epanechnikov windows, of shape (bands, windows). Each band may see its own version of the latent."""

    targets: Tensor  # (windows, d)
    radius: Tensor
    spread: Tensor  # of the points inside, which makes a ridge on the slopes free of units

    def tables(self, latent: Tensor, linear: bool) -> tuple[Tensor, Tensor]:
        """w g and the packed w g gᵀ, with g = [1, z − target], for a latent of shape (n, bands, d)."""
        offset = latent[:, :, None] - self.targets
        weight = _weight(offset.square().sum(-1), self.radius)[..., None]
        if not linear:
            return weight, weight
        g = torch.cat([torch.ones_like(weight), offset / self.spread[..., None]], -1)
        data = weight * g
        return data, torch.cat([data[..., q, None] * g[..., : q + 1] for q in range(g.shape[-1])], -1)


def ladder(latent: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The radii and spreads, (bands, targets, rungs), of windows that hold 125, 250, 500, ... points, and then all.

    A window depends on its own target and the points inside it alone.
    """
    counts = [count for power in range(40) if (count := _FEWEST * 2**power) < _WIDEST * len(latent)][1 - _RUNGS :]
    radii, spreads = latent.new_empty(2, latent.shape[1], len(targets), len(counts) + 1)
    for band, z in enumerate(latent.unbind(1)):
        for state, target in enumerate(targets):
            squares, order = (z - target).square().sum(1).sort()
            # The margin gives tied points a weight.
            radius = torch.cat([1.05 * squares[[n - 1 for n in counts]].sqrt(), 2 * squares[-1:].sqrt()]).clamp(1e-100)
            weight = _weight(squares, radius[:, None])
            weight /= weight.sum(1, keepdim=True)
            variance = weight @ squares - (weight @ (z[order] - target)).square().sum(1)
            radii[band, state] = radius
            spreads[band, state] = torch.maximum(variance.relu().sqrt(), 1e-3 * radius)
    return radii, spreads


def widening_path(risk: Tensor) -> Tensor:
    """The rung for each shell with the least total `risk` (shells, rungs), among paths that never narrow."""
    totals = [risk[0]]
    for row in risk[1:]:
        totals.append(row + totals[-1].cummin(0).values)
    path = [risk.shape[1] - 1]
    for total in reversed(totals):
        path.append(int(total[: path[-1] + 1].argmin()))
    return torch.tensor(path[:0:-1])


def _weight(squares: Tensor, radius: Tensor) -> Tensor:
    return (1 - squares / radius**2).relu()
