"""Many observables, at different energies and on different targets, in a few solver calls."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from torchcal.reactions.observables.equations import equations_of
from torchcal.reactions.observables.readouts import Solved, consecutive, readouts
from torchcal.reactions.observables.systems import Values
from torchcal.reactions.solvers.amplitudes import Observable
from torchcal.reactions.solvers.interaction import Interaction
from torchcal.reactions.solvers.radial import Grid, SphericalWaves, matched
from torchcal.reactions.solvers.tables import Tables
from torchcal.reactions.solvers.tuning import Tuner

# Costs for a batch of a dozen rows, in units of one channel's step: a radius of the potentials, and a call's overhead.
_RADIUS_COST = 50
_CALL_COST = 60_000
# The same for potentials that a native operator fills in.
_USUAL_RADIUS_COST = 12
_USUAL_CALL_COST = 12_000
_LEAST_CALL_SHARE = 0.025  # of all the work, which bounds the number of calls however many solves there are


class Solve(NamedTuple):
    """One potential at one energy, on a grid that serves all the observables with these indices."""

    interaction: Interaction
    grid: Grid
    members: list[int]


def plan(tuners: Sequence[Tuner], grids: Sequence[Grid], owners: Sequence[Hashable]) -> list[list[Solve]]:
    """Solves in families, which call the same functions. Observables of equal `owners` have the same parameters."""
    families: dict[Hashable, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for i, (tuner, grid, owner) in enumerate(zip(tuners, grids, owners, strict=True)):
        interaction = tuner.interaction
        reaction, kinematics = interaction.workspace
        functions = tuple(map(key_of, (interaction.central, interaction.spin_orbit, interaction.args_from_params)))
        radius = key_of(interaction.coulomb_radius)
        is_given = bool(tuner.settings.given)  # and so must not be padded
        family: Hashable = (
            (owner, functions, callable(interaction.coulomb_radius) and radius),
            (reaction.projectile, reaction.relativistic, is_given and grid[1:]),
        )
        system = (reaction.target, reaction.masses, kinematics, radius, is_given and grid.step)
        if not tuner.stacks:
            family = i if tuner.coupling is None else (family, system, key_of(tuner.coupling))
        families[family][system].append(i)
    return [
        [Solve(tuners[same[0]].interaction, _finest([grids[i] for i in same]), same) for same in systems.values()]
        for systems in families.values()
    ]


def key_of(function: object) -> Hashable:
    try:
        hash(function)
    except TypeError:
        return id(function)
    return function


def _finest(grids: Sequence[Grid]) -> Grid:
    step = min(grid.step for grid in grids)
    points = math.ceil(max(grid.matching_radius for grid in grids) / step - 1e-9)
    return Grid(step, points, max(grid.lmax for grid in grids), max(grid.reach for grid in grids))


def _by_size(solves: list[Solve]) -> list[list[Solve]]:
    """The split that best trades padding against calls. Padding adds radii and partial waves, and keeps the step."""
    is_usual = solves[0].interaction.is_usual
    radius_cost = _USUAL_RADIUS_COST if is_usual else _RADIUS_COST
    call_cost = _USUAL_CALL_COST if is_usual else _CALL_COST
    solves = sorted(solves, key=lambda solve: solve.grid.points * (radius_cost + 2 * solve.grid.lmax))
    sizes = np.array([(solve.grid.points, solve.grid.lmax) for solve in solves])
    call_cost = max(call_cost, _LEAST_CALL_SHARE * sizes[:, 0] @ (radius_cost + 2 * sizes[:, 1]))
    best = np.zeros(len(solves) + 1)
    starts = [0]
    for end in range(1, len(solves) + 1):
        points, lmax = np.maximum.accumulate(sizes[end - 1 :: -1])[::-1].T
        costs = best[:end] + call_cost + np.arange(end, 0, -1) * points * (radius_cost + 2 * lmax)
        best[end] = costs.min()
        starts.append(int(costs.argmin()))
    groups = []
    end = len(solves)
    while end:
        points, lmax = sizes[starts[end] : end].max(0).tolist()
        groups.append([s._replace(grid=s.grid._replace(points=points, lmax=lmax)) for s in solves[starts[end] : end]])
        end = starts[end]
    return groups


class Part:
    """Some `observables`, by their indices. `columns` says where each lies in the result, which is (rows, size).

    Calling it takes the parameter values of each owner. `owners` has the owner of each observable of the problem.
    """

    observables: dict[int, Observable]
    columns: dict[int, np.ndarray]
    size: int

    def __call__(self, values: Sequence[Values]) -> Tensor:
        raise NotImplementedError


class Stack(Part):
    """All the spherical solves. `probes` has a few rows of values for each owner."""

    def __init__(
        self, families: Sequence[list[Solve]], tuners: Sequence[Tuner], owners: Sequence[int], probes: Sequence[Values]
    ) -> None:
        groups = list(map(_by_size, families))
        solves = [solve for family in groups for group in family for solve in group]
        self.observables = {i: tuners[i].build(solve.grid) for solve in solves for i in solve.members}
        self.owners = [owners[family[0].members[0]] for family in families]
        self.equations = [
            equations_of([list(map(self._waves, group)) for group in family], probes[owner])
            for family, owner in zip(groups, self.owners, strict=True)
        ]
        waves = list(map(self._waves, solves))
        self.radii = sum(w.grid.points for w in waves)
        self.matching = Tables(*np.concatenate([w.matching for w in waves], 1)[..., None])

        places = consecutive([len(w.l) for w in waves])
        starts = [own[0] for solve, own in zip(solves, places, strict=True) for _ in solve.members]
        indices = list(self.observables)
        self.readouts = []
        self.columns = {}
        self.size = 0
        for readout, served in readouts(list(self.observables.values()), starts):
            self.readouts.append(readout)
            self.columns |= {indices[n]: self.size + own for n, own in zip(served, readout.columns, strict=True)}
            self.size += readout.size

    def _waves(self, solve: Solve) -> SphericalWaves:
        return cast(SphericalWaves, self.observables[solve.members[0]].waves)

    def __call__(self, values: Sequence[Values]) -> Tensor:
        pairs = zip(self.equations, self.owners, strict=True)
        ratios = [ratio for equations, owner in pairs for ratio in equations(values[owner])]
        # A family without parameters has one row, and is solved in float64 on the CPU.
        like = next((own[0] for own in values if own), ratios[0].real[0, :, 0])
        ratios = [ratio.to(like.device, like.dtype.to_complex()).expand(-1, len(like), -1) for ratio in ratios]
        ratio = torch.cat([ratio.mT.flatten(0, 1) for ratio in ratios])
        matching = self.matching.like(like)
        solved = Solved(ratio, matching, matched(ratio, *matching))
        return torch.cat([readout(solved) for readout in self.readouts], 1)


class Shared(Part):
    """The observables of one solve, such as the levels of a rotor."""

    def __init__(self, observables: dict[int, Observable], owners: Sequence[int]) -> None:
        first = min(observables)
        self.observables = observables
        self.owner = owners[first]
        self.waves = observables[first].waves
        sizes = [observable.size for observable in observables.values()]
        self.size = sum(sizes)
        self.columns = dict(zip(observables, consecutive(sizes), strict=True))

    def __call__(self, values: Sequence[Values]) -> Tensor:
        solution = self.waves(values[self.owner])
        first, *others = (observable.of(solution) for observable in self.observables.values())
        return torch.cat([first, *others], 1) if others else first
