"""Elastic scattering of 29 MeV alpha particles from calcium. README.md, beside this file, credits the data."""

from pathlib import Path

import numpy as np
from scipy import stats
from torch import Tensor

from torchcal import terms, transforms
from torchcal.declarations import Comparison, Constraint, Dataset
from torchcal.errors import InputError
from torchcal.parameters import Parameter
from torchcal.problem import Problem
from torchcal.reactions import ElasticXS, Reaction, Workspace, potentials


def measurement(target: int) -> Dataset:
    """The ratio to Rutherford for ⁴⁰Ca, ⁴⁴Ca or ⁴⁸Ca. It was read off a figure, and has no errors."""
    if target not in (40, 44, 48):
        raise InputError(f"There are data for the targets 40, 44 and 48, not {target!r}.")
    table = np.genfromtxt(Path(__file__).with_name("alpha_ca_ratio_ruth.csv"), dtype=None, delimiter=",", names=True)
    rows = table[table["target"] == f"Ca{target}"]
    # The file treats EXFOR's angles as laboratory ones, though they are already centre-of-mass. This undoes that.
    converted = np.deg2rad(rows["angle_cm_deg"])
    angles = np.arctan2(np.sin(converted), np.cos(converted) + 4 / target)
    meta = {"reaction": Reaction(target=(target, 20), projectile=(4, 2)), "Elab": 29.0}
    return Dataset(angles, rows["ratio_to_rutherford"], label=f"α + {target}Ca at 29 MeV", meta=meta)


def arguments(workspace: Workspace, V: Tensor, r: Tensor, a: Tensor, W: Tensor, rw: Tensor, aw: Tensor) -> tuple:
    """Those of the central potential, with each radius scaled by the target's size."""
    size = workspace.reaction.target.A ** (1 / 3)
    return ((V, r * size, a, W, rw * size, aw),)


def build(target: int = 44, cut_degrees: float = 90.0) -> Problem:
    """A Woods-Saxon potential fitted below the cut, in log space, with an inferred noise level."""
    # Depths about 50 MeV apart fit alike, each with one more node inside. The bounds on V pick one family.
    priors = {
        "V": (185, 15),
        "r": (1.4, 0.03),
        "a": (0.55, 0.05),
        "W": (25, 5),
        "rw": (1.4, 0.05),
        "aw": (0.5, 0.05),
    }
    bounds = {"V": (170, 230)}
    params = [Parameter(name, stats.norm(*prior), bounds.get(name, (0, None))) for name, prior in priors.items()]
    model = ElasticXS("dXS/dRuth", potentials.central, None, arguments, params, coulomb_radius=1.3 * target ** (1 / 3))
    comparison = Comparison(measurement(target), model, space=transforms.log)
    noise = terms.noise(Parameter("log_noise", stats.norm(np.log(0.2), 1)))
    constraint = Constraint([comparison], [noise], statistical=False)
    return Problem([constraint.masked_where(lambda angle: angle < np.deg2rad(cut_degrees))])
