"""A problem as the samplers see it: in unconstrained coordinates, with gradients."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.inference.advice import mostly_invalid
from torchcal.parameters import Parameter
from torchcal.problem import Problem
from torchcal.problem.validity import on_valid
from torchcal.seeds import Seed

_MOST_INITS = 64

# One θ, rows of them, or a value for each parameter or its name.
Init: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | Mapping[Parameter, ArrayLike]


class State(NamedTuple):
    """One row for each chain or particle. The prior includes the Jacobian; the gradient is at some β."""

    z: Tensor
    log_prior: Tensor
    log_likelihood: Tensor
    gradient: Tensor

    def log_density(self, beta: Tensor | float = 1.0) -> Tensor:
        return self.log_prior + beta * self.log_likelihood

    def take(self, rows: Tensor) -> "State":
        return State(*(values[rows] for values in self))

    def where(self, keep: Tensor, other: "State") -> "State":
        return State(
            *(
                torch.where(keep if a.ndim == keep.ndim else keep[..., None], a, b)
                for a, b in zip(self, other, strict=True)
            )
        )


def seed_from(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


@dataclass
class Ledger:
    """What a target has learnt and spent during a run."""

    evaluations: int = 0
    overdrawn: bool = False
    notes: list[str] = field(default_factory=list)


class Target:
    """prior × likelihood^β over z. It counts the rows that it evaluates, and a call evaluates none past `budget`."""

    latest: State

    def __init__(self, problem: Problem, jacobian: bool = True) -> None:
        if not isinstance(problem, Problem):
            raise InputError(
                f"Expected a Problem, not {type(problem).__name__}. Build it with tc.Problem([constraint])."
            )
        if not problem.ndim:
            raise InputError("The problem has no parameters to fit.")
        self.problem = problem
        self.bijection = problem.prior.bijection
        self.jacobian = jacobian
        self.ledger = Ledger()
        self.budget = math.inf
        self.init: Tensor | None = None  # rows of z

    @property
    def evaluations(self) -> int:
        return self.ledger.evaluations

    @evaluations.setter
    def evaluations(self, count: int) -> None:
        self.ledger.evaluations = count

    @property
    def remaining(self) -> float:
        return self.budget - self.evaluations

    def start_at(self, init: Init) -> None:
        """`init` is one θ, rows of them, or a mapping from each parameter or its name to a value."""
        problem = self.problem
        try:
            if isinstance(init, Mapping):
                labels = problem.layout.labels
                given = {
                    labels.get(key, key) if isinstance(key, Parameter) else key: value for key, value in init.items()
                }
                if set(given) != set(labels.values()):
                    raise ValueError(f"it names {list(given)}")
                init = torch.cat([as_tensor(given[name]).expand(p.shape).flatten() for p, name in labels.items()])
            theta = torch.atleast_2d(as_tensor(init, problem.probes)).detach()
            if theta.ndim > 2 or theta.shape[1] != problem.ndim or not len(theta):
                raise ValueError(f"it has shape {tuple(theta.shape)}")
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"init= needs a number for each of {problem.names}, but {error}.") from error
        inside = (theta >= self.bijection.lower) & (theta <= self.bijection.upper) & theta.isfinite()
        for row, column in (~inside).nonzero().tolist():
            raise InputError(
                f"init= puts {problem.names[column]} at {theta[row, column]:g}, "
                f"outside its bounds {problem.bounds[column].tolist()}."
            )
        z = self.bijection.inverse(theta[:: math.ceil(len(theta) / _MOST_INITS)])
        if not self(z, gradient=False).log_density().isfinite().all():
            raise InputError("The posterior is zero at init=. Start where the prior and the model are defined.")
        self.init = z

    def theta(self, z: Tensor) -> Tensor:
        return self.bijection(z)[0]

    def log_densities(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The log prior and log likelihood, which may be NaN."""
        self.evaluations += len(z)
        theta, log_jacobian = self.bijection(z)
        log_prior = self.problem.prior(theta)
        log_likelihood = on_valid(
            lambda rows: self.problem.evaluate(rows).log_likelihood(), theta, log_prior.isfinite()
        )
        return log_prior + log_jacobian if self.jacobian else log_prior, log_likelihood

    def __call__(self, z: Tensor, beta: Tensor | float = 1.0, gradient: bool = True) -> State:
        """An invalid row has a log likelihood of −inf and no gradient. `beta` may be one for each row."""
        if len(z) <= self.remaining:
            self.latest = self.evaluate(z, beta, gradient)
            return self.latest
        # Rows past the budget count as invalid, so that no move goes to them.
        self.ledger.overdrawn = True
        n = int(max(self.remaining, 0))
        nothing = torch.full_like(z[:, 0], -torch.inf)
        state = State(z, nothing, nothing, torch.zeros_like(z))
        if n:
            paid = self(z[:n], as_tensor(beta, z).expand(len(z))[:n], gradient)
            state = State(*(torch.cat([head, tail[n:]]) for head, tail in zip(paid, state, strict=True)))
        return state

    def evaluate(self, z: Tensor, beta: Tensor | float, gradient: bool) -> State:
        if len(z) > (rows := self.problem.chunk_rows):
            chunks = zip(z.split(rows), as_tensor(beta, z).expand(len(z)).split(rows), strict=True)
            return State(*map(torch.cat, zip(*(self.evaluate(*chunk, gradient) for chunk in chunks), strict=True)))
        with torch.set_grad_enabled(gradient):
            z = z.detach().requires_grad_(gradient)
            log_prior, log_likelihood = self.log_densities(z)
            slope = torch.autograd.grad((log_prior + beta * log_likelihood).sum(), z)[0] if gradient else 0 * z
        parts = (part.detach().nan_to_num(-torch.inf, -torch.inf, -torch.inf) for part in (log_prior, log_likelihood))
        return State(z.detach(), *parts, slope.nan_to_num(0, 0, 0))  # type: ignore[call-arg]

    def draw(self, n: int, seed: Seed) -> Tensor:
        return self.bijection.inverse(as_tensor(self.problem.sample_prior(n, seed), self.problem.probes))

    def survey(self, z: Tensor, valid: Tensor) -> None:
        """Takes note of where draws from the prior were invalid."""
        self.ledger.notes = mostly_invalid(as_numpy(self.theta(z)), as_numpy(valid), self.problem.names)

    @torch.no_grad()
    def starts(self, n: int, generator: torch.Generator) -> Tensor:
        """Points about `init`, or else the n most probable of several times as many prior draws."""
        like = self.problem.probes
        found = []
        before = self.evaluations

        def noise(count: int) -> Tensor:
            return torch.randn(count, self.problem.ndim, generator=generator, dtype=like.dtype, device=like.device)

        if self.init is not None:
            centres = self.init[torch.arange(n, device=like.device) % len(self.init)]
            z = centres + 0.01 * noise(n)
            return torch.where(self(z, gradient=False).log_density().isfinite()[:, None], z, centres)
        for wanted in (8 * n, 64 * n):
            count = int(min(wanted, self.remaining / 3))
            z = self.draw(count, seed_from(generator)) if self.problem.prior.can_draw else 8 * noise(count)
            density = self(z, gradient=False).log_density()
            if self.problem.prior.can_draw:
                self.survey(z, density.isfinite())
            z = z[density.isfinite()]
            density = density[density.isfinite()]
            found.append(z[density.argsort(descending=True)])
            if sum(map(len, found)) >= n:
                break
        if not len(z := torch.cat(found)):
            raise self.nowhere_finite(self.evaluations - before)
        return z[torch.arange(n, device=z.device) % len(z)]

    def nowhere_finite(self, draws: int) -> InputError:
        prediction = torch.cat([*self.problem.predict(self.problem.probes[0])])
        cause = (
            "the covariance is not positive definite"
            if prediction.isfinite().all()
            else "the prediction is NaN or infinite, or outside the comparison's space"
        )
        return InputError(
            f"The likelihood is zero at all of {draws} draws from the prior; at the prior's median {cause}. "
            "Bound the parameters to where the model is defined, or give such a point as init=."
        )
