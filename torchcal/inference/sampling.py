"""The one entry to all samplers."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, TypedDict

import numpy as np
import torch

from torchcal.errors import InputError
from torchcal.inference.advice import against_bounds
from torchcal.inference.approximate import laplace, variational
from torchcal.inference.checkpoint import Checkpoint
from torchcal.inference.convergence import Run, complaints
from torchcal.inference.edges import leaning
from torchcal.inference.hamiltonian import hmc, nuts
from torchcal.inference.posterior import Posterior
from torchcal.inference.request import Request
from torchcal.inference.targets.batch import FitBatch
from torchcal.inference.targets.ranks import SharedTarget
from torchcal.inference.targets.target import Init, Ledger, Target
from torchcal.inference.tempered import sampler as tempered
from torchcal.io import PathLike
from torchcal.parameters import Parameter
from torchcal.problem import Problem
from torchcal.progress import progress_bar
from torchcal.seeds import Seed, integer_seed
from torchcal.verdict import warn_unless_converged

if TYPE_CHECKING:
    from lightning.fabric import Fabric

METHODS: dict[str, Callable[..., Run]] = {
    "tempered": tempered.run,
    "hmc": hmc.run,
    "nuts": nuts.run,
    "svi": variational.run,
    "laplace": laplace.run,
}
RESUMABLE = ("tempered", "hmc", "nuts")
_LEAST = 100


class SampleOptions(TypedDict, total=False):
    """The arguments of `sample` that other functions pass on to it."""

    ess: float
    chains: int | None
    max_evaluations: float | None
    init: Init | None
    checkpoint: PathLike | None
    device: str | torch.device | None
    fabric: "Fabric | None"
    progress: bool


@torch.no_grad()
def sample(
    problem: Problem,
    method: str = "tempered",
    seed: Seed = None,
    ess: float = 4000,
    *,
    chains: int | None = None,
    max_evaluations: float | None = None,
    init: Init | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    fabric: "Fabric | None" = None,
    guide: str | variational.Guide | None = None,
    progress: bool = True,
) -> Posterior:
    """Draws from the posterior until every parameter has enough effective samples and the chains agree.

        posterior = tc.sample(problem, seed=0)

    Args:
        problem: A `tc.Problem`.
        method: "tempered" starts from the whole prior and also gives the evidence. "hmc" is the fastest for a single
            mode, and "nuts" is Pyro's sampler. "laplace" and "svi" correct an approximation by importance sampling.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        ess: The effective number of draws that every parameter must reach.
        chains: How many to run. By default the method chooses.
        max_evaluations: For "tempered", "hmc" and "nuts", the most points at which the density is computed.
        init: A start: θ, rows of θ, or values by name.
        checkpoint: For the same three, a file that keeps the run's state, and from which the same call resumes.
        device: Where to run, such as "cuda". By default where the problem is.
        fabric: A launched Lightning Fabric, whose ranks share the work.
        guide: For "svi": "full-rank" or "flow".
        progress: Whether to show a progress bar.

    Returns:
        A `Posterior`. One that has not converged comes with a warning, and its `verdict` says why.
    """
    _check(method, ess, chains, max_evaluations, checkpoint)
    if guide is not None and method != "svi":
        raise InputError(f'guide= belongs to method="svi", not to {method!r}.')
    Target(problem)  # refuses anything else
    options = {} if guide is None else {"guide": guide}
    leads = fabric is None or fabric.global_rank == 0

    def work() -> tuple[Run, int, Ledger]:
        store = Checkpoint(checkpoint)
        chosen = store.stored["settings"]["seed"] if seed is None and store.resumed else seed
        chosen = int(chosen) if isinstance(chosen, Integral) else integer_seed(chosen)
        budget = math.inf if max_evaluations is None else float(max_evaluations)
        if method == "tempered" and max_evaluations is None:
            budget = tempered.default_budget(ess, problem.differentiable)
        if method in RESUMABLE:
            target.budget = np.floor(budget).item()
        if init is not None:
            target.start_at(init)
        settings = {"method": method, "seed": chosen, "ess": float(ess), "chains": chains and int(chains)}
        settings |= {
            "max_evaluations": budget,
            "device": problem.probes.device.type,
            "dtype": str(problem.probes.dtype),
        }
        store.bind(target, settings | {"init": None if target.init is None else target.theta(target.init).tolist()})
        with store, progress_bar(method, None, progress) as bar:
            request = Request(ess, chains, chosen, lambda: target.evaluations >= budget, bar, store)
            run = METHODS[method](target, request, **options)
        if not target.ledger.overdrawn:
            run = _with_edges_checked(run, target, {}, 1.0, target.evaluations, chosen)
        else:
            complaint = f"The budget of {budget:.0f} evaluations ran out. Raise max_evaluations=."
            run = replace(run, complaints=[*run.complaints, complaint])
        return run, chosen, target.ledger

    with _moved(problem, fabric.device if device is None and fabric is not None else device):
        target = Target(problem) if fabric is None or fabric.world_size == 1 else SharedTarget(Target(problem).subject, fabric)
        run, used_seed, target.ledger = target.lead(work) if isinstance(target, SharedTarget) else work()
        posterior = _judged(run, target, {}, method, used_seed, ess)
    if leads:
        warn_unless_converged(posterior.verdict, "The fit", stacklevel=3)
    return posterior


def _check(method: str, ess: object, chains: object, max_evaluations: object, checkpoint: object) -> None:
    if method not in METHODS:
        raise InputError(f"The method {method!r} is not one of {', '.join(METHODS)}.")
    if not isinstance(ess, Real) or not 0 < float(ess) < math.inf:
        raise InputError(f"ess must be a positive number, not {ess!r}.")
    if chains is not None and (not isinstance(chains, Integral) or chains < 4):
        raise InputError(f"chains must be a whole number of 4 or more, so that they can be compared; got {chains!r}.")
    if max_evaluations is not None and not (isinstance(max_evaluations, Real) and float(max_evaluations) >= _LEAST):
        raise InputError(f"max_evaluations must be a number of {_LEAST} or more, not {max_evaluations!r}.")
    if checkpoint is not None and method not in RESUMABLE:
        raise InputError(f"checkpoint= is for the methods {', '.join(RESUMABLE)}, not for {method!r}.")


@contextmanager
def _moved(problem: Problem, device: str | torch.device | None) -> Iterator[None]:
    home = problem.probes.device
    try:
        there = home if device is None else problem.probes.to(device).cpu().to(device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"The device {device!r} cannot be used: {error}. `torchcal doctor` may say why.") from error
    try:
        if there != home:
            problem.to(there)
        yield
    finally:
        if there != home:
            problem.to(home)


@torch.no_grad()
def sample_together(
    problems: Sequence[Problem],
    seed: Seed = None,
    ess: float = 1000,
    *,
    weights: Sequence[float] | None = None,
    fixed: Mapping[Parameter, np.ndarray] | None = None,
    progress: bool = True,
) -> list[Posterior]:
    """Independent tempered fits of problems with the same parameters, advanced as one batch.

    Args:
        problems: One for each fit. The fits of a problem that is listed several times share each call of its density.
        seed: Makes the result repeatable: an integer, or a NumPy generator.
        ess: The effective number of draws that each fit aims for.
        weights: For each fit, the power to which its likelihood is raised.
        fixed: Maps parameters to the value at which each fit holds them.
        progress: Whether to show a progress bar.

    Returns:
        A `Posterior` for each fit.
    """
    seed = integer_seed(seed)
    targets = {problem: Target(problem) for problem in problems}
    columns = {
        int(column): values
        for p, draws in (fixed or {}).items()
        for column, values in zip(problems[0].columns(p), np.reshape(draws, (len(problems), -1)).T, strict=True)
    }
    fits = FitBatch([targets[problem] for problem in problems], weights, columns)
    with progress_bar(f"{len(problems)} fits", None, progress) as bar:
        runs = tempered.run_all(fits, Request(ess, None, seed, lambda: False, bar, Checkpoint()))
    posteriors = []
    for i, (run, target) in enumerate(zip(runs, fits.targets, strict=True)):
        held = {column: values[i] for column, values in columns.items()}
        spent = target.evaluations / len(fits.members[target])
        run = _with_edges_checked(run, target, held, float(fits.weights[i]), spent, seed)
        posteriors.append(_judged(run, target, held, "tempered", seed, ess))
    if failed := [posterior for posterior in posteriors if not posterior.converged]:
        warn_unless_converged(failed[0].verdict, f"{len(failed)} of {len(posteriors)} fits", stacklevel=3)
    return posteriors


def _whole(draws: np.ndarray, target: Target, fixed: Mapping[int, float]) -> torch.Tensor:
    """Rows of θ, from those of a run that held some columns `fixed`."""
    columns = sorted(fixed)
    places = [column - before for before, column in enumerate(columns)]
    draws = np.insert(draws, places, [fixed[column] for column in columns], axis=-1) if fixed else draws
    return target.whole(torch.as_tensor(draws).to(target.like))


def _with_edges_checked(
    run: Run, target: Target, fixed: Mapping[int, float], beta: float, spent: float, seed: int
) -> Run:
    theta = _whole(run.theta, target, fixed).flatten(0, 1)
    found = leaning(target, theta, beta, spent, np.random.default_rng(seed))
    return replace(run, complaints=[*found, *run.complaints])


def _judged(run: Run, target: Target, fixed: Mapping[int, float], method: str, seed: int, ess: float) -> Posterior:
    """`run` lacks the `fixed` columns, and so does the posterior."""
    problem = target.subject.problem
    free = [column for column in range(problem.ndim) if column not in fixed]
    draws = run.theta.reshape(-1, len(free))
    checked = np.empty((32, problem.ndim))
    checked[:, free] = draws[np.linspace(0, len(draws) - 1, 32, dtype=int)]
    checked[:, list(fixed)] = list(fixed.values())
    names = np.take(problem.names, free).tolist()
    messages = complaints(run, names, ess) + problem.verify(checked)
    notes = target.ledger.notes + against_bounds(draws, problem.bounds[free], names)
    labels = {p: label for p, label in problem.layout.labels.items() if problem.columns(p)[0] not in fixed}
    shapes = {label: tuple(p.shape) for p, label in labels.items()}
    evidence = (None, None) if fixed else (run.log_z, run.log_z_err)
    return Posterior(
        run.theta, shapes, run.diverging, method, seed, target.evaluations, messages, *evidence, labels, notes
    )
