"""A subject during one run: with gradients, a budget, and a record of what went wrong."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal.arrays import as_numpy, as_tensor
from torchcal.devices import Pace, pace
from torchcal.errors import InputError
from torchcal.execution.graphs import Replayer
from torchcal.execution.recording import Function
from torchcal.inference.advice import mostly_invalid
from torchcal.inference.targets.identity import Witnesses
from torchcal.inference.targets.ledger import Ledger
from torchcal.inference.targets.of_problem import ProblemSubject
from torchcal.inference.targets.rungs import Batch, Ladder, Rung, Wanted
from torchcal.inference.targets.sizing import leaders
from torchcal.inference.targets.state import State, stacked
from torchcal.inference.targets.steps import Account, Density
from torchcal.inference.targets.subject import Subject
from torchcal.memory import Chunks, part_of
from torchcal.parameters import Parameter
from torchcal.parameters.centring import Centring
from torchcal.problem import Problem
from torchcal.seeds import Seed

_MOST_INITS = 64
_MOST_EXAMINED = 256  # valid draws from the prior, for one whose covariance is regular
_CALLS_BEFORE_LOWERING = 24  # which takes about as long as these did
_RESCORED_BATCHES = 8
_MOST_RESCORED = 512  # rows, unless one batch has more
_RESCORED_IF_LOWERED = 128  # rows

# One θ, rows of them, or a value for each parameter or its name.
Init: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | Mapping[Parameter, ArrayLike]


class GradientError(InputError):
    """The density has a value, but its gradient is NaN."""


def seed_from(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def _eager(subject: Subject, jacobian: bool, wanted: Wanted) -> Function:
    @torch.no_grad()
    def values(z: Tensor, *centring: Tensor) -> tuple[Tensor, Tensor]:
        return subject.log_densities(z, Centring(*centring), jacobian)

    @torch.enable_grad()
    def tempered(z: Tensor, beta: Tensor | None, *centring: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z = z.detach().requires_grad_()
        log_prior, log_likelihood = subject.log_densities(z, Centring(*centring), jacobian)
        log_density = log_prior + (log_likelihood if beta is None else beta * log_likelihood)
        (slope,) = torch.autograd.grad(log_density.sum(), z)
        return log_prior.detach(), log_likelihood.detach(), slope

    def plain(z: Tensor, *centring: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return tempered(z, None, *centring)

    functions: list[Function] = [values, plain, tempered]
    return functions[wanted]


class _Seen(Witnesses):
    """All the rows of one step, since to select among them the host would have to wait."""

    def add(self, state: State) -> None:
        self.states.append(state)


class Target(Density):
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
        self.is_angle = self.subject.circular[self.varying]
        self.jacobian = jacobian
        self.ledger = Ledger()
        self.budget = math.inf
        self.init: Tensor | None = None  # rows of z
        self.witnesses: Witnesses | None = None  # kept only for a checkpoint
        self.non_centred = Centring.none(self.ndim, self.like)
        ceiling = Rung.COMPILED if self.like.device.type in ("cpu", "cuda") else Rung.RECORDED
        if self.subject.is_looped or not self.subject.differentiable:
            ceiling = Rung.EAGER
        self.ladder = Ladder(partial(_eager, self.subject, jacobian), self.subject.overhead, ceiling)
        self.chunks = Chunks.fitting(self.subject.chunk_rows, self.like.device)
        self.replayer = Replayer(self.like.device)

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
        theta = self.chunks.over(lambda rows: self.subject.constrain(rows, self.centring), z.reshape(-1, self.ndim))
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
        self._count_failures(z.detach(), (log_prior + log_likelihood).isnan())
        return log_prior, log_likelihood

    def __call__(self, z: Tensor, beta: Tensor | float = 1.0, gradient: bool = True) -> State:
        """An invalid row has a log likelihood of −inf and no gradient. `beta` may be one for each row."""
        if len(z) <= self.remaining:
            state = self.evaluate(z, beta, gradient)
            if not z.is_cpu or not math.isfinite(sum(float(part.sum()) for part in state[1:])):
                self._count_failures(state.z, state.is_unknown())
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

    def _count_failures(self, z: Tensor, failed: Tensor) -> None:
        ledger = self.ledger
        if z.is_cpu:
            if count := int(failed.sum()):
                ledger.failures = ledger.failures + count
                ledger.last_failure = z[failed][-1:]
        elif len(z):
            _, failures, last = self.account()
            has_failed, row = failed.max(0, keepdim=True)
            ledger.failures = failures + failed.sum()
            ledger.last_failure = torch.where(has_failed, z.index_select(0, row), last)

    def evaluate(self, z: Tensor, beta: Tensor | float = 1.0, gradient: bool = False) -> State:
        """Whatever the budget, and with any NaN left in."""
        self.evaluations += len(z)
        self.ledger.calls += z.is_cpu
        z = z.detach()

        def of_chunk(chunk: slice) -> State:
            batch, inputs = self._batch(z, beta, gradient, chunk)
            if pace() is Pace.AHEAD:  # the eager code would wait
                self.ladder.climb(batch, Rung.RECORDED, inputs)
            lowered = self.ladder.lowered(batch, inputs) if self.ledger.calls > _CALLS_BEFORE_LOWERING else None
            log_prior, log_likelihood, *slope = (lowered or self.ladder.of(batch))(*inputs)
            return State(inputs[0], log_prior, log_likelihood, slope[0] if gradient else torch.zeros_like(inputs[0]))

        states = self.chunks.map(of_chunk, len(z))
        return states[0] if len(states) == 1 else stacked(states)

    def _batch(self, z: Tensor, beta: Tensor | float, gradient: bool, chunk: slice) -> tuple[Batch, list[Tensor]]:
        """Its kind, and the inputs of its function."""
        rows = part_of(z, chunk)
        if gradient and (isinstance(beta, Tensor) or beta != 1):
            powers = as_tensor(beta, z).expand(len(z))[chunk]
            return Batch(len(rows), Wanted.TEMPERED_GRADIENT), [rows, powers, *self.centring]
        return Batch(len(rows), Wanted.GRADIENT if gradient else Wanted.NOTHING), [rows, *self.centring]

    def expect(self, z: Tensor, calls: float, beta: Tensor | float = 1.0, gradient: bool = True) -> None:
        """Prepares for about that many more calls like this one. With none, a resumed run returns to its rung."""
        calls = min(calls, self.remaining / len(z))

        def prepare(chunk: slice) -> None:
            batch, inputs = self._batch(z, beta, gradient, chunk)
            if calls > _CALLS_BEFORE_LOWERING and self.ladder.lowered(batch, inputs):
                return
            rungs = {(rows, wanted): rung for rows, wanted, rung in self.ledger.rungs}
            for _ in Rung:
                self.ladder.climb(batch, Rung(rungs.get(batch, 0)), inputs)
                rung = self.ladder.of(batch).worthwhile(calls * (len(z) // batch.rows))
                if rung > rungs.get(batch, 0):
                    rungs[batch] = rung
            self.ledger.rungs = tuple((rows, int(wanted), int(rung)) for (rows, wanted), rung in rungs.items())

        self.chunks.map(prepare, min(len(z), self.chunks.rows))

    def records_hold(self, draws: Callable[[int], Tensor]) -> bool:
        """Whether every rung still gives what the eager code does. `draws` gives so many rows of z."""

        def inputs(z: Tensor, wanted: Wanted) -> list[Tensor]:
            beta = torch.ones_like(z[:, 0]) if wanted is Wanted.TEMPERED_GRADIENT else 1.0
            return self._batch(z, beta, wanted is not Wanted.NOTHING, slice(0, len(z)))[1]

        for wanted, lowering in self.ladder.lowerings.items():
            if lowering.program and not lowering.agrees(
                inputs(draws(min(_RESCORED_IF_LOWERED, self.chunks.rows)), wanted)
            ):
                return False
        for batch in self.ladder.recorded():
            count = batch.rows * int(np.clip(_MOST_RESCORED // batch.rows, 1, _RESCORED_BATCHES))
            for z in draws(count).split(batch.rows) if batch.rows <= self.chunks.rows else ():
                if not self.ladder.of(batch).agrees(inputs(z, batch.wanted)):
                    return False
        return True

    # Steps on an accelerator.

    def accountable(self) -> Sequence["Target"]:
        return [self]

    def runs_ahead(self, rows: int) -> bool:
        """Whether the host can queue that many evaluations without waiting for any."""
        return not self.like.is_cpu and self.ladder.ceiling > Rung.EAGER and rows <= self.remaining

    def way(self) -> Hashable:
        """It changes when the same call would launch other kernels."""
        return self.chunks.rows, self.ladder.replacements, self.witnesses is None

    def account(self) -> Account:
        failures = self.ledger.failures
        last = self.ledger.last_failure
        return Account(
            self.centring,
            failures if isinstance(failures, Tensor) else self.like.new_full((), failures, dtype=torch.long),
            self.like.new_zeros(1, self.ndim) if last is None else last,
        )

    @contextmanager
    def on_account(self, account: Account) -> Iterator[tuple[Ledger, list[State]]]:
        """Within it calls go into a ledger and a list of witnesses of their own, since a step may be a mere trial."""
        ledger = self.ledger
        witnesses = self.witnesses
        seen = _Seen()
        self.ledger = Ledger(**account._asdict())
        self.witnesses = witnesses and seen
        try:
            yield self.ledger, seen.states
        finally:
            self.ledger = ledger
            self.witnesses = witnesses

    def book(self, account: Account, evaluations: int, witnesses: list[State]) -> None:
        self.evaluations += evaluations
        self.ledger.failures = account.failures
        self.ledger.last_failure = account.last_failure
        for state in witnesses:
            if self.witnesses:
                self.witnesses.add(state)

    # What went wrong.

    def has_gradient(self, z: Tensor) -> bool:
        """At most of these rows. Torch has functions without a derivative, and some of our solvers refuse one."""
        try:
            self.require_gradient(z)
        except (InputError, NotImplementedError):
            return False
        return True

    def require_gradient(self, z: Tensor) -> None:
        """Refuses to go on if it is NaN at half of these rows, where the density is finite."""
        if len(z) > self.remaining:
            return
        is_nan = self.evaluate(z, gradient=True).gradient.isnan()
        if is_nan.any(1).float().mean() >= 0.5:
            names = list(dict.fromkeys(np.compress(as_numpy(is_nan.any(0)), self.subject.coordinate_names())))
            raise GradientError(
                f"The density is finite, but its gradient in {', '.join(names[:8])} is NaN, as at "
                f"{self.describe(z[is_nan.any(1)][0])}. The usual cause is a root, power or logarithm of zero or less "
                "in the branch that torch.where discards: guard its input too, as in "
                'torch.where(x > 0, torch.where(x > 0, x, 1.0).sqrt(), 0.0). method="tempered" can do without.'
            )

    def why_last_failed(self) -> str:
        if (z := self.ledger.last_failure) is None or not self.ledger.failures:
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
        if 0 < valid.float().mean() < 0.9:
            self.subject.refuse_singular(self.whole(self.theta(z[valid][:_MOST_EXAMINED])))
        theta = as_numpy(self.theta(z)) if valid.float().mean() < 0.5 else np.empty(0)
        self.ledger.notes = mostly_invalid(theta, as_numpy(valid), self.names)

    @torch.no_grad()
    def starts(self, n: int, generator: torch.Generator) -> Tensor:
        """One for each of n chains. Those of a superchain are scattered closely about one point."""
        leader = leaders(n, self.like.device)
        distinct = self.distinct_starts(int(leader[-1]) + 1, generator)
        return distinct if len(distinct) == n else self._scattered(distinct[leader], generator)

    def _noise(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randn(count, self.ndim, generator=generator, dtype=self.like.dtype, device=self.like.device)

    def _scattered(self, centres: Tensor, generator: torch.Generator) -> Tensor:
        z = centres + 0.01 * self._noise(len(centres), generator)
        return torch.where(self(z, gradient=False).log_density().isfinite()[:, None], z, centres)

    @torch.no_grad()
    def distinct_starts(self, n: int, generator: torch.Generator) -> Tensor:
        """Points about `init`, or else the n most probable of several times as many prior draws."""
        if self.init is not None:
            return self._scattered(self.init[torch.arange(n, device=self.like.device) % len(self.init)], generator)
        found = []
        before = self.evaluations
        for wanted, can_draw in [(8 * n, self.subject.can_draw), (64 * n, self.subject.can_draw), (8 * n, False)]:
            count = int(min(wanted, self.remaining / 3))
            if can_draw:
                z = self.draw(count, seed_from(generator))
            else:
                z = self.subject.guesses(self._noise(count, generator))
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
