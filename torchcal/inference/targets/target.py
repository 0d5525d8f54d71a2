"""A subject during one run: with gradients, a budget, and a record of what went wrong."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.inference.advice import mostly_invalid
from torchcal.inference.targets.identity import Witnesses
from torchcal.inference.targets.of_problem import ProblemSubject
from torchcal.inference.targets.rungs import Ladder, Rung
from torchcal.inference.targets.state import State, stacked
from torchcal.inference.targets.subject import Subject
from torchcal.parameters import Parameter
from torchcal.parameters.centring import Centring
from torchcal.problem import Problem
from torchcal.seeds import Seed

_MOST_INITS = 64
_MOST_EXAMINED = 256  # valid draws from the prior, for one whose covariance is regular

# One θ, rows of them, or a value for each parameter or its name.
Init: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | Mapping[Parameter, ArrayLike]


class GradientError(InputError):
    """The density has a value, but its gradient is NaN."""


def seed_from(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


@dataclass
class Ledger:
    """What a target has learnt and spent during a run."""

    evaluations: int = 0
    overdrawn: bool = False
    notes: list[str] = field(default_factory=list)
    failures: int = 0  # evaluations that gave NaN
    last_failure: Tensor | None = None  # its z
    centring: Centring | None = None
    rung: int = 0  # on which the gradient of the chains' batch runs


class Target:
    """prior × likelihood^β over z. It counts the rows that it evaluates, and a call evaluates none past `budget`.

    Its θ and `names` leave out the columns that cannot vary, such as a correlation matrix's diagonal.
    """

    def __init__(self, subject: Subject | Problem, jacobian: bool = True) -> None:
        if not isinstance(subject, Subject | Problem):
            raise InputError(
                f"Expected a Problem, not {type(subject).__name__}. Build it with tc.Problem([constraint])."
            )
        self.subject = subject if isinstance(subject, Subject) else ProblemSubject(subject)
        self.ndim = self.subject.ndim
        self.like = self.subject.like
        self.varying = np.flatnonzero(self.subject.bounds[:, 0] < self.subject.bounds[:, 1])
        self.names: list[str] = np.take(self.subject.names, self.varying).tolist()
        self.jacobian = jacobian
        self.ledger = Ledger()
        self.budget = math.inf
        self.init: Tensor | None = None  # rows of z
        self.witnesses: Witnesses | None = None  # kept only for a checkpoint
        self.non_centred = Centring.none(self.ndim, self.like)
        self.ladder = Ladder(self._with_gradient, self.subject.overhead)
        if self.subject.is_looped or not self.subject.differentiable or self.like.device.type not in ("cpu", "cuda"):
            self.ladder.ceiling = Rung.EAGER
        self.batch_rows = 0  # the one number of rows that the ladder serves

    @property
    def evaluations(self) -> int:
        return self.ledger.evaluations

    @evaluations.setter
    def evaluations(self, count: int) -> None:
        self.ledger.evaluations = count

    @property
    def remaining(self) -> float:
        return self.budget - self.evaluations

    # Between z and θ.

    @property
    def centring(self) -> Centring:
        return self.ledger.centring or self.non_centred

    def recentre(self, centring: Centring) -> None:
        """Changes what z means."""
        self.ledger.centring = centring
        self.witnesses = self.witnesses and Witnesses()

    def theta(self, z: Tensor) -> Tensor:
        rows = z.reshape(-1, self.ndim).split(self.subject.chunk_rows)
        theta = torch.cat([self.subject.constrain(chunk, self.centring) for chunk in rows])
        return (theta if theta.shape[1] == len(self.names) else theta[:, self.varying]).reshape(*z.shape[:-1], -1)

    def whole(self, theta: Tensor) -> Tensor:
        """With the constant columns too."""
        if len(self.names) == len(self.subject.names):
            return theta
        whole = as_tensor(self.subject.bounds[:, 0], theta).repeat(*theta.shape[:-1], 1)
        whole[..., self.varying] = theta
        return whole

    def z(self, whole: Tensor) -> Tensor:
        return self.centring.standardised(self.subject.frames(whole))

    # The density.

    def log_densities(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The log prior and log likelihood, which may be NaN, for the caller to differentiate."""
        self.evaluations += len(z)
        log_prior, log_likelihood = self.subject.log_densities(z, self.centring, self.jacobian)
        self.ledger.failures += int((log_prior + log_likelihood).isnan().sum())
        return log_prior, log_likelihood

    def __call__(self, z: Tensor, beta: Tensor | float = 1.0, gradient: bool = True) -> State:
        """An invalid row has a log likelihood of −inf and no gradient. `beta` may be one for each row."""
        if len(z) <= self.remaining:
            state = self.evaluate(z, beta, gradient)
            if not math.isfinite(state.log_density().sum() + state.gradient.sum()):
                if len(failed := state.z[state.is_unknown()]):
                    self.ledger.failures += len(failed)
                    self.ledger.last_failure = failed[-1:]
                state = state.cleaned()
            if self.witnesses:
                self.witnesses.add(state)
            return state
        # Rows past the budget count as invalid, so that no move goes to them.
        self.ledger.overdrawn = True
        n = int(max(self.remaining, 0))
        nothing = torch.full_like(z[n:, 0], -torch.inf)
        unpaid = State(z[n:], nothing, nothing, torch.zeros_like(z[n:]))
        return stacked([self(z[:n], as_tensor(beta, z).expand(len(z))[:n], gradient), unpaid]) if n else unpaid

    def evaluate(self, z: Tensor, beta: Tensor | float = 1.0, gradient: bool = False) -> State:
        """Whatever the budget, and with any NaN left in."""
        if len(z) > (rows := self.subject.chunk_rows):
            chunks = zip(z.split(rows), as_tensor(beta, z).expand(len(z)).split(rows), strict=True)
            return stacked([self.evaluate(*chunk, gradient) for chunk in chunks])
        self.evaluations += len(z)
        z = z.detach()
        if not gradient:
            with torch.no_grad():
                return State(z, *self.subject.log_densities(z, self.centring, self.jacobian), torch.zeros_like(z))
        if len(z) != self.batch_rows or isinstance(beta, Tensor) or beta != 1:
            return State(z, *self._with_gradient(z, *self.centring, beta=beta))
        return State(z, *self.ladder(z, *self.centring))

    @torch.enable_grad()
    def _with_gradient(self, z: Tensor, *centring: Tensor, beta: Tensor | float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
        z = z.detach().requires_grad_()
        log_prior, log_likelihood = self.subject.log_densities(z, Centring(*centring), self.jacobian)
        (slope,) = torch.autograd.grad((log_prior + beta * log_likelihood).sum(), z)
        return log_prior.detach(), log_likelihood.detach(), slope

    def expect(self, z: Tensor, calls: float) -> None:
        """Prepares for about that many more gradients at rows like these."""
        if len(z) > self.subject.chunk_rows:
            return
        self.batch_rows = len(z)
        calls = min(calls, self.remaining / len(z))
        for _ in Rung:
            self.ladder.climb(Rung(self.ledger.rung), [z, *self.centring])
            self.ledger.rung = max(self.ledger.rung, int(self.ladder.worthwhile(calls)))

    def require_gradient(self, z: Tensor) -> None:
        """Refuses to go on if it is NaN at half of these rows, where the density is finite."""
        if len(z) > self.remaining:
            return
        is_nan = self.evaluate(z, gradient=True).gradient.isnan()
        if is_nan.any(1).double().mean() >= 0.5:
            names = list(dict.fromkeys(np.compress(as_numpy(is_nan.any(0)), self.subject.coordinate_names())))
            raise GradientError(
                f"The density is finite, but its gradient in {', '.join(names[:8])} is NaN, as at "
                f"{self.describe(z[is_nan.any(1)][0])}. The usual cause is a root, power or logarithm of zero or less "
                "in the branch that torch.where discards: guard its input too, as in "
                'torch.where(x > 0, torch.where(x > 0, x, 1.0).sqrt(), 0.0). method="tempered" can do without.'
            )

    def why_last_failed(self) -> str:
        if (z := self.ledger.last_failure) is None:
            return ""
        return f"One was {self.describe(z[0])}. {self.subject.why_undefined(self.whole(self.theta(z)))}"

    def describe(self, z: Tensor) -> str:
        """One point, by its first few values."""
        values = [f"{name} = {value:.4g}" for name, value in zip(self.names[:6], self.theta(z).tolist(), strict=False)]
        return ", ".join(values) + (", ..." if len(self.names) > len(values) else "")

    # Where to start.

    def start_at(self, init: Init) -> None:
        """`init` is one θ, rows of them, or a mapping from each parameter or its name to a value."""
        subject = self.subject
        try:
            if isinstance(init, Mapping):
                labels = subject.labels
                given = {
                    labels.get(key, key) if isinstance(key, Parameter) else key: value for key, value in init.items()
                }
                if set(given) != set(subject.shapes):
                    raise ValueError(f"it names {list(given)}")
                init = torch.cat([as_tensor(given[name]).expand(s).flatten() for name, s in subject.shapes.items()])
            theta = torch.atleast_2d(as_tensor(init, self.like)).detach()
            if theta.ndim > 2 or theta.shape[1] != len(subject.names) or not len(theta):
                raise ValueError(f"it has shape {tuple(theta.shape)}")
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"init= needs a number for each of {subject.names}, but {error}.") from error
        lower, upper = as_tensor(subject.bounds.T, theta)
        is_inside = ((theta >= lower) & (theta <= upper) & theta.isfinite()) | (lower == upper)
        for row, column in (~is_inside).nonzero().tolist():
            raise InputError(
                f"init= puts {subject.names[column]} at {theta[row, column]:g}, "
                f"outside its bounds {subject.bounds[column].tolist()}."
            )
        z = self.z(theta[:: math.ceil(len(theta) / _MOST_INITS)])
        if not self(z, gradient=False).log_density().isfinite().all():
            raise InputError("The posterior is zero at init=. Start where the prior and the model are defined.")
        self.init = z

    def draw(self, n: int, seed: Seed) -> Tensor:
        return self.subject.draw(n, seed, self.centring)

    def survey(self, z: Tensor, valid: Tensor) -> None:
        """Takes note of where draws from the prior were invalid, and refuses a density that is only rounding."""
        if 0 < valid.double().mean() < 0.9:
            self.subject.refuse_singular(self.whole(self.theta(z[valid][:_MOST_EXAMINED])))
        theta = as_numpy(self.theta(z)) if valid.double().mean() < 0.5 else np.empty(0)
        self.ledger.notes = mostly_invalid(theta, as_numpy(valid), self.names)

    @torch.no_grad()
    def starts(self, n: int, generator: torch.Generator) -> Tensor:
        """Points about `init`, or else the n most probable of several times as many prior draws."""
        like = self.like
        found = []
        before = self.evaluations

        def noise(count: int) -> Tensor:
            return torch.randn(count, self.ndim, generator=generator, dtype=like.dtype, device=like.device)

        if self.init is not None:
            centres = self.init[torch.arange(n, device=like.device) % len(self.init)]
            z = centres + 0.01 * noise(n)
            return torch.where(self(z, gradient=False).log_density().isfinite()[:, None], z, centres)
        for wanted, can_draw in [(8 * n, self.subject.can_draw), (64 * n, self.subject.can_draw), (8 * n, False)]:
            count = int(min(wanted, self.remaining / 3))
            z = self.draw(count, seed_from(generator)) if can_draw else self.subject.guesses(noise(count))
            density = self(z, gradient=False).log_density()
            if can_draw:
                self.survey(z, density.isfinite())
            found.append(z[density.argsort(descending=True)[: int(density.isfinite().sum())]])
            if sum(map(len, found)) >= n:
                break
        if not len(z := torch.cat(found)):
            raise self.nowhere_finite(self.evaluations - before)
        return z[torch.arange(n, device=z.device) % len(z)]

    def nowhere_finite(self, draws: int) -> InputError:
        middle = self.subject.constrain(self.like.new_zeros(1, self.ndim), self.centring)
        return InputError(
            f"The likelihood is zero at all of {draws} draws from the prior, such as its middle. "
            f"{self.subject.why_undefined(middle)} If it is defined somewhere, give such a point as init=."
        )
