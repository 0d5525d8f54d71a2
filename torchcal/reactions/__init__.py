"""Nuclear reactions: a differentiable optical model. Energies are in MeV, lengths in fm and angles in radians."""

from torchcal.reactions import chapel_hill, dispersive, koning_delaroche, potentials, whitehead_lim_holt
from torchcal.reactions.chapel_hill import ChapelHill89
from torchcal.reactions.ensembles import Ensemble, load_ensemble
from torchcal.reactions.exfor import DuplicateDataWarning, read_exfor
from torchcal.reactions.kinematics import Kinematics, Reaction, Workspace, momentum_transfer, rutherford
from torchcal.reactions.koning_delaroche import KoningDelaroche
from torchcal.reactions.levels import Level, Orbital
from torchcal.reactions.measurement import Measurement, from_measurement
from torchcal.reactions.observables.charge_exchange import IsobaricAnalogPN
from torchcal.reactions.observables.elastic import ElasticXS
from torchcal.reactions.observables.inelastic import InelasticXS
from torchcal.reactions.observables.partial_waves import PartialWaves
from torchcal.reactions.observables.rotational import CoupledXS
from torchcal.reactions.observables.transfer import BoundState, TransferXS
from torchcal.reactions.solvers.coulomb import coulomb_phase, coulomb_waves
from torchcal.reactions.whitehead_lim_holt import WhiteheadLimHolt

__all__ = [
    "BoundState",
    "ChapelHill89",
    "CoupledXS",
    "DuplicateDataWarning",
    "ElasticXS",
    "Ensemble",
    "InelasticXS",
    "IsobaricAnalogPN",
    "Kinematics",
    "KoningDelaroche",
    "Level",
    "Measurement",
    "Orbital",
    "PartialWaves",
    "Reaction",
    "TransferXS",
    "WhiteheadLimHolt",
    "Workspace",
    "chapel_hill",
    "coulomb_phase",
    "coulomb_waves",
    "dispersive",
    "from_measurement",
    "koning_delaroche",
    "load_ensemble",
    "momentum_transfer",
    "potentials",
    "read_exfor",
    "rutherford",
    "whitehead_lim_holt",
]
