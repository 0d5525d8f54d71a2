"""Latent coordinates from the images.

Coordinates that were fitted to some noise sort that noise, and states made with them show it as motion. So each
half-set gets components of its own, from a start of its own, and is judged by the other's. Each shell of a map then
gets its coordinates from those, and from the other shells of the images. The coordinates that are reported come from
components of all particles, which are better, with each particle's own part taken out.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchcal.cryoem.imaging.fourier import Lattice
from torchcal.cryoem.imaging.regression import Regression
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.latent import held_out
from torchcal.cryoem.latent.coarse import Coarse
from torchcal.cryoem.latent.components import Fit, Model, Search
from torchcal.cryoem.latent.denoise import Denoiser
from torchcal.cryoem.latent.nuisances import Nuisances
from torchcal.cryoem.latent.rigid import TANGENTS
from torchcal.cryoem.latent.slices import Grid
from torchcal.seeds import Seed, torch_generator

# A weak component grows from a random start for a few steps before the gain shows it.
_FEWEST_STEPS_IN_A_HALF = 6
_FEWEST_STEPS_IN_ALL = 3
_CONFIRMED = 3.0  # in sd of evidence
_CLEAR = 0.25  # the posterior variance of the first coordinate, over its prior's
_MOSTLY_NOISE = 0.85  # of the residuals' power in each shell


@dataclass(frozen=True)
class Embedding:
    """Coordinates that were found from the images, in rms grey values of the map, strongest first."""

    by_band: Tensor  # (particles, bands, rank): posterior means without a shell and its neighbours, and last with all
    covariance: Tensor  # (particles, rank, rank): of the last band's posteriors
    prior: Tensor  # (rank, rank): the covariance of the prior that gave them
    evidence: Tensor  # (rank,): in sd, that held-out images change shape along each component
    joint_evidence: float  # along all of them
    nuisances: Nuisances  # estimated again beside the motion, so better than those of `prepare`
    converged: bool

    def confirmed(self, at_least: int) -> Tensor:
        """The columns that held-out images confirm, made up to `at_least` with the next best."""
        return self.evidence >= self.evidence.topk(at_least).values[-1].clamp(max=_CONFIRMED)

    def usable(self, at_least: int) -> Tensor:
        """Likewise, but all of them if none is confirmed, since a choice by noise would bias the verdict."""
        return self.confirmed(at_least) | (self.evidence.max() < _CONFIRMED)


def plan(stream: Stream, box: int, rank: int) -> None:
    """Refuses a fit that the memory cannot hold."""
    transforms = 8 * Grid(box, stream.device).voxels * (TANGENTS + 4 * rank + 2)
    Regression(stream, Lattice(box), held=transforms + 1000 * box**3)


def fit_latent(coarse: Coarse, rank: int, seed: Seed) -> Embedding:
    generator = torch_generator(seed)
    denoiser = Denoiser(coarse.consensus, coarse.mask, coarse.precision)
    searches = [Search(coarse, denoiser, half, generator) for half in (0, 1)]
    halves = [search.fit(search.start(rank), rank, _FEWEST_STEPS_IN_A_HALF) for search in searches]
    start = _joined(halves[0].model, halves[1].model)
    whole = _fit_of_all(coarse, denoiser, start, generator)

    size = whole.model.components.square().mean((1, 2, 3)).sqrt().double().clamp(min=1e-30)
    units = size.diag()[:, (whole.mean.std(0) * size).argsort(descending=True)]
    latent = whole.mean @ units

    by_band = torch.zeros(len(latent), coarse.last_shell + 3, rank, dtype=torch.float32)
    conversions = []
    excesses = []
    for half, other in enumerate(reversed(halves)):
        found = held_out.coordinates_by_band(coarse, other.model, half)
        conversions.append(_regression(found[:, -1].double(), latent, searches[half].weights))
        by_band += found @ conversions[-1].float()
        excesses.append(held_out.Excess.of(coarse, other.model, half))
    by_band[:, -1] = latent

    evidence = [held_out.evidence(excesses, [c[:, k, None] * c[:, k] for c in conversions]) for k in range(rank)]
    pixel_size = coarse.residuals.pixel_size
    return Embedding(
        by_band=by_band,
        covariance=units.T @ whole.covariance @ units,
        prior=units.T @ units,
        evidence=torch.tensor(evidence, dtype=torch.float64),
        joint_evidence=held_out.evidence(excesses, [torch.eye(rank, dtype=torch.float64)] * 2),
        nuisances=Nuisances.of(coarse.estimate, whole.contrast, whole.model.nuisance_prior, pixel_size),
        converged=whole.converged,
    )


def _fit_of_all(coarse: Coarse, denoiser: Denoiser, start: Model, generator: torch.Generator) -> Fit:
    """In clear images a motion is much of what the consensus leaves, so the noise is measured again beside it."""
    rank = len(start.components) // 2
    search = Search(coarse, denoiser, None, generator)
    fit = search.fit(start, rank, _FEWEST_STEPS_IN_ALL)
    if fit.covariance[:, 0, 0].mean() > _CLEAR or (left := search.noise_left(fit.model)).min() > _MOSTLY_NOISE:
        return fit
    coarse = coarse.with_noise(left)
    denoiser = Denoiser(coarse.consensus, coarse.mask, coarse.precision)
    return Search(coarse, denoiser, None, generator).fit(fit.model, rank, _FEWEST_STEPS_IN_ALL)


def _joined(first: Model, second: Model) -> Model:
    return Model(
        torch.cat([first.components, second.components]),
        (first.nuisance_prior + second.nuisance_prior) / 2,
        torch.cat([first.own_part, second.own_part], 1),
    )


def _regression(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """The slopes of `y` on `x`."""
    return torch.linalg.pinv((x.T * weights) @ x, hermitian=True) @ (x.T * weights) @ y
