"""Stochastic variational inference, with a Gaussian or a normalising flow as the guide."""

import math
from collections.abc import Callable
from typing import TypeAlias, cast

import numpy as np
import pyro
import torch
from pyro.distributions.transforms import AffineAutoregressive
from pyro.infer.autoguide import AutoGuide
from pyro.nn import AutoRegressiveNN
from torch import Tensor, nn

from torchcal.arrays import Modules
from torchcal.errors import InputError
from torchcal.inference.approximate import autoguides
from torchcal.inference.approximate.importance import corrected, transported
from torchcal.inference.approximate.laplace import peaks
from torchcal.inference.approximate.training import Trainer, negative_elbo
from torchcal.inference.convergence import Run
from torchcal.inference.request import Request
from torchcal.inference.targets.of_pyro.running import own_param_store
from torchcal.inference.targets.target import Target
from torchcal.modes import default_dtype
from torchcal.problem.validity import where_finite
from torchcal.seeds import Seed, seeded, torch_generator

GUIDES = ("full-rank", "flow")
_PARTICLES = 64


class Guide(nn.Module):
    """Maps unit normal noise to unconstrained coordinates. It starts as centre + root · noise.

    All that it learns acts on the noise, so one learning rate suits any units.
    """

    centre: Tensor
    root: Tensor

    def __init__(self, centre: Tensor, root: Tensor, kind: str = "full-rank", seed: Seed = 0) -> None:
        super().__init__()
        self.register_buffer("centre", centre.detach().clone())
        self.register_buffer("root", root.detach().contiguous().clone())
        self.shift, self.log_scale, self.shear = (
            nn.Parameter(torch.zeros_like(a)) for a in (centre, centre, self.root)
        )
        with seeded(seed), default_dtype(torch.float64):
            self.flow = _Flow(len(centre)).to(centre) if kind == "flow" else None

    def forward(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """z and log |det ∂z/∂noise|."""
        x, log_jacobian = (noise, noise.new_zeros(len(noise))) if self.flow is None else self.flow(noise)
        x = self.shift + self.log_scale.exp() * (x + x @ self.shear.tril(-1).mT / math.sqrt(len(self.centre)))
        return self.centre + x @ self.root.mT, log_jacobian + self.log_scale.sum() + self.root.diagonal().log().sum()

    def noise(self, particles: int, generator: torch.Generator) -> Tensor:
        like = self.centre
        return torch.randn(particles, len(like), generator=generator, dtype=like.dtype, device=like.device)

    def draw(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """z and log q."""
        z, log_jacobian = self(noise)
        return z, -0.5 * (noise.square() + math.log(2 * math.pi)).sum(1) - log_jacobian

    def elbo(self, target: Target, particles: int, generator: torch.Generator) -> Tensor:
        """log p − log q at each of the draws where the posterior is not zero. It reaches the model's networks too."""
        z, log_q = self.draw(self.noise(particles, generator))
        terms = where_finite(lambda rows: torch.add(*target.log_densities(rows)), z) - log_q
        return terms[terms.isfinite()]


class _Flow(nn.Module):
    """sinh-arcsinh maps for skew and tails, then two autoregressive layers for curvature. It starts as the identity."""

    def __init__(self, ndim: int) -> None:
        super().__init__()
        self.skew = nn.Parameter(torch.zeros(ndim))
        self.log_tail = nn.Parameter(torch.zeros(ndim))
        self.layers: Modules[AffineAutoregressive] = Modules()
        orders = [torch.arange(ndim), torch.arange(ndim).flip(0)] if ndim > 1 else []
        for order in orders:
            network = AutoRegressiveNN(
                ndim, [max(32, 2 * ndim)], permutation=cast(torch.LongTensor, order), nonlinearity=nn.SiLU()
            )
            for weights in network.layers[-1].parameters():
                nn.init.zeros_(weights)
            self.layers.append(AffineAutoregressive(network))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        angle = self.log_tail.exp() * x.asinh() + self.skew
        log_jacobian = (self.log_tail + angle.cosh().log() - x.square().log1p() / 2).sum(1)
        x = angle.sinh()
        for layer in self.layers:
            moved = layer(x)
            log_jacobian = log_jacobian + layer.log_abs_det_jacobian(x, moved)
            x = moved
            layer.clear_cache()  # type: ignore[operator]
        return x, log_jacobian


GuideLike: TypeAlias = str | Guide | AutoGuide | Callable[..., AutoGuide]


def checked_kind(guide: str) -> str:
    if guide not in GUIDES:
        raise InputError(f"The guide {guide!r} is not one of {', '.join(GUIDES)}.")
    return guide


def trainer_of(guide: Guide, target: Target) -> Trainer:
    """Its steps take the guide's noise."""

    def draw(noise: Tensor) -> tuple[Tensor, Tensor]:
        pyro.module("torchcal guide", guide)
        return guide.draw(noise)

    def loss(model: Target, draw: Callable[[Tensor], tuple[Tensor, Tensor]], noise: Tensor) -> Tensor:
        return negative_elbo(model, *draw(noise))

    rate = 0.04 if guide.flow is None else 0.01
    return Trainer(target, draw, loss, target.like, rate, longest_gradient=10 * math.sqrt(target.ndim))


def _train(guide: Guide, target: Target, rng: np.random.Generator, request: Request) -> None:
    generator = torch_generator(rng, guide.centre.device)
    z, _ = guide(guide.noise(_PARTICLES, torch_generator(0, guide.centre.device)))
    trainer_of(guide, target).train_on(target, z, lambda: [guide.noise(_PARTICLES, generator)], request)


def run(target: Target, request: Request, guide: GuideLike = "full-rank") -> Run:
    """A `Guide` is taken as already trained."""
    if isinstance(guide, str) or not callable(guide):
        checked_kind(str(guide))
    elif isinstance(guide, Guide) and len(guide.centre) != target.ndim:
        raise InputError(f"The guide has {len(guide.centre)} unknowns, and the problem {target.ndim}.")
    rng = np.random.default_rng(request.seed)
    found = peaks(target, rng)
    if isinstance(guide, str):
        guide = Guide(found[0].z, found[0].root, guide, rng)
        with own_param_store():
            _train(guide, target, rng, request)
    if isinstance(guide, Guide):
        return corrected(target, transported(guide, target, rng), found, request, rng)
    with own_param_store(), seeded(rng):
        if isinstance(guide, AutoGuide):
            proposal = autoguides.from_instance(guide, target, request)
        else:
            proposal = autoguides.from_class(guide, target, found[0], request)
        return corrected(target, proposal, found, request, rng)
