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
_SURVEY_RADIUS = 100.0
_SURVEY_STEP = 0.25
_FARTHER = 1.3  # a step in the reach
_PATIENCE = 4  # refinements without progress, after which rounding or a kink must be what is left
_OUTLIERS = 0.12  # the share of probes that may be given up, if they would more than double the cost


class Settings(NamedTuple):
    """None is chosen automatically."""

    rtol: float = 1e-3
    step: float | None = None
    matching_radius: float | None = None
    lmax: int | None = None


@dataclass(frozen=True)
class Tuner:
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
        target = self.settings.rtol / 2  # a margin for the points between the probes
        grid, usable = self._first_guess(probes, strict)
        values = [p[usable] for p in probes]
        fallback = None
        worst: list[float] = []
        for _ in range(16):
            observable = self.build(grid)
            finer = self._refined(grid)
            scattered = observable.waves(values)
            reference = self.build(finer)(values)
            value = observable.of(scattered)
            if not (value[0].isfinite().all() or reference[0].isfinite().all()):
                raise InputError(
                    f"{observable.quantity} for {self.interaction.workspace} is NaN or infinite. Check the arguments "
                    "of the potentials, and any deformation or bound state."
                )
            error = observable.error(value, reference)
            attempt = (observable, scattered, reference, error)
            failed = error > target
            if not failed.any():
                fallback = None
                break
            worst.append(float(error.max()))
            if len(worst) > _PATIENCE and min(worst[-_PATIENCE:]) > 0.7 * worst[-_PATIENCE - 1] and worst[-1] < 0.3:
                break
            if fallback is None and not strict and not failed[0] and failed.double().mean() <= _OUTLIERS:
                fallback = attempt
            longer = self.build(self._grid(grid.step, finer.matching_radius, finer.lmax, finer.reach, obey=False))(
                values
            )
            farther = self.build(grid._replace(reach=finer.reach))(values) if grid.reach else value
            # No radius makes up for a given lmax that is too low.
            wider = longer
            if self.settings.lmax is not None:
                wider = self.build(self._grid(grid.step, finer.matching_radius, grid.lmax, finer.reach, obey=False))(
                    values
                )
            pairs = ((longer, reference), (farther, wider), (value, farther))
            better = self._improved(grid, *(float(observable.error(a, b)[failed].max()) / target for a, b in pairs))
            if better == grid or (fallback and better.points > 2 * fallback[0].waves.grid.points):
                break
            grid = better
        observable, scattered, reference, error = fallback or attempt
        met = usable.clone()
        met[usable] = error <= self.settings.rtol
        if not met[0] or met.double().mean() < (1 if strict else 1 - 2 * _OUTLIERS):
            self._warn(observable.waves.grid, met, float(error.max()))
        return self._trimmed(observable, scattered, reference, error), met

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
        if step_excess > 0.5 and not is_cut_first:
            step *= np.clip((0.5 / step_excess) ** (1 / 5), 0.5, 0.9)
        if cut_excess > 0.5 and not self.settings.matching_radius:
            # A nuclear tail falls exponentially, and what Coulomb excitation leaves out only as a power.
            rate = 0.15 if grid.reach else 0.06
            growth = np.clip(rate * radius * math.log(2 * cut_excess), 0.7, 0.5 * radius)
            radius = radius + growth
            lmax = lmax + math.ceil(self.interaction.workspace.kinematics.k * growth)
        reach = grid.reach
        if reach_excess > 0.5:
            reach = min(_FARTHER * reach, MOST_FAR_WAVES / self.interaction.workspace.kinematics.k)
        if radius > LONGEST_RADIUS or radius / step > MOST_POINTS or lmax > MOST_WAVES:
            return grid
        return self._grid(float(step), float(radius), lmax, reach)

    def _trimmed(self, observable: Observable, scattered: Tensor, reference: Tensor, error: Tensor) -> Observable:
        """Drops the highest partial waves for as long as they do not matter."""
        grid = observable.waves.grid
        l = torch.from_numpy(observable.waves.l)
        # Within a reach, a wave past lmax is not dropped but left to the Coulomb force.
        if self.settings.lmax is not None or grid.reach or self.least_lmax:
            return observable
        allowed = (1.1 * error).clamp(min=self.settings.rtol / 2)
        too_few = 0
        enough = grid.lmax
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            is_enough = (observable.error(observable.of(scattered * (l <= middle)), reference) <= allowed).all()
            too_few, enough = (too_few, middle) if is_enough else (middle, enough)
        return observable if enough + 1 >= grid.lmax else self.build(grid._replace(lmax=enough + 1))

    def _warn(self, grid: Grid, met: Tensor, worst: float) -> None:
        given = [f"{name}={value}" for name, value in self.settings._asdict().items() if value is not None][1:]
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
