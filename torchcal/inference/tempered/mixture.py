"""Mixtures of multivariate t distributions, fitted to particles and used to propose new ones.

Every tensor has a leading dimension over independent mixtures.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from torchcal.inference.hamiltonian.transition import choose, uniform
from torchcal.linalg.dense import cholesky
from torchcal.memory import entries_per_chunk

_MOST_COMPONENTS = 24
_EXTRA_FREEDOM = 4  # over the number of dimensions; heavier tails would put most draws at the wrong radius
_EVEN_SHARE = 0.1  # of the weight, which is dealt equally among the components
_BROAD_SHARE = 0.07


def affordable_components(points: float, ndim: int) -> int:
    """So that each has about twice as many points as its covariance has entries."""
    return int(np.clip(points // (8 + ndim * (ndim + 1)), 1, _MOST_COMPONENTS))


def _mixtures_at_once(z: Tensor, components: int) -> int:
    """Every point's offset from every component must fit in the cache twice over. A lone fit has two mixtures."""
    return max(2, entries_per_chunk(z.device) // (2 * components * z[0].numel()))


def normal(shape: tuple[int, ...], like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=like.dtype, device=like.device)


class Noise(NamedTuple):
    """The random numbers of one proposal for each point."""

    choice: Tensor  # of a component: its number, or a uniform number for each
    normals: Tensor  # (batch, points, d + degrees of freedom)


class Mixture(NamedTuple):
    log_weight: Tensor  # (batch, components)
    mean: Tensor  # (batch, components, d)
    root: Tensor  # (batch, components, d, d), lower triangular

    @property
    def dof(self) -> int:
        return self.mean.shape[-1] + _EXTRA_FREEDOM

    def distances(self, z: Tensor) -> Tensor:
        """(batch, components, points): squared, in each component's own metric."""
        identity = torch.eye(z.shape[-1], dtype=z.dtype, device=z.device)
        inverse = solve_triangular(self.root, identity, upper=False)
        origin = self.mean[:, :1]  # so that a narrow posterior far from 0 keeps its digits
        # One product for all components, which is several times as fast as a solve for each.
        factors = ((inverse @ (origin - self.mean)[..., None]).flatten(1, 2), inverse.flatten(1, 2), (z - origin).mT)
        chunks = zip(*(factor.split(_mixtures_at_once(z, self.mean.shape[1])) for factor in factors), strict=True)
        return torch.cat([torch.baddbmm(*chunk).square_().unflatten(1, self.mean.shape[1:]).sum(2) for chunk in chunks])

    def log_joint(self, distances: Tensor) -> Tensor:
        """(batch, components, points)"""
        nu = self.dof
        d = self.mean.shape[-1]
        constant = math.lgamma((nu + d) / 2) - math.lgamma(nu / 2) - d / 2 * math.log(nu * math.pi)
        height = self.log_weight + constant - self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return height[..., None] - (nu + d) / 2 * (distances / nu).log1p()

    def log_prob(self, z: Tensor) -> Tensor:
        return self.log_joint(self.distances(z)).logsumexp(1)

    def _scatter(self, component: Tensor, squares: Tensor | float, normals: Tensor) -> Tensor:
        """Normal noise with a component's shape, and the variance `squares` / χ²."""
        batch, components, d = self.mean.shape
        white = normals[..., :d] * (squares / normals[..., d:].square().sum(-1)).sqrt()[..., None]
        if components > d:  # a root for each point is then less work than each point under every root
            roots = self.root[torch.arange(batch, device=white.device)[:, None], component]
            return (roots * white[..., None, :]).sum(-1)
        return (white[:, None] @ self.root.mT).take_along_dim(component[:, None, :, None], 1)[:, 0]

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        return self.drawn(self.noise_for_draws(n, generator))

    def noise_for_draws(self, n: int, generator: torch.Generator) -> Noise:
        component = torch.multinomial(self.log_weight.exp(), n, replacement=True, generator=generator)
        return Noise(component, normal((*component.shape, self.mean.shape[-1] + self.dof), self.mean, generator))

    def drawn(self, noise: Noise) -> Tensor:
        component, normals = noise
        return self.mean.take_along_dim(component[..., None], 1) + self._scatter(component, self.dof, normals)

    def noise_for_steps(self, n: int, generator: torch.Generator) -> Noise:
        batch, _, d = self.mean.shape
        choice = uniform(self.log_weight[:, None].expand(-1, n, -1), generator)
        return Noise(choice, normal((batch, n, 2 * d + self.dof), self.mean, generator))

    def nearby(self, z: Tensor, stride: Tensor, noise: Noise) -> Tensor:
        """A Crank-Nicolson step within z's own component, which is reversible for the mixture."""
        distances = self.distances(z)
        component = choose(self.log_joint(distances).mT, noise.choice)
        mean = self.mean.take_along_dim(component[..., None], 1)
        squares = self.dof + distances.take_along_dim(component[:, None], 1)[:, 0]
        scatter = self._scatter(component, squares, noise.normals)
        return mean + (1 - stride**2).sqrt()[..., None] * (z - mean) + stride[..., None] * scatter

    def around(self, z: Tensor, stride: Tensor, noise: Noise) -> Tensor:
        """A random step from z, in the shape of its likeliest component."""
        component = self.log_joint(self.distances(z)).argmax(1)
        return z + stride[..., None] * self._scatter(component, self.dof, noise.normals)

    def blended(self, other: "Mixture", share: float) -> "Mixture":
        first = self._replace(log_weight=self.log_weight + math.log(1 - share))
        second = other._replace(log_weight=other.log_weight + math.log(share))
        return Mixture(*(torch.cat(pair, 1) for pair in zip(first, second, strict=True)))

    @classmethod
    def single(cls, z: Tensor, weights: Tensor) -> "Mixture":
        """One component, with the weighted mean and covariance of the points."""
        return cls._from_shares(z, weights[:, None], torch.ones_like(weights[:, None]), None)

    @classmethod
    def fit(
        cls,
        z: Tensor,
        weights: Tensor,
        components: int,
        generator: torch.Generator,
        iterations: int = 10,
        labels: Tensor | None = None,
    ) -> "Mixture":
        """Expectation-maximisation on points (batch, n, d) with weights that sum to their effective number.

        Points that differ in their `labels` (batch, n, any), which are 0 or 1, begin in different components.
        """
        size = _mixtures_at_once(z, components)
        chunks = zip(
            *(part.split(size) for part in (z, weights, z[..., :0] if labels is None else labels)), strict=True
        )
        fitted = [
            cls._fit_at_once(part, weight, label, components, generator, iterations) for part, weight, label in chunks
        ]
        return cls(*map(torch.cat, zip(*fitted, strict=True)))

    @classmethod
    def _fit_at_once(
        cls, z: Tensor, weights: Tensor, labels: Tensor, components: int, generator: torch.Generator, iterations: int
    ) -> "Mixture":
        pooled = cls.single(z, weights)
        if components == 1:
            return pooled._replace(root=pooled.root * math.sqrt(1 - 1 / pooled.dof))
        white = solve_triangular(pooled.root[:, 0].mT, z - pooled.mean, upper=True, left=False)
        white = torch.cat([white, z.shape[-1] * labels], -1)  # a gap in one column is lost among many
        # k-means++ seeds, which are likely to land on a small, distant mode.
        nearest = torch.ones_like(weights)
        to_seeds: list[Tensor] = []
        for _ in range(components):
            row = choose((weights * nearest).log(), uniform(weights, generator))
            new = (white - white.take_along_dim(row[:, None, None], 1)).square().sum(-1)
            nearest = torch.minimum(nearest, new) if to_seeds else new
            to_seeds.append(new)
        shares = (torch.stack(to_seeds, 1) == nearest[:, None]).to(z)
        mixture = cls._from_shares(z, shares * weights[:, None], torch.ones_like(shares), pooled)
        for _ in range(iterations):
            distances = mixture.distances(z)
            pull = (mixture.dof + z.shape[-1]) / (mixture.dof + distances)
            mixture = cls._from_shares(z, mixture.log_joint(distances).softmax(1) * weights[:, None], pull, pooled)
        # Light components are proposed more often than they deserve, so that chains visit them often enough.
        mixture = mixture._replace(
            log_weight=((1 - _EVEN_SHARE) * mixture.log_weight.exp() + _EVEN_SHARE / components).log()
        )
        # Small components end where the particles end. A broad one reaches beyond, where the mass may be moving.
        return mixture.blended(pooled._replace(root=pooled.root * (1 + 3 / z.shape[-1])), _BROAD_SHARE)

    @classmethod
    def _from_shares(cls, z: Tensor, shares: Tensor, pull: Tensor, pooled: "Mixture | None") -> "Mixture":
        d = z.shape[-1]
        count = shares.sum(-1)[..., None, None]
        weights = shares * pull + 1e-30
        mean = weights @ z / weights.sum(-1, keepdim=True)
        offsets = (z.mT.contiguous()[:, None] - mean[..., None]).mul_(weights.sqrt()[:, :, None])
        covariance = offsets @ offsets.mT / count.clamp(min=1)
        # A component with too few points to span the space leans on its diagonal; with next to none, on the pool.
        variance = covariance.diagonal(dim1=-2, dim2=-1)
        lean = (1 - count / (3 * d + 5)).clamp(min=100 * torch.finfo(z.dtype).eps)
        covariance = covariance.lerp(variance.diag_embed(), lean)
        whole = torch.eye(d, dtype=z.dtype, device=z.device) if pooled is None else pooled.root @ pooled.root.mT
        covariance = covariance + whole * (0.01 * (1 - count / 3)).clamp(min=1e-24)
        root, logdet = cholesky(covariance)
        root = root.where(logdet.isfinite()[..., None, None], covariance.diagonal(dim1=-2, dim2=-1).sqrt().diag_embed())
        return cls((count[..., 0, 0] + 1e-6).log().log_softmax(1), mean, root)
