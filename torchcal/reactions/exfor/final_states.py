"""The particle that leaves, and the level that it leaves behind."""

import re
from typing import NamedTuple

import numpy as np

from torchcal.reactions.exfor.reaction_code import ReactionCode
from torchcal.reactions.exfor.table import MEV, Table, Unusable
from torchcal.reactions.kinematics import NEUTRON, PROTON, Nucleus

LEVELS = ("E-LVL", "E-EXC", "Q-VAL")
_ANALOG = re.compile(r"\bIAS\b|analog", re.IGNORECASE)
_Q_ERROR = 0.1  # MeV, by which an old Q value may put a ground state below zero
_ANALOG_BELOW_ZERO = 0.05  # MeV, likewise, where the analog state is the ground state
_DISPLACEMENT_ERROR = 0.7  # MeV, by which the formula for the Coulomb displacement energy may miss


class FinalState(NamedTuple):
    ejectile: Nucleus
    residual: Nucleus
    levels: np.ndarray  # each row's excitation energy, in MeV

    def masses(self, level: float) -> tuple[float, float]:
        return self.ejectile.mass, self.residual.mass + level


def final_state(table: Table, what: ReactionCode) -> FinalState:
    if not what.is_to_a_level:
        return FinalState(what.projectile, what.target, np.zeros(table.size))
    if what.process == "N":
        return _analog_state(table, what)
    is_transfer = what.process == "P"
    ejectile = PROTON if is_transfer else what.projectile
    residual = Nucleus(what.target.A + is_transfer, what.target.Z)
    if not (heading := table.first_of(*LEVELS)):
        raise Unusable("no single level energy")
    if len(table.columns[heading]) > 1:
        raise Unusable("ambiguous: several levels that are not resolved")
    levels = table.read(heading, MEV)
    if heading == "Q-VAL":
        levels = _ground_Q(what, ejectile, residual) - levels if is_transfer else np.abs(levels)
    if (levels < -_Q_ERROR).any():
        raise Unusable(f"a level at {np.nanmin(levels):.2f} MeV")
    return FinalState(ejectile, residual, levels.clip(min=0))


def _ground_Q(what: ReactionCode, ejectile: Nucleus, residual: Nucleus) -> float:
    return what.projectile.mass + what.target.mass - ejectile.mass - residual.mass


def _analog_state(table: Table, what: ReactionCode) -> FinalState:
    A, Z = what.target
    heading = table.first_of(*LEVELS)
    texts = (item.text for item in table.under("REACTION", "EN-SEC", "LEVEL-PROP", "TITLE"))
    if not A or not heading or not ("IAS-NUMB" in table.columns or any(map(_ANALOG.search, texts))):
        raise Unusable("(p,n) to a level that is not marked as the analog state")
    if len(levels := np.unique(table.read(heading, MEV))) > 1:
        raise Unusable("ambiguous: (p,n) to several levels")
    residual = Nucleus(A, Z + 1)
    ground_Q = _ground_Q(what, NEUTRON, residual)
    ExIAS = float(ground_Q - levels[0] if heading == "Q-VAL" else levels[0])
    # −Q is the Coulomb displacement energy, which follows the charge and the radius closely.
    displacement = 1.444 * (Z + 0.5) / A ** (1 / 3) - 1.13
    if ExIAS < -_ANALOG_BELOW_ZERO or abs(ExIAS - ground_Q - displacement) > _DISPLACEMENT_ERROR:
        raise Unusable(f"(p,n) to a level at {ExIAS:.2f} MeV, which is not the analog of the ground state")
    return FinalState(NEUTRON, residual, np.full(table.size, max(ExIAS, 0.0)))
