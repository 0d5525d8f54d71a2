"""Chooses the step, the matching radius and lmax, by comparison with a finer and longer grid."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchcal.errors import AccuracyWarning, InputError
from torchcal.reactions.solvers.amplitudes import Observable
from torchcal.reactions.solvers.radial import Grid, Interaction

LONGEST_RADIUS = 200.0  # fm
MOST_POINTS = 20_000
MOST_WAVES = 2_000
_SURVEY_RADIUS = 100.0
_SURVEY_STEP = 0.25
_OUTLIERS = 0.12  # the share of probes that may be given up, if they would more than double the cost


class Settings(NamedTuple):
    """None is chosen automatically."""

    rtol: float
    step: float | None
    matching_radius: float | None
    lmax: int | None


@dataclass(frozen=True)
class Tuner:
    interaction: Interaction
    build: Callable[[Grid], Observable]
    settings: Settings
    stacks: bool = True  # whether the observable follows from the S matrix of `interaction` alone

    @torch.no_grad()
    def tune(self, probes: Sequence[Tensor], strict: bool) -> tuple[Observable, Tensor]:
        """An observable that meets the tolerance, and the probes at which it does.

        The first probe must be met. Under `strict` all must; otherwise a few in a prior's far tail may fail.
        """
        target = self.settings.rtol / 2  # a margin for the points between the probes
        grid, usable = self._first_guess(probes, strict)
        values = [p[usable] for p in probes]
        fallback = None
        for _ in range(16):
            observable = self.build(grid)
            finer = self._refined(grid)
            scattered = observable.waves(values)
            reference = self.build(finer)(values)
            error = observable.error(observable.of(scattered), reference)
            attempt = (observable, scattered, reference, error)
            failed = error > target
            if not failed.any():
                fallback = None
                break
            if fallback is None and not strict and not failed[0] and failed.double().mean() <= _OUTLIERS:
                fallback = attempt
            longer = self.build(self._grid(grid.step, finer.matching_radius, finer.lmax, obey=False))(values)
            # No radius makes up for a given lmax that is too low.
            wider = longer
            if self.settings.lmax is not None:
                wider = self.build(self._grid(grid.step, finer.matching_radius, grid.lmax, obey=False))(values)
            cut_error, step_error = (
                observable.error(a, b)[failed] for a, b in ((observable.of(scattered), wider), (longer, reference))
            )
            better = self._improved(grid, float(step_error.max()) / target, float(cut_error.max()) / target)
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
        radius = max(float(radii[usable].max()), self.interaction.coulomb_radius + 1, 4.0)
        wave_number = math.sqrt(k**2 + strength * float(central[usable, 1:].max()))
        step = min(0.35, 0.62 / wave_number) * min(1.5, rtol / 1e-3) ** (1 / 6)
        return self._grid(step, radius, math.ceil(k * (fixed_radius or radius)) + 3), usable

    def _grid(self, step: float, radius: float, lmax: int, obey: bool = True) -> Grid:
        if obey:
            step = self.settings.step or step
            radius = self.settings.matching_radius or radius
            lmax = lmax if self.settings.lmax is None else self.settings.lmax
        points = max(4, math.ceil(radius / step - 1e-9))
        if obey and (points > MOST_POINTS or lmax > MOST_WAVES):
            raise InputError(
                f"{self.interaction.workspace} would need {points} radial points and lmax = {lmax}; the limits are "
                f"{MOST_POINTS} and {MOST_WAVES}. Check that energies and depths are in MeV and lengths in fm."
            )
        is_exact = obey and self.settings.matching_radius and not self.settings.step
        return Grid(radius / points if is_exact else step, points, lmax)

    def _refined(self, grid: Grid) -> Grid:
        radius = max(grid.matching_radius + 3, 1.2 * grid.matching_radius)
        k = self.interaction.workspace.kinematics.k
        return self._grid(grid.step / 2, radius, max(grid.lmax + 3, math.ceil(k * radius) + 4), obey=False)

    def _improved(self, grid: Grid, step_excess: float, cut_excess: float) -> Grid:
        """Each excess is an error in units of the target."""
        step = grid.step
        radius = grid.matching_radius
        lmax = grid.lmax
        if step_excess > 0.5:
            step *= np.clip((0.5 / step_excess) ** (1 / 5), 0.5, 0.9)
        if cut_excess > 0.5 and not self.settings.matching_radius:
            growth = np.clip(0.06 * radius * math.log(2 * cut_excess), 0.7, 0.5 * radius)
            radius = radius + growth
            lmax = lmax + math.ceil(self.interaction.workspace.kinematics.k * growth)
        if radius > LONGEST_RADIUS or radius / step > MOST_POINTS or lmax > MOST_WAVES:
            return grid
        return self._grid(float(step), float(radius), lmax)

    def _trimmed(self, observable: Observable, scattered: Tensor, reference: Tensor, error: Tensor) -> Observable:
        """Drops the highest partial waves for as long as they do not matter."""
        grid = observable.waves.grid
        l = torch.from_numpy(observable.waves.l)
        if self.settings.lmax is not None:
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
