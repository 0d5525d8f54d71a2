"""Latent coordinates from the images: probabilistic PCA through the projections, by expectation-maximisation.

    image = CTF · slice((1 + a) · mean + Σ zₖ · basisₖ) + noise,    z ~ N(0, I)

The contrast a varies with the ice, and is no coordinate. Coordinates that were fitted to some noise sort that noise,
and states made with them show it as motion. So each half-set has its own model and is embedded by the other's, and
each shell of a map gets coordinates from the other shells of the images.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchcal.cryoem.imaging import ranks
from torchcal.cryoem.imaging.fourier import Lattice, Spectra, dot, wiener
from torchcal.cryoem.imaging.regression import Regression
from torchcal.cryoem.imaging.stream import Batch, Stream
from torchcal.cryoem.latent.coarse import Coarse, Nuisances
from torchcal.progress import progress_bar
from torchcal.seeds import Seed, torch_generator

_CONTRAST_SD = 0.2
_FEWEST_STEPS = 8
_MOST_STEPS = 40


@dataclass(frozen=True)
class Embedding:
    """Coordinates that were found from the images, in rms grey values of the map, strongest first."""

    by_band: Tensor  # (particles, bands, rank): posterior means without a shell and its neighbours, and last with all
    covariance: Tensor  # (particles, rank, rank): of the last band's posteriors
    prior: Tensor  # (rank, rank): the covariance of the prior that gave them
    evidence: Tensor  # (rank,): in sd, that held-out images vary along each component
    nuisances: Nuisances  # estimated again beside the motion, so better than those of `prepare`
    converged: bool


def plan(stream: Stream, box: int, rank: int) -> None:
    """Refuses a fit that the memory cannot hold."""
    LowRank.plan(stream, box, rank)


def fit_latent(coarse: Coarse, rank: int, seed: Seed) -> Embedding:
    by_band, converged = LowRank(coarse.images, coarse.maps, coarse.mask, rank, seed).fit()
    spread = by_band[:, -1].double().var(0).diag()
    covariance = (0.1 * spread).expand(len(by_band), -1, -1)
    return Embedding(by_band, covariance, 1.1 * spread, torch.zeros(rank), coarse.nuisances, converged)


class LowRank:
    def __init__(self, stream: Stream, consensus: list[Tensor], mask: Tensor | None, rank: int, seed: Seed) -> None:
        self.stream = stream
        self.rank = rank
        self.lattice = Lattice(stream.box, 2)
        self.spectra = Spectra(stream.box)
        self.mask = self.lattice.sphere if mask is None else mask
        self.regression = self.plan(stream, stream.box, rank)
        self.prior = torch.tensor([_CONTRAST_SD**-2] + [1.0] * rank, dtype=torch.float64).diag()
        generator = torch_generator(seed)
        self.quarter = torch.randint(2, [len(stream.particles)], generator=generator)
        self.volumes = [torch.cat([mean[None], self._start(mean, generator)]) for mean in consensus]
        self.noise = self._noise()

    @staticmethod
    def plan(stream: Stream, box: int, rank: int) -> Regression:
        return Regression(stream, Lattice(box, 2), 2, rank + 1, rank + 1, held=200 * (rank + 1) * box**3)

    def _start(self, mean: Tensor, generator: torch.Generator) -> Tensor:
        """Smooth random changes where the density is."""
        smooth = self._blurred(torch.randn(self.rank, *mean.shape, generator=generator, dtype=mean.dtype))
        start = smooth * (mean - mean.mean()).abs() * self.mask
        return 0.1 * start * mean.norm() / start.flatten(1).norm(dim=1).clamp(1e-30)[:, None, None, None]

    def fit(self) -> tuple[Tensor, bool]:
        previous = 0.0
        converged = False
        with progress_bar("Finding coordinates", _MOST_STEPS, ranks.place()[0] == 0) as bar:
            for step in range(_MOST_STEPS):
                mean, covariance, gain = self._expect()
                # A gain in log likelihood of a hundredth for each particle moves no coordinate by much.
                if converged := step >= _FEWEST_STEPS and abs(gain - previous) < 0.01 * max(1.0, gain):
                    break
                self._maximise(mean, covariance)
                previous = gain
                bar.update()
        return self._embed(), converged

    def _grids(self, volumes: Tensor) -> list[Tensor]:
        return [self.lattice.to_grid(volume).to(self.stream.device) for volume in volumes]

    def _noise(self) -> Tensor:
        """The variance of each ring, about the mean's projections. Its floor covers the error of interpolation."""
        sums = torch.zeros(3, self.lattice.shells, dtype=torch.float64)
        grids = [self._grids(volumes[:1])[0] for volumes in self.volumes]
        for half, batch in self.stream:
            residual = batch.values - batch.weights * batch.project(grids[1 - half], 2)
            parts = torch.stack([dot(residual, residual), dot(batch.values, batch.values), batch.weights]).sum(1)
            sums.index_add_(1, batch.rings.flatten().cpu(), parts.flatten(1).cpu().double())
        residual, power, weight = ranks.total(sums)
        return torch.where(power > 0, (residual + 0.01 * power) / weight, torch.inf).index_fill(
            0, torch.tensor(0), torch.inf
        )

    def _whitened(self, batch: Batch, grids: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The projections, (particles, 1 + rank, pixels, 2), and the residual, in units of the noise."""
        slices = torch.stack([batch.project(grid, 2) for grid in grids], 1)
        root = (2 / self.noise).sqrt().to(batch.weights)[batch.rings]
        ctf = batch.weights.sqrt()
        residual = (batch.values / ctf.clamp(min=1e-20) - ctf * slices[:, 0]) * root
        design = torch.view_as_real(slices) * (ctf * root)[:, None, ..., None]
        return design.flatten(2, 3), torch.view_as_real(residual).flatten(1, 2)

    def _expect(self) -> tuple[Tensor, Tensor, float]:
        """The posteriors of (a, z) under each half-set's own model, and the mean gain in log likelihood."""
        count = len(self.stream.particles)
        terms = self.rank + 1
        precision = torch.zeros(count, terms, terms, dtype=torch.float64)
        score = torch.zeros(count, terms, 1, dtype=torch.float64)
        grids = [self._grids(volumes) for volumes in self.volumes]
        for half, batch in self.stream:
            design, residual = self._whitened(batch, grids[half])
            design = design.flatten(2)
            precision[batch.rows] = (design @ design.mT).cpu().double()
            score[batch.rows] = (design @ residual.flatten(1)[..., None]).cpu().double()
        covariance = torch.linalg.inv(ranks.total(precision).add_(self.prior))
        mean = covariance @ ranks.total(score)
        gain = ((mean * score).sum((1, 2)) + covariance.logdet() + self.prior.logdet()).mean() / 2
        return mean[..., 0], covariance, float(gain)

    def _maximise(self, mean: Tensor, covariance: Tensor) -> None:
        lattice = self.lattice
        terms = self.rank + 1
        members = [torch.tensor(self.stream.half == half) for half in (0, 1)]
        for rows in members:  # or the mean map and the basis could drift apart together
            mean[rows] -= mean[rows].mean(0)
        g = mean + torch.eye(terms)[0]
        row, column = torch.tril_indices(terms, terms)

        def tables(rows: Tensor, systems: slice) -> tuple[Tensor, Tensor]:
            member = (self.quarter[rows, None] == torch.arange(2)[systems])[:, None, :, None]
            second = g[rows][:, row] * g[rows][:, column] + covariance[rows][:, row, column]
            return member * g[rows, None, None], member * second[:, None, None]

        quarters = [
            [lattice.to_map(values[1:] * lattice.observed(weight)) for values, weight in zip(*solution, strict=True)]
            for solution in self.regression.solve(tables, ridge=0.05)
        ]
        for half, (a, b) in enumerate(zip(*quarters, strict=True)):
            # Turned to the principal axes of the coordinates, at unit variance, which makes EM converge in a few steps.
            rows = members[half]
            z = mean[rows, 1:]
            root = torch.linalg.cholesky(z.T @ z / len(z) + covariance[rows, 1:, 1:].mean(0))
            turn = (root @ torch.linalg.eigh(torch.linalg.solve(root, z.T).cov().reshape(root.shape))[1]).float()
            basis = self._denoised(*(self.mask * torch.tensordot(turn.T, v[1:], 1) for v in (a, b)))
            self.volumes[half] = torch.cat([(a[:1] + b[:1]) / 2, basis])

    def _denoised(self, one: Tensor, other: Tensor) -> Tensor:
        """The mean of two estimates, in the shells and the places where they agree. Floors let a weak start grow."""
        spectra = self.spectra

        def filtered(pair: Tensor) -> Tensor:
            pair = spectra.of(pair)
            return spectra.volume(pair * spectra.spread(wiener(spectra.fsc(*pair)).clamp(min=0.05)))

        pair = torch.stack([one, other])
        a, b = filtered(pair)
        signal = self._blurred(a * b).relu()
        noise = (a - b).square().sum((1, 2, 3), keepdim=True) / (4 * self.mask.square().sum())
        support = (signal / (signal + noise / 4).clamp(min=1e-30)).clamp(min=0.1)
        return filtered(pair * support).mean(0)

    def _blurred(self, volumes: Tensor) -> Tensor:
        """By a Gaussian whose sd is a sixteenth of the box."""
        spectra = self.spectra
        gain = torch.exp(-2 * (torch.pi * torch.arange(spectra.shells) / 16) ** 2)
        return spectra.volume(spectra.of(volumes) * spectra.spread(gain))

    def _embed(self) -> Tensor:
        """On the axes that the two models share, each scaled by the rms change of the map along it."""
        spectra = self.spectra
        terms = self.rank + 1
        first, second = (volumes[1:].flatten(1).double() for volumes in self.volumes)
        left, shared, right = torch.linalg.svd(first @ second.T / self.stream.box**3)
        axes = [left * shared.sqrt(), right.T * shared.sqrt()]
        bands = spectra.shells + 2
        used = (torch.arange(bands)[:, None] - torch.arange(spectra.shells)).abs() > 1
        latent = torch.zeros(len(self.stream.particles), bands, self.rank, dtype=torch.float32)
        grids = [self._grids(volumes) for volumes in self.volumes]
        for half, batch in self.stream:
            design, residual = self._whitened(batch, grids[1 - half])
            pixels = used.to(design)[:, batch.rings.flatten()].T
            both = torch.cat([design, residual[:, None]], 1)
            sums = torch.stack([(design[:, q, None] * both).sum(-1) @ pixels for q in range(terms)], 1)
            sums = sums.cpu().double().permute(0, 3, 1, 2)
            z = torch.linalg.solve(sums[..., :-1] + self.prior, sums[..., -1])[..., 1:]
            latent[batch.rows] = (z @ axes[1 - half]).float()
        latent = ranks.total(latent)
        return latent[..., latent[:, -1].var(0).argsort(descending=True)]
