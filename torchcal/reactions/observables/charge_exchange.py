"""(p,n) to the isobaric analog state, in the distorted-wave Born approximation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import Scalar, UserData
from torchcal.errors import InputError
from torchcal.parameters import Parameter
from torchcal.reactions.kinematics import BARN, HBARC, Kinematics, Reaction, Workspace, analog_channel, workspace_at
from torchcal.reactions.observables.model import CoulombRadius, GridOptions, OpticalModel, checked_angles, checked_grid
from torchcal.reactions.observables.predictor import ScatteringPredictor
from torchcal.reactions.solvers.amplitudes import Angular, Observable
from torchcal.reactions.solvers.coulomb import coulomb_phase
from torchcal.reactions.solvers.interaction import Arguments, Interaction, Potential, no_potential
from torchcal.reactions.solvers.radial import Grid, SphericalWaves
from torchcal.reactions.solvers.tables import Tables
from torchcal.reactions.solvers.tuning import Tuner


class ExchangeWorkspace(NamedTuple):
    """The proton on the target, and the neutron as if it were a beam on the residual nucleus."""

    reaction: Reaction
    kinematics: Kinematics
    exit: Workspace


class IsobaricAnalogPN(OpticalModel):
    """dσ/dΩ in b/sr, with the spin-flip term. x is the centre-of-mass angle; `meta` has "reaction", "Elab" and "ExIAS".

    The transition potential is √(N − Z)/(N − Z − 1) (U_p − U_n).

    Args:
        p_central, p_spin_orbit: The proton's potentials, as for `ElasticXS`.
        n_central, n_spin_orbit: The neutron's.
        args_from_params: `args_from_params(workspace, *values)` returns a tuple of arguments for each of the four.
            `workspace.exit` is the neutron's own workspace.
        params, coulomb_radius, rtol: As for `ElasticXS`.
        settings: Its `lmax`, `matching_radius` and `step`.

    Example:
        ```python
        def both(workspace):
            return *koning_delaroche.arguments(workspace), *koning_delaroche.arguments(workspace.exit)


        forms = (potentials.central, potentials.spin_orbit)
        model = IsobaricAnalogPN(*forms, *forms, both, [])
        ```
    """

    quantities = ("dXS/dA",)

    def __init__(
        self,
        p_central: Potential,
        p_spin_orbit: Potential | None,
        n_central: Potential,
        n_spin_orbit: Potential | None,
        args_from_params: Arguments,
        params: Iterable[Parameter],
        coulomb_radius: CoulombRadius = None,
        rtol: float = 1e-3,
        **settings: Unpack[GridOptions],
    ) -> None:
        super().__init__("dXS/dA", args_from_params, params, coulomb_radius, rtol=rtol, **settings)
        self.p_central = p_central
        self.p_spin_orbit = p_spin_orbit
        self.n_central = n_central
        self.n_spin_orbit = n_spin_orbit

    def bind(self, x: UserData, meta: Mapping[str, UserData] | None = None) -> ScatteringPredictor:
        meta = meta or {}
        if not isinstance(reaction := meta.get("reaction"), Reaction) or not {"Elab", "ExIAS"} <= meta.keys():
            raise InputError(
                'IsobaricAnalogPN needs meta={"reaction": tc.reactions.Reaction(...), "Elab": MeV, "ExIAS": MeV} '
                f"on the data set or in bind(); got {dict(meta)}."
            )
        entrance = workspace_at(reaction, meta["Elab"])
        workspace = ExchangeWorkspace(*entrance, analog_channel(reaction, meta["Elab"], meta["ExIAS"]))
        if reaction.target.N - reaction.target.Z == 1:
            raise InputError(f"{reaction.target} has N − Z = 1, for which U_p − U_n says nothing of the transition.")
        potentials = (self.p_central, self.p_spin_orbit, self.n_central, self.n_spin_orbit)
        has_spin = self.p_spin_orbit is not None or self.n_spin_orbit is not None
        proton, neutron = (
            Interaction(
                channel,
                central,
                no_potential if has_spin and spin_orbit is None else spin_orbit,
                _Half(self.arguments, workspace, potentials, first),
                self.radius_of_charge(channel),
            )
            for channel, central, spin_orbit, first in (
                (entrance, self.p_central, self.p_spin_orbit, 0),
                (workspace.exit, self.n_central, self.n_spin_orbit, 2),
            )
        )
        build = partial(_Exchange, checked_angles(checked_grid(x)), proton, neutron)
        return ScatteringPredictor(self.params, [Tuner(proton, build, self.settings, stacks=False)], self.networks())

    def __repr__(self) -> str:
        return f"IsobaricAnalogPN({', '.join(p.name for p in self.params)})"


@dataclass(frozen=True, eq=False)
class _Half:
    """One nucleon's share of the arguments."""

    args_from_params: Arguments
    workspace: ExchangeWorkspace
    potentials: Sequence[Potential | None]
    first: int

    def __call__(self, _: Workspace, *values: Tensor) -> list[Sequence[Scalar]]:
        given = self.args_from_params(self.workspace, *values)
        present = [i for i, potential in enumerate(self.potentials) if potential is not None]
        if not isinstance(given, tuple | list) or len(given) not in (4, len(present)):
            raise InputError(
                "args_from_params must return one tuple of arguments for each potential: "
                "(p_central_args, p_spin_orbit_args, n_central_args, n_spin_orbit_args)."
            )
        by_place = dict(zip(range(4) if len(given) == 4 else present, given, strict=True))
        return [by_place[i] if i in present else () for i in (self.first, self.first + 1)]


class _Overlaps(SphericalWaves):
    """∫ u_n (U_p − U_n) u_p dr in each channel, in place of S − 1."""

    def __init__(self, proton: Interaction, neutron: Interaction, grid: Grid) -> None:
        super().__init__(proton, grid)
        self.neutron = SphericalWaves(neutron, grid)
        self.work = 12 * grid.lmax * grid.points
        self.coupling = Tables(self.l_dot_sigma)

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        u_p, size_p, _, proton = self.distorted(values)
        u_n, size_n, _, neutron = self.neutron.distorted(values)
        differences = torch.stack([(p - n).to(u_p.dtype) for p, n in zip(proton, neutron, strict=True)], 1)
        (l_dot_sigma,) = self.coupling.like(u_p.real)
        central, *spin_orbit = (self.grid.step * differences[..., :-1] @ (u_p * u_n)).unbind(1)
        return size_p * size_n * (central + spin_orbit[0] * l_dot_sigma if spin_orbit else central)


class _Exchange(Angular):
    """dσ/dΩ = 4 μ_p μ_n (|A|² + |B|²) / ((ħc)⁴ k_p³ k_n), with each overlap carrying the proton's Coulomb phase."""

    def __init__(self, angles: np.ndarray, proton: Interaction, neutron: Interaction, grid: Grid) -> None:
        Observable.__init__(self, "dXS/dA", _Overlaps(proton, neutron, grid))
        reaction, p = proton.workspace
        n = neutron.workspace.kinematics
        excess = reaction.target.N - reaction.target.Z
        strength = math.sqrt(excess) / (excess - 1) * math.sqrt(4 * p.mu * n.mu / (p.k**3 * n.k)) / HBARC**2
        self.tabulate(angles, strength * np.exp(1j * coulomb_phase(grid.lmax, p.eta)), 0j * angles, BARN)
