"""A `Problem` as the samplers' subject."""

import hashlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.execution import Compiled
from torchcal.execution.failures import Fallible
from torchcal.inference.targets.subject import Angles, Reported, Subject
from torchcal.linalg.indexing import joined
from torchcal.models import inner_solvers
from torchcal.parameters.centring import Centring, Frames
from torchcal.parameters.hierarchy import Hierarchy
from torchcal.parameters.joint import CircularPrior, Joint
from torchcal.problem import Problem
from torchcal.problem.validity import on_valid
from torchcal.seeds import Seed

_FEWEST_SINGULAR = 8  # draws, before a covariance is taken to be always so


class ProblemSubject(Subject):
    def __init__(self, problem: Problem) -> None:
        if not problem.ndim:
            raise InputError("The problem has no parameters to fit.")
        prior = problem.prior
        self.problem = problem
        self.labels = problem.layout.labels
        self.shapes = {label: tuple(p.shape) for p, label in self.labels.items()}
        self.hierarchy = prior.bijection if isinstance(prior.bijection, Hierarchy) else None
        self.ndim = self.hierarchy.ndim if self.hierarchy else problem.ndim
        self.like = problem.probes
        self.bounds = problem.bounds
        self.shaped = np.zeros(problem.ndim, dtype=bool)
        self.circular = np.zeros(problem.ndim, dtype=bool)
        for block, own in zip(prior.blocks, prior.columns, strict=True):
            if isinstance(block, CircularPrior):
                self.circular[own] = np.isclose(np.ptp(self.bounds[own], axis=1), 2 * np.pi)
        for level in prior.levels:
            self.shaped[level.columns] = not level.block.is_interval
            self.circular[level.columns] = level.block.placement.is_circular
        self.angles = self._angles()
        self.chunk_rows = problem.chunk_rows
        solver_work = sum(module.solver_work for module in problem.modules() if isinstance(module, Compiled))
        self.work = problem.ndim + sum(map(len, problem.constraints)) + solver_work
        self.differentiable = problem.differentiable
        self.has_slow_calls = problem.has_slow_calls
        self.solvers = [module for module in problem.modules() if isinstance(module, Fallible)]
        self.has_solvers = bool(self.solvers) or problem.has_inner_solver
        self.can_draw = prior.can_draw
        self.is_looped = problem.is_looped
        self.notes = problem.loop_advice
        self.overhead = 1e-3 * (1 + len(prior.levels))
        self.centrable = self.hierarchy.centrable if self.hierarchy else np.zeros(self.ndim, dtype=bool)
        blocks = [] if self.hierarchy else zip(prior.blocks, prior.columns, strict=True)
        self.joint_columns = joined([own for block, own in blocks if isinstance(block, Joint) and len(own) > 1])

    def _angles(self) -> Angles:
        is_turn = self.circular
        whole = self.problem.prior.bijection
        plain = whole.plain if isinstance(whole, Hierarchy) else whole
        middles = as_numpy(plain.a + plain.b) / 2
        if isinstance(whole, Hierarchy):
            placed = np.repeat([block.placement.is_circular for block in whole.blocks], whole.sizes[1:])
            is_turn = np.concatenate([is_turn[whole.plain_columns], placed])
            middles = np.concatenate([middles, np.zeros(len(placed))])
        return Angles(np.flatnonzero(is_turn), middles[is_turn])

    def coordinate_names(self) -> list[str]:
        return [self.names[column] for column in self.hierarchy.moved] if self.hierarchy else self.names

    def _placed(self, z: Tensor, centring: Centring) -> tuple[Tensor, Tensor]:
        return self.hierarchy(z, centring) if self.hierarchy else self.problem.prior.bijection(z)

    def log_densities(self, z: Tensor, centring: Centring, jacobian: bool = True) -> tuple[Tensor, Tensor]:
        problem = self.problem
        theta, log_jacobian = self._placed(z, centring)
        log_prior = problem.prior(theta)
        log_likelihood = on_valid(lambda rows: problem.evaluate(rows).log_likelihood(), theta, log_prior.isfinite())
        return log_prior + log_jacobian if jacobian else log_prior, log_likelihood

    def log_prior(self, z: Tensor, centring: Centring) -> Tensor:
        theta, log_jacobian = self._placed(z, centring)
        return self.problem.prior(theta) + log_jacobian

    def constrain(self, z: Tensor, centring: Centring) -> Tensor:
        return self._placed(z, centring)[0]

    def frames(self, theta: Tensor) -> Frames:
        if self.hierarchy:
            return self.hierarchy.frames(theta)
        z = self.problem.prior.bijection.inverse(theta)
        return Frames(z, torch.zeros_like(z), torch.ones_like(z))

    def draw(self, n: int, seed: Seed, centring: Centring) -> Tensor:
        z = centring.standardised(self.frames(as_tensor(self.problem.sample_prior(n, seed), self.like)))
        return z.nan_to_num(0, 0, 0)  # a vague hyperprior can give a scale that underflows

    def guesses(self, noise: Tensor) -> Tensor:
        return 8 * noise

    def program(self) -> tuple[Callable[..., object], Sequence[object], Mapping[str, object]]:
        return self.problem.pyro_model, (), {}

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
        if cause := self.why_solver_fails(theta):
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

    def why_solver_fails(self, theta: Tensor) -> str | None:
        causes = [solver.why_failed(theta) for solver in self.solvers]
        if self.problem.has_inner_solver:
            with inner_solvers.watching(checks=True) as watch:
                self.problem.predict(theta)
            causes += watch.failures
        return next(filter(None, causes), None)

    def refuse_singular(self, theta: Tensor) -> None:
        if not self.differentiable:  # its calls are counted
            return
        evaluation = self.problem.evaluate(theta[: self.chunk_rows])
        for group in evaluation.groups if len(evaluation.theta) >= _FEWEST_SINGULAR else []:
            if len(points := group.views[0].singular_points(*evaluation.score(group).pieces)):
                raise InputError(
                    f"The covariance of constraint(s) {group.numbers} is singular, to rounding, at all of the draws "
                    f"from the prior, in a block of {len(points)} points. Points at the same x are the usual cause. "
                    "Give y_err, or add a noise term such as T.noise(log_eps)."
                )

    def verify(self, theta: Tensor) -> list[str]:
        return self.problem.verify(theta)

    def reported(self, theta: Tensor, seed: Seed) -> Reported:
        rows = theta.flatten(0, 1)
        values = {quantity.name: quantity.at(self.problem.layout, rows) for quantity in self.problem.derived}
        return Reported({name: as_numpy(v.unflatten(0, theta.shape[:2])) for name, v in values.items()}, {}, {})
