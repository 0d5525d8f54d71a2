"""Pyro's own NUTS, one chain after another, in the coordinates that the batched warm-up has whitened."""

import numpy as np
import torch
from pyro.infer.mcmc import MCMC, NUTS
from torch import Tensor

from torchcal.arrays import as_numpy
from torchcal.inference.convergence import Run
from torchcal.inference.hamiltonian.lengthening import Batch, begun, lengthen, warmed_up
from torchcal.inference.request import Request
from torchcal.inference.targets.target import Target, seed_from
from torchcal.modes import start_method_left_open
from torchcal.seeds import seeded


class _OverdrawnError(Exception):
    pass


@start_method_left_open()
def run(target: Target, request: Request) -> Run:
    chains = request.chains or 4
    bar = request.bar
    ensemble, drawn = warmed_up(target, max(chains, 32), request, is_batched=False)
    # The ensemble is ordered by the quality of its starts, so these span it.
    spread = np.linspace(0, len(ensemble.state.z) - 1, chains).round().astype(int)
    starts = ensemble.metric.whiten(ensemble.state.z[spread])

    def potential(sites: dict[str, Tensor]) -> Tensor:
        if request.exhausted():
            raise _OverdrawnError
        return -torch.add(*target.log_densities(ensemble.metric.push(sites["x"][None])))[0]

    def walk(start: Tensor, n: int) -> tuple[Tensor, list[int]]:
        kernel = NUTS(potential_fn=potential, step_size=ensemble.step, adapt_step_size=False, adapt_mass_matrix=False)
        divergences: list[int] = []

        def after_each_draw(*_: object) -> None:
            divergences[:] = kernel.diagnostics()["divergences"]  # the kernel forgets them when the run ends
            bar.update()

        mcmc = MCMC(kernel, n, 0, {"x": start.clone()}, disable_progbar=True, hook_fn=after_each_draw)
        try:
            with seeded(seed_from(ensemble.generator)), torch.enable_grad():
                mcmc.run()
        except _OverdrawnError:
            target.ledger.overdrawn = True
            return start.expand(n, -1), []
        return mcmc.get_samples()["x"].detach(), divergences

    def draw(n: int, positions: Tensor | None) -> Batch:
        assert positions is not None
        diverging = np.zeros((chains, n), dtype=bool)
        paths = []
        for chain, start in enumerate(positions):
            path, divergences = walk(start, n)
            diverging[chain, divergences] = True
            paths.append(path)
        theta = np.stack([as_numpy(target.theta(ensemble.metric.push(path))) for path in paths])
        return Batch(theta, diverging, torch.stack([path[-1] for path in paths]))

    return lengthen(draw, ensemble, drawn or begun(ensemble, request, starts), request)
