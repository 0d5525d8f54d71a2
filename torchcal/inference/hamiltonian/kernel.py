"""Batched Hamiltonian Monte Carlo as a kernel for Pyro's MCMC."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable

import numpy as np
import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from torchcal.errors import InputError
from torchcal.inference.hamiltonian.adaptation import Ensemble
from torchcal.inference.hamiltonian.hmc import usual_chains
from torchcal.inference.targets.of_pyro.subject import PyroSubject
from torchcal.inference.targets.target import Target
from torchcal.problem import Problem
from torchcal.seeds import Seed, integer_seed, torch_generator

_STRETCH = 25  # consecutive draws of one chain, so that Pyro's summary sees their correlation
_USUAL_DRAWS = 2000  # Pyro does not tell a kernel how many are wanted


class BatchedHMC(MCMCKernel):
    """A kernel for Pyro's `MCMC` that advances many chains as one batch, and warms up by itself when first set up.

    For a Pyro model it stands in for `NUTS`: in `MCMC(BatchedHMC(model), num_samples=n).run(*args)` each site has n
    draws, which are stretches of 25 from each chain in turn. For a problem the site "theta" is (n, chains, ndim), and
    a later run continues the chains.

    Args:
        problem: A Pyro model, or a `tc.Problem`.
        chains: How many advance together. By default 32 for a problem, and for a model as many as come nearly free.
        seed: Makes the result repeatable: an integer, or a NumPy generator. A model's default is `pyro.set_rng_seed`.
    """

    transforms: dict[str, torch.distributions.Transform] = {}  # noqa: RUF012
    ensemble: Ensemble

    def __init__(self, problem: Problem | Callable[..., object], chains: int | None = None, seed: Seed = None) -> None:
        if not callable(problem):
            raise InputError(f"Expected a Pyro model or a Problem, not {type(problem).__name__}.")
        self.model = None if isinstance(problem, Problem) else problem
        self.chains = chains
        self.seed = seed
        self.runs = 0
        self.given_start: dict[str, Tensor] | None = None
        self.waiting: deque[tuple[dict[str, Tensor], bool]] = deque()  # a model's draws, and whether each diverged
        self.idle_calls = 0
        self.diverged: list[bool] = []
        if isinstance(problem, Problem):
            self.ensemble = Ensemble(Target(problem), chains or 32, torch_generator(seed, problem.probes.device))

    @torch.no_grad()
    def setup(self, warmup_steps: int, *args: object, **kwargs: object) -> None:
        self.runs += 1
        if self.model is not None:
            subject = PyroSubject(self.model, args, kwargs)
            is_double = any(site["value"].dtype == torch.float64 for site in subject.survey.data())
            self.dtype = torch.float64 if is_double else torch.get_default_dtype()
            self.ensemble = self._started(subject)
            self.idle_calls = warmup_steps
            self.waiting.clear()
            self.diverged.clear()
        if self.model is not None or self.runs == 1:
            deque(self.ensemble.warm_up(later=_USUAL_DRAWS / self.ensemble.chains), maxlen=0)
        else:  # a network in the problem may have been trained since the last run
            self.ensemble.target.ladder.forget()
            self.ensemble.state = self.ensemble.target(self.ensemble.state.z)

    def _started(self, subject: PyroSubject) -> Ensemble:
        target = Target(subject)
        if self.given_start is not None:  # Pyro's are unconstrained
            target.start_at(subject.from_unconstrained(self.given_start))
        # Pyro's worker processes have copies of this kernel, and differ only in the global generator.
        is_alone = torch.multiprocessing.parent_process() is None
        seeds = [int(torch.randint(2**62, ()))] if self.seed is None or not is_alone else []
        own = [] if self.seed is None else [integer_seed(self.seed), self.runs]
        generator = torch_generator(np.random.default_rng([*own, *seeds]), target.like.device)
        return Ensemble(target, self.chains or usual_chains(target.subject, ess=0), generator)

    @property
    def initial_params(self) -> dict[str, Tensor]:
        theta = self._theta()
        return self._sites(theta[0]) if self.model else {"theta": theta, "diverging": torch.zeros_like(theta[:, 0])}

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        if self.model is None:
            self.ensemble.state = self.ensemble.target(self.ensemble.target.z(params["theta"]))
        else:
            self.given_start = params

    @torch.no_grad()
    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.model is None:
            diverged = self.ensemble.advance()[0].diverged
            return {"theta": (theta := self._theta()), "diverging": diverged.to(theta)}
        if self.idle_calls:  # Pyro's own warm-up, which has nothing left to do
            self.idle_calls -= 1
            return params
        if not self.waiting:
            self.ensemble.expect(len(self.diverged) / self.ensemble.chains)  # as many again
            moves = [self.ensemble.advance()[0] for _ in range(_STRETCH)]
            theta = self._theta(torch.stack([move.state.z for move in moves], 1)).flatten(0, 1)
            diverged = torch.stack([move.diverged for move in moves], 1).flatten()
            self.waiting.extend(zip(map(self._sites, theta), diverged.tolist(), strict=True))
        sites, has_diverged = self.waiting.popleft()
        self.diverged.append(has_diverged)
        return sites

    def _theta(self, z: Tensor | None = None) -> Tensor:
        target = self.ensemble.target
        return target.whole(target.theta(self.ensemble.state.z if z is None else z))

    def _sites(self, theta: Tensor) -> dict[str, Tensor]:
        """In the dtype of the data, so that `Predictive` can mix the two."""
        shapes = self.ensemble.target.subject.shapes
        parts = theta.to(self.dtype).split([math.prod(shape) for shape in shapes.values()])
        return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def logging(self) -> OrderedDict[str, str]:
        return OrderedDict([("step size", f"{self.ensemble.step:.2e}")])

    def diagnostics(self) -> dict[str, object]:
        divergences = {"divergences": np.flatnonzero(self.diverged).tolist()} if self.model else {}
        return {"step size": self.ensemble.step, "path length": self.ensemble.path, **divergences}
