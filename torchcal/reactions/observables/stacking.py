"""Many observables, at different energies and on different targets, in a few solver calls.

The radial operator works in units of the step, so its rows may differ in everything but their size.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from torchcal.errors import brief
from torchcal.ops import radial_ratio
from torchcal.reactions.kinematics import Kinematics, Nucleus, Workspace
from torchcal.reactions.solvers.amplitudes import Angular, Integral, Observable, of_amplitudes, of_balance
from torchcal.reactions.solvers.interaction import Interaction, first_of
from torchcal.reactions.solvers.radial import Grid, SphericalWaves, Tables, flux_balance, matched
from torchcal.reactions.solvers.tuning import Tuner

# Costs for a batch of a dozen rows, in units of one channel's step: a radius of the potentials, and a call's overhead.
_RADIUS_COST = 50
_CALL_COST = 60_000
_TILE_COST = 12  # of fetching an S matrix, in angles


class Solve(NamedTuple):
    """One potential at one energy, on a grid that serves all the observables with these indices."""

    interaction: Interaction
    grid: Grid
    members: list[int]


def plan(tuners: Sequence[Tuner], grids: Sequence[Grid], owners: Sequence[Hashable]) -> list[list[Solve]]:
    """Solves in groups of one size. Observables of equal `owners` have the same parameters."""
    families: dict[Hashable, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for i, (tuner, grid, owner) in enumerate(zip(tuners, grids, owners, strict=True)):
        interaction = tuner.interaction
        reaction, kinematics = interaction.workspace
        functions = tuple(map(key_of, (interaction.central, interaction.spin_orbit, interaction.args_from_params)))
        radius = key_of(interaction.coulomb_radius)
        is_given = any(setting is not None for setting in tuner.settings[1:])  # and so must not be padded
        family: Hashable = (
            (owner, functions, callable(interaction.coulomb_radius) and radius),
            (reaction.projectile, reaction.relativistic, is_given and grid[1:]),
        )
        system = (reaction.target, reaction.masses, kinematics, radius, is_given and grid.step)
        if not tuner.stacks:
            family = i if tuner.coupling is None else (family, system, key_of(tuner.coupling))
        families[family][system].append(i)
    return [
        group
        for systems in families.values()
        for group in _by_size(
            [Solve(tuners[same[0]].interaction, _finest([grids[i] for i in same]), same) for same in systems.values()]
        )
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
    solves = sorted(solves, key=lambda solve: solve.grid.points * (_RADIUS_COST + 2 * solve.grid.lmax))
    sizes = np.array([(solve.grid.points, solve.grid.lmax) for solve in solves])
    best = np.zeros(len(solves) + 1)
    starts = [0]
    for end in range(1, len(solves) + 1):
        points, lmax = np.maximum.accumulate(sizes[end - 1 :: -1])[::-1].T
        costs = best[:end] + _CALL_COST + np.arange(end, 0, -1) * points * (_RADIUS_COST + 2 * lmax)
        best[end] = costs.min()
        starts.append(int(costs.argmin()))
    groups = []
    end = len(solves)
    while end:
        points, lmax = sizes[starts[end] : end].max(0).tolist()
        groups.append([s._replace(grid=s.grid._replace(points=points, lmax=lmax)) for s in solves[starts[end] : end]])
        end = starts[end]
    return groups


class Stack:
    """Solves of one size, in one call. `columns` says where each observable lies in the result."""

    def __init__(self, solves: Sequence[Solve], tuners: Sequence[Tuner], probes: Sequence[Tensor]) -> None:
        self.observables = {i: tuners[i].build(solve.grid) for solve in solves for i in solve.members}
        waves = [cast(SphericalWaves, self.observables[solve.members[0]].waves) for solve in solves]
        r, free, table, *matching = (np.stack(arrays) for arrays in zip(*(w.tables.arrays for w in waves), strict=True))
        scale = np.array([w.scale for w in waves])[:, None, None]
        self.tables = Tables(r, scale, free[:, None], table[0], *(array[:, None] for array in matching))
        self.potentials = _Potentials([solve.interaction for solve in solves], torch.from_numpy(r), probes)

        kinds: dict[str, dict[int, int]] = defaultdict(dict)
        for row, solve in enumerate(solves):
            for i in solve.members:
                kinds[self.observables[i].quantity.replace("dRuth", "dA")][i] = row
        self.readouts: list[_Tiles | _Sums | _Each] = []
        self.columns: dict[int, np.ndarray] = {}
        self.size = 0
        for rows in kinds.values():
            observables: list[Any] = [self.observables[i] for i in rows]
            kind = {Angular: _Tiles, Integral: _Sums}.get(type(observables[0]), _Each)
            readout = cast(_Tiles | _Sums | _Each, kind(observables, [*rows.values()]))
            self.readouts.append(readout)
            self.columns |= {i: self.size + columns for i, columns in zip(rows, readout.columns, strict=True)}
            self.size += readout.size

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        r, scale, free, waves, *matching = self.tables.like(first_of(values))
        central, *spin_orbit = self.potentials(r, values)
        central = torch.addcmul(free, central, scale).to(free.dtype)
        coupling = (scale * spin_orbit[0]).to(free.dtype) if spin_orbit else torch.zeros_like(central)
        ratio = radial_ratio(central, coupling, waves)
        solved = _Solved(ratio, matching, matched(ratio, *matching))
        return torch.cat([readout(solved) for readout in self.readouts], 1)


class Shared:
    """Observables of one solve that is not spherical, such as the levels of a rotor. It serves as a `Stack` does."""

    def __init__(self, solve: Solve, tuners: Sequence[Tuner]) -> None:
        self.observables = {i: tuners[i].build(solve.grid) for i in solve.members}
        self.waves = self.observables[solve.members[0]].waves
        sizes = [observable.size for observable in self.observables.values()]
        self.size = sum(sizes)
        self.columns = dict(zip(solve.members, _consecutive(sizes), strict=True))

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        solution = self.waves(values)
        return torch.cat([observable.of(solution) for observable in self.observables.values()], 1)


def _consecutive(sizes: Sequence[int]) -> list[np.ndarray]:
    return np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])


class _Solved(NamedTuple):
    """Each tensor is (solves, rows, channels)."""

    ratio: Tensor
    matching: Sequence[Tensor]
    scattered: Tensor


class _Potentials:
    """(solves, rows, radii), from one call on a workspace of tensors if that gives what a loop gives."""

    def __init__(self, interactions: Sequence[Interaction], r: Tensor, probes: Sequence[Tensor]) -> None:
        self.interactions = interactions
        numbers = [(*w.reaction.target, *w.reaction.masses, *w.kinematics) for w in (i.workspace for i in interactions)]
        self.first = numbers[0]
        table = np.array(numbers, dtype=float)
        self.varying = np.flatnonzero(np.ptp(table, axis=0)).tolist()
        self.tables = Tables(table[:, self.varying])
        try:
            pairs = zip(self._mapped(r, probes), self._looped(r, probes), strict=True)
            agree = all(torch.allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=True) for a, b in pairs)
            self.obstacle = "" if agree else "one call for all gives other values"
        except Exception as error:  # it branches on the workspace, or hands it to math or NumPy
            self.obstacle = brief(error)
        self.call_count = len(interactions) if self.obstacle else 1

    def __call__(self, r: Tensor, values: Sequence[Tensor]) -> Sequence[Tensor]:
        return (self._looped if self.obstacle else self._mapped)(r, values)

    def _looped(self, r: Tensor, values: Sequence[Tensor]) -> Sequence[Tensor]:
        results = [_terms(interaction, radii, values) for interaction, radii in zip(self.interactions, r, strict=True)]
        return [torch.stack(potentials) for potentials in zip(*results, strict=True)]

    def _mapped(self, r: Tensor, values: Sequence[Tensor]) -> Sequence[Tensor]:
        def one(radii: Tensor, varying: Tensor) -> tuple[Tensor, ...]:
            numbers: dict[int, Any] = dict(enumerate(self.first)) | dict(zip(self.varying, varying, strict=True))
            A, Z, m, M, *kinematics = numbers.values()
            reaction = copy.copy(self.interactions[0].workspace.reaction)
            reaction.target = Nucleus(A, Z)
            reaction.masses = (m, M)
            workspace = Workspace(reaction, Kinematics(*kinematics))
            return _terms(replace(self.interactions[0], workspace=workspace), radii, values)

        return torch.func.vmap(one)(r, self.tables.like(r)[0])


def _terms(interaction: Interaction, r: Tensor, values: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """All that depends on the parameters."""
    central, *spin_orbit = interaction(r, values)
    return interaction.with_varying_coulomb(central, r, values), *spin_orbit


class _Tiles:
    """Angular observables of any lengths, cut into tiles of equal width for one batched product."""

    def __init__(self, observables: Sequence[Angular], solves: Sequence[int]) -> None:
        self.quantity = observables[0].quantity
        self.amplitudes = observables[0].amplitudes
        sizes = np.array([observable.size for observable in observables])
        width = min(range(4, 132, 4), key=lambda w: np.ceil(sizes / w).sum() * (w + _TILE_COST))
        counts = -(-sizes // width)
        tiles = []
        for observable, solve, size, count in zip(observables, solves, sizes, counts, strict=True):
            phase, basis, coulomb = observable.tables.arrays
            basis = basis.reshape(-1, self.amplitudes, size)
            coulomb = coulomb.reshape(2, 1, self.amplitudes, size)
            for angles in np.arange(count * width).clip(max=size - 1).reshape(count, width):
                tiles.append((solve, phase[None], basis[..., angles].reshape(len(basis), -1), coulomb[..., angles]))
        self.tables = Tables(*map(np.stack, zip(*tiles, strict=True)))
        self.columns = [
            start + np.arange(n) for start, n in zip(width * (counts.cumsum() - counts), sizes, strict=True)
        ]
        self.size = width * len(tiles)

    def __call__(self, solved: _Solved) -> Tensor:
        scattered = solved.scattered
        solves, phase, basis, coulomb = self.tables.like(scattered.real)
        sides = torch.view_as_real(scattered.index_select(0, solves) * phase).permute(0, 3, 1, 2).flatten(1, 2)
        parts = (sides @ basis).view(len(basis), 2, scattered.shape[1], *coulomb.shape[3:]) + coulomb
        return of_amplitudes(self.quantity, parts.transpose(0, 1)).transpose(0, 1).flatten(1)


class _Sums:
    def __init__(self, observables: Sequence[Observable], solves: Sequence[int]) -> None:
        self.quantity = observables[0].quantity
        self.size = len(observables)
        self.tables = Tables(solves, [observable.tables.arrays[0] for observable in observables])
        self.columns = list(np.arange(self.size)[:, None])

    def __call__(self, solved: _Solved) -> Tensor:
        solves, weights = self.tables.like(solved.ratio.real)
        balance = flux_balance(*(tensor.index_select(0, solves) for tensor in (solved.ratio, *solved.matching)))
        return of_balance(self.quantity, balance, weights[:, None]).mT


class _Each:
    """Observables that read their own S matrices."""

    def __init__(self, observables: Sequence[Observable], solves: Sequence[int]) -> None:
        self.pairs = list(zip(observables, solves, strict=True))
        self.size = sum(observable.size for observable in observables)
        self.columns = _consecutive([observable.size for observable in observables])

    def __call__(self, solved: _Solved) -> Tensor:
        return torch.cat([observable.of(solved.scattered[solve]) for observable, solve in self.pairs], 1)
