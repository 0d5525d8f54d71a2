"""Tells whether two targets, in different runs or on different ranks, are of the same problem."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from torchcal.inference.targets.target import State, Target
from torchcal.problem import Problem

_WITNESSES = 4


def fingerprint(problem: Problem) -> str:
    """Of the names, the priors' extents and the data. A model is known only by its values: see `reproduces`."""
    digest = hashlib.sha256(repr(problem.names).encode() + np.stack(problem.prior.extent[:2]).tobytes())
    for constraint in problem.constraints:
        digest.update(constraint.y.cpu().numpy().tobytes() + constraint.active.tobytes())
    return digest.hexdigest()


def witness(state: State) -> list[Tensor]:
    """A few of the most probable rows: their z, log prior and log likelihood."""
    best = state.take(state.log_density().argsort(descending=True)[:_WITNESSES])
    return [best.z, best.log_prior, best.log_likelihood]


def reproduces(target: Target, rows: list[Tensor]) -> bool:
    """Whether the target gives a `witness` the same densities."""
    z, *expected = (values.to(target.problem.probes) for values in rows)
    found = target.evaluate(z, 1.0, gradient=False)
    tolerance = torch.finfo(z.dtype).eps ** 0.55
    return torch.allclose(
        torch.stack([found.log_prior, found.log_likelihood]), torch.stack(expected), tolerance, tolerance
    )
