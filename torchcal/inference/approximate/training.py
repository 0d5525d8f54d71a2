"""Trains a guide by Pyro's `SVI`, with a falling learning rate, until the ELBO stops rising."""

import math
import warnings
from collections.abc import Callable

import numpy as np
import pyro
import torch
from pyro.infer import SVI
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.execution.graphs import has_graphs
from torchcal.inference.request import Request
from torchcal.inference.targets.target import Target
from torchcal.modes import exclusive

_STEPS_PER_ROUND = 50
_USUAL_ROUNDS = 8
_MOST_ROUNDS = 100
_HALVINGS = 4  # of the learning rate, once for each round without progress
_LEAST_PROGRESS = 0.002


def negative_elbo(target: Target, z: Tensor, log_guide: Tensor) -> Tensor:
    """Over those of a guide's draws where the posterior is not zero. Networks in the model get no gradient."""
    state = target(z.detach())
    gradient = state.gradient.clone()  # autograd cannot keep what a record gives
    terms = state.log_density() + ((z - z.detach()) * gradient).sum(1) - log_guide
    is_finite = terms.isfinite()
    return -terms.where(is_finite, 0).sum() / is_finite.sum()


class Trainer:
    """Takes steps of SVI. `loss(model, guide, *arguments)` gives a tensor, and a step in which it fails adds nothing.

    A step reads no value, so that an accelerator can replay it.
    """

    def __init__(
        self,
        model: Callable[..., object],
        guide: Callable[..., object],
        loss: Callable[..., Tensor],
        like: Tensor,
        rate: float,
        longest_gradient: float,
    ) -> None:
        self.longest_gradient = longest_gradient
        self.last_loss = like
        is_replayed = has_graphs(like.device)
        self.rate = like.new_full((), rate) if is_replayed else rate  # a graph would keep a plain number
        self.optimiser = pyro.optim.PyroOptim(torch.optim.Adam, {"lr": self.rate, "capturable": is_replayed})
        self.svi = SVI(model, guide, self.optimiser, loss, self._loss_and_gradients)

    def _loss_and_gradients(self, *arguments: object, **keywords: object) -> float:
        with pyro.poutine.trace(param_only=True) as seen:
            loss = self.svi.loss(*arguments, **keywords)
        # Running a Pyro target scopes the store, which strips `unconstrained` from its values until they are read.
        store = pyro.get_param_store()
        weights = list(dict.fromkeys(store[name].unconstrained() for name in seen.trace.nodes))  # type: ignore[attr-defined]
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        length = torch.nn.utils.get_total_norm(gradients)
        is_finite = (loss + length).isfinite()
        shortening = (self.longest_gradient / length).clamp(max=1)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = (gradient * shortening).where(is_finite, 0)
        self.last_loss = loss.detach().where(is_finite, torch.nan)
        return 0.0  # `SVI` would read a tensor

    @torch.enable_grad()
    def step(self, *arguments: object, **keywords: object) -> Tensor:
        """The loss before it, or NaN."""
        self.svi.step(*arguments, **keywords)
        return self.last_loss

    def replayed_step(self, target: Target, rows: int, *arguments: Tensor) -> Tensor:
        """For a loss that evaluates so many rows of the target, and is otherwise a function of the guide alone."""
        return target.run(self._as_step, (), *arguments, rows=rows, changed=self._changed)[1]

    def _as_step(self, target: Target, nothing: tuple, *arguments: Tensor) -> tuple[tuple, Tensor]:
        return nothing, self.step(*arguments)

    def _changed(self) -> list[Tensor]:
        adams = self.optimiser.optim_objs
        return [tensor for weight, adam in adams.items() for tensor in (weight, *adam.state[weight].values())]

    def halve_rate(self) -> None:
        self.rate /= 2
        for adam in self.optimiser.optim_objs.values():
            adam.param_groups[0]["lr"] = self.rate

    def train(self, take_round: Callable[[int], list[Tensor]], request: Request) -> None:
        """`take_round` takes some steps and gives their losses. It is told how many more rounds are likely."""
        best = math.inf
        halvings = 0
        for done in range(_MOST_ROUNDS):
            with exclusive(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*capturable=True")  # Adam's, of the step that warms up
                losses = as_numpy(torch.stack(take_round(max(_USUAL_ROUNDS - done, done))))
            if np.isnan(losses).all() or request.exhausted():
                return
            if (typical := float(np.nanmedian(losses))) > best - _LEAST_PROGRESS:
                halvings += 1
                self.halve_rate()
            if halvings == _HALVINGS:
                return
            best = min(best, typical)
            request.bar.set_postfix_str(f"ELBO {-typical:.2f}", refresh=False)
            request.bar.update(0)

    def train_on(self, target: Target, z: Tensor, noise: Callable[[], list[Tensor]], request: Request) -> None:
        """By replayed steps, each of which evaluates rows like `z` and takes fresh `noise` as its arguments."""

        def take_round(rounds_to_come: int) -> list[Tensor]:
            target.expect(z, rounds_to_come * _STEPS_PER_ROUND)
            return [self.replayed_step(target, len(z), *noise()) for _ in range(_STEPS_PER_ROUND)]

        self.train(take_round, request)
        target.replayer.graphs.clear()  # their memory is of more use to what follows
