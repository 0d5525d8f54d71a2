"""Volume integrals and radii, which data fix far better than they fix depths and geometry."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.arrays import Numbers
from torchcal.models import Predictor
from torchcal.parameters import Parameter
from torchcal.reactions.solvers.interaction import Interaction

_STEP = 0.04  # fm
_END = 40.0  # fm


class Moments(NamedTuple):
    """Of the central potential U: J = −4π ∫ U r² dr / (A_projectile A_target) in MeV fm³, and rms radii in fm."""

    J_real: Numbers
    J_imaginary: Numbers
    rms_real: Numbers
    rms_imaginary: Numbers


class MomentPredictor(Predictor):
    def __init__(self, params: Sequence[Parameter], interaction: Interaction) -> None:
        super().__init__(params)
        self.interaction = interaction

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        """The integrands are flat at both ends, so a plain sum converges quickly."""
        reaction = self.interaction.workspace.reaction
        r = _STEP * torch.arange(1.0, _END / _STEP, device=values[0].device if values else None)
        parts = torch.view_as_real(self.interaction(r, values)[0].to(r.dtype.to_complex())).mT
        second = parts @ r**2
        fourth = parts @ r**4
        J = -4 * torch.pi * _STEP * second / (reaction.projectile.A * reaction.target.A)
        # A part that vanishes has no radius, and its 0/0 must not reach the other gradients.
        rms = torch.where(second == 0, 1.0, fourth / torch.where(second == 0, 1.0, second)).sqrt()
        return torch.cat([J, rms.masked_fill(second == 0, torch.nan)], 1)
