"""A `Problem` as the samplers' subject."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_tensor
from torchcal.errors import InputError
from torchcal.execution.failures import Fallible
from torchcal.inference.targets.subject import Reported, Subject
from torchcal.linalg.indexing import joined
from torchcal.parameters.centring import Centring, Frames
from torchcal.parameters.joint import Joint
from torchcal.problem import Problem
from torchcal.problem.validity import on_valid
from torchcal.seeds import Seed


class ProblemSubject(Subject):
    def __init__(self, problem: Problem) -> None:
        if not problem.ndim:
            raise InputError("The problem has no parameters to fit.")
        prior = problem.prior
        self.problem = problem
        self.labels = problem.layout.labels
        self.shapes = {label: tuple(p.shape) for p, label in self.labels.items()}
        self.ndim = problem.ndim
        self.like = problem.probes
        self.bounds = problem.bounds
        self.chunk_rows = problem.chunk_rows
        self.work = problem.ndim + sum(map(len, problem.constraints))
        self.differentiable = problem.differentiable
        self.can_draw = prior.can_draw
        self.centrable = np.zeros(self.ndim, dtype=bool)
        blocks = zip(prior.blocks, prior.columns, strict=True)
        self.joint_columns = joined([own for block, own in blocks if isinstance(block, Joint) and len(own) > 1])

    def coordinate_names(self) -> list[str]:
        return self.names

    def log_densities(self, z: Tensor, centring: Centring, jacobian: bool = True) -> tuple[Tensor, Tensor]:
        problem = self.problem
        theta, log_jacobian = problem.prior.bijection(z)
        log_prior = problem.prior(theta)
        log_likelihood = on_valid(lambda rows: problem.evaluate(rows).log_likelihood(), theta, log_prior.isfinite())
        return log_prior + log_jacobian if jacobian else log_prior, log_likelihood

    def log_prior(self, z: Tensor, centring: Centring) -> Tensor:
        theta, log_jacobian = self.problem.prior.bijection(z)
        return self.problem.prior(theta) + log_jacobian

    def constrain(self, z: Tensor, centring: Centring) -> Tensor:
        return self.problem.prior.bijection(z)[0]

    def frames(self, theta: Tensor) -> Frames:
        z = self.problem.prior.bijection.inverse(theta)
        return Frames(z, torch.zeros_like(z), torch.ones_like(z))

    def draw(self, n: int, seed: Seed, centring: Centring) -> Tensor:
        return centring.standardised(self.frames(as_tensor(self.problem.sample_prior(n, seed), self.like)))

    def guesses(self, noise: Tensor) -> Tensor:
        return 8 * noise

    def fingerprint(self) -> str:
        problem = self.problem
        digest = hashlib.sha256(repr(problem.names).encode() + np.stack(problem.prior.extent[:2]).tobytes())
        for constraint in problem.constraints:
            digest.update(constraint.y.cpu().numpy().tobytes() + constraint.active.tobytes())
        return digest.hexdigest()

    def _active_predictions(self, theta: Tensor) -> Tensor:
        constraints = self.problem.constraints
        return torch.cat([ym[:, c.active] for ym, c in zip(self.problem.predict(theta), constraints, strict=True)], 1)

    def is_outside(self, theta: Tensor) -> Tensor:
        predictions = self._active_predictions(theta)
        return predictions.isinf().any(1) & ~predictions.isnan().any(1)

    def why_undefined(self, theta: Tensor) -> str:
        problem = self.problem
        theta = theta[: self.chunk_rows]
        if problem.prior(theta).isnan().any():
            return "There the prior's density is NaN. Give the parameters bounds, or return -inf."
        solvers = [module for module in problem.modules() if isinstance(module, Fallible)]
        if cause := next(filter(None, (solver.why_failed(theta) for solver in solvers)), None):
            return cause
        if not self._active_predictions(theta).isfinite().all():
            return (
                "There the prediction is NaN or infinite, or outside the comparison's space. Mend the model or, if it "
                "has no meaning there, declare that edge with a parameter's bounds= or the model's domain=."
            )
        evaluation = problem.evaluate(theta)
        for group in evaluation.groups:
            if not evaluation.score(group).whole.cov.logdet.isfinite().all():
                return (
                    f"There the covariance of constraint {group.numbers[0]} is not positive definite, or is singular "
                    "to rounding. Give the data errors that are not negligible, or add a noise term."
                )
        return "There the likelihood is NaN or zero, at a finite prediction. Bound the parameters to where it is not."

    def verify(self, theta: Tensor) -> list[str]:
        return self.problem.verify(theta)

    def reported(self, theta: Tensor, seed: Seed) -> Reported:
        return Reported({}, {}, {})
