"""Pyro's autoguides as proposals for importance sampling."""

import math
from collections.abc import Callable

import pyro
import torch
from pyro import poutine
from pyro.distributions import Normal
from pyro.infer import Trace_ELBO
from torch import Tensor

from torchcal.errors import InputError
from torchcal.inference.approximate.importance import Proposal
from torchcal.inference.approximate.laplace import Peak
from torchcal.inference.approximate.training import Trainer, negative_elbo
from torchcal.inference.request import Request
from torchcal.inference.targets.of_pyro.running import sample_sites
from torchcal.inference.targets.target import Target
from torchcal.modes import default_dtype, unvalidated
from torchcal.rows import randomly

_PARTICLES = 64
_ROWS_AT_ONCE = 4096
_RATE = 0.05
_SINGLE_DRAW_STEPS = 200  # in a round


def from_class(make: Callable[..., Callable[..., object]], target: Target, peak: Peak, request: Request) -> Proposal:
    """The guide is built on one site, which is z whitened at the peak, so that its defaults suit any units."""
    root = peak.root
    log_jacobian = root.diagonal().log().sum()

    def model() -> None:
        pyro.sample("whitened", Normal(torch.zeros_like(peak.z), 1.0).to_event(1))

    guide = make(model)

    def propose(n: int) -> tuple[Tensor, Tensor]:
        with default_dtype(peak.z.dtype), unvalidated(), poutine.trace() as tracer, pyro.plate("particles", n, dim=-1):
            guide()
        sites = sample_sites(tracer.trace)
        log_guide = sum(site["fn"].log_prob(site["value"]).expand(n) for site in sites.values())
        return peak.z + sites["whitened"]["value"].expand(n, -1) @ root.mT, log_guide - log_jacobian

    with default_dtype(peak.z.dtype):
        guide()  # which sets it up, and must not be inside the plate
    z, _ = propose(_PARTICLES)
    _require_spread(z, guide)

    def loss(*_: object) -> Tensor:
        return negative_elbo(target, *propose(_PARTICLES))

    trainer = Trainer(model, guide, loss, peak.z, _RATE, longest_gradient=10 * math.sqrt(target.ndim))
    trainer.train_on(target, z, list, request)  # its noise is the default generator's, which a graph advances
    return propose


def from_instance(guide: pyro.infer.autoguide.AutoGuide, target: Target, request: Request) -> Proposal:
    """The guide is of the user's own sites. One that has been called before is taken as already trained."""
    subject = target.subject
    model, args, kwargs = subject.program()

    def draw(_: Tensor) -> Tensor:
        """θ, and last its log density."""
        with unvalidated():
            trace = poutine.trace(guide).get_trace(*args, **kwargs)
            sites = sample_sites(trace)
            if missing := [name for name in subject.shapes if name not in sites]:
                raise InputError(f"The guide has no site for {missing}. Build it on the model that is sampled.")
            log_guide = torch.stack([site["fn"].log_prob(site["value"]).sum() for site in sites.values()]).sum()
        return torch.cat([*(sites[name]["value"].flatten() for name in subject.shapes), log_guide[None]])

    def propose(n: int) -> tuple[Tensor, Tensor]:
        drawn = randomly(draw, [target.like.expand(n)], _ROWS_AT_ONCE, looped=False).to(target.like)
        z = target.z(drawn[:, :-1])
        with_jacobian, without = (subject.log_densities(z, target.centring, flag)[0] for flag in (True, False))
        return z, drawn[:, -1] + with_jacobian - without

    is_trained = guide.prototype_trace is not None
    with torch.enable_grad():
        guide(*args, **kwargs)
    _require_spread(propose(2)[0], guide)
    if not is_trained:
        held = poutine.block(model, hide_types=["param"])
        trainer = Trainer(held, guide, Trace_ELBO().differentiable_loss, target.like, _RATE, longest_gradient=1e3)
        trainer.train(lambda _: [trainer.step(*args, **kwargs) for _ in range(_SINGLE_DRAW_STEPS)], request)
    return propose


def _require_spread(z: Tensor, guide: object) -> None:
    if (z[0] == z[1]).any():
        raise InputError(
            f"The guide {type(guide).__name__} gives a single point, which no weights can turn into a posterior. "
            'For the mode use tc.find_map, and for its Gaussian method="laplace".'
        )
