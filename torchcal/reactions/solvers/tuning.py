"""Chooses the step, the matching radius, lmax and the reach, by comparison with a finer and longer grid."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.errors import AccuracyWarning, InputError
from torchcal.reactions.solvers.amplitudes import Observable
from torchcal.reactions.solvers.interaction import Interaction
from torchcal.reactions.solvers.long_range import MOST_FAR_WAVES
from torchcal.reactions.solvers.radial import Grid

LONGEST_RADIUS = 200.0  # fm
MOST_POINTS = 20_000
MOST_WAVES = 2_000
_SURVEY_RADIUS = 100.0  # fm, by which a nuclear potential must have died away
_SURVEY_STEP = 0.25  # fm
_MOST_REFINEMENTS = 16
_FARTHER = 1.3  # a step in the reach
_PATIENCE = 4  # refinements without progress, after which rounding or a kink must be what is left
_PROGRESS = 0.7  # the factor by which they must shrink the error
_UNRESOLVED = 0.3  # an error above this says nothing of progress
_BLAMED = 0.5  # the share of the target from which one cause of error is refined
_OUTLIERS = 0.12  # the share of probes that may be given up, if they would more than double the cost


class Settings(NamedTuple):
    """None is chosen automatically."""

    rtol: float = 1e-3
    step: float | None = None
    matching_radius: float | None = None
    lmax: int | None = None

    @property
    def given(self) -> dict[str, float]:
        """The sizes of the grid that the user has fixed."""
        return {name: value for name, value in self._asdict().items() if name != "rtol" and value is not None}


class _Attempt(NamedTuple):
    """An observable on one grid. Each tensor has a row for each probe."""

    observable: Observable
    solution: Tensor
    value: Tensor
    reference: Tensor  # the value on a finer, longer grid
    error: Tensor


def _has_stalled(errors: list[float]) -> bool:
    if len(errors) <= _PATIENCE or errors[-1] >= _UNRESOLVED:
        return False
    return min(errors[-_PATIENCE:]) > _PROGRESS * errors[-_PATIENCE - 1]


@dataclass(frozen=True)
class Tuner:
    """Finds the grid for an observable, which `build` makes on any grid."""

    interaction: Interaction
    build: Callable[[Grid], Observable]
    settings: Settings
    stacks: bool = True  # whether the observable follows from the S matrix of `interaction` alone
    coupling: Hashable = None  # if not: observables of one interaction and coupling have the same waves
    reach: float = 0.0  # a first guess of the grid's, if there is Coulomb excitation
    least_lmax: int = 0
    # For each parameter, a width beyond which no fit will end, however wide its prior. Grids are not made for more.
    plausible_widths: tuple[float, ...] = ()

    @torch.no_grad()
    def tune(self, probes: Sequence[Tensor], strict: bool) -> tuple[Observable, Tensor]:
        """An observable that meets the tolerance, and the probes at which it does.

        The first probe must be met. Under `strict` all must; otherwise a few in a prior's far tail may fail.
        """
        grid, usable = self._first_guess(probes, strict)
        values = [p[usable] for p in probes]
        fallback: _Attempt | None = None  # one that fails at a few outliers alone
        worst: list[float] = []
        for _ in range(_MOST_REFINEMENTS):
            attempt = self._attempt(grid, values)
            failed = attempt.error > self.target
            if not failed.any():
                fallback = None
                break
            worst.append(float(attempt.error.max()))
            if _has_stalled(worst):
                break
            if fallback is None and not strict and not failed[0] and failed.double().mean() <= _OUTLIERS:
                fallback = attempt
            better = self._improved(grid, *self._excesses(grid, attempt, values, failed))
            if better == grid or (fallback and better.points > 2 * fallback.observable.waves.grid.points):
                break
            grid = better
        chosen = fallback or attempt
        met = usable.clone()
        met[usable] = chosen.error <= self.settings.rtol
        if not met[0] or met.double().mean() < (1 if strict else 1 - 2 * _OUTLIERS):
            self._warn(chosen.observable.waves.grid, met, float(chosen.error.max()))
        return self._trimmed(chosen), met

    @property
    def target(self) -> float:
        """The error allowed at the probes, which leaves a margin for the points between them."""
        return self.settings.rtol / 2

    def _attempt(self, grid: Grid, values: Sequence[Tensor]) -> _Attempt:
        observable = self.build(grid)
        solution = observable.waves(values)
        reference = self.build(self._refined(grid))(values)
        value = observable.of(solution)
        if not (value[0].isfinite().all() or reference[0].isfinite().all()):
            raise InputError(
                f"{observable.quantity} for {self.interaction.workspace} is NaN or infinite. Check the arguments "
                "of the potentials, and any deformation or bound state."
            )
        return _Attempt(observable, solution, value, reference, observable.error(value, reference))

    def _excesses(self, grid: Grid, attempt: _Attempt, values: Sequence[Tensor], failed: Tensor) -> list[float]:
        """The errors at the `failed` probes that are due to the step, the matching radius and the reach."""
        finer = self._refined(grid)

        def lengthened(lmax: int) -> Tensor:
            return self.build(self._grid(grid.step, finer.matching_radius, lmax, finer.reach, obey=False))(values)

        longer = lengthened(finer.lmax)
        farther = self.build(grid._replace(reach=finer.reach))(values) if grid.reach else attempt.value
        # No radius makes up for a given lmax that is too low.
        wider = longer if self.settings.lmax is None else lengthened(grid.lmax)
        pairs = ((longer, attempt.reference), (farther, wider), (attempt.value, farther))
        return [float(attempt.observable.error(a, b)[failed].max()) / self.target for a, b in pairs]

    @torch.no_grad()
    def errors(self, observable: Observable, values: Sequence[Tensor]) -> Tensor:
        return observable.error(observable(values), self.build(self._refined(observable.waves.grid))(values))

    def _first_guess(self, probes: Sequence[Tensor], strict: bool) -> tuple[Grid, Tensor]:
        """A grid from the depth and range of the potentials, and the probes whose potential dies away."""
        workspace = self.interaction.workspace
        rtol = self.settings.rtol
        fixed_radius = self.settings.matching_radius
        k = workspace.kinematics.k
        strength = self.interaction.strength
        limit = max(_SURVEY_RADIUS, fixed_radius or 0)
        r = torch.arange(_SURVEY_STEP, limit + 10, _SURVEY_STEP, dtype=torch.float64)
        central, *spin_orbit = (u.abs() for u in self.interaction(r, probes))
        size = central + (spin_orbit[0] * (1 + k * r) if spin_orbit else 0)
        # Written with exp((r − R)/a), a potential overflows far beyond where it has vanished.
        overflowed = (size.isfinite() & (size < 1e-30)).cummax(1).values & ~size.isfinite()
        size = size.masked_fill(overflowed, 0)
        central = central.masked_fill(overflowed, 0)
        # The phase shift that the potential beyond each radius would add, in the Born approximation.
        tail = size.flip(1).cumsum(1).flip(1) * (strength * _SURVEY_STEP / (2 * max(k, 0.2)))
        radii = r[(tail > rtol / 10).sum(1).clamp(max=len(r) - 1)]
        finite = size.isfinite().all(1)
        if not (finite.all() if strict else finite[0]):
            raise InputError(
                f"The potential for {workspace} is NaN or infinite. Check its arguments, and for overflow at large r."
            )
        usable = finite & (radii <= limit)
        end = min(int((fixed_radius or limit) / _SURVEY_STEP), len(r) - 1)
        alive = tail[:, end] > max(0.01, rtol) if fixed_radius else ~usable
        if (alive := alive if strict else alive[:1]).any():
            remedy = "Raise matching_radius, or leave it out" if fixed_radius else "Check its radius and diffuseness"
            raise InputError(
                f"The potential for {workspace} has not died away at the matching radius: it is "
                f"{central[: len(alive)][alive, end].max():.2g} MeV at {fixed_radius or limit:g} fm. {remedy}. "
                "It must be the nuclear part alone, since the Coulomb potential is added for you."
            )
        usable[0] = True
        radius = max(
            float(radii[usable].max()), float(self.interaction.charge_radius(probes).nan_to_num().max()) + 1, 4.0
        )
        wave_number = math.sqrt(k**2 + strength * float(central[usable, 1:].max()))
        step = min(0.35, 0.62 / wave_number) * min(1.5, rtol / 1e-3) ** (1 / 6)
        return self._grid(step, radius, math.ceil(k * (fixed_radius or radius)) + 3, self.reach), usable

    def _grid(self, step: float, radius: float, lmax: int, reach: float, obey: bool = True) -> Grid:
        reach = reach and max(reach, 2 * radius)
        if obey:
            reach = 0.0 if self.settings.matching_radius else reach
            step = self.settings.step or step
            radius = self.settings.matching_radius or radius
            lmax = lmax if self.settings.lmax is None else self.settings.lmax
        lmax = max(lmax, self.least_lmax)
        points = max(4, math.ceil(radius / step - 1e-9))
        if obey and (points > MOST_POINTS or lmax > MOST_WAVES):
            raise InputError(
                f"{self.interaction.workspace} would need {points} radial points and lmax = {lmax}; the limits are "
                f"{MOST_POINTS} and {MOST_WAVES}. Check that energies and depths are in MeV and lengths in fm."
            )
        is_exact = obey and self.settings.matching_radius and not self.settings.step
        return Grid(radius / points if is_exact else step, points, lmax, reach)

    def _refined(self, grid: Grid) -> Grid:
        radius = max(grid.matching_radius + 3, 1.2 * grid.matching_radius)
        k = self.interaction.workspace.kinematics.k
        lmax = max(grid.lmax + 3, math.ceil(k * radius) + 4)
        return self._grid(grid.step / 2, radius, lmax, _FARTHER * (grid.reach or self.reach), obey=False)

    def _improved(self, grid: Grid, step_excess: float, cut_excess: float, reach_excess: float) -> Grid:
        """Each excess is an error in units of the target."""
        step = grid.step
        radius = grid.matching_radius
        lmax = grid.lmax
        # Two grids end a little apart, so a large error from their ends passes for one of the step.
        is_cut_first = (
            cut_excess > 30 * step_excess and not self.settings.matching_radius and self.settings.lmax is None
        )
        if step_excess > _BLAMED and not is_cut_first:
            step *= np.clip((_BLAMED / step_excess) ** (1 / 5), 0.5, 0.9)
        if cut_excess > _BLAMED and not self.settings.matching_radius:
            # A nuclear tail falls exponentially, and what Coulomb excitation leaves out only as a power.
            rate = 0.15 if grid.reach else 0.06
            growth = np.clip(rate * radius * math.log(2 * cut_excess), 0.7, 0.5 * radius)
            radius = radius + growth
            lmax = lmax + math.ceil(self.interaction.workspace.kinematics.k * growth)
        reach = grid.reach
        if reach_excess > _BLAMED:
            reach = min(_FARTHER * reach, MOST_FAR_WAVES / self.interaction.workspace.kinematics.k)
        if radius > LONGEST_RADIUS or radius / step > MOST_POINTS or lmax > MOST_WAVES:
            return grid
        return self._grid(float(step), float(radius), lmax, reach)

    def _trimmed(self, attempt: _Attempt) -> Observable:
        """Drops the highest partial waves for as long as they do not matter."""
        observable, solution, _, reference, error = attempt
        grid = observable.waves.grid
        l = torch.from_numpy(observable.waves.l)
        # Within a reach, a wave past lmax is not dropped but left to the Coulomb force.
        if self.settings.lmax is not None or grid.reach or self.least_lmax:
            return observable
        allowed = (1.1 * error).clamp(min=self.target)
        too_few = 0
        enough = grid.lmax
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            is_enough = (observable.error(observable.of(solution * (l <= middle)), reference) <= allowed).all()
            too_few, enough = (too_few, middle) if is_enough else (middle, enough)
        return observable if enough + 1 >= grid.lmax else self.build(grid._replace(lmax=enough + 1))

    def _warn(self, grid: Grid, met: Tensor, worst: float) -> None:
        given = [f"{name}={value}" for name, value in self.settings.given.items()]
        remedy = (
            f"{' and '.join(given)} may be too coarse: leave it out to have it chosen"
            if given
            else "Narrow the priors on the geometry, drop angles where the cross section is tiny, or raise rtol"
        )
        warnings.warn(
            f"The solver for {self.interaction.workspace} ({grid}) misses rtol={self.settings.rtol:g} at "
            f"{int((~met).sum())} of {len(met)} trial points, with errors up to {worst:.2g}. {remedy}.",
            AccuracyWarning,
            stacklevel=2,
        )
