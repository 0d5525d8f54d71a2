"""Hamiltonian Monte Carlo with all chains in one batch, as a kernel for Pyro's MCMC."""

import torch
from pyro.infer.mcmc import MCMC
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.inference.convergence import Run
from torchcal.inference.hamiltonian.adaptation import Ensemble
from torchcal.inference.hamiltonian.lengthening import Batch, lengthen
from torchcal.inference.request import Request
from torchcal.inference.targets.target import Target
from torchcal.problem import Problem
from torchcal.seeds import Seed, torch_generator


class BatchedHMC(MCMCKernel):
    """Run it as `MCMC(BatchedHMC(problem), num_samples=n, warmup_steps=0)`; the site "theta" is (n, chains, ndim).

    It warms up by itself, for as long as that takes, when first set up. A later run continues the chains.

    Args:
        problem: A `tc.Problem`.
        chains: How many advance together, as one batch.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
    """

    transforms: dict[str, torch.distributions.Transform] = {}  # noqa: RUF012

    def __init__(self, problem: Problem | Target, chains: int = 32, seed: Seed = None) -> None:
        self.target = problem if isinstance(problem, Target) else Target(problem)
        self.ensemble = Ensemble(self.target, chains, torch_generator(seed, self.target.like.device))
        self.warm_up = self.ensemble.warm_up()

    def setup(self, warmup_steps: int, *args: object, **kwargs: object) -> None:
        for _ in self.warm_up:
            pass

    @property
    def initial_params(self) -> dict[str, Tensor]:
        return self._sites(torch.zeros_like(self.ensemble.state.log_prior))

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        self.ensemble.state = self.target(self.target.z(params["theta"]))

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._sites(self.ensemble.advance()[0].diverged)

    def _sites(self, diverged: Tensor) -> dict[str, Tensor]:
        theta = self.target.theta(self.ensemble.state.z)
        return {"theta": theta, "diverging": diverged.to(theta)}

    def diagnostics(self) -> dict[str, float]:
        return {"step size": self.ensemble.step, "path length": self.ensemble.path}


def warmed_up(target: Target, chains: int, request: Request) -> BatchedHMC:
    kernel = BatchedHMC(target, chains, request.seed)
    bar = request.bar
    bar.set_postfix_str("warming up", refresh=False)
    for _ in kernel.warm_up:
        bar.update(0)
        if request.checkpoint.resumed or request.exhausted():
            kernel.warm_up.close()  # type: ignore[attr-defined]
    bar.set_postfix_str("", refresh=False)
    return kernel


def run(target: Target, request: Request) -> Run:
    chains = request.chains or (64 if request.ess >= 2000 else 32)  # R-hat needs about 100 effective samples from each
    kernel = warmed_up(target, chains, request)
    bar = request.bar

    def draw(n: int, _: Tensor | None) -> Batch:
        mcmc = MCMC(kernel, n, warmup_steps=0, disable_progbar=True, hook_fn=lambda *_: bar.update())
        mcmc.run()
        sites = {name: as_numpy(value).swapaxes(0, 1) for name, value in mcmc.get_samples().items()}
        return Batch(sites["theta"], sites["diverging"].astype(bool))

    return lengthen(draw, kernel.ensemble, chains, request)
