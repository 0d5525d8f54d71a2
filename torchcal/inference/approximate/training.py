"""Trains a guide by Pyro's `SVI`, with a falling learning rate, until the ELBO stops rising."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyro
import torch
from pyro.infer import SVI
from torch import Tensor

from torchcal.inference.request import Request
from torchcal.inference.targets.target import Target

_MOST_ROUNDS = 100
_HALVINGS = 4  # of the learning rate, once for each round without progress
_LEAST_PROGRESS = 0.002


def negative_elbo(target: Target, z: Tensor, log_guide: Tensor) -> Tensor:
    """Over those of a guide's draws where the posterior is not zero. Networks in the model get no gradient."""
    state = target(z.detach())
    terms = state.log_density() + ((z - z.detach()) * state.gradient).sum(1) - log_guide
    return -terms[terms.isfinite()].mean()


@torch.enable_grad()
def train(
    model: Callable[..., object],
    guide: Callable[..., object],
    loss: Callable[..., Tensor],
    request: Request,
    *,
    rate: float,
    steps_per_round: int,
    longest_gradient: float,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
) -> None:
    optimiser = pyro.optim.PyroOptim(torch.optim.Adam, {"lr": rate})

    def loss_and_gradients(*arguments: object, **keywords: object) -> float:
        with pyro.poutine.trace(param_only=True) as seen:
            value = loss(*arguments, **keywords)
        # Running a Pyro target scopes the store, which strips `unconstrained` from its values until they are read.
        store = pyro.get_param_store()
        weights = list(dict.fromkeys(store[name].unconstrained() for name in seen.trace.nodes))  # type: ignore[attr-defined]
        if value.isfinite():
            value.backward(inputs=weights)
            if torch.nn.utils.clip_grad_norm_(weights, longest_gradient).isfinite():
                return float(value.detach())
        for tensor in weights:
            tensor.grad = None  # so that Adam passes over this step
        return math.nan

    svi = SVI(model, guide, optimiser, loss, loss_and_gradients)
    best = math.inf
    halvings = 0
    for _ in range(_MOST_ROUNDS):
        losses = np.array([svi.step(*args, **kwargs or {}) for _ in range(steps_per_round)])
        if np.isnan(losses).all() or request.exhausted():
            return
        if (typical := float(np.nanmedian(losses))) > best - _LEAST_PROGRESS:
            halvings += 1
            for adam in optimiser.optim_objs.values():
                adam.param_groups[0]["lr"] /= 2
        if halvings == _HALVINGS:
            return
        best = min(best, typical)
        request.bar.set_postfix_str(f"ELBO {-typical:.2f}", refresh=False)
        request.bar.update(0)
