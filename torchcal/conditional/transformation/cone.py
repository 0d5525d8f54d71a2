"""The coefficients for which h increases with y, whatever the covariates.

h′ is a positive mixture of the chart's shape coordinates, so it is enough that each of those is positive. A coordinate
is a constant plus one function for each moving term, and each function is least at one of its term's corners:

    constant + Σ over terms (least over corners) > 0.

That is not smooth in β. So extra unknowns, the slack, share the constant out among the terms, and each term plus its
share must be positive at each of its corners. These conditions are linear in [β, slack], and are the cone's faces.
"""

import torch
from torch import Tensor, nn

from torchcal.arrays import hold
from torchcal.conditional.transformation.design import ChartDesign

_FREE_SHARE = 0.1  # of its reference value, down to which a face follows the coefficients freely


class Cone(nn.Module):
    """`faces` · [β, slack] > 0. Coordinates are in units of those of a straight line with coefficient 1."""

    constant: Tensor  # (coordinates, size)
    faces: Tensor
    steepening: Tensor  # the change of [β, slack] that adds a straight line to h, and 1 to every face

    def __init__(self, design: ChartDesign) -> None:
        super().__init__()
        shapes = (design.mixing[1:] / design.mixing[1:, 1:2])[:, design.function]
        constant = shapes * (design.column == 0)
        at_corners = [corners[:, None, design.column] * shapes for corners in design.corners()]
        self.corner_counts = [len(values) for values in at_corners]
        self.slack_size = len(shapes) * max(len(at_corners) - 1, 0)

        # Each term but the first has slack of its own, and the first gets what they leave of the constant.
        pad = torch.nn.functional.pad
        own = pad(torch.eye(self.slack_size).to(shapes), (design.size, 0))
        own = own.reshape(-1, len(shapes), design.size + self.slack_size)
        shares = [pad(constant, (0, self.slack_size)) - own.sum(0), *own]
        faces = [pad(values, (0, self.slack_size)) + share for values, share in zip(at_corners, shares, strict=False)]
        hold(self, constant=constant, faces=torch.cat(faces).flatten(0, 1) if faces else constant)
        line = (torch.arange(design.size, device=shapes.device) == design.location.size).to(shapes)
        hold(self, steepening=max(len(at_corners), 1) * self.with_even_slack(line))

    def with_even_slack(self, coef: Tensor) -> Tensor:
        """[β, slack] with equal shares, which is inside the cone if β is that of a straight line."""
        terms = max(len(self.corner_counts), 1)
        return torch.cat([coef, (self.constant @ coef).repeat(terms - 1) / terms])

    def inside(self, coef: Tensor, reference: Tensor) -> Tensor:
        """Any [β, slack], made just steep enough to lie in the cone. `reference` has the faces of a point there.

        An optimiser knows nothing of the cone, and a wall would throw it far off. So a face that would fall below a
        small share of its reference approaches zero instead, along a hyperbola.
        """
        faces = self.faces @ coef
        floor = _FREE_SHARE * reference
        shortfall = (floor - faces).clamp(min=0)
        lift = shortfall.square() / (floor + shortfall)  # which leaves floor² / (floor + shortfall)
        return coef + lift.amax() * self.steepening

    def least(self, coef: Tensor) -> Tensor:
        """(..., coordinates): the least value of each, over all covariates."""
        at_faces = (coef @ self.faces[:, : coef.shape[-1]].mT).unflatten(-1, (-1, len(self.constant)))
        terms = at_faces.split(self.corner_counts or 1, -2)
        return torch.stack([term.amin(-2) for term in terms]).sum(0)
