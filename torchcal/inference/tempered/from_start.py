"""Annealing from around a given start, for priors that cannot be drawn from or that rarely give a valid point."""

import math

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.state import State
from torchcal.inference.tempered.mixture import Mixture
from torchcal.seeds import torch_generator

_BREADTH = 10.0  # of the reference, over the distance in which the density falls by e

_MOST_CENTRES = 8


class BatchFromStart(FitBatch):
    """Fits of one target, whose "prior" is a reference q and whose "likelihood" is the posterior over q.

    q is a broad t distribution about each start. Half of it is the prior, if that can be drawn from.
    """

    reference: Mixture

    def place_reference(self) -> None:
        """About the target's starts. It costs some evaluations."""
        starts = self.first.init
        assert starts is not None
        centres = starts[
            torch.linspace(0, len(starts) - 1, min(len(starts), _MOST_CENTRES), device=starts.device).long()
        ]
        root = (_BREADTH * self._reach(centres[0])).diag().expand(1, len(centres), -1, -1)
        self.reference = Mixture(torch.zeros_like(centres[None, :, 0]).log_softmax(1), centres[None], root)

    def _reach(self, centre: Tensor) -> Tensor:
        """How far each coordinate can go, in its easier direction, before the density falls by e."""
        level = self.first(centre[None], gradient=False).log_density()
        axes = torch.ones_like(centre).diag()
        low = torch.full_like(centre, -25.0)
        high = torch.full_like(centre, 25.0)
        for _ in range(6):
            middle = (low + high) / 2
            steps = middle.exp() * axes
            density = self.first(centre + torch.cat([steps, -steps]), gradient=False).log_density()
            near = (density > level - 1).view(2, -1).any(0)
            low = torch.where(near, middle, low)
            high = torch.where(near, high, middle)
        return high.exp()

    def _log_reference(self, z: Tensor) -> Tensor:
        rows = z.flatten(0, 1)
        value = self.reference.log_prob(rows[None])[0]
        if self.first.subject.can_draw:
            log_prior = self.first.subject.log_prior(rows, self.first.centring)
            value = torch.logaddexp(value, log_prior.nan_to_num(-torch.inf)) - math.log(2)
        return value.view(z.shape[:2])

    def __call__(self, z: Tensor, beta: Tensor | float = 1.0, gradient: bool = True) -> State:
        state = super().__call__(z, 1.0, gradient)
        with torch.set_grad_enabled(gradient):
            leaf = z.detach().requires_grad_(gradient)
            log_q = self._log_reference(leaf)
            slope = torch.autograd.grad(log_q.sum(), leaf)[0].nan_to_num(0, 0, 0) if gradient else state.gradient
        slope = slope.lerp(state.gradient, beta[..., None] if isinstance(beta, Tensor) else beta)
        return State(z, log_q.detach(), state.log_density() - log_q.detach(), slope)

    def draw(self, n: int, rng: np.random.Generator) -> Tensor:
        z = self.reference.sample(self.count * n, torch_generator(rng, self.like.device)).view(self.count, n, -1)
        if self.first.subject.can_draw:
            z[:, ::2] = super().draw(len(z[0, ::2]), rng)
        return z
