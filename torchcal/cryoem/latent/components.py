"""Probabilistic PCA through the projections, by approximate message passing.

    residual = CTF · slice(Σ δⱼ · tangentⱼ + Σ zₖ · componentₖ) + noise,    z ~ N(0, I)

A step finds each particle's z, back-projects the images with those as weights, and denoises the result. EM does the
same, but at a low SNR it takes hundreds of steps, and learns the noise on the way. Two corrections, both of them
Onsager's, cure that. The back-projection loses the part that noise alone would give. And each particle's score loses
the part that its own noise put into the components, so that its z and its likelihood are those of a particle held out.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchcal.cryoem.imaging import ranks
from torchcal.cryoem.latent.coarse import Coarse
from torchcal.cryoem.latent.denoise import Denoiser
from torchcal.cryoem.latent.gaussian import Posterior, Scoring, inner_products, signed, whitening
from torchcal.cryoem.latent.rigid import CONTRAST, TANGENTS
from torchcal.progress import progress_bar

MOST_STEPS = 30
_PATIENCE = 2  # steps without a gain
_SMALL_GAIN = 0.02  # of the gain so far
_CHANCE_GAIN = 10.0  # in the log likelihood of all particles: about its scatter from step to step
_LEAST_RELIABILITY = 0.02  # near that of chance, so that a component that has found nothing goes on
_MOST_GROWTH = 3.0  # of a component's SNR in a step, over that which the images have confirmed
_CHANCE_CHI_SQUARE = 3.0 * TANGENTS  # of a component's slopes, which noise exceeds once in 400 times
_SCORING_STEPS = 3
_STARTING_SNR = 0.1
_PROBE = 0.05  # of the noise: the step of a finite difference


@dataclass(frozen=True)
class Model:
    components: Tensor  # (rank, box, box, box)
    nuisance_prior: Tensor
    own_part: Tensor  # (particles, rank): of each score, that which the particle put into the components

    @property
    def prior(self) -> Tensor:
        return torch.block_diag(self.nuisance_prior, torch.eye(len(self.components), dtype=torch.float64))


class Pass(NamedTuple):
    """What one reading of the images gives. Particles that take no part have zeros."""

    mean: Tensor  # (particles, tangents + rank)
    covariance: Tensor  # (particles, rank, rank)
    gradient: Tensor  # of the log likelihood, by the components
    scoring: Scoring
    gain: float  # in held-out log likelihood that the components bring, over all particles


class Fit(NamedTuple):
    model: Model
    mean: Tensor  # (particles, rank): of the posterior of z
    covariance: Tensor
    contrast: Tensor
    converged: bool


class Search:
    """For the components in one half-set, or with `half=None` in all particles."""

    def __init__(self, coarse: Coarse, denoiser: Denoiser, half: int | None, generator: torch.Generator) -> None:
        self.coarse = coarse
        self.rigid = coarse.rigid_model
        self.denoiser = denoiser
        self.half = half
        self.generator = generator
        self.symmetry = coarse.residuals.symmetry
        self.weights = 1 - coarse.estimate.junk
        if half is not None:
            self.weights *= torch.from_numpy(coarse.residuals.half == half)
        self.count = float(self.weights.sum())

    def start(self, rank: int) -> Model:
        """The changes of shape that go with the estimated nuisances, and random ones.

        Part of any motion looks rigid, and the prior of the nuisances has taken that. What is left may be too weak to
        be found by its own variance, but it is correlated with them.
        """
        estimate = self.coarse.estimate
        to_white = whitening((estimate.means.T * self.weights) @ estimate.means / self.count)
        sums = self.rigid.grid.zeros(TANGENTS)
        for images in self.rigid.residuals.of_half(self.half):
            design = self.rigid.design(images)
            combination = _for_gradient(Posterior.of(inner_products(design), estimate.prior), self.weights[images.rows])
            images.back_project(self.rigid.grid, sums, combination.to(design) @ design, self.symmetry)
        gradients = _combined(to_white, self.rigid.grid.adjoint(sums)) / (self.count * len(self.symmetry)) ** 0.5
        whitened = self.denoiser.whitened(self.denoiser(gradients)).flatten(1).double()
        kept = min(rank - 1, TANGENTS)
        strongest = signed(torch.linalg.eigh(whitened @ whitened.T).eigenvectors.flip(1)[:, :kept])
        components = self.denoiser(torch.cat([_combined(strongest, gradients), self._noise(rank - kept)]))
        components = _combined((_STARTING_SNR / self._snr(components)).sqrt().diag(), components)
        return Model(components, estimate.prior, torch.zeros(len(self.weights), rank, dtype=torch.float64))

    def fit(self, model: Model, rank: int, fewest_steps: int) -> Fit:
        """Until the held-out gain stops rising. The first step keeps the best `rank` components of `model`."""
        best = -torch.inf
        last_rise = 0
        found = self._read(model)
        with progress_bar("Finding coordinates", MOST_STEPS, ranks.place()[0] == 0) as bar:
            for step in range(1, MOST_STEPS + 1):
                model = self._improved(model, found, rank)
                found = self._read(model)
                bar.update()
                if found.gain > best:
                    last_rise = step if found.gain - best > _CHANCE_GAIN + _SMALL_GAIN * found.gain else last_rise
                    best = found.gain
                if step >= max(fewest_steps, last_rise + _PATIENCE):
                    return self._finished(model, found, converged=True)
        return self._finished(model, found, converged=False)

    def noise_left(self, model: Model) -> Tensor:
        """For each shell, the share of the residuals' power that the components of `model` do not explain."""
        transforms = self.rigid.grid.transform(model.components)
        sums = torch.zeros(2, len(self.rigid.residuals.spectrum), dtype=torch.float64)
        for images in self.rigid.residuals.of_half(self.half):
            design = self.rigid.design(images, transforms)
            posterior = Posterior.of(inner_products(design), model.prior)
            columns = design[:, :-1]
            left = design[:, -1] - (posterior.mean[:, None].to(design) @ columns)[:, 0]
            fitted_noise = (columns * (posterior.covariance.to(design) @ columns)).sum(1)
            # The noise was measured on the aligned images, less their contrast.
            along = design[:, CONTRAST]
            aligned = torch.view_as_real(images.values).flatten(1)
            before = aligned - along * ((aligned * along).sum(1) / along.square().sum(1).clamp(min=1e-30))[:, None]
            powers = torch.stack([left.square() + fitted_noise, before.square()]).unflatten(2, (-1, 2)).sum(3)
            weights = images.gain.square() * self.weights[images.rows, None].to(design)
            sums.index_add_(1, images.rings.cpu(), (powers * weights).sum(1).cpu().double())
        after, before = ranks.total(sums)
        return (after / before).nan_to_num(1).clamp(max=1).float()

    def _finished(self, model: Model, found: Pass, converged: bool) -> Fit:
        """Rescaled to the variance that the last pass showed, which for a component of noise is next to none."""
        prior = torch.eye(len(model.components), dtype=torch.float64)
        precision = torch.where(found.covariance[:, :1, :1] > 0, found.covariance, prior).inverse()
        # The likelihood of z alone, in the form of inner products. Rounding must not make it curve upwards.
        products = torch.nn.functional.pad(precision - prior, (0, 1, 0, 1))
        products.diagonal(0, 1, 2)[:, :-1] += 1e-4 * precision.diagonal(0, 1, 2)
        products[:, :-1, -1:] = precision @ found.mean[:, TANGENTS:, None]
        for _ in range(_SCORING_STEPS):
            scoring = Scoring(prior)
            scoring.add(products, Posterior.of(products, prior), self.weights)
            prior = scoring.stepped()
        root = torch.linalg.cholesky(prior)
        information = root.T @ torch.tensordot(self.weights, products[:, :-1, :-1], 1) @ root
        axes = signed(root @ torch.linalg.eigh(information)[1].flip(1))  # the old z is axes · the new
        posterior = Posterior.of(products, prior)
        inverse = axes.inverse()
        return Fit(
            Model(_combined(axes, model.components), model.nuisance_prior, model.own_part @ axes),
            posterior.mean @ inverse.T,
            inverse @ posterior.covariance @ inverse.T,
            1 + found.mean[:, CONTRAST],
            converged,
        )

    def _read(self, model: Model) -> Pass:
        prior = model.prior
        rank = len(model.components)
        transforms = self.rigid.grid.transform(model.components)
        sums = self.rigid.grid.zeros(rank)
        mean = prior.new_zeros(len(self.weights), len(prior))
        covariance = prior.new_zeros(len(self.weights), rank, rank)
        scoring = Scoring(prior)
        gain = prior.new_zeros(1)
        for images in self.rigid.residuals.of_half(self.half):
            weights = self.weights[images.rows]
            design = self.rigid.design(images, transforms)
            products = inner_products(design)
            strength = products[:, CONTRAST, CONTRAST] / self.coarse.estimate.information[CONTRAST, CONTRAST]
            products[:, TANGENTS:-1, -1] -= strength[:, None] * model.own_part[images.rows]
            posterior = Posterior.of(products, prior)
            combination = _for_gradient(posterior, weights)[:, TANGENTS:]
            images.back_project(self.rigid.grid, sums, combination.to(design) @ design, self.symmetry)
            mean[images.rows] = posterior.mean
            covariance[images.rows] = posterior.covariance[:, TANGENTS:, TANGENTS:]
            scoring.add(products, posterior, weights)
            gain += weights @ _gain(mean[images.rows, TANGENTS:], covariance[images.rows])
        for part in (mean, covariance, gain, *scoring.sums):
            ranks.total(part)
        return Pass(mean, covariance, self.rigid.grid.adjoint(sums), scoring, float(gain))

    def _improved(self, model: Model, found: Pass, rank: int) -> Model:
        """The next model. Each component is scaled by what the images confirm, not by what the last one claimed."""
        denoiser = self.denoiser
        z = found.mean[:, TANGENTS:]
        spread = (z.T * self.weights) @ z / self.count
        noise = torch.tensordot(self.weights, found.covariance - found.covariance @ found.covariance, 1) / self.count
        axes, reliability = _most_reliable(spread, noise, rank)
        # With v = z · axes, this is Σ vᵢ · back-projectionᵢ / √n = √(n · reliability) · precision · component + noise.
        images = self.count * len(self.symmetry)
        current = denoiser.spectra.filtered(_combined(spread @ axes, model.components), denoiser.precision)
        back_projections = (_combined(axes, found.gradient) + images * current) / images**0.5
        changes, freedom = self._denoised(back_projections)

        most = _MOST_GROWTH * reliability / (1 - reliability).clamp(min=1e-9)
        scale = torch.minimum((images * reliability).rsqrt(), (most / self._snr(changes)).sqrt())
        components = _combined(scale.diag(), changes)
        # Each particle's noise has an equal share in the degrees of freedom that were fitted.
        own_part = self.weights[:, None] * (z @ axes) * freedom * scale / images**0.5

        slopes, nuisance_prior = _nuisances_given_latent(found.scoring)
        directions = torch.nn.functional.normalize(spread @ axes, dim=0, eps=1e-100)
        components += _combined(slopes @ directions, self.rigid.tangents) * denoiser.mask
        return Model(components, nuisance_prior, own_part)

    def _denoised(self, back_projections: Tensor) -> tuple[Tensor, Tensor]:
        """With the degrees of freedom that each used, by a random probe, which counts those of the prior's fit too."""
        probe = self._noise(len(back_projections))
        changes, probed = self.denoiser(torch.cat([back_projections, back_projections + _PROBE * probe])).chunk(2)
        return changes, (probe * (probed - changes)).sum((1, 2, 3)).double().relu() / _PROBE

    def _snr(self, components: Tensor) -> Tensor:
        """The sum of squares of each in the mean whitened image."""
        return self.denoiser.whitened(components).square().sum((1, 2, 3)).double().clamp(min=1e-60)

    def _noise(self, count: int) -> Tensor:
        white = torch.randn(count, *self.coarse.mask.shape, generator=self.generator, dtype=torch.float32)
        return self.denoiser.whitened(white)


def _for_gradient(posterior: Posterior, weights: Tensor) -> Tensor:
    """The design's columns in E[coefficient · (residual − slices · coefficients)], whose back-projection it is."""
    return torch.cat([-posterior.second_moment, posterior.mean[..., None]], 2) * weights[:, None, None]


def _gain(mean: Tensor, covariance: Tensor) -> Tensor:
    """The log of the prior's density at z = 0 over the posterior's."""
    return ((mean * torch.linalg.solve(covariance, mean)).sum(1) + covariance.logdet()) / 2


def _nuisances_given_latent(scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The nuisances' slopes on z, which are a part of the motion, and the covariance of what is left of them."""
    joint = scoring.stepped(0.5)  # half a step, since the back-projections reach for some of the same variance
    variances, directions = torch.linalg.eigh(joint[TANGENTS:, TANGENTS:])
    # A component that has less variance than it claimed gets slopes that are smaller in proportion.
    slopes = joint[:TANGENTS, TANGENTS:] @ (directions * variances.clamp(min=1).rsqrt()) @ directions.T
    # Slopes within chance are dropped, or a component of noise would take over a pose error.
    white = whitening(scoring.curvature[:TANGENTS, :TANGENTS]).T @ scoring.gradient[:TANGENTS, TANGENTS:]
    chi_square = white.square().sum(0) * scoring.count / scoring.curvature.diagonal()[TANGENTS:]
    slopes *= (1 - _CHANCE_CHI_SQUARE / chi_square).relu().nan_to_num(0)
    return slopes, joint[:TANGENTS, :TANGENTS] - slopes @ slopes.T


def _most_reliable(spread: Tensor, noise: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Combinations of unit variance that are uncorrelated, and the share of each one's variance that is not noise."""
    to_white = whitening(spread)
    unexplained = torch.eye(len(spread)) - to_white.T @ (spread - noise) @ to_white
    noise_share, turn = torch.linalg.eigh(unexplained)
    return signed(to_white @ turn[:, :rank]), (1 - noise_share[:rank]).clamp(min=_LEAST_RELIABILITY)


def _combined(matrix: Tensor, volumes: Tensor) -> Tensor:
    """A volume for each column of `matrix`."""
    return torch.tensordot(matrix.T.float(), volumes, 1)
