"""Maps and conformational states from cryo-EM particles with known poses."""

from importlib.util import find_spec

if _missing := [name for name in ("mrcfile", "starfile") if find_spec(name) is None]:
    raise ModuleNotFoundError(f"Cryo-EM needs {' and '.join(_missing)}: pip install 'torchcal[cryoem]'", name="cryoem")

from torchcal.cryoem.files.latent import read_latent
from torchcal.cryoem.files.particles import Particles, read_particles
from torchcal.cryoem.maps import Map, reconstruct
from torchcal.cryoem.simulator import Imperfections, Simulation, simulate
from torchcal.cryoem.states.components import Components
from torchcal.cryoem.states.estimate import preimage
from torchcal.cryoem.states.model import StateModel
from torchcal.cryoem.states.populations import Populations
from torchcal.cryoem.states.result import States
from torchcal.cryoem.states.series import Trajectory, trajectory
from torchcal.cryoem.states.verdict import Verdict

__all__ = [
    "Components",
    "Imperfections",
    "Map",
    "Particles",
    "Populations",
    "Simulation",
    "StateModel",
    "States",
    "Trajectory",
    "Verdict",
    "preimage",
    "read_latent",
    "read_particles",
    "reconstruct",
    "simulate",
    "trajectory",
]
