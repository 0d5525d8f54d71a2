"""What `compound=` may say, and the fitted compound part."""

import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy import stats
from scipy.special import eval_legendre
from torch import Tensor, nn

from torchcal.errors import AccuracyWarning, InputError
from torchcal.execution import Setup
from torchcal.models import Member
from torchcal.models.function import FunctionPredictor
from torchcal.parameters import Parameter
from torchcal.reactions.kinematics import Workspace
from torchcal.reactions.levels import Level, level_scheme

# Above this laboratory energy, in MeV, so many channels are open that a compound nucleus hardly ever decays to one.
COMPOUND_LIMIT = 10.0
_LEAST_GAP = 1.0  # MeV. The next level may well be this far above the last


class Fitted(NamedTuple):
    """σ (1 + b₂ P₂ + b₄ P₄)/4π, for one target at one energy."""

    sigma: Parameter
    b2: Parameter
    b4: Parameter


Compound = Sequence[Level] | Literal["fitted", False] | Fitted | None


def checked_compound(compound: Compound, takes_levels: bool) -> tuple[Level, ...] | Literal[False] | Fitted | None:
    if compound is None or compound is False or isinstance(compound, Fitted):
        return compound
    if isinstance(compound, str) and compound == "fitted":
        fitted = Fitted(
            Parameter("compound_sigma", stats.halfnorm(scale=1.5)),
            Parameter("compound_b2", stats.norm(0.5, 0.4), bounds=(-1, 2)),
            Parameter("compound_b4", stats.norm(0.1, 0.2), bounds=(-1, 2)),
        )
        for parameter in fitted:
            parameter.is_auto_named = True
        return fitted
    if not takes_levels or isinstance(compound, str | bool):
        raise InputError(f'compound= is {"a list of levels, " * takes_levels}"fitted" or False, not {compound!r}.')
    return level_scheme(compound, "compound")


def refusal(workspace: Workspace, takes_levels: bool) -> str:
    levels = "the target's levels as [tc.reactions.Level(0, 0, 1), ...] to compute it, " * takes_levels
    return (
        f"At low energies, as in {workspace}, measured scattering includes a compound part that an optical potential "
        f'does not give. Say what to do with compound=: {levels}"fitted" to fit it, or False if the data are already '
        "corrected for it."
    )


def check_completeness(levels: Sequence[Level], workspace: Workspace) -> None:
    """Levels only get denser, so a list that ends more than its last gap below the energy must lack some."""
    *others, last = sorted(level.energy for level in levels)
    if workspace.kinematics.Ecm > last + max(last - max(others, default=0.0), _LEAST_GAP):
        warnings.warn(
            f"The levels in compound= end at {last:g} MeV, far below {workspace}. Any that are missing would take flux "
            'from compound-elastic scattering. List them up to one above the energy, or use compound="fitted".',
            AccuracyWarning,
            stacklevel=2,
        )


class FittedPart(FunctionPredictor):
    """At the `angles`, or without them integrated. `system` names the target and the energy."""

    def __init__(self, fitted: Fitted, angles: np.ndarray | None, system: str) -> None:
        shapes = np.eye(1, 3) if angles is None else eval_legendre([0, 2, 4], np.cos(angles)[:, None]) / (4 * np.pi)
        super().__init__(_near_isotropic, fitted, shapes, {}, pointwise=False)
        self.system = system

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        systems: dict[Parameter, str] = {}
        for part, _, _ in members:
            if (other := systems.setdefault(part.params[0], part.system)) != part.system:
                raise InputError(
                    f'One compound="fitted" serves both {other} and {part.system}, whose compound parts differ. '
                    "Make a model for each, with the same params."
                )
        return super().stack(members, setup)


def _near_isotropic(shapes: Tensor, sigma: Tensor, b2: Tensor, b4: Tensor) -> Tensor:
    return sigma * (shapes @ torch.stack([torch.ones_like(b2), b2, b4]))
